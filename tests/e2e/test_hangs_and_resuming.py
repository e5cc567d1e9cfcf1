import psutil
import pytest
import rig
from rig import TWO_CPUS


def test_a_one_off_hang_a_leftover_child_and_a_busy_silence_all_pass(site):
    status = site.eb('--stop=test', suites='test_planted_hang test_planted_leftover test_planted_pass_too',
                     EB_PYTORCH_IDLE_TIMEOUT='3s', PLANTED_BURN='7', PLANTED_DEAF='1', **TWO_CPUS)
    assert status == 0, site.output
    assert {name: (s['status'], s['hangs'], s['second_attempt']) for name, s in site.suites().items()} == {
        'test_planted_hang': ('passed', 1, None), 'test_planted_leftover': ('passed', 0, None),
        'test_planted_pass_too': ('passed', 0, None)}
    assert 'test_planted_pass_too 1/1 has printed nothing for 3.0 s, but it is using the CPU' in site.output
    assert 'in test_hangs' in site.log_file.read_text()  # the stack
    assert len(site.hung_processes()) == 2 and not any(map(psutil.pid_exists, site.hung_processes()))


def test_a_suite_whose_retries_hang_too_times_out_and_the_others_go_on(site):
    status = site.eb('--stop=test', suites='test_planted_hang test_planted_pass', EB_PYTORCH_IDLE_TIMEOUT='2s',
                     PLANTED_HANGS='99', EB_PYTORCH_CPUS='1')
    assert status != 0
    assert {name: (suite['status'], suite['hangs']) for name, suite in site.suites().items()} == {
        'test_planted_hang': ('timeout', 3), 'test_planted_pass': ('passed', 0)}


@pytest.mark.quiet
def test_time_limit_then_refusal_to_resume_then_resume(site):
    suites = 'test_planted_pass test_planted_pass_too test_planted_serial test_planted_fail test_planted_hang'
    (site.folder / 'slow.py').write_text(
        "def estimate(suite, default):\n    return {'seconds': 100} if 'hang' in suite else None\n")
    status = site.eb('--ignore-test-failure', suites=suites, EB_PYTORCH_TIME_LIMIT='30s', PLANTED_HANGS='1',
                     EB_PYTORCH_ESTIMATOR=str(site.folder / 'slow.py'), **TWO_CPUS)
    assert status != 0 and '== installing' not in site.output
    assert 'The tests need about' in site.output and 'interrupted just before the end' in site.output
    first = site.command('report')
    assert first['status'] == 'interrupted' and 'hit its time limit' in site.command('advise')['notes'][-1]
    assert not rig.processes_in(site.folder)

    # The serial test of test_planted_serial had to wait for the machine, so that suite has not passed in full.
    assert sorted(name for name, suite in site.suites().items() if suite['status'] == 'passed') == [
        'test_planted_pass', 'test_planted_pass_too']
    for report in site.store.rglob('test_planted_pass_too-*.xml'):
        report.write_text('<testsuites/>')

    assert site.eb('--stop=test', '--optarch=GENERIC', suites='test_planted_pass', EB_PYTORCH_RESUME='1') == 0
    assert 'differs from the unfinished one in options (optarch), test command (testopts)' in site.output
    assert len(site.notes()['pass']) == 2

    assert site.eb(suites=suites, EB_PYTORCH_RESUME='1', **TWO_CPUS) == 0, site.output
    assert {name for name, s in site.suites().items() if s['reused_from'] == first['id']} == {'test_planted_pass'}
    assert (len(site.notes()['pass']), len(site.notes()['pass_too'])) == (2, 2)
    assert '1 test failure, 0 test errors (out of 8)' in site.output  # the reused test counts
    assert not list(site.store.rglob('*.xml'))


def test_the_time_limit_also_stops_the_stock_runner(site):
    assert site.eb('--ignore-test-failure', suites='test_planted_hang', EB_PYTORCH_TIME_LIMIT='12s',
                   EB_PYTORCH_RUNNER='stock') != 0
    assert site.command('report')['status'] == 'interrupted' and not rig.processes_in(site.folder)
