import pytest
from installs import NODE, Heard, request, settled

import eb_pytorch
from eb_pytorch.install import earlier, record
from eb_pytorch.planning import estimate
from eb_pytorch.records.model import Part, Step


def test_the_record_describes_the_build_without_its_secrets(tmp_path):
    heard = Heard()
    decided = settled(request(custom_opts=['A=1 MAX_JOBS=4', 'HF_TOKEN=x'], options={'optarch': 'GENERIC'}),
                      STORE=tmp_path)
    record.begin(decided.decisions.settings.store, decided.request.name, heard.out)
    record.describe(decided, NODE, {'OMP_NUM_THREADS': '2', 'PASSWORD': 'x', 'SLURM_JOB_ID': '7'}, heard.out)
    run = heard.record()
    assert heard.said == [f'eb-pytorch records this run as {run.header.id} in {tmp_path}']
    assert run.facts.options == {'A': '1', 'HF_TOKEN': '(hidden)', 'optarch': 'GENERIC'}
    assert (run.facts.environment, run.facts.job_id, run.facts.max_jobs, run.facts.plugin) == (
        {'OMP_NUM_THREADS': '2'}, '7', 16, eb_pytorch.__version__)


def test_the_command_that_repeats_a_run_can_be_pasted_and_has_no_secret():
    facts = record.terms_of_the_verdict(request(
        arguments=['my PyTorch.eb', '--try-amend=custom_opts=HF_TOKEN=x'], max_failed_tests='10',
        easyconfig_file='/home/my PyTorch.eb', easyconfig_text='excluded_tests = {}\n'))
    assert facts.command == "eb 'my PyTorch.eb' '--try-amend=(hidden)'"
    assert (facts.easyconfig, facts.max_failed_tests, facts.has_excluded_tests) == ('my PyTorch.eb', 10, True)


def test_why_a_run_ended():
    assert [record.reason_for(error) for error in (SystemExit(15), OSError('full'))] == [
        'eb was stopped by a signal', 'full']


def finished(folder, status, suite_status):
    heard = Heard(folder)
    heard.out.recorder.add(Step(0, 'test', start=0, status=status, wall_seconds=90))
    heard.out.recorder.add(Part(0, 'test_a', status=suite_status, start=0, wall_seconds=77))
    heard.out.recorder.suite_done('test_a', None)
    return heard.record(status)


@pytest.mark.parametrize('status, suite_status, opening', [
    ('success', 'passed', None), ('success', 'failed', 'some tests failed'), ('failed', 'failed', 'test_a')])
def test_the_terminal_hears_of_failures_at_the_end(tmp_path, status, suite_status, opening):
    heard = Heard()
    section = record.sum_up(finished(tmp_path, status, suite_status), heard.out)
    assert [opening in line for line in heard.said] == [True] * bool(opening) and 'easybuild-pytorch' in section


def test_a_first_install_has_rough_estimates_and_the_next_has_its_times(tmp_path):
    def estimated():
        heard = Heard(tmp_path)
        found = earlier.read(settled(STORE=tmp_path), record.machine_facts(settled()), {}, heard.out)
        heard.record('failed')
        return found.estimates('test_a').seconds, found.install_seconds is not None

    assert estimated() == (estimate.rough('test_a').seconds, False)
    finished(tmp_path, 'success', 'passed')
    assert estimated() == (77, True)
