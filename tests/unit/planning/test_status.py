import os

import pytest
import samples

from eb_pytorch.machine import host
from eb_pytorch.planning import estimate, forecast
from eb_pytorch.records import model, record
from eb_pytorch.records.model import Cases, Compile, Header, Part, Step
from eb_pytorch.report import of_plans


def test_status_of_a_job_on_another_node(command, tmp_path):
    assert command('status', '--format=json').json == []
    earlier = samples.run({'done': 50, 'broken': 50, 'busy': 50, 'stuck': 50, 'waiting': 50})
    samples.stored(tmp_path, earlier)
    parts = [Part(0, 'done', status='passed'), Part(1, 'broken', status='failed'), Part(2, 'busy', start=0.0),
             Part(3, 'stuck', start=0.0, idle=True)]
    (tmp_path / 'store/live.jsonl').write_bytes(b''.join([
        record.header_line(Header('live', samples.NAME, None, f'not-{host.name()}', os.getpid())),
        record.line_of(samples.FACTS._replace(cpus=2)), record.line('selected', {'suites': earlier.selected}),
        *map(record.line_of, [Step(0, 'build', 'success'), Step(1, 'test', start=0.0), *parts]),
        record.line('done', {'suite': 'done'})]))
    (found,) = command('status', '--format=json').json
    assert {key: found[key] for key in ('step', 'done', 'total', 'running', 'idle', 'failed', 'eta_seconds')} == {
        'step': 'test', 'done': 2, 'total': 5, 'running': ['busy', 'stuck'], 'idle': ['stuck'], 'failed': ['broken'],
        'eta_seconds': 77}


def test_the_time_left_of_a_running_suite_comes_from_its_cases_and_their_pace():
    run = samples.run({'test_a': 10}, cpus=1)._replace(
        steps=[Step(0, 'test', start=0.0)], cases=Cases(90, 15, 3000, [0], [3000], [18000.0]),
        suites=model.gather_suites([Part(0, 'test_a', start=0.0)], {}, live=True))
    found = forecast.status_of(run, 100, estimate.rough, [])
    assert (found.eta_seconds, found.eta_source) == (17990, forecast.BY_PACE)
    assert of_plans.status_data(found)['cases'] == {'done': 15, 'left': 3000}


@pytest.mark.parametrize('by_pace, source', [(18000.0, forecast.BY_PACE), (1.0, estimate.ROUGH)])
def test_the_source_of_the_time_left_is_that_of_most_of_the_work_not_of_most_suites(by_pace, source):
    run = samples.run({'test_a': 10, 'test_b': 10, 'test_c': 10}, cpus=1)._replace(
        steps=[Step(0, 'test', start=0.0)], cases=Cases(90, 15, 3000, [0], [3000], [by_pace]),
        suites=model.gather_suites([Part(0, 'test_a', start=0.0)], {}, live=True))
    assert forecast.status_of(run, 100, estimate.rough, []).eta_source == source


def test_the_time_left_of_the_compile_comes_from_its_files():
    run = samples.run({})._replace(steps=[Step(0, 'build', start=0.0)], compile=Compile(90, 3, 10, seconds_left=500))
    found = forecast.status_of(run, 100, estimate.rough, [samples.run({'a': 50})])
    assert (found.compile.done, found.compile.total, found.eta_seconds) == (3, 10, 490 + 50)


@pytest.mark.parametrize('step', ['build', 'test'])
def test_the_time_left_grows_with_the_overrun(step):
    earlier = samples.run({'test_a': 10}, build=10)
    run = earlier._replace(steps=[Step(0, step, start=0.0)],
                           suites=model.gather_suites([Part(0, 'test_a', start=0.0)], {}, live=True))
    left = [forecast.status_of(run, now, estimate.rough, [earlier]).eta_seconds for now in (70, 310, 610)]
    assert [seconds - left[0] for seconds in left] == [0, 240, 540] and left[0] >= 60
