"""The folder of one attempt. Its output and reports stay there until they are known to count."""
from __future__ import annotations

import json
import re
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from eb_pytorch import paths
from eb_pytorch.planning.jobs import Job
from eb_pytorch.records import model
from eb_pytorch.records.model import Finding
from eb_pytorch.runner.node.scratch import Place
from eb_pytorch.runner.node.tail import Tail
from eb_pytorch.torch_side.eb_pytorch_copy import REPORTS
from eb_pytorch.torch_side.eb_pytorch_protocol import Assignment
from eb_pytorch.torchtests import junit
from eb_pytorch.torchtests.output import RunnerOutput

# How Python, the shell, gcc, OpenMP and OpenBLAS say that they got no process, thread or file descriptor. "Resource
# temporarily unavailable" alone is not enough: a socket that times out says that too.
LACK_OF_RESOURCES = re.compile(
    rb"(?:failed!|BlockingIOError:) \[Errno 11\]|failed! \[Errno 24\]|open files in system|can't start new thread"
    rb'|fork: (?:retry: )?Resource temp|Thread creation failed|pthread_create failed')
LAST_BYTES = 20_000


class FromTheLog(NamedTuple):
    retries: int = 0
    was_signalled: bool = False
    lacked_resources: bool = False
    told: Sequence[Finding] = ()
    last_lines: str = ''


class Workspace:
    def __init__(self, tests: Path, number: int, job: Job) -> None:
        self._published, self._job = tests / REPORTS, job
        self._folder = tests / paths.OWN_FOLDER / str(number)
        self.log, self.journal = self._folder / 'output.log', self._folder / 'journal'
        self.assignment, self.reports_folder = self._folder / 'assignment.json', self._folder / REPORTS
        self.extensions = self._folder / 'extensions'

    def create(self, place: Place, without: Iterable[str], keeps_the_files: bool) -> None:
        """Make the attempt's folder and files. `without` are the cases that need not run."""
        self.reports_folder.mkdir(parents=True)
        self.log.touch()
        self.journal.touch()
        serial = {model.SERIAL_TESTS: True, model.OTHER_TESTS: False}.get(self._job.tests.marker)
        self.assignment.write_text(json.dumps(Assignment(
            str(self.journal), str(self.reports_folder), str(place.copy), str(place.temporary_folder), place.others,
            keeps_the_files, self._job.tests.cases or (), list(without), serial)))

    def tidy_up(self) -> None:
        """Call when the attempt has ended. The runner's output tells that its logs are among the reports."""
        for log in self.reports_folder.glob('*.log'):
            _move(log, self._published / log.name)
        shutil.rmtree(self.extensions, ignore_errors=True)

    def read_log(self) -> FromTheLog:
        output, tail, lacked_resources, last = RunnerOutput(), Tail(self.log), False, b''
        for chunk in tail.chunks():
            output.feed(chunk)
            lacked_resources |= bool(LACK_OF_RESOURCES.search(chunk))
            last = (last + chunk)[-LAST_BYTES:]
        tail.close()
        return FromTheLog(retries=sum(one.retries for one in output.launches), lacked_resources=lacked_resources,
                          was_signalled=any(one.signalled for one in output.launches),
                          told=output.failures.of_suite(self._job.suite), last_lines=last.decode(errors='replace'))

    def add_to_log(self, text: str) -> None:
        with self.log.open('a', errors='replace') as file:
            file.write(text)

    def reports(self) -> list[Path]:
        return list(self.reports_folder.rglob('*.xml'))

    def publish_reports(self, without: Sequence[str]) -> list[Path]:
        """Move the reports to where the verdict reads them, without the cases that have run again."""
        for file in self.reports() if without else ():
            junit.remove_cases(file, self._job.suite, without)
        return [_move(file, self._published / file.relative_to(self.reports_folder)) for file in self.reports()]


def _move(source: Path, target: Path) -> Path:
    target.parent.mkdir(parents=True, exist_ok=True)
    return source.replace(target)
