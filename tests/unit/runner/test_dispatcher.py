import pytest
from fake_executor import FAILED, KILLED, PASSED, Bench, WithCases

from eb_pytorch.planning import jobs
from eb_pytorch.planning.jobs import Job
from eb_pytorch.records.model import Part
from eb_pytorch.runner import events, rule
from eb_pytorch.runner.dispatcher import CannotStart
from eb_pytorch.runner.events import Attempt, Conditions, Usage
from eb_pytorch.units import GIB

STOCK_ALONE = 'distributed/test_a'


def test_a_plain_failure_counts_at_once():
    bench = Bench({'test_a': 9, 'test_b': 9})
    bench.end('test_a', FAILED)
    assert bench.counted('test_a') == [('test_a 1/1', 'not serial', 'failed')] and bench.published['test_a'].is_whole
    bench.pass_the_rest()
    assert len(bench.started) == 2


@pytest.mark.parametrize('suite, outcome, reason, marker', [
    (STOCK_ALONE, FAILED, 'normally runs it alone', 'all'),
    ('test_a', KILLED._replace(oom_killer_struck=True), 'OOM killer', 'not serial'),
    ('test_a', FAILED._replace(hangs=3), 'it hung', 'not serial')])
def test_a_failure_that_may_come_from_company_gets_one_attempt_alone(suite, outcome, reason, marker):
    bench = Bench({suite: 9, 'test_b': 8, 'test_c': 7})
    bench.end(suite, outcome)
    assert reason in bench.said[0] and suite not in bench.published
    bench.end('test_b')
    assert bench.names() == ['test_c 1/1']
    bench.end('test_c')
    bench.end(suite, outcome)
    assert bench.is_finished and [one[:2] for one in bench.counted(suite)] == [(f'{suite} 1/1', marker)]


@pytest.mark.parametrize('suite, outcome', [
    (STOCK_ALONE, FAILED), ('test_a', KILLED._replace(oom_killer_struck=True)), ('test_a', FAILED._replace(hangs=3)),
    ('test_a', FAILED._replace(lacked_resources=True))])
@pytest.mark.parametrize('terms', [{'cpus': 1}, {'cpus': 3, 'is_our_order': False}], ids=['one CPU', 'stock order'])
def test_under_stocks_own_conditions_there_is_no_second_attempt(suite, outcome, terms):
    bench = Bench({suite: 9, 'test_b': 8}, **terms)
    while bench.running:
        number = min(bench.running)
        bench.end(number, outcome if bench.running[number].job.suite == suite else PASSED)
    assert not bench.said and not any(part.run_again_because for part in bench.parts.values())


@pytest.mark.parametrize('outcome', [KILLED, FAILED._replace(oom_killer_struck=True)])
def test_a_crash_without_the_oom_killer_or_the_reverse_counts(outcome):
    bench = Bench({'test_a': 9, 'test_b': 9})
    bench.end('test_a', outcome)
    assert 'test_a' in bench.published and not bench.said


def test_a_hang_before_any_test_gets_one_more_attempt_even_alone():
    hung = FAILED._replace(hangs=1, has_collected=False)
    bench = Bench({STOCK_ALONE: 9}, cpus=1)
    bench.end(STOCK_ALONE, hung)
    bench.end(STOCK_ALONE, hung)
    assert bench.is_finished and bench.counted(STOCK_ALONE) == [(f'{STOCK_ALONE} 1/1', 'all', 'timeout')]


def test_the_suite_furthest_over_its_estimate_is_stopped_and_run_alone():
    bench = Bench({'test_a': 9, 'test_b': 8}, memory=8 * GIB)
    bench.tell(events.Sampled({0: Usage(3 * GIB), 1: Usage(5 * GIB)}))
    assert not bench.stopped
    for _ in range(2):
        bench.tell(events.Sampled({0: Usage(3 * GIB), 1: Usage(6 * GIB)}))
    assert bench.stopped == {1}
    bench.pass_the_rest()
    assert 'memory ran short' in bench.said[0] and bench.started[-1].needs.alone
    assert bench.counted('test_b') == [('test_b 1/1', 'not serial', 'passed')] and bench.published['test_b'].is_whole


def test_a_suite_that_has_grown_keeps_others_from_starting():
    bench = Bench({'test_a': 9, 'test_b': 8, 'test_c': 7}, memory=8 * GIB)
    bench.tell(events.Sampled({0: Usage(int(7.5 * GIB))}))
    bench.end('test_b')
    assert bench.names() == ['test_a 1/1']


