import os
import random
import shutil

import pytest
import rig

from eb_pytorch.records.model import CaseEnd, Header, Part
from eb_pytorch.resume import identity, kept_cases, preview
from eb_pytorch.resume.kept import Identity, KeptResults, KeptSuite, withdraw

BUILD = {'options': {'A': '1'}}
SAME = Identity(BUILD, BUILD, lambda suite: 'sources')
OTHER = SAME._replace(build={**BUILD, 'environment': {'DEBUG': '1'}}, before_the_compile={'options': {'A': '2'}})
PATCHED = SAME._replace(sources_of=lambda suite: 'patched' if suite == 'test_a' else 'sources')


def opened(store, run='run2', built=SAME, purpose='/software'):
    return KeptResults(store, 'PyTorch', built, run, purpose)


@pytest.fixture
def kept(tmp_path):
    """test_a has passed in full. Of test_b, one case has passed and one has failed."""
    (report := tmp_path / 'first/python-pytest/test_a/1.xml').parent.mkdir(parents=True)
    report.write_text('<testsuite/>')
    results = opened(tmp_path, 'run1')
    results.keep(KeptSuite([Part(0, 'test_a', status='passed', start=5.0)], [report]), tmp_path / 'first')
    results.add_cases('test_b', [CaseEnd('T::good', 'passed'), CaseEnd('T::bad', 'failed')])
    return results


def test_a_pass_comes_back_with_its_reports(kept, tmp_path):
    found = opened(tmp_path).restore('test_a', tmp_path / 'second')
    assert found.parts == [Part(0, 'test_a', status='passed', reused_from='run1')]
    assert [file.read_text() for file in tmp_path.glob('second/python-pytest/test_a/1.xml')] == ['<testsuite/>']


@pytest.mark.parametrize('failed, suite_stays, case_stays', [
    ('test_a::T.any', False, True), ('test_b::T.bad', True, True), ('test_b::T.good', True, False),
    ('test_b::*', True, False), ('test_c::T.good', True, True)])
def test_a_later_failure_withdraws_the_pass_that_it_contradicts(kept, tmp_path, failed, suite_stays, case_stays):
    withdraw(tmp_path, 'PyTorch', {failed})
    assert (bool(kept.find('test_a')), 'T::good' in kept.cases('test_b').done) == (suite_stays, case_stays)


def test_another_build_gets_nothing_and_is_told_what_differs(kept, tmp_path):
    other = opened(tmp_path, built=OTHER)
    assert other.restore('test_a', tmp_path / 'second') is None and not other.cases('test_b').done
    assert other.why_new.endswith('in environment (DEBUG)')


def with_variables(ignored=(), **variables):
    build = identity.without_variables({**BUILD, 'environment': variables}, ignored)
    return Identity(build, build, SAME.sources_of, ignored)


def test_a_variable_that_the_user_has_listed_does_not_make_it_another_build(tmp_path):
    opened(tmp_path, 'run1', with_variables(RACK='1', A='1')).add_cases('test_b', [CaseEnd('T::good', 'passed')])
    assert opened(tmp_path, built=with_variables(['RACK'], RACK='2', A='2')).why_new.endswith('in environment (A)')
    same = with_variables(['RACK'], RACK='2', A='1')
    assert 'will reuse 0 passed suites and 1 case' in next(preview.lines(tmp_path, 'PyTorch', same, [], True))
    assert list(opened(tmp_path, built=same).cases('test_b').done) == ['T::good']
    # The results may now come from any rack.
    assert opened(tmp_path, built=with_variables(RACK='1', A='1')).why_new.endswith('in environment (RACK)')


def test_only_variables_can_be_ignored():
    assert identity.without_variables({**BUILD, 'environment': {'A': '1'}}, ['A']) == {**BUILD, 'environment': {}}


def test_a_patch_of_one_suite_costs_only_that_suite(kept, tmp_path):
    patched = opened(tmp_path, built=PATCHED)
    assert patched.restore('test_a', tmp_path / 'second') is None and list(patched.cases('test_b').done) == ['T::good']


@pytest.mark.parametrize('name, damage', [('1.xml', lambda text: ''), ('sha256.json', lambda text: '{}'),
                                          ('parts', lambda text: text.replace('passed', 'failed'))])
def test_a_damaged_pass_leaves_nothing_for_the_verdict(kept, tmp_path, name, damage):
    (file,) = tmp_path.glob(f'passed-*/**/{name}')
    file.write_text(damage(file.read_text()))
    assert kept.restore('test_a', tmp_path / 'second') is None and not list(tmp_path.glob('second/**/*.xml'))


@pytest.mark.parametrize('later, suspects, done, failed', [
    (CaseEnd('T::good', 'failed'), [], set(), {'T::good', 'T::bad'}),
    (CaseEnd('T::bad', 'passed'), [], {'T::good', 'T::bad'}, set()),
    (CaseEnd(None, 'failed'), ['T::good'], set(), {None, 'T::bad'}),
    (CaseEnd(None, 'failed'), ['T::other'], {'T::good'}, {None, 'T::bad'}),
], ids=['fails now', 'passes now', 'its attempt fails with no case to blame', 'another attempt does'])
def test_the_last_word_on_a_case_counts(kept, later, suspects, done, failed):
    kept.add_cases('test_b', [later], suspects)
    assert (set(kept.cases('test_b').done), kept.cases('test_b').failed) == (done, failed)


def test_a_case_that_was_skipped_for_lack_of_memory_is_not_done(kept):
    kept.add_cases('test_b', [CaseEnd('T::large', 'skipped', lacked_memory=True), CaseEnd('T::plain', 'skipped')])
    assert list(kept.cases('test_b').done) == ['T::good', 'T::plain']


