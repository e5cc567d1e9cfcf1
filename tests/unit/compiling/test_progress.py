import pytest

from eb_pytorch.compiling import ninja
from eb_pytorch.compiling.progress import Progress
from eb_pytorch.records.model import CompiledFile

NAMES = [str(number) for number in range(10)]


def file(name, start, seconds, status='compiled'):
    return CompiledFile(name, name, status, start, seconds)


def progress(earlier, *files):
    found = Progress({name: file(name, 0, seconds) for name, seconds in earlier.items()})
    found.plan(NAMES)
    for one in files:
        found.add(one)
    return found


def test_without_earlier_runs_the_files_so_far_set_the_pace():
    found = progress({}, file('0', 0, 10), file('1', 0, 10), file('2', 10, 0, 'stopped'))
    assert (found.done, found.total, found.seconds_left(10, {})) == (2, 10, 40)


def test_light_files_at_the_start_do_not_make_the_heavier_kinds_look_cheap():
    found = Progress({})
    found.plan(['a.c.o', 'b.cpp.o', 'c.cu.o'])
    found.add(file('a.c.o', 0, 1))
    assert found.seconds_left(1, {}) == 6 + 16


def test_earlier_times_are_scaled_by_how_this_run_fares():
    assert progress({**dict.fromkeys(NAMES, 5), '9': 500}, file('0', 0, 10)).seconds_left(10, {}) == 80 + 1000


def test_hits_do_not_make_the_files_that_were_never_compiled_look_cheap():
    found = progress({'0': 100, '1': 100}, file('0', 0, 1, 'cached'))
    assert (found.cached, found.seconds_left(1, {})) == (1, 1 + 800)


def test_a_file_that_is_overdue_keeps_the_time_left_growing():
    found = progress({}, *(file(name, 0, 10) for name in NAMES[1:]))
    assert [found.seconds_left(now, {'0': 10}) for now in (80, 320)] == [60, 300]


@pytest.mark.parametrize('output, expected', [
    ("In a.cpp:1:\na.h:2:1: warning: x\n\x1b[01ma.h:3:9: \x1b[31merror: \x1b[0mno 'y'\na.h:4:1: error: z",
     "a.h:3:9: error: no 'y'"),
    ('a.cu(7): error: identifier "x" is undefined', 'a.cu(7): error: identifier "x" is undefined'),
    ('cc1plus: out of memory allocating 65536 bytes', 'memory ran out: cc1plus: out of memory allocating 65536 bytes'),
    ('', 'it failed, and printed nothing')])
def test_the_first_error(output, expected):
    assert ninja.first_error(output) == expected


def test_a_failed_link_is_found_in_the_output_of_ninja():
    output = ("[1/3] Building a.o\nFAILED: lib/libtorch.so \ng++ -Werror -o lib/libtorch.so\nld: in function `f':\n"
              "a.cpp:(.text+0x5): undefined reference to `g'\ncollect2: error: ld returned 1\nninja: build stopped.\n")
    assert ninja.first_failure(output) == ('lib/libtorch.so', "a.cpp:(.text+0x5): undefined reference to `g'")
