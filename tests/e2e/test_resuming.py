"""Time limits, and what a resume may reuse."""
import signal

import rig
from rig import TWO_CPUS

from eb_pytorch import paths

# The job always has a little time left, until the test ends it. So no test depends on how fast the machine is.
SQUEUE = '#!/bin/sh\nif [ -e "$PLANTED_NOTES/time-is-up" ]; then echo 0:02; else echo 0:14; fi\n'
WITH_TEE = ['bash', '-c', 'exec "$@" > >(tee job.out)', 'bash']


def run_out_of_time(site, condition, **keywords):
    rig.write_program(site.folder / 'tools/squeue', SQUEUE)
    process = site.start('--ignore-test-failure', launcher=WITH_TEE, SLURM_JOB_ID='1001', **TWO_CPUS, **keywords)
    try:
        rig.wait_for(lambda: site.hung_processes() and condition())
        (site.folder / 'notes/time-is-up').touch()
        assert process.wait(120) != 0
    finally:
        process.kill()
    # The user's own tee was spared.
    rig.wait_for(lambda: 'interrupted just before the end' in (site.folder / 'job.out').read_text(), 30)
    rig.wait_for(lambda: not rig.processes_in(site.folder), 30)
    assert '== installing' not in site.output and site.command('report')['status'] == 'interrupted'


def test_the_time_limit_and_then_a_resume(site):
    suites = 'test_planted_pass test_planted_pass_too test_planted_serial test_planted_fail test_planted_hang'
    run_out_of_time(site, lambda: site.output.count(': passed') == 2 and 'test_shared' in str(site.kept_cases()),
                    suites=suites, RACK='1')
    assert 'The tests need about' in site.output and 'hit its time limit' in site.command('advise')['notes'][-1]
    first = site.command('report')

    # The serial test of test_planted_serial had to wait for the machine, so that suite has not passed in full.
    assert sorted(name for name, suite in site.suites().items() if suite['status'] == 'passed') == [
        'test_planted_pass', 'test_planted_pass_too']
    assert 'Run the same command again with EB_PYTORCH_RESUME=1' in site.output
    for report in site.store.rglob('test_planted_pass_too-*.xml'):
        report.write_text('<testsuites/>')
    assert site.eb(f'--buildpath={site.folder}/another', suites=suites, EB_PYTORCH_RESUME='1', EB_PYTORCH_CPUS='1',
                   RACK='2', EB_PYTORCH_RESUME_IGNORES='ROW, RACK') == 0
    assert {name for name, s in site.suites().items() if s['reused_from'] == first['id']} == {'test_planted_pass'}
    assert (len(site.notes()['pass']), len(site.notes()['pass_too'])) == (1, 2)
    assert (len(site.notes()['shared']), len(site.notes()['marked'])) == (1, 1)
    assert '1 test failure, 0 test errors (out of 9)' in site.output  # the reused test counts
    assert not list(site.store.rglob('*.xml'))


def test_a_limit_that_a_hook_of_the_site_sets_holds_also_if_it_is_over_before_the_tests(site):
    (site.folder / 'hooks.py').write_text(
        "def pre_configure_hook(block):\n    block.cfg['eb_pytorch_time_limit'] = '1s'\n")
    site.plugin = (paths.EASYBLOCK, site.folder / 'hooks.py')
    assert site.eb(suites='test_planted_pass') != 0
    assert 'just before the end of EB_PYTORCH_TIME_LIMIT' in site.output and not site.notes()


def test_killed_twice_and_resumed_it_has_each_case_once(site):
    """benchmarks/side_by_side.py --kills does this with real suites, and compares them with stock's."""
    suite = 'test_planted_sleepers'
    given = {'suites': suite, 'PLANTED_CASES': '24', **TWO_CPUS,
             'EB_PYTORCH_ESTIMATOR': rig.as_if_long(site.folder, [suite])}
    for stop in (signal.SIGTERM, signal.SIGKILL):
        site.kill_in_mid_suite('--stop=test', '--ignore-locks', stop=stop, after_cases=2, **given)
        assert site.suites()[suite]['status'] == 'unfinished'
    assert site.eb('--stop=test', '--ignore-locks', EB_PYTORCH_RESUME='1', **given) == 0, site.output
    assert list(site.test_cases().values()) == [{'passed'}] * 24 and len(site.notes()) == 24
    assert site.suites()[suite]['tests'] == 24
    assert site.suites()[suite]['reused_cases'] >= 2  # of the processes that SIGTERM let exit
    assert list(site.store.rglob('*.xml'))  # --stop is no install
