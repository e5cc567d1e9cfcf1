import pytest
import rig
import samples
from hypothesis import given
from hypothesis import strategies as st

from eb_pytorch.torchtests import junit
from eb_pytorch.torchtests.failure_lines import FailureLines

CONSISTENT = "The following tests failed consistently: ['test/test_a.py::T::test_x']"
STOCK = 'Found 1 individual tests with failed assertions: T.test_x'


@pytest.mark.parametrize('lines, expected', [
    (['FAILED [0.1s] test_a.py::T::test_x - OSError: no', CONSISTENT], [('T.test_x', 'failed', 'OSError: no')]),
    (['ERROR [0.1s]: test_x (__main__.T)'], [('T.test_x', 'error', None)]),
    (['FAIL: test_x (__main__.T.test_x)'], [('T.test_x', 'failed', None)]),
    (['FAILED test_a.py::T::test_x[a - b] - no'], [('T.test_x[a - b]', 'failed', 'no')]),
    (['Got exit code -11 (SIGSEGV)', CONSISTENT], [('T.test_x', 'crashed', 'its process got SIGSEGV (signal 11)')]),
    (['Got exit code 1', CONSISTENT.replace('consistently', 'and then succeeded when run in a new process')],
     [(None, 'error', 'it failed, and no failed test is known'), ('T.test_x', 'flaky', None)]),
    (['FAILED test_a.py::T::test_x', 'FAILED test_a.py::T::test_y', STOCK],
     [('T.test_x', 'failed', None), ('T.test_y', 'flaky', None)]),
    ([STOCK], [('T.test_x', 'failed', None)]),
], ids=['pytest', 'unittest', 'unittest 3.11', 'parameters', 'crash', 'retried', "stock's list wins", 'only stock'])
def test_an_imported_log_gives_the_names_that_it_has(command, tmp_path, lines, expected):
    text = samples.runner_text({'test_a': 1}, failing=['test_a'])
    (log := tmp_path / 'eb.log').write_text(text.replace('test_a.py::TestIt::test_it PASSED [0.1s]', '\n'.join(lines)))
    command('import', log)
    found = command('failures', '--format=json').json
    assert [(one['case'], one['status'], one['message']) for one in found] == expected
    assert {(one['suite'], one['log']) for one in found} == {('test_a', str(log))}


PIECES = ['FAILED ', 'ERROR', ': ', 'test_a.py::', 'T::', 'test_x', ' - ', '[', ']', "'", '(__main__.T)', ', ', '-',
          'Got exit code ', '9', '32', 'Running only ', CONSISTENT, STOCK, 'Got exit code -32', 'Got exit code -9']


@given(st.lists(st.lists(st.sampled_from(PIECES), max_size=6).map(''.join), max_size=8))
def test_any_lines_give_each_case_once(lines):
    reader = FailureLines()
    for line in lines:
        reader.feed(line, 'test_a')
    for findings in map(reader.of_suite, reader.as_the_verdict_counted(['test_a'])):
        assert len({finding.case for finding in findings}) == len(findings)


def test_a_rerun_under_a_dotted_class_name_is_the_same_case():
    counts = junit.count(junit.read(junit.of_suite(rig.PROJECT / 'tests/data/field/class-name-a', 'test_pear')))
    assert (counts['tests'], counts['passed'], counts['failed']) == (1, 1, 0)
