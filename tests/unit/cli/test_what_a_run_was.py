"""A run that did less than a whole install is marked, and nothing takes it for one."""

import pytest
import samples

from eb_pytorch.records import attachments, record
from eb_pytorch.records.model import End, Finding, Step
from eb_pytorch.units import GIB

SUITES = dict.fromkeys('abcdef', 15)
ON_A_GPU = {'gpu_build': True, 'gpus': 1, 'gpu_memory_bytes': 80 * GIB}


def chosen():
    return samples.run({'a': 5}, has_chosen_tests=True)


def untested(**facts):
    return samples.run({}, **facts)._replace(steps=[Step(0, 'build', 'success', 0.0, 100.0)], selected=None)


def stopped():
    return samples.run(SUITES)._replace(end=End('success', 190.0, 'stopped after test'))


def shown(command, *arguments):
    return command(*arguments, '--format=json').json


@pytest.mark.parametrize('make, tests, on_gpu, mark', [
    (lambda: samples.run(SUITES), 'all', None, ''), (chosen, 'some', None, 'some suites'),
    (untested, 'none', None, 'no tests'), (stopped, 'all', None, 'stopped after test'),
    (lambda: samples.run(SUITES, failures_ignored=True), 'ignored', None, 'failures ignored'),
    (lambda: samples.run(SUITES, **ON_A_GPU, gpu_works=True), 'all', True, ''),
    (lambda: samples.run(SUITES, **ON_A_GPU, gpu_works=False), 'all', False, 'not tested on a GPU'),
    (lambda: untested(**ON_A_GPU), 'none', False, 'no tests, not tested on a GPU')])
def test_list_and_report_say_what_it_was(command, tmp_path, make, tests, on_gpu, mark):
    run = make()
    samples.stored(tmp_path, run._replace(header=run.header._replace(user='ada')))
    for found in (*shown(command, 'list'), shown(command, 'report')):
        assert [found[key] for key in ('status', 'kind', 'tests', 'tested_on_gpu', 'user')] == [
            'success', 'install', tests, on_gpu, 'ada']
    assert command('list').out.splitlines()[-1].partition('ada')[2].strip() == mark
    assert ('not tested on a GPU' in command('report').out) == (on_gpu is False)


@pytest.mark.parametrize('make', [chosen, untested, stopped])
def test_it_is_not_the_default_of_compare_or_plan_nor_whole_in_history(command, tmp_path, make):
    ids = samples.stored(tmp_path, samples.run(SUITES), samples.run(dict.fromkeys('uvwxyz', 15)), make(), make())
    assert [shown(command, 'compare')[which] for which in ('old', 'new')] == ids[:2]
    assert {job['suite'] for job in shown(command, 'plan')['jobs']} == set('uvwxyz')
    assert [bool(run['shortcuts']) for run in shown(command, 'history')] == [False, False, True, True]


def test_one_whole_install_is_not_compared_with_a_partial_one(command, tmp_path):
    samples.stored(tmp_path, samples.run(SUITES), chosen())
    assert command('compare').status == 2


def test_after_a_few_suites_the_advice_and_the_plan_are_for_the_whole_install(command, tmp_path):
    (run_id,) = samples.stored(tmp_path, chosen())
    advice = shown(command, 'advise', run_id)
    assert advice['time_limit_seconds'] > 3600 and 'of a typical release' in advice['notes'][0]
    assert '1 measured here' in advice['sources']['suites']
    assert len(shown(command, 'plan')['jobs']) > 600 and len(shown(command, 'plan', run_id)['jobs']) == 1


def test_a_cpu_build_measures_nothing_of_one_for_gpus(command, tmp_path):
    samples.stored(tmp_path, samples.run(SUITES))
    assert 'measured here' in str(shown(command, 'advise')['sources'])
    assert 'measured' not in str(shown(command, 'advise', '--gpus=1x80G')['sources'])


def with_a_failed_assertion():
    message = ('AssertionError: Scalars are not equal!\n\nExpected 7 but got 6.\nAbsolute difference: 1\n\n'
               'To execute this test, run the following from the base repo dir:\n    python test/a.py')
    return samples.with_failures(samples.run(SUITES, status='failed', max_failed_tests=0),
                                 {'a': [Finding('T.test_it', 'failed', message)]})


def test_failures_shows_how_far_off_an_assertion_was(command, tmp_path):
    samples.stored(tmp_path, with_a_failed_assertion())
    result = command('failures')
    assert 'Expected 7 but got 6.' in result.out and 'base repo' not in result.out and not result.err


