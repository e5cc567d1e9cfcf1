"""The dispatcher on simulated suites whose times it does not know: how it splits them, and what a failure costs."""
import math
from collections import Counter

import pytest
from simulated_node import Node, Suite

from eb_pytorch.planning import estimate
from eb_pytorch.planning.jobs import Capacity
from eb_pytorch.resume.kept_cases import KeptCases

SUBPROCESS = 'test_cuda_trace'


def suite(cases=240, seconds=1.0, in_a_class=1000, start_seconds=2.0):
    return Suite({f'T{number // in_a_class}::{number}': seconds for number in range(cases)}, start_seconds)


class Planted(Node):
    """`kinds` maps the number of a case to the way in which it fails, in every suite that has it."""

    def __init__(self, suites, cpus=8, kinds=(), **options):
        super().__init__(suites, Capacity(cpus), **options)
        self.kinds = dict(kinds)

    def fails(self, worker, case):
        had_the_first = 'T0::0' in worker.results
        siblings = sum(other.job.suite == worker.job.suite for other in self.running.values()) - 1
        return {'always': True, 'without the first': not had_the_first, 'after a file': bool(worker.files),
                'beside a sibling': siblings > 0, None: False}[self.kinds.get(int(case.partition('::')[2]))]

    def times_run(self, name='test_a'):
        return Counter(case for worker in self.workers.values() if worker.job.suite == name for case in worker.results)

    def run_again(self, name='test_a'):
        return sorted(case for case, times in self.times_run(name).items() if times > 1)

    def failed(self, name='test_a'):
        return [case for case, outcome in self.results(name) if outcome == 'failed']

    def run_whole(self):
        return [worker.job.suite for worker in self.workers.values() if worker.job.is_whole_run]

    def is_banned(self):
        return any(part.needed_its_whole_file for part in self.parts.values())


@pytest.mark.parametrize('name', ['test_a', SUBPROCESS])
def test_an_unknown_suite_fills_the_machine_and_each_case_runs_once(name):
    node = Planted({name: suite()}).run()
    assert node.now < 45 and list(node.times_run(name).values()) == [1] * 240 and node.published[name].is_whole


@pytest.mark.parametrize('name, made, options', [
    ('test_a', suite(20), {}), ('test_a', suite(start_seconds=100), {}), ('test_a', suite(), {'cpus': 1}),
    ('distributed/test_distributed_spawn', suite(), {}), ('dynamo/test_repros', suite(), {}),
    ('test_a', suite(), {'estimates': lambda name: estimate.rough(name)._replace(may_split=False)}),
], ids=['short', 'slow to start', 'no room', 'a handler of its own', 'a lock', 'banned'])
def test_what_is_not_split(name, made, options):
    assert len(Planted({name: made}, **options).run().workers) == 1


def test_a_few_long_cases_are_split_before_any_has_ended():
    assert Planted({'test_a': suite(8, seconds=600)}).run().now < 700


def test_slow_cases_after_many_fast_ones_are_split_too():
    made = Suite({**suite(20000, seconds=0.001).seconds, **{f'Slow::{20000 + n}': 30 for n in range(40)}})
    assert Planted({'test_a': made}).run().now < 20 + 40 * 30 / 3


def test_a_piece_is_a_run_of_neighbours_and_begins_with_a_class():
    node = Planted({'test_a': suite(in_a_class=12)}, cpus=4).run()
    pieces = [[int(case.partition('::')[2]) for case in worker.results] for worker in node.workers.values()]
    assert len(pieces) >= 4 and all(piece == list(range(piece[0], piece[-1] + 1)) for piece in pieces)
    assert {piece[0] % 12 for piece in pieces} == {0}


def test_a_long_suite_is_split_ahead_of_the_short_ones_that_wait():
    node = Planted({'test_a': suite(100, seconds=20), **{f'test_b{n}': suite(10) for n in range(40)}}).run()
    assert next(one for one in node.workers.values() if one.job.piece).start < 20


def test_pieces_leave_room_for_the_next_suite_of_a_lock():
    suites = {'dynamo/test_repros': suite(30), 'distributed/test_store': suite(10), 'test_a': suite(4000)}
    node = Planted(suites).run()
    assert next(one for one in node.workers.values() if one.job.suite == 'distributed/test_store').start < 35


@pytest.mark.parametrize('seconds, run_again', [(0.01, ['T0::200']), (5, [])])
def test_a_tolerated_failure_is_marked_and_runs_again_unless_its_last_try_was_by_itself(seconds, run_again):
    made = Suite({**suite().seconds, 'T0::200': seconds}, start_seconds=0.1)
    node = Planted({'test_a': made}, kinds={200: 'always'}).run()
    assert node.failed() == list(node.published['test_a'].unconfirmed) == ['T0::200'] and node.run_again() == run_again
    assert not node.run_whole() and not node.is_banned()


def test_a_failure_before_the_split_had_stocks_conditions_and_gets_no_second_attempt():
    made = Suite({**suite().seconds, 'T0::0': 0.01}, start_seconds=0.1)
    node = Planted({'test_a': made}, kinds={0: 'always'}, allowed=0).run()
    assert len(node.workers) > 4 and not node.run_again() and node.published['test_a'].failed_in_order == {'T0::0'}


def test_a_case_that_only_a_sibling_broke_passes_by_itself():
    node = Planted({'test_a': suite()}, kinds={125: 'beside a sibling'}).run()
    assert node.run_again() == ['T0::125'] and not node.failed() and 'without its other pieces' in node.said[0]


@pytest.mark.parametrize('kind, case, failed, is_banned', [
    ('without the first', 200, [], True), ('always', 200, ['T0::200'], False)])
