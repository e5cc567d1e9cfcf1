"""The dispatcher on GPUs: who shares which, and what follows for a case that had less than stock gives."""
import random
from collections import Counter

import pytest
from fake_executor import FAILED, KILLED, Bench, with_cases

from eb_pytorch.planning.estimate import HERE, Estimate
from eb_pytorch.runner import rule
from eb_pytorch.units import GIB

POOLED = {f'test_{number}': 50 - number for number in range(30)}


def on_gpus(suites, gpus=1, width=8, cpus=64, **options):
    return Bench(suites, cpus, 1000 * GIB, gpus=gpus, width=width, **options)


def pool_of(bench, job):
    return rule.pool_of(job, bench.selected[job.suite], 3)


def test_suites_spread_over_the_gpus_up_to_the_width():
    bench = on_gpus(POOLED, gpus=2, width=5)
    assert [order.gpu for order in bench.running.values()] == [0, 1] * 5
    bench.end('test_1 ')
    assert bench.running[10].gpu == 1 and {pool_of(bench, job) for job in bench.started} == {5}


def test_what_stock_runs_alone_has_its_gpu_to_itself_with_no_cap():
    bench = on_gpus({**POOLED, 'test_nn': 1}, gpus=2)
    assert Counter(order.gpu for order in bench.running.values()) == {0: 1, 1: 8}
    assert (bench.started[0].suite, pool_of(bench, bench.started[0])) == ('test_nn', None)


DISTRIBUTED = {f'distributed/test_{number}': 59 for number in range(30)}


@pytest.mark.parametrize('gpus', [1, 4])
def test_distributed_suites_overlap_as_far_as_the_gpus_have_shares(gpus):
    assert len(on_gpus(DISTRIBUTED, gpus).running) == 8


def test_distributed_suites_with_a_fixed_port_still_take_turns():
    suites = {f'distributed/test_{name}': 59 for name in ('device_mesh', 'aten_comm_compute_reordering', 'a')}
    assert on_gpus(suites, 4).names() == ['distributed/test_a 1/1', 'distributed/test_device_mesh 1/1']


@pytest.mark.parametrize('changes', [{}, {'hangs': 1}], ids=['fails', 'hangs'])
def test_a_distributed_case_that_fails_while_it_shares_runs_again_alone(changes):
    bench = on_gpus({'distributed/test_a': 9, 'distributed/test_b': 8}, 4)
    bench.end(0, with_cases(['a'], ['b'], **changes))
    bench.pass_the_rest()
    assert (bench.started[-1].tests.cases, bench.started[-1].needs.alone) == (('b',), True)
    assert [status for *_, status in bench.counted('distributed/test_a')] == ['passed', 'passed']


def test_if_they_often_do_fewer_distributed_suites_overlap_and_others_take_their_place():
    bench = on_gpus({**DISTRIBUTED, **POOLED}, 4)
    for number in range(3):
        bench.end(number, with_cases(['a'], ['b']))
    for number in range(3, 8):
        bench.end(number)
    assert 'at most 4 distributed suites run at once' in bench.said[2]
    assert Counter('distributed' in name for name in bench.names()) == {True: 4, False: 16}


@pytest.mark.parametrize('outcome, cases', [
    (with_cases(['a'], short=['b']), {'b'}), (with_cases(['a'], ['b'], ['b']), {'b'}),
    (with_cases(['a'], ['b'], ['c']), {'b', 'c'}), (with_cases(['a'], ['b'], hangs=3), {'b'}), (FAILED, None)],
    ids=['memory skip', 'out of memory', 'plain failure', 'hang', 'no case to blame'])
def test_what_had_a_small_share_runs_again_under_stocks_conditions_and_that_counts(outcome, cases):
    bench = on_gpus({'test_a': 9, 'test_b': 8})
    bench.end('test_a', outcome)
    assert bench.names() == ['test_b 1/1']
    bench.end('test_b')
    assert (set(bench.started[-1].tests.cases or ()), pool_of(bench, bench.started[-1])) == (cases or set(), 3)
    bench.end('test_a', with_cases((cases or {'a'}) - {'b'}, failed=['b']))
    assert bench.is_finished and bench.counted('test_a')[-1][-1] == 'failed'
    assert bench.parts[0].cases_run_again == (cases and sorted(cases))


@pytest.mark.parametrize('second, needed', [(with_cases(['b']), True), (with_cases(short=['b']), False)])
def test_only_a_case_that_gained_by_it_has_needed_stocks_conditions(second, needed):
    bench = on_gpus({'test_a': 9})
    bench.end('test_a', with_cases(['a'], short=['b']))
    bench.end('test_a', second)
    assert bench.is_finished and bench.parts[1].needed_stocks_conditions is needed


def test_a_suite_that_needed_them_has_stocks_conditions_from_the_start():
    bench = on_gpus({**POOLED, 'test_large': Estimate(1, 1, GIB, HERE, needs_stocks_conditions=True)})
    assert [(job.suite, pool_of(bench, job)) for job in bench.started] == [('test_large', 3)]
    bench.end('test_large', with_cases(failed=['a'], short=['b']))
    assert bench.counted('test_large') == [('test_large 1/1', 'not serial', 'failed')]


