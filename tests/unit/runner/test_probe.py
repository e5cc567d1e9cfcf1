"""Our pytest plugin in a real pytest, and the journal that it leaves."""
import json
import os
import random
import subprocess
import sys
import xml.etree.ElementTree as ET
from types import SimpleNamespace

import pytest
from simulated_node import Suite, Worker

from eb_pytorch import paths
from eb_pytorch.planning import jobs
from eb_pytorch.runner import events, rule
from eb_pytorch.runner.node.journal import MOST_RESTARTS, Journal
from eb_pytorch.runner.node.scratch import Place
from eb_pytorch.runner.node.workspace import Workspace
from eb_pytorch.torch_side.eb_pytorch_copy import Copy, Original
from eb_pytorch.torch_side.eb_pytorch_journal import SharedJournal
from eb_pytorch.torchtests import junit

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
ALL = jobs.Tests()


def run_pytest(folder, suite, tests=ALL, without=(), taken=(), arguments=()):
    """Return the journal and the workspace of an attempt, which runs as the shim would run it."""
    (original := folder / 'source/test').mkdir(parents=True)
    (original / 'test_it.py').write_text(suite)
    (folder / 'tmp').mkdir()
    workspace = Workspace(original, 0, jobs.Job('test_it', 1, tests))
    place = Place(folder / 'copy', 0, folder / 'tmp', {})
    workspace.create(place, without, False)
    copy = Copy(str(place.copy), str(place.temporary_folder))
    (journal := Journal(workspace.journal)).take(taken)
    status = subprocess.run(
        [sys.executable, '-m', 'pytest', 'test_it.py', '-p', 'eb_pytorch_probe', *arguments,
         f'--eb-pytorch-assignment={workspace.assignment}', '--junit-xml=test-reports/python-pytest/test_it/one.xml'],
        cwd=copy.prepare(Original.read(original), str(workspace.reports_folder), 0),
        env={**os.environ, 'PYTHONPATH': str(paths.TORCH_SIDE), 'PYTEST_DISABLE_PLUGIN_AUTOLOAD': '1'}).returncode
    (shared := SharedJournal(str(workspace.journal), copy)).note_what_is_left()
    shared.note(['exit', status, False])
    journal.close()
    return journal, workspace


def test_each_outcome_is_as_the_verdict_counts_it_and_a_crash_names_its_case(tmp_path):
    journal, _ = run_pytest(tmp_path, SUITE)
    assert [case for case, ended in journal.last_words.items() if ended.lacked_memory] == [
        'TestIt::test_large', 'TestIt::test_oom']
    assert {case[-1]: ended.outcome for case, ended in journal.last_words.items() if case[-2] == '_'} == {
        'a': 'passed', 'b': 'skipped', 'c': 'passed', 'd': 'passed', 'e': 'failed', 'f': 'failed'}
    assert list(journal.cut_short) == ['TestIt::test_f']


CASES = [f'TestIt::test_{number}' for number in range(5)]


@pytest.mark.parametrize('name', ['test_a', 'distributed/test_a'], ids=['pooled', 'alone in stock'])
@pytest.mark.parametrize('tests, without', [
    (jobs.Tests(marker='not serial'), ()), (jobs.Tests(marker='serial'), ()),
    (jobs.Tests(marker='not serial'), CASES[::2]), (jobs.Tests(marker='not serial', cases=tuple(CASES[2:4])), ())],
    ids=['the others', 'the serial ones', 'a resume', 'a piece'])
def test_the_simulated_node_tells_what_the_real_probe_does(tmp_path, name, tests, without):
    suite = Suite(dict.fromkeys(CASES, 0.0), serial=frozenset([CASES[1]]), leaving=frozenset([CASES[4]]))
    text = 'import pytest\nclass TestIt:\n' + ''.join(
        '    @pytest.mark.serial\n' * (case in suite.serial)
        + f'    def test_{case[-1]}(self): {f"open({case!r}, {chr(120)!r})" if case in suite.leaving else "pass"}\n'
        for case in CASES)
    selected = jobs.assumed_selection(name)
    journal, _ = run_pytest(tmp_path, text, tests, without, arguments=['-m', tests.marker] * selected.has_serial_pass)
    worker = Worker(events.Start(0, jobs.Job(name, 1, tests), None, without), suite, selected, 0)
    assert worker.work_until(99, SimpleNamespace(selected={name: selected}, fails=lambda *_: False))

    def told(progress):
        return (list(progress.listed.items()), [one[:2] for one in progress.ended], progress.has_serial_cases,
                [file.removeprefix('test/') for file in progress.left_behind])

    assert told(worker.news()) == told(journal.progress())


