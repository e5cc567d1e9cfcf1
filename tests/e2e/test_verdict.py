"""Our runner against stock's: the same test cases, the same outcomes, the same verdict."""
import ast
import re
import subprocess
from pathlib import Path

import pytest
import rig
from rig import PLUGIN, TWO_CPUS

from eb_pytorch.records.store import Store
from eb_pytorch.torchtests import rules

SUITES = {'test_planted_fail': 'failed', 'test_planted_killed': 'killed', 'test_planted_import': 'failed',
          'test_planted_serial': 'passed', 'test_planted_many': 'passed', 'distributed/test_fake_pg': 'passed'}


def verdict(site):
    return re.findall(r'(?m)^== (?:COMPLETED|FAILED).*|^Missing \(.*|^\t\S+ \(\d+ failed.*|^\d+ test failure.*',
                      re.sub(r' \(took .*', '', site.output))


def go_on_after(site, process, text):
    """Lets a waiting suite go on once eb has printed `text`. Returns eb's exit status."""
    try:
        rig.wait_for(lambda: text in site.output)
        (site.folder / 'notes/go').touch()
        return process.wait(120)
    finally:
        process.kill()


@pytest.mark.parametrize('version', [
    '2.9.1', *(pytest.param(version, marks=pytest.mark.slow) for version in rig.RUNNER_PATCHES)])
def test_same_cases_outcomes_and_verdict(world, tmp_path, version):
    world = world if version == '2.8.0' else rig.make_world(tmp_path / 'world', version)
    stock, ours = rig.Site(world, tmp_path / 'stock', None), rig.Site(world, tmp_path / 'ours', PLUGIN)
    env = {**TWO_CPUS, 'EB_PYTORCH_ESTIMATOR': rig.as_if_long(tmp_path, ['test_planted_many']), 'PLANTED_PAUSE': '1'}
    processes = [site.start('--stop=test', suites=' '.join(SUITES), **env) for site in (stock, ours)]
    statuses = [process.wait(600) for process in processes]

    assert statuses[0] == statuses[1] != 0 and verdict(ours) == verdict(stock) != [], ours.output
    assert ours.test_cases() == stock.test_cases() and len(ours.test_cases()) > 25
    assert {name: suite['status'] for name, suite in ours.suites().items()} == SUITES
    assert {name: suite['status'] for name, suite in stock.suites(stock.log_file).items()} == SUITES
    assert ours.suites()['test_planted_many']['shards'] > 1
    assert [len(notes) for notes in ours.notes().values()] == [1] * 22 and 'the stock way' not in ours.output
    assert ours.output.index('test_planted_killed 1/1 crashed') < ours.output.index('test_planted_killed: killed')

    # Only a file that has such tests, or that never got to show, gets a process for its serial tests.
    assert sorted(re.findall(r"'(\S+)\.py', '-m', 'serial'", ours.log_file.read_text())) == [
        'test_planted_import', 'test_planted_serial']
    parts = Store(ours.store, pytest.fail).latest().parts_run()
    (marked,) = (part for part in parts if (part.suite, part.tests) == ('test_planted_serial', 'serial'))
    assert [part for part in parts if part.start < marked.start + marked.wall_seconds - 0.01
            and marked.start < part.start + part.wall_seconds - 0.01] == [marked]


def test_only_a_suite_that_stock_runs_alone_gets_a_second_attempt(site):
    suites = 'test_planted_distributed_port test_planted_fail'
    assert site.eb('--stop=test', suites=suites, **TWO_CPUS) == 0, site.output
    assert 'when they were run again, alone: test_planted_distributed_port' in site.output
    assert {name: (suite['status'], bool(suite['second_attempt'])) for name, suite in site.suites().items()} == {
        'test_planted_distributed_port': ('passed', True), 'test_planted_fail': ('failed', False)}
    assert [outcomes for case, outcomes in site.test_cases().items() if 'port' in case[0]] == [{'passed'}]
    assert 'test_planted_distributed_port 1/1 failed!' not in site.log_file.read_text()


