"""What `eb-pytorch test` decides before it starts eb or a job."""
import pytest
import rig
import samples

from eb_pytorch.cli import testing, through_eb
from eb_pytorch.errors import UserError
from eb_pytorch.exchange import Answer
from eb_pytorch.machine import sbatch
from eb_pytorch.records.model import Finding, SuiteFindings


@pytest.mark.parametrize('options, complaint', [
    *((['--jobs=2', option], '--jobs does not go with') for option in ('--failed', '--build', '--case=a::T.test_b')),
    (['--suites', 'test_nn', 'cpp/basic'], 'cannot run on a module: cpp/basic')])
def test_what_is_refused_before_eb_is_asked(command, monkeypatch, options, complaint):
    monkeypatch.setenv('PATH', '')
    refused = command('test', rig.EASYCONFIG, *options)
    assert refused.status == 2 and complaint in refused.err


@pytest.mark.parametrize('changes, status, said', [
    ({}, 0, 'No test failed'), ({'selected': {'a': False, 'b': False}}, 2, 'has not passed either'),
    ({'findings': {'': SuiteFindings('', [Finding('T.test_it', 'failed')], True)}}, 2, 'does not tell the suite')])
def test_failed_has_nothing_to_run_only_after_a_run_that_passed(command, monkeypatch, tmp_path, changes, status, said):
    answer = Answer(samples.NAME, False, (), str(tmp_path / 'store'), None, is_installed=True)
    monkeypatch.setattr(through_eb, 'ask', lambda *_: (answer, True))
    samples.stored(tmp_path, samples.run({'a': 5})._replace(**changes))
    ended = command('test', rig.EASYCONFIG, '--failed')
    assert ended.status == status and said in ended.out + ended.err


def test_failed_takes_each_suite_from_its_last_run(command, monkeypatch, tmp_path):
    answer, orders = Answer(samples.NAME, False, (), str(tmp_path / 'store'), None, is_installed=True), []
    monkeypatch.setattr(through_eb, 'ask', lambda *_: (answer, True))
    monkeypatch.setattr(testing, '_run_eb', lambda order, *_: orders.append(order))
    older, install = (samples.with_failures(samples.run({'a': 5, 'b': 5, 'c': 5}), failed)
                      for failed in ({'c': ['T.test_c']}, {'a': ['T.test_a'], 'b': ['T.test_b']}))
    of_b = samples.run({'b': 5})
    of_b = of_b._replace(header=of_b.header._replace(kind='test'),
                         facts=of_b.facts._replace(has_chosen_tests=True))
    samples.stored(tmp_path, *(run._replace(header=run.header._replace(id=f'run{number}', started=number))
                               for number, run in enumerate([older, install, of_b], 1)))
    command('test', rig.EASYCONFIG, '--failed')
    assert [order.cases for order in orders] == [['a::T.test_a']]


@pytest.mark.parametrize('options, environ, gres', [
    ('-p gpu', {}, 'gpu:1'), ('--constraint=gpu --mem-per-gpu=4G --gpu-bind=none', {}, 'gpu:1'),
    ('--gres=tmp:10G', {}, 'tmp:10G,gpu:1'), ('', {'SBATCH_GRES': 'tmp:1G'}, 'tmp:1G,gpu:1'),
    *((options, {}, None) for options in ('-G 4', '-G4', '--gpus=a100:2', '--gpus-per-node 4', '--gres gpu',
                                          '--gres=tmp:1G,gpu:a100:2', '--tres-per-task=gres/gpu:1', '--gres=none')),
    ('', {'SBATCH_GPUS_PER_NODE': '1'}, None), ('', {'SBATCH_GRES': 'gpu:2'}, None)])
def test_a_gpu_is_asked_for_unless_one_is_already(options, environ, gres):
    assert sbatch.with_what_is_needed(options.split(), environ, needs_a_gpu=True) == [
        *options.split(), '--export=ALL', *([f'--gres={gres}'] if gres else [])]


def test_the_jobs_get_the_whole_environment():
    assert sbatch.with_what_is_needed(['--export=A=1'], {}, needs_a_gpu=False)[-1] == '--export=ALL,A=1'
    with pytest.raises(UserError, match='Remove --export=NONE'):
        sbatch.with_what_is_needed(['--export=NONE'], {}, needs_a_gpu=False)
