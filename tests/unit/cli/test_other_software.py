"""The runs of software that depends on PyTorch, beside those of PyTorch."""
import pytest
import samples

from eb_pytorch.records import store
from eb_pytorch.records.model import DOWNSTREAM


def of_torchvision(folder, seconds=60, lanes=4):
    run = samples.run({}, name='torchvision-1', build=16 * seconds / lanes + 100)
    files = {f'{number}.cpp': {'wall_seconds': seconds, 'peak_memory_bytes': 2**30} for number in range(16)}
    return samples.with_files(folder, run._replace(header=run.header._replace(kind=DOWNSTREAM)), files, lanes)


@pytest.fixture
def ids(tmp_path):
    return samples.stored(tmp_path, samples.run({'test_a': 10}), samples.run({'test_a': 20}), of_torchvision(tmp_path),
                          of_torchvision(tmp_path, 120))


def test_they_are_not_the_default_run(command, ids):
    assert command('report', '--format=json').json['id'] == ids[1] == command('compare', '--format=json').json['new']
    assert [run['id'] for run in command('history', '--format=json').json] == ids[:2]
    assert samples.NAME in command('advise').out


def test_they_are_shown_where_they_are_named(command, ids):
    assert [line.split()[-1] for line in command('list').out.splitlines()[-2:]] == ['downstream'] * 2
    assert '16 were compiled' in (report := command('report', 'torchvision-1.eb').out) and 'No test' not in report
    assert command('compare', 'torchvision-1.eb', '--format=json').json['delta_seconds'] == 240
    assert [run['id'] for run in command('history', 'torchvision-1', '--format=json').json] == ids[2:]
    assert 'advise' in command('plan', 'torchvision-1').err


def test_they_feed_only_their_own_estimates(ids, tmp_path):
    runs = store.Store(tmp_path / 'store', print)
    assert runs.recent(samples.NAME, 8, store.has_compiled) == []
    assert [run.header.id for run in runs.recent('torchvision-1', 8, bool, DOWNSTREAM)] == ids[:1:-1]


def test_a_store_with_nothing_else_says_how_to_see_them(command, tmp_path):
    samples.stored(tmp_path, of_torchvision(tmp_path))
    assert "'eb-pytorch report torchvision-1'" in command('report').err


@pytest.mark.parametrize('lanes, cpus, seconds', [(4, 16, 160), (1, 2, 1060)])
def test_more_cpus_are_advised_only_for_a_compile_that_can_use_them(command, tmp_path, lanes, cpus, seconds):
    samples.stored(tmp_path, of_torchvision(tmp_path, lanes=lanes))
    advice = command('advise', 'torchvision-1', '--cpus=64', '--format=json').json
    assert (advice['cpus'], advice['sizes'][-1]['total_seconds']) == (cpus, seconds)
