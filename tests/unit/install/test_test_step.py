"""The test step around a real shell, with a few lines in the place of PyTorch's runner."""
import os
import subprocess

import installs
import pytest
import samples
from installs import Heard, request, settled

from eb_pytorch.compiling import libraries
from eb_pytorch.errors import UserError
from eb_pytorch.install import test, test_command, values
from eb_pytorch.install.time_limit import OutOfTime, TimeLimit
from eb_pytorch.planning import estimate
from eb_pytorch.records.model import CaseEnd
from eb_pytorch.resume import kept
from eb_pytorch.resume.requeue import Reached
from eb_pytorch.runner.context import Context
from eb_pytorch.runner.events import Allowed
from eb_pytorch.torch_side.eb_pytorch_choice import Choice


@pytest.fixture
def folder(tmp_path):
    (found := tmp_path / "a build's $folder").mkdir()
    return found


def run(folder, runtest, acl=False, python='python', gives_verdict=True, **settings):
    asked = request(folder, commands={**installs.COMMANDS, 'runtest': runtest}, python=python)
    heard = Heard(settings.get('STORE'))
    decided = settled(asked, **settings)._replace(fast=values.FastLibrary(libraries.ACL if acl else None))

    def run_command(changes):
        commands = {**asked.commands, **changes.parameters}
        ended = subprocess.run(['bash', '-c', commands['pretestopts'] + commands['runtest']], text=True,
                               cwd=folder.parent, env={**os.environ, **changes.variables}, stdout=subprocess.PIPE)
        return ended.stdout, ended.returncode

    limit = TimeLimit(decided.decisions.settings, {}, Reached(), int, heard.out)
    out = heard.out
    context = Context(decided.decisions, limit.deadline, estimate.rough, None, out.recorder, {}, out.say, out.warn,
                      out.guard, len, Allowed(0), gives_verdict=gives_verdict)
    return test.run(asked, decided, limit, context, Choice({}, []), run_command, out), heard


@pytest.mark.parametrize('runtest, has_a_shim', [
    (installs.RUNTEST, True), ('python3 -u test/run_test.py', True), ('pytest test', False), (True, False),
    ('python run_test.py -i a && python run_test.py -i b', False), ('python -m run_test', False)])
def test_which_commands_can_get_the_shim(runtest, has_a_shim):
    assert (test_command.why_no_shim(runtest) is None) is has_a_shim


def test_the_shim_goes_between_python_and_the_runner(folder):
    changed = test_command.changes(request(), test_command.Files(folder), with_shim=True).parameters['runtest']
    assert '%(python)s "$EBPYTORCH_RUN_FOLDER/eb_pytorch_shim.py" run_test.py --continue' in changed


def test_eb_gets_the_output_and_the_exit_status_and_we_get_a_copy(folder):
    tested, heard = run(folder, 'echo out; echo error >&2; exit 3')
    assert tested.returned == ('out\nerror\n', 3)
    assert [line.partition(' (')[0] for line in heard.warned] == ['torch: torch cannot import']
    assert next(folder.glob('*/tests-*/output.log')).read_text() == 'out\nerror\n'


def test_without_a_gpu_the_runner_does_not_wait_for_the_check_of_torch_whose_answer_still_comes(folder):
    (python := folder / 'python').write_text(
        '#!/bin/sh\ntimeout 60 sh -c "until [ -e ran ]; do sleep 0.1; done" && sleep 1 && echo "FIRST-USE: import"\n')
    python.chmod(0o755)
    tested, heard = run(folder, 'touch ran; exit 3', python=str(python))
    assert tested.returned == ('', 3) and 'torch cannot import' in heard.warned[0]


def test_where_our_files_cannot_be_written_the_command_runs_as_it_is(folder):
    tested, heard = run(folder / 'missing', 'echo out')
    assert tested.returned == ('out\n', 0) and 'own loop runs them' in heard.warned[0]


def test_no_suite_runs_without_the_proof_of_acl(folder):
    (python := folder / 'python').write_text('#!/bin/sh\necho Illegal instruction; exit 1\n')
    python.chmod(0o755)
    with pytest.raises(UserError, match='the torch under test ended without an answer: Illegal instruction'):
        run(folder, 'touch ran', acl=True, python=str(python), CHECK='off')
    assert not (folder.parent / 'ran').exists()


def test_a_job_that_only_helps_ends_where_pytorchs_own_loop_would_run_every_suite(folder):
    tested, heard = run(folder, 'sleep 600', gives_verdict=False, CHECK='off')
    assert tested.returned[1] != 0 and 'leaves the remaining suites to the last job' in heard.said[-1]


def test_a_runner_that_is_killed_leaves_the_step_incomplete(folder):
    tested, _ = run(folder, 'kill -9 $$')
    assert tested.shortfall == 'the test runner died'


def test_at_the_time_limit_the_command_is_ended_and_the_way_on_is_told(folder):
    with pytest.raises(OutOfTime, match='just before the end of EB_PYTORCH_TIME_LIMIT. .* own test loop cannot resume'):
        run(folder, 'sleep 600', TIME_LIMIT='1s')


@pytest.mark.parametrize('shortfall, of_stock, parts', [
    (None, None, []), (None, '11 failures', ['11 failures']),
    ('the test runner died', None, ['incomplete: the test runner died', 'EB_PYTORCH_RESUME=1']),
    ('the test runner died', '11 failures', ['the test runner died', '11 failures'])])
def test_the_verdict_is_never_milder_than_stocks(shortfall, of_stock, parts):
    failure = test.verdict(settled(), values.Tested(shortfall=shortfall), of_stock)
    assert all(part in failure for part in parts) and bool(failure) == bool(parts)


@pytest.mark.parametrize('setting, is_disabled', [('auto', True), ('off', False)])
def test_what_the_tests_compile_is_not_cached_unless_ccache_is_left_to_stock(setting, is_disabled):
    variables = test.compile_variables(settled(CCACHE=setting), 3, {})
    assert variables['MAX_JOBS'] == '3' and ('CCACHE_DISABLE' in variables) is is_disabled


@pytest.mark.parametrize('later_runs, is_withdrawn', [([], True), ([{'runner': 'stock'}], True), ([{}], False)])
def test_a_killed_run_of_one_case_still_takes_back_the_pass_that_it_has_contradicted(folder, later_runs, is_withdrawn):
    """A later run that keeps its results has done so already, and may have seen the case pass since."""
    results = kept.KeptResults(folder / 'store', samples.NAME, kept.Identity({}, {}, str), 'run', '')
    results.add_cases('test_a', [CaseEnd('T::it', 'passed')])
    killed = samples.run({'test_a': 1}, status='interrupted', chosen_cases=['test_a::T.it'])
    samples.stored(folder, samples.with_failures(killed, {'test_a': ['T.it']}),
                   *(samples.run({'test_b': 1}, **facts) for facts in later_runs))
    run(folder, 'true', STORE=folder / 'store', CHECK='off')
    assert ('T::it' not in results.cases('test_a').done) == is_withdrawn