@pytest.mark.parametrize('neighbour, attempts', [('test_b', 1), ('distributed/test_b', 2)])
def test_on_a_small_gpu_the_conditions_are_stocks_unless_a_neighbour_has_no_cap(neighbour, attempts):
    bench = on_gpus({'test_a': 9, neighbour: 8}, gpus=2, width=3)
    bench.end('test_a', with_cases(failed=['a']))
    bench.pass_the_rest()
    assert len(bench.published['test_a'].parts) == attempts


def test_a_suite_that_runs_alone_again_keeps_the_cap_that_stock_gives_it():
    bench = on_gpus({'test_a': 9, 'test_b': 8})
    bench.end('test_a', KILLED._replace(oom_killer_struck=True))
    bench.pass_the_rest()
    assert bench.started[-1].needs.alone and pool_of(bench, bench.started[-1]) == 3


@pytest.mark.parametrize('other_cases, width', [(10, 4), (1000, 8)])
def test_if_it_happens_often_fewer_suites_share_a_gpu(other_cases, width):
    bench = on_gpus(POOLED)
    for number in range(3):
        bench.end(number, with_cases(map(str, range(other_cases)), short=['large']))
    bench.pass_the_rest()
    assert {pool_of(bench, job) for job in bench.started[10:30]} == {width}


@pytest.mark.parametrize('cpus, attempts', [(3, 1), (4, 2)])
def test_without_a_gpu_a_memory_skip_runs_again_if_more_ran_at_once_than_in_stock(cpus, attempts):
    bench = Bench(POOLED, cpus)
    bench.end(0, with_cases(['a'], short=['b']))
    bench.pass_the_rest()
    assert len(bench.published['test_0'].parts) == attempts


@pytest.mark.parametrize('rerun', [with_cases(), FAILED], ids=['none', 'a crash'])
def test_cases_that_get_no_result_when_they_run_again_do_not_pass(rerun):
    """As when a case's id holds an address, and so differs in the next process."""
    bench = on_gpus({'test_a': 9})
    bench.end(0, with_cases(['good'], failed=['bad', 'at 0x7f']))
    bench.end(1, rerun)
    assert not bench.is_finished and bench.started[2].tests.cases is None and pool_of(bench, bench.started[2]) == 3
    bench.end(2, with_cases(['good', 'bad'], failed=['at 0x80']))
    assert bench.counted('test_a') == [('test_a 1/1', 'not serial', 'failed')]


NAMES = [*list(POOLED)[:12], 'test_nn', 'test_torch', 'test_autoload_enable', *(f'distributed/test_{n}' for n in 'abc')]
CASES = [str(number) for number in range(12)]


def cases_of(job):
    return job.tests.cases or CASES


def promised_of(bench, gpu):
    """A distributed suite on several GPUs has no cap, and a share of each."""
    shares = []
    for order in bench.running.values():
        if bench.capacity.gpus > 1 and 'distributed' in order.job.suite and len(bench.running) > 1:
            shares.append(1 / bench.capacity.gpu_width)
        elif (order.gpu or 0) == gpu:
            shares.append(1 / (pool_of(bench, order.job) or 1))
    return sum(shares)


def test_no_gpu_is_promised_more_than_it_has_and_each_case_counts_once_and_never_as_we_spoilt_it():
    seen = Counter()
    for seed in range(300):
        chance = random.Random(seed)
        suites = {name: Estimate(chance.choice([5, 50, 5000]), 1, GIB, HERE, 0, False, chance.random() < 0.1)
                  for name in chance.sample(NAMES, chance.randint(1, len(NAMES)))}
        bench = on_gpus(suites, chance.randint(1, 4), chance.randint(3, 12), chance.randint(1, 32), allowed=99)
        endings = {}
        while not bench.is_finished:
            assert all(promised_of(bench, gpu) <= 1 + 1e-9 for gpu in range(bench.capacity.gpus)), seed
            number = chance.choice(sorted(bench.running))
            cases = cases_of(bench.running[number].job)
            failed, short = ([case for case in cases if chance.random() < 0.03] for _ in range(2))
            if bench.running[number].job.tests.cases and chance.random() < 0.1:
                cases, failed, short = [], [], []
            ending = with_cases({*cases} - {*failed, *short}, failed, short)
            endings[number] = KILLED if number in bench.stopped else chance.choice([ending] * 20 + [FAILED])
            bench.end(number, endings[number])
        assert bench.published.keys() == suites.keys()
        for suite, published in bench.published.items():
            counted = [(one.job, one.part, one.outcome) for one in published.attempts]
            assert sorted(case for job, part, _ in counted for case in cases_of(job)
                          if case not in (part.cases_run_again or ())) == sorted(CASES), seed
            for job, part, outcome in counted:
                tries = getattr(endings[part.number], 'tries', ())
                if (outcome.failure or any(one.lacked_memory for one in tries)) and not part.cases_run_again:
                    assert pool_of(bench, job) == (None if bench.selected[suite].stock_alone else 3), seed
                assert set(job.tests.cases or ()) <= {one.case for one in tries}, seed
                seen[bool(part.cases_run_again), bool(outcome.failure)] += 1
    assert len(seen) == 3 and min(seen.values()) > 50
