"""The folder of one attempt. Its output and reports stay there until they are known to count."""
from __future__ import annotations

import json
import os
import re
import shutil
from pathlib import Path
from typing import NamedTuple

from eb_pytorch.planning.jobs import Job
from eb_pytorch.records import model
from eb_pytorch.runner.node.tail import Tail
from eb_pytorch.torch_side.eb_pytorch_protocol import REPORTS_VARIABLE
from eb_pytorch.torchtests import junit, rules
from eb_pytorch.torchtests.output import RunnerOutput

# How Python, the shell, gcc, OpenMP and OpenBLAS say that they got no process, thread or file descriptor. "Resource
# temporarily unavailable" alone is not enough: a socket that times out says that too.
LACK_OF_RESOURCES = re.compile(
    rb"(?:failed!|BlockingIOError:) \[Errno 11\]|failed! \[Errno 24\]|open files in system|can't start new thread"
    rb'|fork: (?:retry: )?Resource temp|Thread creation failed|pthread_create failed')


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


class LogFindings(NamedTuple):
    retries: int = 0
    was_signalled: bool = False
    lacked_resources: bool = False


class Workspace:
    def __init__(self, folders: Folders, number: int, job: Job) -> None:
        self._folders, self._job = folders, job
        self._folder = folders.attempts / str(number)
        self.log = self._folder / 'output.log'

    def create(self) -> None:
        self._folder.mkdir(parents=True)
        self.log.touch()
        if self._job.tests.cases is not None:
            (self._folder / 'cases.json').write_text(json.dumps(sorted(self._job.tests.cases)))

    def arguments(self) -> list[str]:
        """For pytest."""
        tests = self._job.tests
        marker = [] if tests.marker == model.ALL_TESTS else ['-m', tests.marker]
        cases = [] if tests.cases is None else [f'--eb-pytorch-cases={self._folder / "cases.json"}']
        return [*marker, '-p', 'eb_pytorch_probe', f'--eb-pytorch-probe={self._folder / "probe"}', *cases]

    def variables(self) -> dict[str, str]:
        variables = {'TORCH_EXTENSIONS_DIR': str(self._folder / 'extensions')}
        if self._job.suite != rules.DELETES_ITS_REPORTS:
            # Relative, as the default is: what a test runs in another folder stays out of the verdict, as in stock.
            variables[REPORTS_VARIABLE] = os.path.relpath(
                self._folder / 'reports' / self._folders.report_kind, self._folders.reports)
        return variables

    def tidy_up(self) -> None:
        """Call when the attempt has ended. The handler of the distributed backends chooses its own report folders."""
        for stray in junit.of_suite(self._folders.reports, self._job.suite):
            _move(stray, self._folder / 'reports' / stray.relative_to(self._folders.reports))
        shutil.rmtree(self._folder / 'extensions', ignore_errors=True)

    def serial_cases(self) -> int | None:
        try:
            return max(map(int, (self._folder / 'probe').read_text().split()))
        except (FileNotFoundError, ValueError):
            return None

    def read_log(self) -> LogFindings:
        output, tail, lacked_resources = RunnerOutput(), Tail(self.log), False
        for chunk in tail.chunks():
            output.feed(chunk)
            lacked_resources |= bool(LACK_OF_RESOURCES.search(chunk))
        tail.close()
        return LogFindings(retries=sum(one.retries for one in output.launches), lacked_resources=lacked_resources,
                           was_signalled=any(one.signalled for one in output.launches))

    def publish_reports(self) -> list[Path]:
        own = self._folder / 'reports'
        return [_move(file, self._folders.reports / file.relative_to(own)) for file in list(own.rglob('*.xml'))]


def _move(source: Path, target: Path) -> Path:
    target.parent.mkdir(parents=True, exist_ok=True)
    return source.replace(target)
