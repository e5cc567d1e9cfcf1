import json
import xml.etree.ElementTree as ET

import pytest
import samples

from eb_pytorch.records.model import Check, Finding

SUITES = {'test_a': 1, 'test_b': 1, 'test_b_more': 1}


def failed(failures, suites=SUITES, **facts):
    return samples.with_failures(samples.run(suites, status='failed', **{'max_failed_tests': 10, **facts}), failures)


def many(count, name='T.test_{}x'):
    return [name.format(number) for number in range(count)]


def snippets(text):
    return [paragraph for paragraph in text.split('\n\n') if paragraph.startswith(('EB_', 'excluded', 'max_'))]


def test_it_opens_with_the_reason_and_the_ways_out(command, tmp_path):
    samples.stored(tmp_path, failed({'test_a': many(2), 'test_b': many(12)}, command="eb 'my file.eb' --robot"))
    text = command('failures').out
    assert '14 tests failed and 10 are allowed.' in text and 'it also leaves out test_b_more' in text
    assert snippets(text) == [
        "EB_PYTORCH_RESUME=1 eb 'my file.eb' --robot", "excluded_tests.setdefault('', []).extend(['test_b'])",
        'max_failed_tests = 14', "EB_PYTORCH_RESUME=1 eb 'my file.eb' --robot --ignore-test-failure"]


@pytest.mark.parametrize('easyconfig', [{}, {'excluded_tests': {'POWER': ['test_c']}}])
def test_a_suite_with_no_report_must_be_excluded_and_its_name_stays_text(command, tmp_path, easyconfig):
    name = "test_'); import os #"
    samples.stored(tmp_path, failed({name: [Finding(None, 'crashed', 'its process got SIGSEGV')]}, {name: 1},
                                    has_excluded_tests=bool(easyconfig)))
    text = command('failures').out
    assert 'crashed and left no report' in text and 'max_failed_tests' not in text
    exec(snippets(text)[1], easyconfig)
    assert easyconfig['excluded_tests'][''] == [name]


def test_a_run_that_was_allowed_its_failures_has_no_ways_out(command, tmp_path):
    samples.stored(tmp_path, samples.with_failures(samples.run(SUITES, max_failed_tests=10), {'test_a': many(2)}))
    assert '2 tests failed and 10 are allowed' in (text := command('failures').out) and not snippets(text)


def test_cases_with_one_cause_are_one_entry(command, tmp_path):
    variants = [Finding(f'T.test_int8_woq_mm_batch_size_{n}_cpu_bfloat16', 'failed', f'AssertionError: {n} != 1')
                for n in range(54)]
    same_words = [Finding(f'T.test_{name}', 'failed', f'OSError: port {len(name)} is taken') for name in ('x', 'yy')]
    apart = [Finding(f'T.test_{name}', 'failed', 'AssertionError: Tensor-likes are not close!') for name in 'vw']
    samples.stored(tmp_path, failed({'test_a': [*variants, *same_words, *apart]}))
    assert [line for line in command('failures').out.splitlines() if ': test_a, ' in line] == [
        'wrong: test_a, T.test_v', 'wrong: test_a, T.test_w', 'other: test_a, 54 cases', 'other: test_a, 2 cases']
    assert len(command('failures', '--format=json').json) == 58


@pytest.mark.parametrize('earlier, history', [
    ([], None), (['passes'], 'new'), (['passes', 'fails'], 'new'), (['fails', 'fails'], 'always fails here'),
    (['fails', 'passes'], 'flaky'), (['is retried'], 'flaky'), (['never gets there'], None),
    (['fails', 'passes on another CPU'], 'fails only on some CPUs'),
    (['passes on another GPU'], 'fails only on some GPUs')])
def test_what_the_other_runs_say_of_a_case(command, tmp_path, earlier, history):
    findings = {'fails': ['T.test_x'], 'is retried': [Finding('T.test_x', 'flaky')],
                'never gets there': [Finding(None, 'error')]}
    machines = {'CPU': {'cpu_model': 'Model B'}, 'GPU': {'gpu': '1 x T4'}}
    samples.stored(tmp_path, *(failed({'test_a': findings.get(what, [])}, **machines.get(what[-3:], {}))
                               for what in (*earlier, 'fails')))
    assert [one['history'] for one in command('failures', '--format=json').json] == [history]


def test_compare_names_the_cases_that_newly_fail_or_no_longer_do(command, tmp_path):
    ids = samples.stored(tmp_path, failed({'test_a': ['T.old', 'T.both'], 'test_b': [Finding(None, 'error')]}),
                         failed({'test_a': ['T.both', 'T.new'], 'test_b': ['T.not_known_before']}))
    found = command('compare', *ids, '--format=json').json
    assert [[one['case'] for one in found[f'{how}_failing_cases']] for how in ('newly', 'no_longer')] == [
        ['T.new'], ['T.old']]


def test_in_every_format_a_message_stays_text(command, tmp_path):
    message = '<script>\x1b[2J\x00 [a](http://x) ]]> @team'
    samples.stored(tmp_path, failed({'test_a': [Finding(f'T.test_{status}', status, message, '/a.log')
                                                for status in ('failed', 'error', 'crashed', 'hung', 'flaky')]}))
    shown = {name: command('failures', f'--format={name}').out for name in ('text', 'markdown', 'junit', 'json')}
    assert {one['message'] for one in json.loads(shown.pop('json'))} == {message}
    assert not any('\x1b' in text or '\x00' in text for text in shown.values())
    assert not any(markup in shown['markdown'] for markup in ('<script', '[a](', '@team'))
    root = ET.fromstring(shown['junit'])
    assert [root.get(name) for name in ('tests', 'failures', 'errors')] == ['5', '1', '3']
    page = command('report', '--format=html').out
    assert '<summary>test_a</summary>' in page and 'class="alarm"' in page and page.count('<script>') == 1


