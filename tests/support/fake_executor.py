"""Drives the dispatcher as the executor does, with a clock that only moves when told to."""
from itertools import count
from typing import NamedTuple

from eb_pytorch.planning import jobs
from eb_pytorch.planning.estimate import HERE, Estimate
from eb_pytorch.planning.jobs import Capacity
from eb_pytorch.records.model import CaseEnd
from eb_pytorch.runner import events
from eb_pytorch.runner.dispatcher import Dispatcher, Terms
from eb_pytorch.runner.events import Outcome, Progress
from eb_pytorch.units import GIB

PASSED = Outcome(1.0)
FAILED = PASSED._replace(failure='failed!')
KILLED = FAILED._replace(failure='failed! Received signal: SIGKILL', ran_to_its_end=False, was_signalled=True)


class WithCases(NamedTuple):
    """How an attempt ends whose cases can be told apart."""
    outcome: Outcome
    tries: list = []
    has_serial_cases: bool = False
    left_behind: list = []


def with_cases(passed=(), failed=(), short=(), **changes):
    """Those that are `short` of memory and have not failed were skipped."""
    outcomes = {**dict.fromkeys(passed, 'passed'), **dict.fromkeys(short, 'skipped'), **dict.fromkeys(failed, 'failed')}
    return WithCases((FAILED if failed else PASSED)._replace(counted=len(failed), **changes),
                     [CaseEnd(case, outcome, 0.0, case in short) for case, outcome in outcomes.items()])


class Bench:
    """`suites` maps a name to seconds or to an Estimate. Those with "distributed" in their name, stock runs alone."""

    def __init__(self, suites, cpus=2, memory=64 * GIB, is_our_order=True, keep_going=True, queue=None, gpus=0,
                 width=3, allowed=10, kept=()):
        self.now = 0.0
        self.capacity = Capacity(cpus, memory, gpus, width)
        self.selected = {name: jobs.assumed_selection(name) for name in suites}
        expected = {name: one if isinstance(one, Estimate) else Estimate(one, 1, GIB, HERE)
                    for name, one in suites.items()}
        if queue is None:
            chosen = list(self.selected.values())
            queue = (jobs.our_jobs(chosen, expected.get, self.capacity) if is_our_order
                     else jobs.stock_jobs(chosen, expected.get))
        self.dispatcher = Dispatcher(queue, self.selected, dict(kept),
                                     Terms(self.capacity, is_our_order, keep_going, len, events.Allowed(allowed)),
                                     lambda: self.now, count())
        self.running, self.stopped, self.published, self.parts = {}, set(), {}, {}
        self.started, self.said, self.is_finished = [], [], False
        self._carry_out(self.dispatcher.begin())

    def tell(self, event, has_ended=None):
        self.now += 1
        self._carry_out(order for order in self.dispatcher.handle(event) if order != events.Stop(has_ended))

    def end(self, which, outcome=PASSED):
        """`which` is a number, or the start of a job's name."""
        number = which if isinstance(which, int) else self.number_of(which)
        del self.running[number]
        self.tell(events.Started(number))
        outcome, tries, has_serial, left = outcome if isinstance(outcome, WithCases) else WithCases(outcome)
        if outcome.has_collected:
            self.tell(events.Progressed({number: Progress({one.case: True for one in tries}, tries, has_serial, left)}),
                      has_ended=number)
        self.tell(events.Ended(number, outcome))

    def refuse(self, number):
        del self.running[number]
        self.tell(events.Refused(number, 'no process is left'))

    def pass_the_rest(self):
        while self.running:
            number = min(self.running)
            cases = self.running[number].job.tests.cases
            self.end(number, KILLED if number in self.stopped else with_cases(cases) if cases else PASSED)
        assert self.is_finished

    def number_of(self, name):
        return next(number for number, order in self.running.items() if str(order.job).startswith(name))

    def names(self):
        return sorted(str(order.job) for order in self.running.values())

    def counted(self, suite):
        return [(str(one.job), one.job.tests.marker, one.part.status) for one in self.published[suite].attempts]

    def _carry_out(self, orders):
        for order in orders:
            assert not self.is_finished
            if isinstance(order, events.Start):
                assert order.job.suite not in self.published and order.number not in self.parts
                self.running[order.number] = order
                self.started.append(order.job)
            elif isinstance(order, events.Stop):
                assert order.number in self.running
                self.stopped.add(order.number)
            elif isinstance(order, events.Publish):
                assert order.suite not in self.published
                assert all(other.job.suite != order.suite for other in self.running.values())
                self.published[order.suite] = order
            elif isinstance(order, events.Record):
                self.parts[order.part.number] = order.part
            elif isinstance(order, events.Announce):
                self.said.append(order.text)
            else:
                assert isinstance(order, events.Finish) and not self.running
                self.is_finished = True
