"""Our pytest plugin in a real pytest, and the journal that it leaves."""
import os
import subprocess
import sys

from eb_pytorch import paths
from eb_pytorch.planning import jobs
from eb_pytorch.runner.node.journal import Journal
from eb_pytorch.runner.node.workspace import Folders, Workspace

SUITE = """import os, pytest
class TestIt:
    def test_a(self): pass
    def test_b(self): pytest.skip()
    @pytest.mark.serial
    def test_c(self): pass
    @pytest.mark.xfail
    def test_d(self): assert False
    def test_e(self, fails_afterwards): pass
    def test_large(self): pytest.skip('Insufficient cuda memory')
    def test_oom(self): raise RuntimeError('CUDA out of memory. Tried to allocate 2 GiB')
    def test_quotes(self): print('out of memory'); raise OSError
    def test_f(self): os._exit(3)
    def test_g(self): pass

@pytest.fixture
def fails_afterwards():
    yield
    raise OSError
"""


def journal_of(folder, tests, without=()):
    (folder / 'test_it.py').write_text(SUITE)
    workspace = Workspace(Folders(folder, 'python-unittest'), 0, jobs.Job('test_it', 1, tests))
    workspace.create(without)
    subprocess.run([sys.executable, '-m', 'pytest', 'test_it.py', *workspace.arguments()], cwd=folder,
                   env={**os.environ, 'PYTHONPATH': str(paths.TORCH_SIDE), 'PYTEST_DISABLE_PLUGIN_AUTOLOAD': '1'})
    (journal := Journal(workspace.journal)).close()
    journal.release(journal.held)
    return journal


def test_a_job_runs_its_list_of_cases_and_still_counts_the_serial_ones(tmp_path):
    cases = frozenset({'TestIt::test_a', 'TestIt::test_b', 'TestIt::test_c'})
    journal = journal_of(tmp_path, jobs.Tests(marker='not serial', cases=cases), without=['TestIt::test_b'])
    assert [ended.case for ended in journal.take_ended()] == ['TestIt::test_a'] and journal.serial_cases == 1


def test_each_outcome_is_as_the_verdict_counts_it_and_a_crash_names_its_case(tmp_path):
    journal = journal_of(tmp_path, jobs.Tests())
    assert [case for case, ended in journal.last_words.items() if ended.lacked_memory] == [
        'TestIt::test_large', 'TestIt::test_oom']
    assert {ended.case[-1]: ended.outcome for ended in journal.take_ended() if ended.case[-2] == '_'} == {
        'a': 'passed', 'b': 'skipped', 'c': 'passed', 'd': 'passed', 'e': 'failed', 'f': 'failed'}
    assert list(journal.cut_short) == ['TestIt::test_f']