@pytest.mark.parametrize('damage, said', [(lambda text: text.replace(b'"case"', b'\0'), '1 line cannot be read'),
                                          (lambda text: b'', 'those of a are gone')])
def test_failures_says_when_its_findings_are_damaged(command, tmp_path, damage, said):
    (run_id,) = samples.stored(tmp_path, with_a_failed_assertion())
    file = tmp_path / f'store/{run_id}.d' / attachments.FINDINGS
    file.write_bytes(damage(file.read_bytes()))
    assert said in command('failures').err


def test_the_name_of_the_output_gives_its_format_and_on_the_page_failures_come_first(command, tmp_path):
    samples.stored(tmp_path, with_a_failed_assertion())
    assert [command('report', '-o', tmp_path / name).status for name in ('x.html', 'x.txt')] == [0, 0]
    page = (tmp_path / 'x.html').read_text()
    assert page.index('Expected 7 but got 6') < page.index('<h2>Timeline') < page.index('<h2>Steps')
    assert '<h2>' not in (tmp_path / 'x.txt').read_text()


def test_a_failure_after_the_tests_offers_the_resume(command, tmp_path):
    run = samples.run(SUITES, command='eb /site/x.eb')
    samples.stored(tmp_path, run._replace(steps=[*run.steps, Step(2, 'sanitycheck', 'failed')],
                                          end=End('failed', 200.0)))
    assert 'EB_PYTORCH_RESUME=1 eb /site/x.eb' in command('failures').out


def test_compare_names_more_cases_and_another_driver_kernel_and_system(command, tmp_path):
    def run(cases, release):
        made = samples.run({'a': 50}, driver=f'5{release}0', kernel=f'{release}.1', system=f'Linux {release}')
        return made._replace(suites={'a': made.suites['a']._replace(counts={'tests': 90, 'skipped': 90 - cases})})

    samples.stored(tmp_path, run(10, 5), run(80, 6))
    found = shown(command, 'compare')
    assert [cause['kind'] for cause in found['causes']] == ['cases', 'driver', 'kernel', 'system']
    assert 'ran 70 more cases: a from 10 to 80' in found['summary']


def test_other_load_is_no_cause_of_a_run_that_was_shorter(command, tmp_path):
    samples.stored(tmp_path, samples.run({'a': 20}, build=2000),
                   samples.run({'a': {'wall_seconds': 50, 'cpu_seconds': 20}}, build=1965, sample={'other_cpus': 3.0}))
    found = shown(command, 'compare')
    assert found['delta_seconds'] < 0 and found['suites'][0]['significant']
    assert 'load' not in [cause['kind'] for cause in found['causes']] and 'Most likely' not in found['summary']


@pytest.mark.parametrize('tests, skipped, names, passing', [
    (9, 0, None, ['T.a', 'T.b']), (9, 1, ['T.b'], ['T.a']), (9, 1, None, []), (7, 0, None, [])],
    ids=['both pass', 'one is skipped', 'the skipped case is not named', 'the suite has lost cases'])
def test_compare_calls_a_case_newly_passing_only_if_it_has_run(command, tmp_path, tests, skipped, names, passing):
    def run(failed, **counts):
        made = samples.with_failures(samples.run({'a': 50}), {'a': failed})
        return made._replace(suites={'a': made.suites['a']._replace(counts=counts)})

    _, new = samples.stored(tmp_path, run(['T.a', 'T.b'], tests=9), run([], tests=tests, skipped=skipped))
    if names:
        (tmp_path / f'store/{new}.d/skipped.jsonl').write_bytes(record.skipped_line('a', names))
    found = shown(command, 'compare')
    assert [one['case'] for one in found['newly_passing_cases']] == passing
    assert len(found['no_longer_failing_cases']) == 2 - len(passing)
    assert ('newly pass' in found['summary']) == bool(passing)


def test_an_earlier_release_has_noted_a_choice_of_suites_only_in_the_command(command, tmp_path):
    samples.stored(tmp_path, samples.run({'a': 5}, command="eb x.eb '--try-amend=testopts=-i a'"))
    assert shown(command, 'report')['tests'] == 'some'


def test_list_marks_a_run_with_a_skip_list(command, tmp_path):
    samples.stored(tmp_path, samples.run(SUITES, skips=['a::T.a (too slow)']), samples.run(SUITES))
    assert ['skip list' in line for line in command('list').out.splitlines()[1:]] == [True, False]
