import os
import signal
import time

import psutil
import pytest
import rig
from rig import TWO_CPUS

# On a crowded machine, a process that is only starting can look idle for seconds.
with_short_idle_periods = pytest.mark.quiet


@with_short_idle_periods
def test_a_one_off_hang_a_leftover_child_and_a_busy_silence_all_pass(site):
    status = site.eb('--stop=test', suites='test_planted_hang test_planted_leftover test_planted_pass_too',
                     EB_PYTORCH_IDLE_TIMEOUT='4s', PLANTED_BURN='9', PLANTED_DEAF='1', **TWO_CPUS)
    assert status == 0, site.output
    assert {name: (s['status'], s['hangs'], s['second_attempt']) for name, s in site.suites().items()} == {
        'test_planted_hang': ('passed', 1, None), 'test_planted_leftover': ('passed', 0, None),
        'test_planted_pass_too': ('passed', 0, None)}
    assert 'test_planted_pass_too 1/1 has printed nothing for 4.0 s, but it is using the CPU' in site.output
    assert 'in test_hangs' in site.log_file.read_text()  # the stack
    assert len(site.hung_processes()) == 2 and not any(map(psutil.pid_exists, site.hung_processes()))


@with_short_idle_periods
def test_a_case_that_always_hangs_gets_short_retries_and_the_rest_of_its_file_runs(site):
    status = site.eb('--stop=test', suites='test_planted_hang', EB_PYTORCH_IDLE_TIMEOUT='3s', PLANTED_HANGS='99',
                     EB_PYTORCH_CPUS='1')
    assert status != 0 and 'has been idle for 1.0 s in TestPlanted::test_hangs' in site.output
    assert len(site.notes()['after the hang']) == 1
    (hung,) = site.command('failures')
    assert (hung['case'], hung['status']) == ('TestPlanted.test_hangs', 'hung') and 'in hang' in hung['message']
    assert {name: (suite['status'], suite['hangs']) for name, suite in site.suites().items()} == {
        'test_planted_hang': ('timeout', len(site.hung_processes()))}


def test_a_suite_that_waits_gives_the_only_cpu_to_the_next(site):
    process = site.start('--stop=test', suites='test_planted_patient test_planted_pass', EB_PYTORCH_CPUS='1',
                         EB_PYTORCH_IDLE_TIMEOUT='45s',
                         EB_PYTORCH_ESTIMATOR=rig.as_if_long(site.folder, ['test_planted_patient']))
    try:
        rig.wait_for(lambda: 'test_planted_pass: passed' in site.output)
        (site.folder / 'notes/go').touch()
        assert process.wait(120) == 0, site.output
    finally:
        process.kill()
    assert site.suites()['test_planted_patient']['hangs'] == 0
    assert site.notes()['patient'][0]['start'] < site.notes()['pass'][0]['start']


def test_sigstop_to_the_group_of_eb_suspends_the_suites_and_is_no_hang(site):
    process = site.start('--stop=test', suites='test_planted_patient', launcher=['setsid'],
                         EB_PYTORCH_IDLE_TIMEOUT='9s')
    try:
        (suite,) = rig.wait_for(lambda: [child for child in psutil.Process(process.pid).children(recursive=True)
                                         if 'test_planted_patient.py' in rig.command_of(child)])
        os.killpg(process.pid, signal.SIGSTOP)
        rig.wait_for(lambda: suite.status() == psutil.STATUS_STOPPED, 10)
        time.sleep(10)
        os.killpg(process.pid, signal.SIGCONT)
        (site.folder / 'notes/go').touch()
        assert process.wait(120) == 0, site.output
    finally:
        process.kill()
    assert site.suites()['test_planted_patient']['hangs'] == 0