WITH_A_CLASS = """import os, unittest
class TestIt(unittest.TestCase):
    @classmethod
    def tearDownClass(cls): os.remove('made')
    def test_0(self): {first}
    def test_1(self): pass
"""
TAKES_THE_NEXT = f"print({json.dumps(['take', CASES[1]])!r}, file=open('test-reports/../journal', 'a'), flush=True)"


def test_a_failed_teardown_has_a_case_to_blame_though_the_last_was_taken_meanwhile(tmp_path):
    journal, _ = run_pytest(tmp_path, WITH_A_CLASS.format(first=TAKES_THE_NEXT))
    assert [ended[:2] for ended in journal.last_words.values()] == [(CASES[0], 'failed')]
    assert not journal.blameless_exits


@pytest.mark.parametrize('first, left_out, left', [
    ('', {}, []), ('', {'without': CASES[1:]}, ['test/made']), ('', {'taken': CASES[1:]}, ['test/made']),
    (TAKES_THE_NEXT, {}, ['test/made'])], ids=['it runs here', 'it is reused', 'it was taken', 'it is taken meanwhile'])
def test_a_file_counts_as_left_if_a_case_that_runs_elsewhere_would_find_it_in_stock(tmp_path, first, left_out, left):
    journal, _ = run_pytest(tmp_path, WITH_A_CLASS.format(first=f"open('made', 'w'); {first}"), **left_out)
    assert list(journal.progress().left_behind) == left


def test_odd_names_are_as_pytest_writes_them_in_a_kept_report_and_in_one_without_some_cases(tmp_path):
    endings = ['\x1b[0m]', 'é☃', '<&">', 'a b', '[p.q]']
    journal, workspace = run_pytest(tmp_path, f'class TestIt: pass\nfor ending in {endings!a}:\n'
                                              '    setattr(TestIt, "test_" + ending, lambda self: None)')
    outcomes = dict.fromkeys(journal.last_words, 'passed')
    names = [[case.get('name') for case in ET.parse(file).iter('testcase')]
             for file in (*workspace.reports(), junit.write_kept(tmp_path, 'test_it', outcomes))]
    assert names[0] == names[1] and len(names[0]) == len(endings)
    (published,) = workspace.publish_reports(without=list(outcomes)[:-1])
    assert [case.get('name') for case in ET.parse(published).iter('testcase')] == ['test_[p.q]']


ABORTS, PASSES = [['finished'], ['exit', -6, False]], [['finished'], ['exit', rule.ALL_PASSED, False]]


def fails(case, is_for_one_case=False):
    return [['start', case], ['end', case, 'failed'], ['finished'], ['exit', rule.SOME_FAILED, is_for_one_case]]


@pytest.mark.parametrize('lines, is_endless', [
    (ABORTS, True), (fails('a'), False), (fails('a') + ABORTS, True), (fails('a') + PASSES, False),
    (fails('with a new id') + PASSES, True), (fails('of another backend', is_for_one_case=True), False)])
def test_a_file_is_endless_if_its_processes_keep_ending_badly_with_no_case_to_blame(tmp_path, lines, is_endless):
    lines = [['case', 'a', True], ['listed'], *lines * MOST_RESTARTS]
    (tmp_path / 'journal').write_text(''.join(json.dumps(line) + '\n' for line in lines))
    (journal := Journal(tmp_path / 'journal')).close()
    assert (journal.blameless_exits >= MOST_RESTARTS) is is_endless


def steps_of_a_worker(path, cases, kind, chance, ran):
    """Yields wherever another process can get in between. Now and then it restarts, as on PyTorch's retry."""
    shared = SharedJournal(path, None)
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
            shared = SharedJournal(path, None) if chance.random() < 0.3 else shared


def test_both_sides_agree_on_who_has_a_case_wherever_a_take_falls(tmp_path):
    contested = 0
    for seed in range(300):
        chance, cases, ran, taken = random.Random(seed), [f'T::"é{number}' for number in range(6)], [], set()
        (path := tmp_path / str(seed)).touch()
        journal = Journal(path)
        for _ in steps_of_a_worker(str(path), cases, chance.choice(['start', 'claim']), chance, ran):
            if chance.random() < 0.1:
                with path.open('a') as file:
                    file.write(chance.choice(['', '  File "a stack dump in mid-line']))
                got = journal.take(asked := cases[chance.randrange(6):])
                taken.update(got)
                contested += 0 < len(got) < len(asked)
        journal.close()
        assert sorted([*set(ran), *taken]) == cases and journal.last_words.keys() == set(ran), seed
    assert contested > 50
