"""The real dispatcher on simulated test processes, in simulated time. It is told only what real ones would tell."""
from collections import deque
from itertools import count
from typing import NamedTuple

from eb_pytorch.planning import estimate, jobs
from eb_pytorch.records.model import CaseEnd
from eb_pytorch.runner import events
from eb_pytorch.runner.dispatcher import Dispatcher, Terms
from eb_pytorch.runner.events import Outcome, Progress
from eb_pytorch.torch_side.eb_pytorch_protocol import OWN_HANDLER, SUBPROCESS

# pytest tries a failed case three times in a process, and PyTorch's runner gives it three processes.
TRIES, PROCESSES = 3, 3


class Suite(NamedTuple):
    seconds: dict
    """Of each case, in the order of the file."""
    start_seconds: float = jobs.START_SECONDS
    serial: frozenset = frozenset()
    leaving: frozenset = frozenset()
    """The cases that leave a file behind, which has their name."""


class Worker:
    """One attempt. test_probe.py checks what it tells against the real probe."""

    def __init__(self, order, suite, selected, now):
        self.number, self.job, self.suite, self.start = order.number, order.job, suite, now
        tests = order.job.tests
        marked = {case: tests.marker in ('all', 'serial' if case in suite.serial else 'not serial')
                  for case in suite.seconds} if not tests.cases else {}
        self.listed = dict.fromkeys(tests.cases, True) if tests.cases else {
            case: is_marked and case not in order.without for case, is_marked in marked.items()
            if is_marked or not selected.has_serial_pass}
        self.left = deque(case for case, is_ours in self.listed.items() if is_ours)
        self.results, self.progress, self.files = {}, Progress(ended=[]), []
        self.current, self.has_listed, self.has_begun_retries = None, False, False
        self.busy_until = now + suite.start_seconds
        self.fate = None
        """'killed', 'crashed' or 'hung', once something has ended it early."""

    def work_until(self, now, node):
        """Return whether it has ended."""
        while not self.fate and self.busy_until <= now:
            if not self.has_listed:
                self.has_listed, self.progress = True, Progress(self.listed, [], bool(self.suite.serial))
            if self.current is not None and not self._end_the_case(node):
                continue
            is_stopping = node.selected[self.job.suite].handler == SUBPROCESS and 'failed' in self.results.values()
            if not self.left or is_stopping:
                self.progress = self.progress._replace(left_behind=self.files)
                return True
            self.current = self.left.popleft()
            self.busy_until += self.suite.seconds[self.current]
        return bool(self.fate)

    def _end_the_case(self, node):
        seconds = self.suite.seconds[self.current]
        has_failed = node.fails(self, self.current)
        if has_failed and not self.has_begun_retries:
            self.has_begun_retries = True
            self.busy_until += (TRIES * PROCESSES - 1) * seconds + PROCESSES * self.suite.start_seconds
            return False
        self.results[self.current] = 'failed' if has_failed else 'passed'
        self.progress.ended.append(CaseEnd(self.current, self.results[self.current], seconds))
        if self.current in self.suite.leaving:
            self.files.append(self.current)
        self.current, self.has_begun_retries = None, False
        return True

    def news(self):
        news, self.progress = self.progress, self.progress._replace(listed=None, ended=[])
        return news

    def outcome(self, now):
        failed = list(self.results.values()).count('failed')
        return Outcome(now - self.start, 'failed!' if failed or self.fate else None, self.fate in (None, 'crashed'),
                       hangs=int(self.fate == 'hung'), has_collected=self.has_listed, counted=failed,
                       died_at_an_exit=self.fate == 'crashed')


class Node:
    """A subclass can say which cases fail, and meddle at each point of a hand-over."""

    def __init__(self, suites, capacity, allowed=10, kept=(), estimates=estimate.rough, tick=0.5, claims=None,
                 place=(0, 1), allows_missing=False):
        self.suites, self.now, self.tick = suites, 0.0, tick
        self.selected = {name: jobs.assumed_selection(name) for name in suites}
        self.running, self.workers, self.published, self.parts, self.said = {}, {}, {}, {}, []
        self.is_finished, self.handed_on = False, {}
        terms = Terms(capacity, True, True, len, events.Allowed(allowed, allows_missing), *filter(None, [claims]))
        queue = jobs.own_share_first(jobs.our_jobs(list(self.selected.values()), estimates, capacity), *place)
        self.dispatcher = Dispatcher(queue, self.selected, dict(kept), terms, lambda: self.now, count())

    def fails(self, worker, case):
        return False

    def meddle(self, point, worker):
        """Return True at 'start' to refuse the worker."""

    def run(self):
        for _ in self.ticks():
            pass
        return self

    def ticks(self):
        self._carry_out(self.dispatcher.begin())
        while not self.is_finished:
            yield
            self.now += self.tick
            for worker in self.running.values():
                self.meddle('tick', worker)
            ended = [worker for worker in self.running.values() if worker.work_until(self.now, self)]
            news = [events.Progressed({number: worker.news() for number, worker in self.running.items()})]
            news += [events.Ended(one.number, self.running.pop(one.number).outcome(self.now)) for one in ended]
            self._carry_out(self._tell(news))

    def results(self, suite):
        """Each case that the verdict would read, with its outcome."""
        order = self.published[suite]
        return [*order.reused.items(), *(
            (case, outcome) for part in (attempt.part for attempt in order.attempts)
            for case, outcome in self.workers[part.number].results.items() if case not in (part.cases_run_again or ()))]

    def _tell(self, news):
        return [order for event in news for order in self.dispatcher.handle(event)]

    def _carry_out(self, orders):
        while orders:
            orders = self._tell([answer for order in orders for answer in self._answers_to(order)])

    def _answers_to(self, order):
        assert not self.is_finished
        if isinstance(order, events.Start):
            assert order.job.suite not in self.published
            worker = self.workers[order.number] = Worker(order, self.suites[order.job.suite],
                                                         self.selected[order.job.suite], self.now)
            if self.handed_on.get(order.job.suite) and not order.job.hands_on_its_files:
                worker.files += self.handed_on.pop(order.job.suite).files
            self.handed_on[order.job.suite] = order.job.hands_on_its_files and worker
            if self.meddle('start', worker):
                return [events.Refused(order.number, 'no process is left')]
            self.running[order.number] = worker
            return [events.Started(order.number)]
        if isinstance(order, events.Take) and (worker := self.running.get(order.number)):
            assert self.selected[worker.job.suite].handler != OWN_HANDLER
            self.meddle('before the take', worker)
            not_begun, asked = set(worker.left), set(order.cases)
            worker.left = deque(case for case in worker.left if case not in asked)
            self.meddle('after the take', worker)
            return [events.Progressed({worker.number: worker.news()}),
                    events.Taken(worker.number, [case for case in order.cases if case in not_begun])]
        if isinstance(order, events.Stop) and order.number in self.running:
            self.running[order.number].fate = 'killed'
        elif isinstance(order, events.Publish):
            assert order.suite not in self.published
            self.published[order.suite] = order
        elif isinstance(order, events.Record):
            self.parts[order.part.number] = order.part
        elif isinstance(order, events.Announce):
            self.said.append(order.text)
        self.is_finished = isinstance(order, events.Finish)
        return []
