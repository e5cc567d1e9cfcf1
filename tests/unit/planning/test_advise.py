import os

import samples

from eb_pytorch.machine import host
from eb_pytorch.records import record
from eb_pytorch.records.model import Header, Part, Step
from eb_pytorch.units import GIB

SUITES = {f'test_{number}': 50 for number in range(64)}


def advice(command, *arguments):
    return command('advise', '--format=json', *arguments).json


def test_without_runs_the_advice_says_that_it_is_rough(command):
    assert all('built-in rough' in source for source in advice(command)['sources'].values())


def test_advice_stops_where_more_cpus_buy_little(command, tmp_path):
    samples.stored(tmp_path, samples.run({**SUITES, 'distributed/rpc/test_long': 1000}, lanes=4))
    found = advice(command)
    assert found['cpus'] == 4 and found['sources']['suites'] == '65 measured here'
    assert found['sbatch'] == 'sbatch --nodes=1 --ntasks=1 --cpus-per-task=4 --mem=7G --time=0-00:30:00'
    assert '--job-cores=4 --job-max-walltime=1 --max-parallel=4' in found['eb_job']


def test_max_jobs_fits_the_measured_compiler(command, tmp_path):
    run = samples.run(SUITES, lanes=4, build=9000)
    samples.stored(tmp_path, run._replace(steps=[run.steps[0]._replace(compiler_memory_bytes=5 * GIB), run.steps[1]]))
    assert advice(command, '--cpus=16', '--memory=32G')['max_jobs'] == 4


def test_after_an_oom_kill(command, tmp_path):
    samples.stored(tmp_path, samples.run(SUITES, status='failed', sample={'oom_kills': 1}))
    found = advice(command)
    assert found['memory_bytes'] >= 48 * GIB and 'ran out of memory' in found['notes'][0]


def test_after_a_time_out(command, tmp_path):
    samples.stored(tmp_path, samples.run(SUITES, status='interrupted', deadline=3300))
    assert 'EB_PYTORCH_RESUME=1' in advice(command)['notes'][-1]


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
        'eta_seconds': 100}
