"""Record the suites of PyTorch's own loop from the outside: by its output and its processes."""
from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from eb_pytorch.errors import Say
from eb_pytorch.machine import proctree
from eb_pytorch.machine.proctree import Process
from eb_pytorch.recording.recorder import Recorder
from eb_pytorch.records import model
from eb_pytorch.records.model import Part
from eb_pytorch.runner.node.tail import Tail
from eb_pytorch.runner.node.watch import SuiteWatch
from eb_pytorch.runner.progress import Progress
from eb_pytorch.torchtests import junit
from eb_pytorch.torchtests.output import Pass, RunnerOutput

# "X failed!" follows "Finished X" by a moment.
SETTLE_SECONDS = 0.3


class StockWatcher:
    def __init__(self, output: Path, reports: Path, max_jobs: int, recorder: Recorder, say: Say) -> None:
        self._tail, self._reports, self._max_jobs = Tail(output), reports, max_jobs
        self._recorder, self._say = recorder, say
        self._output = RunnerOutput()
        self._progress = Progress(say, recorder.now())
        self._pacer = proctree.Pacer(share=0.01, shortest=0.2, longest=10)
        self._watches: dict[Pass, SuiteWatch] = {}
        self._cpu_by_process: dict[Pass, dict[int, float]] = {}
        self._parts: dict[str, dict[int, Part]] = {}

    def poll(self, last: bool = False) -> None:
        now = self._recorder.now()
        for chunk in self._tail.chunks():
            self._output.feed(chunk, now)
        if len(self._output.stock_alone) > self._progress.total:
            self._progress.total = len(self._output.stock_alone)
            self._recorder.selected(self._output.stock_alone)
        for changed in sorted(self._output.changed, key=lambda one: one.number):
            if last or not changed.ended or now - (changed.end or 0) > SETTLE_SECONDS:
                self._output.changed.discard(changed)
                self._record(changed, now)
        if last:
            for watch in self._watches.values():
                watch.close()
            self._tail.close()
        elif self._pacer.due():
            with self._pacer:
                self._sample(now)
            self._progress.break_silence(now, (one.suite for one in self._watches if not one.ended))

    def _record(self, one: Pass, now: float) -> None:
        part = one.part(0.0)._replace(precision=model.MEASURED, max_jobs=self._max_jobs)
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
            self._recorder.add(part)
            if self._output.is_done(one.suite) and all(other.status != model.RUNNING for other in own.values()):
                self._recorder.suite_done(one.suite, junit.count(junit.of_suite(self._reports, one.suite)))
                self._progress.suite_done(now, list(own.values()))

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
    """The children of run_test.py and of the workers of its pool."""
    is_runner = (any(word.endswith('run_test.py') and ' ' not in word for word in process.command[1:3])
                 or in_runner and any('from multiprocessing' in word for word in process.command))
    if in_runner and not is_runner:
        if process.name != 'tee':  # ours, which the runner inherits from bash
            yield process
    else:
        for child in process.children:
            yield from _started_by_runner(child, is_runner)


def _runs(process: Process, one: Pass) -> bool:
    shards = [word for word in process.command if word.startswith('--shard-id=')]
    return f'{one.suite}.py' in process.command and (one.shards == 1 or f'--shard-id={one.shard}' in shards)
