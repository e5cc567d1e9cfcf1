import pytest
from hypothesis import given
from hypothesis import strategies as st

from eb_pytorch.against import cases
from eb_pytorch.analysis import kinds
from eb_pytorch.records.model import NEXT_MESSAGE, Finding
from eb_pytorch.torchtests import findings, junit


def of_torch(absolute, relative, atol=1e-05, rtol=1.3e-06, other_place=1):
    return ('AssertionError: Tensor-likes are not close!\n\nMismatched elements: 2 / 50 (4.0%)\n'
            f'Greatest absolute difference: {absolute} at index (1,) (up to {atol} allowed)\n'
            f'Greatest relative difference: {relative} at index ({other_place},) (up to {rtol} allowed)')


@pytest.mark.parametrize('message, said', [
    (of_torch(2e-05, 'inf'), 'tolerance, off by 2 times the tolerance in 2 of 50 elements'),
    (of_torch(0.5, 3e-06, other_place=2), 'tolerance, off by up to 2.31 times the tolerance in 2 of 50 elements'),
    (of_torch(36.0, 36.0, 0.5, 0.5), 'wrong, off by 36 times the tolerance in 2 of 50 elements'),
    (of_torch('nan', 'nan'), 'wrong, NaN in 2 of 50 elements'),
    (of_torch('inf', 'inf'), 'wrong, infinite in 2 of 50 elements'),
    ('AssertionError: Scalars are not equal!\n\nAbsolute difference: 1\nRelative difference: 1.0',
     'wrong, off by 1, where it must be exact'),
    ('AssertionError: \nNot equal to tolerance rtol=0.1, atol=0\n\nMismatched elements: 1 / 3 (33.3%)\n'
     'Max absolute difference among violations: 1.\nMax relative difference among violations: 0.25',
     'tolerance, off by 2.5 times the tolerance in 1 of 3 elements'),
    ('AssertionError: \nNot equal to tolerance rtol=1e-07, atol=0\n\nnan location mismatch:', 'wrong, NaN'),
    ('AssertionError: \nNot equal to tolerance rtol=1e-07, atol=0\n\nMismatched elements: 2 / 2 (100%)\n'
     'Max absolute difference among violations: 1000.\nMax relative difference among violations: 2.e-07',
     'wrong, off by up to 1e+03 in 2 of 2 elements'),
    (of_torch(2e-05, 'inf') + NEXT_MESSAGE + of_torch('nan', 'nan'), 'wrong, NaN in 2 of 50 elements'),
    ("its process got SIGSEGV\nNo module named 'tea', so there is none", 'crash'),
    (f'its process got SIGSEGV\n{of_torch(2e-05, "inf")}', 'crash'),
    ('AssertionError: 1.0 != 1.001 within 3 places (0.001 difference)', 'tolerance, off by 2 times the tolerance'),
    ("ModuleNotFoundError: No module named 'tea.pot'", 'missing, the Python module tea.pot is missing'),
    ('OSError: /a/libtea.so.8: cannot open shared object file', 'missing, the library libtea.so.8 is missing'),
    ('OSError: Could not load this library: /a/libtea.so', 'missing, the library libtea.so is missing'),
    ('OSError: [Errno 122] Disk quota exceeded', 'disk, a disk is full'),
    ('torch.OutOfMemoryError: CUDA out of memory.', 'memory'), ('RuntimeError: std::bad_alloc', 'memory'),
    ('AssertionError: "CUDA out of memory" does not match "invalid size"', 'other'),
    ('AssertionError: MemoryError not raised', 'other'),
    ('RuntimeError: DataLoader timed out after 4 seconds', 'timeout'), ('KeyError: 1', 'other')])
def test_what_a_message_tells(message, said):
    assert str(kinds.of(Finding('T.test_x', 'failed', message))) == said


@given(st.floats(1e-6, 1e6), st.floats(1e-9, 1), st.floats(1e-9, 1), st.floats(1.01, 1e3).filter(lambda x: x != 10))
def test_the_factor_is_the_miss_over_what_is_allowed(expected, atol, rtol, times):
    miss = times * (atol + rtol * expected)
    found = kinds.of(Finding('T.test_x', 'failed', of_torch(miss, miss / expected, atol, rtol)))
    assert found.times == pytest.approx(times) and found.kind == ('tolerance' if times < 10 else 'wrong')


def test_the_reason_behind_a_sample_input_is_read_from_the_traceback(tmp_path):
    (file := tmp_path / 'python-pytest/a/a.xml').parent.mkdir(parents=True)
    file.write_text('<testsuite><testcase classname="T" name="test_x"><failure message="Exception: Caused by sample">'
                    f'Traceback\n  File "a.py"\n{of_torch(2e-05, "inf")}\n\nThe above exception was the direct cause '
                    'of this:\nException: Caused by sample</failure></testcase></testsuite>')
    assert kinds.of(Finding('T.test_x', 'failed', junit.read([file])['T.test_x'].message)).kind == 'tolerance'


@pytest.mark.parametrize('status, output, case, answer', [
    (0, '', junit.Case('passed'), 'only here'), (1, '', junit.Case('failed', 'KeyError: 2'), 'fails there too'),
    (1, '', junit.Case('failed', "FileNotFoundError: 'cmake'"), 'could not run there'),
    (0, '', junit.Case('passed', failed_as_expected=True), 'could not run there'),
    (-11, 'a.py::T::test_x ', None, 'could not run there'), (-11, 'importing', None, 'could not run there'),
    (1, '', junit.Case('failed', "ModuleNotFoundError: No module named 'scipy'"), 'could not run there'),
    (1, 'line 1, in <module>\nImportError: no', None, 'could not run there'), (5, '', None, 'could not run there'),
    (0, '', junit.Case('skipped', 'no GPU'), 'could not run there'),
    (None, 'a.py::T::test_x ', None, 'could not run there')])
def test_another_torch_excuses_a_failure_only_if_the_case_has_run_there(status, output, case, answer):
    trial = cases.Trial(status, output, {'T.test_x': case} if case else {})
    assert cases.judge(Finding('T.test_x', 'failed', 'KeyError: 1'), trial)[0] == answer


@pytest.mark.parametrize('has_run_cases, kind', [(False, 'setup'), (True, 'other')])
def test_a_file_that_fails_at_import_says_why_and_that_no_case_ran(has_run_cases, kind):
    output = 'File "a.py", line 1, in <module>\nAttributeError: tea\nFileNotFoundError: .pytest_cache/stepcurrent/a\n'
    found = findings.of_the_suite('failed', output, has_run_cases)
    assert (found.message, kinds.of(found).kind, bool(found.note)) == ('AttributeError: tea', kind, not has_run_cases)
