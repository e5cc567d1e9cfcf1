"""Our pytest plugin in a real pytest, and the journal that it leaves."""
import os
import random
import subprocess
import sys

from eb_pytorch import paths
from eb_pytorch.planning import jobs
from eb_pytorch.runner.node.journal import Journal
from eb_pytorch.runner.node.workspace import Folders, Workspace
from eb_pytorch.torch_side.eb_pytorch_probe import SharedJournal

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


def journal_of(folder, tests, without=(), taken=()):
    (folder / 'test_it.py').write_text(SUITE)
    workspace = Workspace(Folders(folder, 'python-unittest'), 0, jobs.Job('test_it', 1, tests))
    workspace.create(without)
    (journal := Journal(workspace.journal)).take(taken)
    subprocess.run([sys.executable, '-m', 'pytest', 'test_it.py', *workspace.arguments()], cwd=folder,
                   env={**os.environ, 'PYTHONPATH': str(paths.TORCH_SIDE), 'PYTEST_DISABLE_PLUGIN_AUTOLOAD': '1'})
    journal.close()
    journal.release(journal.held)
    return journal


def test_a_job_runs_its_list_of_cases_and_still_counts_the_serial_ones(tmp_path):
    cases = ('TestIt::test_a', 'TestIt::test_c')
    journal = journal_of(tmp_path, jobs.Tests(marker='not serial', cases=cases))
    assert [ended.case for ended in journal.take_certain()] == ['TestIt::test_a'] and journal.serial_cases == 1


def test_each_outcome_is_as_the_verdict_counts_it_and_a_crash_names_its_case(tmp_path):
    journal = journal_of(tmp_path, jobs.Tests())
    assert [case for case, ended in journal.last_words.items() if ended.lacked_memory] == [
        'TestIt::test_large', 'TestIt::test_oom']
    assert {ended.case[-1]: ended.outcome for ended in journal.take_certain() if ended.case[-2] == '_'} == {
        'a': 'passed', 'b': 'skipped', 'c': 'passed', 'd': 'passed', 'e': 'failed', 'f': 'failed'}
    assert list(journal.cut_short) == ['TestIt::test_f']


def test_a_job_lists_its_cases_and_runs_none_that_is_reused_or_taken(tmp_path):
    journal = journal_of(tmp_path, jobs.Tests(), without=['TestIt::test_a'],
                         taken=['TestIt::test_f', 'TestIt::test_g'])
    listed, ended, _ = journal.progress()
    assert listed[0] == 'TestIt::test_b' and len(listed) == 9 and [one.case for one in ended] == listed[:-2]


def steps_of_a_worker(path, cases, kind, chance, ran):
    """Yields wherever another process can get in between. Now and then it restarts, as on PyTorch's retry."""
    shared = SharedJournal(path)
    for case in cases:
        for _ in range(chance.choice([1, 1, 1, 3])):
            yield
            if shared.is_ours(case):
                shared.note([kind, case])
                yield
                shared._catch_up()
            if shared.is_ours(case):
                ran.append(case)
                yield
                shared.note(['end', case, 'passed'])
            else:
                assert case not in ran  # its retry would collect nothing, which the runner takes for a pass
            shared = SharedJournal(path) if chance.random() < 0.3 else shared


def test_both_sides_agree_on_who_has_a_case_wherever_a_take_falls(tmp_path):
    contested = 0
    for seed in range(300):
        chance, cases, ran, taken = random.Random(seed), [f'T::"é{number}' for number in range(6)], [], set()
        (path := tmp_path / str(seed)).touch()
        journal = Journal(path)
        for _ in steps_of_a_worker(str(path), cases, chance.choice(['start', 'spawn']), chance, ran):
            if chance.random() < 0.1:
                with path.open('a') as file:
                    file.write(chance.choice(['', '  File "a stack dump in mid-line']))
                got = journal.take(asked := cases[chance.randrange(6):])
                taken.update(got)
                contested += 0 < len(got) < len(asked)
        journal.close()
        assert sorted([*set(ran), *taken]) == cases and journal.last_words.keys() == set(ran), seed
    assert contested > 50
