"""One run of one job. Its output and reports stay in a folder of its own until they are known to count."""
from __future__ import annotations

import os
import shutil
from pathlib import Path
from typing import Any, NamedTuple

from eb_pytorch.errors import Guard, Say
from eb_pytorch.machine import proctree
from eb_pytorch.machine.proctree import Process
from eb_pytorch.planning.schedule import Job
from eb_pytorch.records import model
from eb_pytorch.records.model import Part
from eb_pytorch.runner.node.hangs import HangWatch
from eb_pytorch.runner.node.tail import Tail
from eb_pytorch.runner.node.watch import SuiteWatch
from eb_pytorch.torchtests import junit, rules
from eb_pytorch.torchtests.output import RunnerOutput

REPORTS_VARIABLE = 'TEST_REPORT_SOURCE_OVERRIDE'


class Folders(NamedTuple):
    tests: Path
    report_kind: str

    @property
    def reports(self) -> Path:
        """Where the stock verdict looks."""
        return self.tests / 'test-reports'

    @property
    def attempts(self) -> Path:
        return self.tests / '.eb-pytorch'


class Attempt:
    def __init__(self, job: Job, part: Part, folders: Folders, idle_timeout: float, say: Say) -> None:
        self.job, self.part, self._folders = job, part, folders
        self.folder = folders.attempts / str(part.number)
        self.log = self.folder / 'output.log'
        self.folder.mkdir(parents=True)
        self.log.touch()
        self.watch = SuiteWatch(str(job), part.start or 0.0, say)
        self.watch.follow(str(self.log))
        self.hang_watch = HangWatch(self.watch, idle_timeout, part.start or 0.0, say)
        self.keeper_pid: int | None = None
        self.oom_kills_before: int | None = None
        self.shared = self.evicted = self.was_killed = False
        self.ran_to_its_end = False
        self.failure: str | None = None

    @property
    def test(self) -> tuple[str, int, int]:
        return self.job.suite, self.job.shard, self.job.shards

    def arguments(self) -> list[str]:
        marker = [] if self.job.tests == model.ALL_TESTS else ['-m', self.job.tests]
        return [*marker, '-p', 'eb_pytorch_probe', f'--eb-pytorch-probe={self.folder / "probe"}']

    def variables(self) -> dict[str, str]:
        variables = {'TORCH_EXTENSIONS_DIR': str(self.folder / 'extensions')}
        if self.job.suite != rules.DELETES_ITS_REPORTS:
            # Relative, as the default is: what a test runs in another folder stays out of the verdict, as in stock.
            variables[REPORTS_VARIABLE] = os.path.relpath(
                self.folder / 'reports' / self._folders.report_kind, self._folders.reports)
        return variables

    def observe(self, now: float, keeper: Process) -> None:
        # The keeper and the worker are forks of the runner. What they start is the suite.
        workers = [child for child in keeper.children if child.command == keeper.command]
        test_processes = [child for worker in workers for child in worker.children]
        self.watch.observe(now, test_processes, proctree.cpu_seconds([keeper]), proctree.memory_bytes(keeper.children))
        self.hang_watch.check(now, test_processes)

    def finish(self, wall_seconds: float, cpu_seconds: float, largest_process_bytes: int,
               result: dict[str, Any] | None, guard: Guard) -> None:
        self.watch.close()
        self.ran_to_its_end = result is not None
        self.failure = result['failure'] if result else f'{self.job} failed! Received signal: SIGKILL'
        retries, signalled = 0, False
        with guard("read a suite's output"):
            retries, signalled = self._read_output()
        self.was_killed = signalled or 'Received signal' in (self.failure or '')
        status = (model.PASSED if not self.failure else model.TIMEOUT if self.hang_watch.hangs
                  else model.KILLED if self.was_killed else model.FAILED)
        self.part = self.part._replace(
            status=status, wall_seconds=wall_seconds, cpu_seconds=cpu_seconds, idle=False, retries=retries,
            peak_memory_bytes=max(self.watch.peak_memory_bytes, largest_process_bytes) or None,
            hangs=self.hang_watch.hangs)
        # The handler of the distributed backends chooses its own report folders.
        for stray in junit.of_suite(self._folders.reports, self.job.suite):
            _move(stray, self.folder / 'reports' / stray.relative_to(self._folders.reports))
        shutil.rmtree(self.folder / 'extensions', ignore_errors=True)

    def serial_tests(self) -> int | None:
        """How many the whole file has. None if pytest never got as far as collecting."""
        try:
            return max(map(int, (self.folder / 'probe').read_text().split()))
        except (OSError, ValueError):
            return None

    def publish_reports(self) -> list[Path]:
        own = self.folder / 'reports'
        return [_move(file, self._folders.reports / file.relative_to(own)) for file in list(own.rglob('*.xml'))]

    def _read_output(self) -> tuple[int, bool]:
        output, tail = RunnerOutput(), Tail(self.log)
        for chunk in tail.chunks():
            output.feed(chunk)
        tail.close()
        return sum(one.retries for one in output.passes), any(one.signalled for one in output.passes)


def _move(source: Path, target: Path) -> Path:
    target.parent.mkdir(parents=True, exist_ok=True)
    return source.replace(target)
