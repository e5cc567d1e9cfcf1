"""Small suites through real `eb`, with the plugin and without. benchmarks/generated_suites.py runs a thousand."""
import judge
import pytest
import rig
from judge import scenarios
from judge.scenarios import Case, Scenario, Suite

SLOW, TO_BE_MENDED = ('sleep', 2), ('to be mended',)
SPOILS, IS_SPOILT = ('set', 'working folder'), ('dread', 'working folder', 'fail')


def suite(*cases, name='test_one', **fixtures):
    return Suite(name, tuple(case if isinstance(case, Case) else Case(acts=case) for case in cases), fixtures)


def alone(*cases, **conditions):
    return Scenario((suite(*cases),), **conditions)


KNOWN = {
    'a crash after a file': (judge.FAILS, Scenario((
        suite((('set', 'TMPDIR'),), (('dread', 'TMPDIR', 'crash'),), (), name='distributed/test_four'), suite((SLOW,))),
        allowed=10, split=False)),
    'a failure after a file, and a resume': (judge.FAILS, alone((SPOILS,), (IS_SPOILT,), first_run='ended', cpus=1)),
    'a piece that fails after a file': (judge.FAILS, alone(
        (('set', 'TMPDIR'), SLOW), (('dread', 'TMPDIR', 'fail'),), cpus=2)),
    'a piece that runs before the harm': (judge.FAILS, alone((SLOW, SLOW, SPOILS), (IS_SPOILT,), cpus=2)),
    'a case that passes once': (judge.PASSES, alone(
        (IS_SPOILT, SPOILS, ('set', 'process'), SLOW), (('need', 'process', 'fail'),))),
    'serial cases come first': (judge.PASSES, alone((SPOILS,), Case(acts=(IS_SPOILT,), marks=('serial',)))),
    'odd ids, and a resume': (judge.PASSES, alone(
        *(Case(suffix=suffix) for suffix in scenarios.ODD_IDS), (TO_BE_MENDED,), first_run='ended', cpus=1)),
    'a teardown that raises': (judge.FAILS, Scenario(
        (suite((SLOW,), (), **{'TestA.tearDownClass': (('end', 'fail'),)}),), allowed=10, cpus=2)),
    'an abort at every exit': (judge.ENDLESS, Scenario(
        (suite((), (), **{'import': (('at exit', 'abort'),)}),), cpus=1)),
    'six flaky cases on a slow node': (judge.PASSES, alone(*[(('flaky', 'process', 'fail'),)] * 6, cpus=1,
                                                           slow_node=True)),
    'serial cases of an attempt that is stopped': (judge.FAILS, Scenario((
        suite((SLOW, ('greedy',)), (), Case(acts=(('end', 'fail'),), marks=('serial',))),
        suite((SLOW, SLOW), name='test_two')), short_of_memory=True)),
    'a process that is left behind': (judge.FAILS, alone((('leave a port open',), SLOW), (('port',),), cpus=2)),
    'a failure that an earlier one had caused, and a resume': (judge.PASSES, alone(
        (('set', 'process'),), (TO_BE_MENDED,), (('need', 'process', 'fail'),), first_run='ended', cpus=1)),
    'a mended case that needs an earlier one, and a resume': (judge.PASSES, alone(
        (('set', 'process'),), (('need', 'process', 'fail'), TO_BE_MENDED), first_run='ended', cpus=1)),
    'serial cases of a suite whose failed case runs again alone': (judge.FAILS, Scenario((
        suite((SLOW,), (('end', 'fail'),), Case(marks=('serial',)), name='test_dispatch'),
        suite((SLOW,), (('end', 'fail'),))), split=False)),
}


@pytest.mark.parametrize('name', KNOWN)
def test_a_scenario_that_has_gone_wrong_before(tmp_path, name):
    verdict, scenario = KNOWN[name]
    assert judge.judge(scenario, tmp_path) == (verdict, [])


@pytest.mark.parametrize('seed', range(1, 7))
def test_a_generated_scenario(tmp_path, seed):
    assert judge.judge(scenarios.draw(seed), tmp_path)[1] == []


def test_the_judge_sees_a_fault_of_an_earlier_release(tmp_path, needs):
    needs("the project's git history", plugin := rig.released_plugin('bcd027b'))
    assert judge.judge(KNOWN['serial cases come first'][1], tmp_path, plugin)[1] == ['stock passes, and ours fails']


def test_a_scenario_shrinks_to_what_makes_the_difference():
    def differs(one):
        return ('end', 'fail') in one.acts()

    shrunk = judge.shrink(next(filter(differs, map(scenarios.draw, range(100)))), differs)
    assert shrunk.acts() == [('end', 'fail')] and [len(one.cases) for one in shrunk.suites] == [1]
