"""One store with runs of many machines, and with runs that are not whole."""
import pytest
import samples

from eb_pytorch.planning import estimate, forecast
from eb_pytorch.records import model
from eb_pytorch.records.model import Compile, End, Step

SUITES = {f'test_{number}': 600 for number in range(4)}


def on(host, run):
    return run._replace(header=run.header._replace(host=host))


def not_whole(how):
    run = samples.run({name: {'wall_seconds': 1, 'reused_cases': 9 * (how == 'resumed')} for name in SUITES})
    return {'resumed': run,
            'stopped': run._replace(end=End('success', 1, 'stopped after configure'), steps=[], suites={},
                                    selected=None),
            'cached': samples.run(SUITES, build=2)._replace(compile=Compile(2, 100, 100, 100)),
            'failed': run._replace(end=End('failed', 2.5), steps=[Step(0, 'configure', 'failed', 0, 2.5)], suites={},
                                   selected=None)}[how]


def compared(command, *arguments):
    found = command('compare', *arguments, '--format=json').json
    return [found['old'], found['new']]


@pytest.mark.parametrize('name', ['list', 'history'])
def test_runs_are_shown_and_chosen_by_host_cpu_and_gpu(command, tmp_path, name):
    first, second = samples.stored(tmp_path, on('amd01', samples.run(SUITES, cpu_model='AMD EPYC 7763')),
                                   on('gpu07', samples.run(SUITES, cpu_model='Xeon', gpu='4 x NVIDIA A100')))
    for option, ids in (('--host=amd', [first]), ('--cpu=epyc', [first]), ('--gpu=a100', [second])):
        assert [run['id'] for run in command(name, option, '--format=json').json] == ids
    last = command(name, '--format=json').json[-1]
    assert (last['host'], last['cpu_model'], last['gpu']) == ('gpu07', 'Xeon', '4 x NVIDIA A100')
    assert all(word in command(name).out for word in ('amd01', 'EPYC', 'A100'))
    nothing = command(name, '--host=none')
    assert "with --host 'none'" in nothing.out + nothing.err


@pytest.mark.parametrize('given', [samples.NAME, f'{samples.NAME}.eb', 'PyTorch/2.9.1-foss-2024a'])
def test_an_easyconfig_stands_for_its_latest_run(command, tmp_path, monkeypatch, given):
    monkeypatch.chdir(tmp_path)
    (tmp_path / f'{samples.NAME}.eb').write_text("name = 'PyTorch'")
    ids = samples.stored(tmp_path, samples.run(SUITES), samples.run(SUITES), *(samples.run({'a': 1}, name='Other')
                                                                               for _ in range(2)))
    assert command('report', given, '--format=json').json['id'] == ids[1] and compared(command, given) == ids[:2]
    assert [command(name, given).status for name in ('failures', 'plan', 'advise', 'history')] == [0] * 4


def test_a_bare_compare_takes_the_last_comparable_pair(command, tmp_path):
    ids = samples.stored(tmp_path, samples.run(SUITES), samples.run(SUITES), samples.run(SUITES, cpu_model='Other'),
                         *map(not_whole, ('failed', 'resumed', 'stopped')), samples.run(SUITES, status='failed'),
                         samples.run(SUITES, status='interrupted'))
    assert compared(command) == [ids[1], ids[-2]] and not command('compare').err


def test_with_no_comparable_pair_it_warns_and_takes_the_last_two(command, tmp_path):
    ids = samples.stored(tmp_path, not_whole('failed'), samples.run(SUITES))
    assert compared(command) == ids and 'no two complete installs' in command('compare').err


def test_another_cpu_comes_before_the_work_that_it_explains(command, tmp_path):
    ids = samples.stored(tmp_path, samples.run(SUITES), samples.run(dict.fromkeys(SUITES, 900), cpu_model='Model B'))
    found = command('compare', *ids, '--format=json').json
    assert [cause['kind'] for cause in found['causes']] == ['cpu_model', 'work']
    assert 'Most likely cause: The CPU' in found['summary']


@pytest.mark.parametrize('how', ['stopped', 'resumed', 'cached'])
def test_a_shortcut_is_not_taken_for_a_whole_run(command, tmp_path, how):
    whole = samples.run(SUITES)
    whole = whole._replace(steps=[*whole.steps, Step(2, 'install', 'success', 2500, 3000)])
    samples.stored(tmp_path, whole)
    advised = command('advise', '--format=json').json['sizes']
    samples.stored(tmp_path, short := not_whole(how)._replace(header=samples.run({}).header))
    text = command('history').out
    assert f'success, {how}' in text and 'took 41 min 40 s to 41 min 40 s' in text
    now_advised = command('advise', '--format=json').json['sizes']
    assert [(one['build_seconds'], one['test_seconds']) for one in now_advised] == [
        (one['build_seconds'], one['test_seconds']) for one in advised]

    live = samples.run({})._replace(steps=[Step(0, 'build', model.RUNNING, 0.0)], end=End(model.RUNNING, 0.0))
    assert forecast.status_of(live, 0, estimate.rough, [short, whole]).eta_seconds == pytest.approx(5500, rel=0.01)
    assert forecast.status_of(live, 0, estimate.rough, [short]).eta_seconds is None