def test_a_suite_that_outgrows_the_memory_is_stopped_and_run_alone(site):
    process = site.start('--stop=test', suites='test_planted_greedy test_planted_patient', PLANTED_GREED='3200',
                         EB_PYTORCH_MEMORY='4G', **TWO_CPUS)
    assert go_on_after(site, process, 'test_planted_greedy 1/1 will run again') == 0, site.output
    suites = site.suites()
    assert 'memory ran short' in suites['test_planted_greedy']['second_attempt']
    assert [suite['status'] for suite in suites.values()] == ['passed'] * 2
    assert len(site.notes()['patient']) == 1


@pytest.mark.parametrize('runner', ['parallel', 'stock'])
def test_a_runner_that_dies_after_a_tolerated_failure_fails_the_install(site, runner):
    process = site.start('--stop=test', suites='test_planted_fail test_planted_runner_killer', EB_PYTORCH_RUNNER=runner,
                         **TWO_CPUS)
    assert go_on_after(site, process, 'test_planted_fail: failed') != 0
    assert 'runner died, and 1 selected suite did not run to the end (test_planted_runner_killer)' in site.output
    assert site.command('report')['status'] == 'failed'
    (failed,) = (one for one in site.command('failures') if one['suite'] == 'test_planted_fail')
    assert failed['case'] == 'TestPlanted.test_b_fails' and 'Retrying single test' in Path(failed['log']).read_text()
    rig.wait_for(lambda: not rig.processes_in(site.folder), 30)


def test_a_runner_without_our_interface_runs_the_stock_way_as_does_a_replay_from_cmd_sh(site):
    rename = "sed -i 's/must_serial(/runs_alone(/; s/=must_serial/=runs_alone/' test/run_test.py && "
    assert site.eb('--stop=test', '--disable-cleanup-tmpdir', f'--try-amend=pretestopts={rename}',
                   suites='test_planted_serial') == 0, site.output
    assert re.search(r'own loop runs the tests, .*: run_test.py has no must_serial', site.output)
    assert site.command('report')['facts']['runner'] == 'stock'
    assert [(suite['status'], suite['tests']) for suite in site.suites().values()] == [('passed', 2)]

    (script,) = (file for file in site.folder.glob('tmp/eb-*/run-shell-cmd-output/*/cmd.sh')
                 if 'run_test.py' in file.read_text())
    (command,) = re.findall(r'Running shell command in .*:\n\t(.*run_test\.py.*)', site.log_file.read_text())
    replayed = subprocess.run([script, '-c', command], env=site.env, capture_output=True, text=True)
    assert replayed.returncode == 0 and 'Traceback' not in replayed.stdout and len(site.notes()['marked']) == 2


def test_a_torch_for_rocm_is_known_by_what_it_says_and_keeps_its_own_pool(site):
    """No dependency names ROCm, and this torch only says that it is built for it."""
    claim = 'sed -i "s/^import torch$/import torch; torch.version.hip = \'6.2\'/" test/run_test.py && '
    assert site.eb('--stop=test', f'--try-amend=pretestopts={claim}', suites='test_planted_pass') == 0, site.output
    facts = site.command('report')['facts']
    assert (facts['gpu_build'], facts['runner']) == (True, 'stock') and 'built for ROCm' in site.output


def test_a_plan_without_a_runner_assumes_the_handlers_of_the_real_one():
    tree = ast.parse((rig.torch('2.8.0').tree / 'test/run_test.py').read_text())
    (handlers,) = (node.value for node in tree.body if ast.unparse(node).startswith('CUSTOM_HANDLERS ='))
    by_suite = {key.value: value.id for key, value in zip(handlers.keys, handlers.values)}
    assert by_suite.keys() == rules.WITH_A_HANDLER
    assert {suite for suite, name in by_suite.items() if name == 'run_test_with_subprocess'} == rules.WITH_SUBPROCESS