def test_a_suite_that_fails_later_loses_its_earlier_pass(kept, tmp_path):
    opened(tmp_path).add_cases('test_a', [CaseEnd('T::a', 'failed')])
    assert kept.restore('test_a', tmp_path / 'second') is None


def test_a_line_cut_by_a_kill_costs_only_its_case(kept, tmp_path):
    kept.add_cases('test_b', [CaseEnd('T::last', 'passed')])
    (file,) = tmp_path.glob('passed-*/**/run1.jsonl')
    file.write_bytes(file.read_bytes()[:-5])
    assert list(kept.cases('test_b').done) == ['T::good']


@pytest.mark.parametrize('running, purpose, stays', [
    ([], '/software', False), ([Header('run0', 'Other')], '/software', False),
    ([Header('run3', 'PyTorch')], '/software', True), ([], '/elsewhere', True), ([], '/software\ntest_a', True),
], ids=['its own', 'other software runs', 'a resume that still compiles', 'another install', 'one suite of them all'])
def test_a_success_clears_only_what_no_other_run_wants(kept, tmp_path, running, purpose, stays):
    opened(tmp_path, purpose=purpose).clear([Header('run2', 'PyTorch'), *running])
    assert bool(kept.cases('test_b').done) is stays


@pytest.mark.parametrize('purpose, stays', [('test', False), ('test\na b', False), ('test\na', True)])
def test_the_results_of_chosen_suites_go_when_the_same_choice_or_a_whole_run_has_passed(tmp_path, purpose, stays):
    (first := opened(tmp_path, 'run1', purpose='test\na b')).add_cases('b', [CaseEnd('T::good', 'passed')])
    opened(tmp_path, purpose=purpose).clear([])
    assert bool(first.cases('b').done) is stays


def test_each_user_of_a_shared_store_has_a_folder(kept, tmp_path, monkeypatch):
    monkeypatch.setattr(os, 'getuid', lambda: 4242)
    (second := opened(tmp_path)).add_cases('test_c', [CaseEnd('T::c', 'passed')])
    assert [file.parts[-5] for file in tmp_path.glob('**/run2.jsonl')] == ['passed-4242']
    second.clear([])
    assert kept.cases('test_b').done


@pytest.mark.parametrize('built, excluded, resume, said', [
    (SAME, [], True, ['will reuse 1 passed suite and 1 case', 'failed or did not run: test_b']),
    (SAME, ['test_b'], True, ['1 passed suite and 0 cases', 'are not used: test_b']),
    (PATCHED, [], True, ['0 passed suites and 1 case', 'not run: test_b', 'files have changed: test_a']),
    (OTHER, [], True, ['every test will run: this build differs from the unfinished one in options (A)']),
    (SAME, [], False, ['which EB_PYTORCH_RESUME=1 would reuse']), (OTHER, [], False, ['test results are saved in'])])
def test_what_is_said_before_the_compile(kept, tmp_path, built, excluded, resume, said):
    lines = list(preview.lines(tmp_path, 'PyTorch', built, excluded, resume))
    assert len(lines) == len(said) and all(map(str.__contains__, lines, said)), lines


@pytest.mark.parametrize('later', [CaseEnd('T::good', 'failed'), CaseEnd(None, 'failed')], ids=['case', 'suite'])
@pytest.mark.parametrize('run', ['run1', 'run2'])
@pytest.mark.parametrize('damage', ['a cut line', 'a lost line', 'swapped times'])
def test_no_damage_brings_back_a_pass_that_has_failed_since(kept, tmp_path, later, run, damage):
    opened(tmp_path, run).add_cases('test_b', [later], suspects=[] if later.case else ['T::good'])
    (file,) = tmp_path.glob(f'passed-*/**/{run}.jsonl')
    *others, last = file.read_bytes().splitlines(keepends=True)
    file.write_bytes(b''.join(others) + {'a cut line': last[:-9], 'a lost line': b''}.get(damage, last))
    if damage == 'swapped times':
        os.utime(file, (0, 0))
    assert not kept.cases('test_b').done


def test_the_kept_cases_are_those_whose_last_result_is_a_pass(tmp_path):
    for seed in range(60):
        chance, expected = random.Random(seed), set()
        for _ in range(6):
            ended = [CaseEnd(chance.choice(['a', 'a"', 'ab', 'é']), chance.choice(['passed', 'passed', 'failed']), 0.5)
                     for _ in range(chance.randrange(5))]
            kept_cases.add(tmp_path / str(seed), chance.choice('xyz'), ended)
            for one in ended:
                (expected.add if one.outcome == 'passed' else expected.discard)(one.case)
        assert kept_cases.read(tmp_path / str(seed)).done.keys() == expected, seed


def test_what_an_earlier_release_kept_is_set_aside_and_the_user_is_told(kept, tmp_path):
    """`kept` has a fingerprint without a format, as c8351b8 wrote them. passed/ is of 34b253a."""
    shutil.copytree(rig.PROJECT / 'tests/data/format-1-passed', tmp_path / 'passed')
    today = {**BUILD, identity.FORMAT_TOPIC: identity.FORMAT}
    for name, suite in (('PyTorch', 'test_a'), ('PyTorch-2.9.1-foss-2024a', 'test_planted_pass')):
        built = Identity(today, today, SAME.sources_of)
        assert 'earlier release of easybuild-pytorch saved cannot be reused' in ''.join(
            preview.lines(tmp_path, name, built, [], resume=True))
        results = KeptResults(tmp_path, name, built, 'run2', '/software')
        assert results.restore(suite, tmp_path / 'reports') is None and 'cannot be reused' in results.why_new
        results.clear([])
        assert list(tmp_path.glob(f'passed*/**/{suite}/*.xml'))
