import pytest

from eb_pytorch.compiling import needs
from eb_pytorch.compiling.progress import Progress
from eb_pytorch.compiling.tasks import Task
from eb_pytorch.records.model import CompiledFile

NAMES = [str(number) for number in range(10)]


def file(name, start, seconds, status='compiled'):
    return CompiledFile(name, name, status, start, seconds)


def progress(earlier, *files):
    found = Progress({name: file(name, 0, seconds) for name, seconds in earlier.items()})
    found.plan(Task(name, name) for name in NAMES)
    for one in files:
        found.add(one)
    return found


def test_without_earlier_runs_the_files_so_far_set_the_pace():
    found = progress({}, file('0', 0, 10), file('1', 0, 10), file('2', 10, 0, 'stopped'))
    assert (found.done, found.total, found.seconds_left(10, {})) == (2, 10, 40)


def test_light_files_at_the_start_do_not_make_the_heavier_kinds_look_cheap():
    found = Progress({})
    found.plan(Task(name, name) for name in ('a.c', 'b.cpp'))
    found.add(file('a.c', 0, 1))
    assert found.seconds_left(1, {}) == needs.rough_seconds('b.cpp') / needs.rough_seconds('a.c') > 5


def test_a_cuda_file_takes_longer_for_each_round_of_architectures():
    def left(architectures, threads):
        found = Progress({})
        found.plan([Task('a.c', 'a.c'), Task('b.cu', 'b.cu', architectures, threads)])
        found.add(file('a.c', 0, 1))
        return found.seconds_left(1, {})

    assert left(1, 1) == left(4, 4) < left(2, 1) == left(4, 2) < left(4, 1) < 4 * left(1, 1)


def test_earlier_times_are_scaled_by_how_this_run_fares():
    assert progress({**dict.fromkeys(NAMES, 5), '9': 500}, file('0', 0, 10)).seconds_left(10, {}) == 80 + 1000


def test_hits_do_not_make_the_files_that_were_never_compiled_look_cheap():
    found = progress({'0': 100, '1': 100}, file('0', 0, 1, 'cached'))
    assert (found.cached, found.seconds_left(1, {})) == (1, 1 + 800)


def test_a_file_that_is_overdue_keeps_the_time_left_growing():
    found = progress({}, *(file(name, 0, 10) for name in NAMES[1:]))
    assert [found.seconds_left(now, {'0': 10}) for now in (80, 320)] == [60, 300]


def test_files_of_which_no_record_tells_are_expected_from_the_cache_as_often_as_the_last_ones_came_from_it():
    found = progress({}, file('0', 0, 100), *(file(name, 100, 1, 'cached') for name in '1234'))
    assert found.seconds_left(104, {}) == pytest.approx(5 * (100 + 4) / 5)