@pytest.mark.parametrize('terms, running', [({}, 3), ({'is_our_order': False}, 2)])
def test_a_suite_that_stays_idle_gives_its_cpu_to_the_next(terms, running):
    bench = Bench({'test_a': 9, 'test_b': 8, 'test_c': 7, 'test_d': 6}, **terms)
    while len(bench.running) < 2:  # stock's serial passes
        bench.end(min(bench.running))
    bench.tell(events.Sampled({min(bench.running): Usage(is_idle=True)}))
    assert len(bench.running) == 2
    bench.tell(events.Sampled({min(bench.running): Usage(is_idle=True, frees_its_cpus=True)}))
    assert len(bench.running) == running


def test_no_job_runs_again_without_end_whatever_happens_to_it():
    selected, job, attempts = jobs.assumed_selection('test_a'), Job('test_a', 9), 1
    while attempts < 100 and (again := rule.rerun(
            Attempt(job, Part(0, 'test_a'), True, Conditions(evicted=True), KILLED), selected, [], [], False)):
        job, attempts = again.job, attempts + 1
    assert attempts == rule.MOST_ATTEMPTS


@pytest.mark.parametrize('suite, outcome, has_pass', [
    ('test_a', PASSED, False), ('test_a', WithCases(PASSED, has_serial_cases=True), True),
    ('test_a', PASSED._replace(has_collected=False), False), ('test_a', FAILED._replace(has_collected=False), True),
    (STOCK_ALONE, FAILED._replace(has_collected=False), False)])
def test_which_files_get_a_process_for_their_serial_tests(suite, outcome, has_pass):
    bench = Bench({suite: 9})
    bench.end(suite, outcome)
    assert [(order.job.tests.marker, order.job.needs.alone) for order in bench.running.values()] == [
        ('serial', True)] * has_pass


@pytest.mark.parametrize('order', [[STOCK_ALONE, 'test_b'], ['test_b', STOCK_ALONE]])
def test_fail_fast_ends_the_suites_that_have_begun_and_starts_no_other(order):
    bench = Bench({STOCK_ALONE: 9, 'test_b': 8, 'test_c': 7, 'test_d': 6}, keep_going=False)
    for suite in order:
        bench.end(suite, FAILED)
    bench.pass_the_rest()
    assert bench.counted(STOCK_ALONE) == [(f'{STOCK_ALONE} 1/1', 'all', 'passed')]
    assert bench.counted('test_b')[0][2] == 'failed' and 'test_d' not in {job.suite for job in bench.started}


def test_a_suite_that_is_given_up_is_stopped_and_is_not_whole():
    bench = Bench({'test_a': 9}, cpus=1)
    bench.tell(events.Sampled({0: Usage(hangs=7, is_given_up=True)}))
    assert bench.stopped == {0}
    bench.end(0, KILLED._replace(hangs=7))
    assert bench.parts[0].status == 'timeout' and not bench.published['test_a'].is_whole


def test_a_failed_fork_means_fewer_at_once_and_is_no_attempt():
    bench = Bench({f'test_{number}': 9 for number in range(8)}, cpus=4)
    bench.refuse(3)
    bench.end(0)
    assert len(bench.running) == 3 and 'at most 3 suites run at once' in bench.said[0]
    bench.pass_the_rest()
    assert [len(order.attempts) for order in bench.published.values()] == [1] * 8


def test_a_suite_that_got_no_thread_runs_again_among_fewer_and_then_alone():
    starved = FAILED._replace(lacked_resources=True)
    bench = Bench({f'test_{number}': 9 for number in range(8)}, cpus=4)
    bench.end('test_0', starved)
    bench.end('test_1')
    bench.end('test_2')
    assert bench.names() == ['test_0 1/1', 'test_3 1/1']
    bench.end('test_0', starved)
    bench.pass_the_rest()
    assert (bench.started[-1].suite, bench.started[-1].needs.alone) == ('test_0', True)


def test_if_not_even_one_job_starts_the_dispatcher_gives_up():
    with pytest.raises(CannotStart):
        Bench({'test_a': 9}).refuse(0)


def test_what_was_running_at_the_end_is_unfinished():
    bench = Bench({'test_a': 9, 'test_b': 8})
    bench.tell(events.Started(0))
    bench.tell(events.Sampled({0: Usage(peak_memory_bytes=5, cpu_seconds=1.5, is_idle=True)}))
    assert bench.parts[0].idle
    (part,) = bench.dispatcher.unfinished()
    assert (part.status, part.wall_seconds, part.cpu_seconds, part.peak_memory_bytes) == ('unfinished', 2, 1.5, 5)