def test_if_the_verdict_depends_on_it_the_whole_file_decides(kind, case, failed, is_banned):
    node = Planted({'test_a': suite()}, kinds={case: kind}, allowed=0).run()
    assert (node.run_whole(), node.failed(), node.is_banned()) == (['test_a'], failed, is_banned)
    assert len(node.results('test_a')) == 240 and not node.published['test_a'].unconfirmed


@pytest.mark.parametrize('leaving, victim, failed', [('T0::100', 200, ['T0::200']), ('T0::200', 100, [])])
def test_a_file_that_leaves_something_counts_only_in_stocks_order_and_is_not_split_again(leaving, victim, failed):
    node = Planted({'test_a': suite()._replace(leaving={leaving})}, kinds={victim: 'after a file'}).run()
    assert (node.run_whole()[0], node.failed(), len(node.results('test_a'))) == ('test_a', failed, 240)
    assert any(part.left_behind == [leaving] for part in node.parts.values()) and f'({leaving})' in node.said[0]


@pytest.mark.parametrize('name, leaving, victim, failed, times', [
    ('test_a', 'T0::0', 5, [], 1), ('test_a', 'T0::5', 0, ['T0::0'], 2),
    ('distributed/test_a', 'T0::0', 5, ['T0::5'], 2), ('distributed/test_a', 'T0::5', 0, [], 2)])
def test_serial_cases_find_and_leave_the_files_that_they_do_in_stock(name, leaving, victim, failed, times):
    node = Planted({name: suite(8)._replace(serial={'T0::5'}, leaving={leaving})}, kinds={victim: 'after a file'}).run()
    assert (node.failed(name), len(node.results(name)), node.times_run(name)['T0::1']) == (failed, 8, times)


def test_serial_cases_run_though_the_attempt_that_found_them_does_not_count():
    class Evicting(Planted):
        def meddle(self, point, worker):
            worker.fate = 'hung' if point == 'after the take' and not worker.number else worker.fate

    node = Evicting({'test_a': suite()._replace(serial={'T0::7'})}).run()
    assert node.parts[0].run_again_because and len(node.results('test_a')) == 240


def test_two_cases_of_one_name_keep_their_file_whole():
    twins = Suite({'A::T::1': 1.0, **suite().seconds, 'B::T::1': 1.0})
    assert len(Node({'test_a': twins}, Capacity(8)).run().workers) == 1


THREE_FILES = {'test_long': suite(500), 'test_cheap': suite(300), 'test_middle': suite(400)}


@pytest.mark.parametrize('kind, allowed, whole, seconds', [
    ('without the first', 3, [], 0), ('without the first', 2, ['test_cheap'], 300),
    ('without the first', 1, ['test_cheap', 'test_middle'], 400), ('always', 0, ['test_cheap'], 300),
    ('always', 2, ['test_cheap', 'test_middle', 'test_long'], 500), ('always', math.inf, [], 0)])
def test_files_run_whole_side_by_side_and_only_until_the_verdict_is_decided(kind, allowed, whole, seconds):
    node = Planted(THREE_FILES, 16, {299: kind}, allowed=allowed).run()
    assert [name for name, order in node.published.items() if order.attempts[0].job.is_whole_run] == whole
    assert seconds + 70 < node.now < seconds + 160
    assert all(len(node.results(name)) == len(made.seconds) for name, made in THREE_FILES.items())


@pytest.mark.parametrize('allows_missing, whole', [(True, ['test_a']), (False, [])])
def test_an_unconfirmed_failure_does_not_stand_if_stock_needs_it_to_allow_a_missing_suite(allows_missing, whole):
    class WithACrash(Planted):
        def meddle(self, point, worker):
            worker.fate = 'crashed' if point == 'tick' and worker.job.suite == 'test_b' else None

    node = WithACrash({'test_a': suite(), 'test_b': suite(1)}, kinds={200: 'without the first'},
                      allows_missing=allows_missing).run()
    assert node.run_whole() == whole


def test_no_file_runs_whole_for_an_install_that_stock_would_fail_too():
    node = Planted({'test_a': suite(), 'dynamo/test_repros': suite()}, kinds={200: 'always'}, allowed=0).run()
    assert not node.run_whole() and node.published['test_a'].unconfirmed


@pytest.mark.parametrize('kind, failures', [('without the first', 0), ('always', 1)])
def test_a_failure_on_a_resume_is_unconfirmed_as_its_earlier_cause_may_have_been_mended(kind, failures):
    kept = KeptCases({f'T0::{number}': 'passed' for number in range(9)}, ['T0::9'])
    node = Planted({'test_a': suite(10)}, kinds={9: kind}, allowed=0, kept={'test_a': kept}).run()
    assert node.run_whole() == ['test_a'] and len(node.results('test_a')) == 10 and len(node.failed()) == failures


@pytest.mark.parametrize('kind, cases', [('always', 6), ('beside a sibling', 10)])
def test_a_suite_with_subprocess_ends_at_a_failure_that_counts_as_it_does_in_stock(kind, cases):
    class BesideAnother(Planted):
        def fails(self, worker, case):
            return case == 'T0::5' and (kind == 'always' or len(self.running) > 1)

    node = BesideAnother({SUBPROCESS: suite(10), 'test_b': suite(20)}, cpus=2).run()
    assert len(node.results(SUBPROCESS)) == cases and node.published[SUBPROCESS].is_whole


def test_the_cases_left_and_their_pace_are_told():
    class Watched(Planted):
        def meddle(self, point, worker):
            if point == 'tick' and self.now == 43:
                self.told = self.dispatcher.cases()

    told = Watched({'test_a': suite(seconds=2)}, cpus=1).run().told
    assert (told.ended, told.left, told.left_in_parts) == (20, 220, [220])
    assert told.seconds_left == [pytest.approx(440, rel=0.05)]
