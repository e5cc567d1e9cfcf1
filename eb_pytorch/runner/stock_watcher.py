"""Record the suites of PyTorch's own loop from the outside: by its output and its processes."""
from __future__ import annotations

import glob
import math
import os
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from eb_pytorch.machine import proctree
from eb_pytorch.machine.proctree import Process
from eb_pytorch.records import model
from eb_pytorch.records.model import Part
from eb_pytorch.runner.context import Context
from eb_pytorch.runner.events import Publish
from eb_pytorch.runner.listeners import AttemptEnd, Listener, Listeners, SuiteEnd
from eb_pytorch.runner.node.tail import Tail
from eb_pytorch.runner.node.watch import SuiteWatch
from eb_pytorch.torchtests import findings, junit
from eb_pytorch.torchtests.output import Launch, RunnerOutput

# "X failed!" follows "Finished X" by a moment.
SETTLE_SECONDS = 0.3


class StockWatcher:
    """Tells the listeners what the supervisor would. `skipped` are the suites that our own loop has dealt with."""

    def __init__(self, output: Path, reports: Path, context: Context, audience: Sequence[Listener],
                 skipped: Collection[str], first_number: int) -> None:
        self._tail, self._reports, self._skipped, self._first_number = Tail(output), reports, skipped, first_number
        self._clock, self._say = context.recorder.now, context.say
        self._max_jobs = context.decisions.budget.suite_max_jobs(False)
        self._listeners = Listeners(audience, context.guard)
        self._listeners.tell(lambda listener: listener.began(model.STOCK))
        self._output = RunnerOutput()
        self._listed = 0
        self._pacer = proctree.Pacer(share=0.01, shortest=0.2, longest=10)
        self._watches: dict[Launch, SuiteWatch] = {}
        self._cpu_by_process: dict[Launch, dict[int, float]] = {}
        self._parts: dict[str, dict[int, Part]] = {}

    def poll(self, last: bool = False) -> None:
        now = self._clock()
        for chunk in self._tail.chunks():
            self._output.feed(chunk, now)
        if len(self._output.stock_alone) > self._listed:
            self._listed = len(self._output.stock_alone)
            self._listeners.tell(lambda listener: listener.selected(self._output.stock_alone))
        for changed in self._output.take_changed(ended_before=math.inf if last else now - SETTLE_SECONDS):
            if changed.suite not in self._skipped:
                self._record(changed, now)
        if last:
            for watch in self._watches.values():
                watch.close()
            self._tail.close()
        elif self._pacer.due():
            with self._pacer:
                self._sample(now)
            running = [one.suite for one in self._watches if not one.ended]
            self._listeners.tell(lambda listener: listener.still_running(running))

    def _record(self, one: Launch, now: float) -> None:
        part = one.part(0.0)._replace(number=self._first_number + one.number, precision=model.MEASURED,
                                      max_jobs=self._max_jobs)
        own = self._parts.setdefault(one.suite, {})
        if watch := self._watches.get(one):
            part = part._replace(idle=watch.idle and not one.ended)
            if one.ended:
                part = part._replace(cpu_seconds=watch.cpu_seconds, peak_memory_bytes=watch.peak_memory_bytes or None)
                self._watches.pop(one).close()
                self._cpu_by_process.pop(one, None)
        elif not one.ended:
            self._watches[one] = SuiteWatch(one.suite, now, self._say)
        elif earlier := own.get(one.number):
            part = part._replace(cpu_seconds=earlier.cpu_seconds, peak_memory_bytes=earlier.peak_memory_bytes)
        if own.get(one.number) != part:
            own[one.number] = part
            self._listeners.tell(lambda listener: listener.attempt_changed(part))
            if self._output.is_done(one.suite) and all(other.status != model.RUNNING for other in own.values()):
                self._end_suite(one.suite, list(own.values()))

    def _end_suite(self, suite: str, parts: list[Part]) -> None:
        end = SuiteEnd(Publish(suite, parts), junit.of_suite(self._reports, suite), self._reports)
        cases, status, told = junit.read(end.reports), end.as_suite().status, self._output.failures.of_suite(suite)
        found = list(findings.of_cases(cases, (finding for finding in told if not finding.is_counted)))
        # With --pipe-logs, the runner leaves the output of each launch here.
        logs = sorted(self._reports.glob(f'{glob.escape(suite.replace("/", "."))}_[0-9]*.[0-9]*_*.log'),
                      key=os.path.getmtime)
        if not end.passed and all(finding.status == model.FLAKY for finding in found):
            output = logs[-1].read_text(errors='replace') if logs else ''
            found.append(findings.of_the_suite(status, output, bool(cases)))
        attempt = AttemptEnd(parts[0].number, suite, found, findings.tracebacks(cases), logs)
        self._listeners.tell(lambda listener: listener.attempt_ended(attempt))
        self._listeners.tell(lambda listener: listener.suite_ended(end))

    def _sample(self, now: float) -> None:
        running = [one for one in self._watches if not one.ended]
        tree = proctree.snapshot(os.getpid()) if running else None
        started = list(_started_by_runner(tree)) if tree else []
        for one in running:
            # Alone, a suite also owns what its handler starts, such as the build of an extension.
            own = [process for process in started if not one.overlapped and one.tests == model.ALL_TESTS
                   or _runs(process, one)]
            if own:
                cpu = self._cpu_by_process.setdefault(one, {})
                for process in own:
                    cpu[process.handle.pid] = max(proctree.cpu_seconds([process]), cpu.get(process.handle.pid, 0))
                watch = self._watches[one]
                was_idle = watch.idle
                watch.observe(now, own, sum(cpu.values()), proctree.memory_bytes(own))
                if watch.idle != was_idle:
                    self._record(one, now)


def _started_by_runner(process: Process, in_runner: bool = False) -> Iterator[Process]:
    """Yield the children of run_test.py and of the workers of its pool."""
    is_runner = (any(word.endswith('run_test.py') and ' ' not in word for word in process.command[1:3])
                 or in_runner and any('from multiprocessing' in word for word in process.command))
    if in_runner and not is_runner:
        if process.name != 'tee':  # ours, which the runner inherits from bash
            yield process
    else:
        for child in process.children:
            yield from _started_by_runner(child, is_runner)


def _runs(process: Process, one: Launch) -> bool:
    shards = [word for word in process.command if word.startswith('--shard-id=')]
    return f'{one.suite}.py' in process.command and (one.shards == 1 or f'--shard-id={one.shard}' in shards)
