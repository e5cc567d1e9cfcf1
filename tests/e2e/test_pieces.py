"""A first install with failures: a suite of unknown length is split while it runs, and a failure costs one case."""
import re

import rig

EIGHT_CPUS = {'EASYBUILD_PARALLEL': '8', 'EB_PYTORCH_CPUS': '8', 'EB_PYTORCH_MEMORY': '64G'}
SLEEPERS = 'test_planted_sleepers'


def times_run(site):
    return {int(name.split()[1]): len(notes) for name, notes in site.notes().items()}


def test_an_unknown_suite_is_split_and_a_tolerated_failure_costs_no_other_case(site):
    process = site.start('--stop=test', suites=SLEEPERS, PLANTED_FAILS='1', **EIGHT_CPUS)
    try:
        rig.wait_for(lambda: len(site.notes()) > 30)
        (status,) = site.command('status')
        assert process.wait(300) == 0, site.output
    finally:
        process.kill()
    assert sum(status['cases'].values()) == 240 and 'pace' in status['eta_source']
    assert [number for number in range(240) if times_run(site)[number] != 1] == [235]
    suite = site.suites()[SLEEPERS]
    assert suite['shards'] >= 8 and (suite['tests'], suite['failed_tests']) == (240, 1)
    assert '1 test failure, 0 test errors (out of 240)' in site.output
    (failure,) = site.command('failures')
    assert failure['case'] == 'TestPlanted.test_235' and 'without a run of its whole file' in failure['note']


def test_with_no_failure_allowed_a_case_that_needs_an_earlier_one_passes_and_its_file_stays_whole(site):
    site.allow_no_failure()
    assert site.eb('--stop=test', suites=SLEEPERS, PLANTED_CASES='36', PLANTED_NEEDS_THE_FIRST='1',
                   **EIGHT_CPUS) == 0, site.output
    assert f'passed only when they were run again, whole and in order: {SLEEPERS}' in site.output
    assert list(site.test_cases().values()) == [{'passed'}] * 36
    assert [job['shards'] for job in site.command('plan', site.command('report')['id'])['jobs']] == [1]


def test_a_suite_with_subprocess_is_split_and_starts_one_process_for_each_case(site):
    copy = f'--try-amend=pretestopts=cp test/{SLEEPERS}.py test/test_cuda_trace.py && '
    assert site.eb('--stop=test', copy, suites='test_cuda_trace', PLANTED_CASES='8', PLANTED_ON_TORCH='1',
                   EB_PYTORCH_ESTIMATOR=rig.as_if_long(site.folder, ['test_cuda_trace']), **rig.TWO_CPUS) == 0
    assert times_run(site) == dict.fromkeys(range(8), 1) and site.suites()['test_cuda_trace']['shards'] > 1
    assert list(site.test_cases().values()) == [{'passed'}] * 8
    assert len(list(site.folder.glob('prefix/build/**/test-reports/**/*.xml'))) == 8


def test_a_suite_that_aborts_at_every_exit_is_given_up(site):
    assert site.eb('--stop=test', suites='test_planted_endless', EB_PYTORCH_CPUS='1') != 0
    assert re.search('test_planted_endless 1/1 is abandoned: .* outside any test case', site.output), site.output
    assert [one['status'] for one in site.command('failures') if one['case'] is None] == ['crashed']