def test_a_record_of_format_1_has_counts_and_no_names(command, tmp_path):
    run = samples.run({'test_a': {'wall_seconds': 1, 'status': 'failed'}}, status='failed')
    samples.stored(tmp_path, run._replace(suites={'test_a': run.suites['test_a']._replace(counts={'failed': 11})}))
    assert '11 tests failed.' in command('failures').out


@pytest.mark.parametrize('facts, offered', [
    ({'command': 'eb-pytorch test x.eb'}, [True, True]),
    ({'command': 'eb-pytorch test x.eb --suites a'}, [False, True]),
    ({'command': 'eb-pytorch test x.eb --failed', 'chosen_cases': ['a::T.b']}, [False, False])])
def test_no_way_out_is_offered_that_a_test_of_named_suites_or_cases_would_ignore(command, tmp_path, facts, offered):
    run = samples.with_failures(samples.run({'a': 5}, status='failed', max_failed_tests=0, **facts), {'a': ['T.b']})
    samples.stored(tmp_path, run._replace(header=run.header._replace(kind='test')))
    assert [words in command('failures').out for words in ('excluded_tests', '--format skip')] == offered


def test_a_full_disk_is_one_entry_and_nothing_is_to_be_left_out_for_it(command, tmp_path):
    run = failed({'test_a': [Finding('T.test_x', 'failed', 'OSError: [Errno 28] No space left on device')],
                  'test_b': [Finding(None, 'error', 'it failed, and no failed test is known')]})
    samples.stored(tmp_path, run._replace(checks=[Check('full TMPDIR', 'warning', 'It is full.')]))
    text = command('failures').out
    assert 'disk: 2 failures in 2 suites' in text and 'Make room' in text and len(snippets(text)) == 1


@pytest.mark.parametrize('finding, allowed, is_offered', [
    (Finding('T.test_y', 'crashed', 'its process got SIGSEGV'), 0, True),
    (Finding(None, 'error', 'ImportError: no'), 1, False),
    *((Finding('.test.test_b', 'error', 'collection failure: no'), allowed, bool(allowed)) for allowed in (0, 1))])
def test_a_skip_list_is_offered_only_if_the_install_would_then_pass(command, tmp_path, finding, allowed, is_offered):
    samples.stored(tmp_path, failed({'test_a': many(2), 'test_b': [finding]}, max_failed_tests=allowed))
    assert ('--format skip' in command('failures').out) == is_offered


def test_a_skip_line_has_the_kind_and_the_figures(command, tmp_path):
    message = 'AssertionError: 1.0 != 1.2 within 0.1 delta (0.2 difference)'
    samples.stored(tmp_path, failed({'test_a': [Finding('T.test_x', 'failed', message)]}))
    assert command('failures', '--format=skip').out == (
        f'test_a::T.test_x  # tolerance, off by 2 times the tolerance: {message}\n')


@pytest.mark.parametrize('name', ['failures', 'report'])
def test_markdown_leads_with_the_failures_names_the_machine_and_has_no_local_path(command, tmp_path, name):
    message = ("RuntimeError: g++ -isystem/home/ada/include '/home/ada/b/x.cpp' failed (/dev/shm/ada/y.py) for a/b/c "
               r'file:///ada/z ../../ada/z \n/ada/z </ada//b/z>')
    samples.stored(tmp_path, failed({'test_a': [Finding('T.test_x', 'failed', message, '/home/ada/a.log')]},
                                    command='eb /home/ada/P.eb', gpu='1 x T4', driver='550.1', toolchain='foss/2024a'))
    text = command(name, '--format=markdown').out
    assert text.splitlines()[2].startswith('By kind: 1 other.') and 'ada' not in text and 'x.cpp' in text
    assert all(words in text for words in ('CPU: Model A', 'GPU: 1 x T4', 'Driver: 550.1', 'foss/2024a', 'a/b/c'))


def test_the_page_groups_by_kind_filters_and_looks_failed(command, tmp_path, browser):
    (log := tmp_path / 'a.log').write_text('===== T.test_x =====\nline 7, in test_x\n===== the output =====\nnoise')
    samples.stored(tmp_path, failed({'test_a': [Finding('T.test_x', 'failed', 'KeyError: 1', str(log)),
                                                Finding('T.test_y', 'crashed', 'its process got SIGSEGV')]}))
    assert command('report', '-o', tmp_path / 'page.html').status == 0
    browser.get((tmp_path / 'page.html').as_uri())

    def shown(selector):
        return [one.text for one in browser.find_elements('css selector', selector) if one.is_displayed()]

    assert shown('#failures h3') == ['crash', 'other'] and len(shown('.answer.alarm li')) > 2
    browser.find_element('css selector', '#failures input').send_keys('keyerror')
    browser.find_element('css selector', '#failures summary').click()
    assert shown('#failures h3') == ['other'] and shown('#failures details pre') == ['line 7, in test_x']
