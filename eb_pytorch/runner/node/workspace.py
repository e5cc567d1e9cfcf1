"""The folder of one attempt. Its output and reports stay there until they are known to count."""
from __future__ import annotations

import json
import os
import re
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from eb_pytorch.planning.jobs import Job
from eb_pytorch.records import model
from eb_pytorch.records.model import Finding
from eb_pytorch.runner.node.tail import Tail
from eb_pytorch.runner.node.watch import BAD_EXIT
from eb_pytorch.torch_side.eb_pytorch_protocol import REPORTS_VARIABLE
from eb_pytorch.torchtests import junit, rules
from eb_pytorch.torchtests.output import RunnerOutput

# How Python, the shell, gcc, OpenMP and OpenBLAS say that they got no process, thread or file descriptor. "Resource
# temporarily unavailable" alone is not enough: a socket that times out says that too.
LACK_OF_RESOURCES = re.compile(
    rb"(?:failed!|BlockingIOError:) \[Errno 11\]|failed! \[Errno 24\]|open files in system|can't start new thread"
    rb'|fork: (?:retry: )?Resource temp|Thread creation failed|pthread_create failed')
LAST_BYTES = 20_000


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


class FromTheLog(NamedTuple):
    retries: int = 0
    was_signalled: bool = False
    lacked_resources: bool = False
    told: Sequence[Finding] = ()
    last_lines: str = ''
    bad_exits: int = 0


class Workspace:
    def __init__(self, folders: Folders, number: int, job: Job) -> None:
        self._folders, self._job = folders, job
        self._folder = folders.attempts / str(number)
        self.log, self.journal = self._folder / 'output.log', self._folder / 'journal'
        self._cases = self._folder / 'cases.jsonl'

    def create(self, without: Iterable[str]) -> None:
        """Make the attempt's folder and files. `without` are the cases that need not run."""
        self._folder.mkdir(parents=True)
        self.log.touch()
        self.journal.touch()
        only = self._job.tests.cases
        with self._cases.open('w') as file:
            file.writelines(json.dumps(word) + '\n' for word in (('only', *only) if only else ('without', *without)))

    def arguments(self) -> list[str]:
        """Return the arguments that pytest gets for this attempt."""
        marker = self._job.tests.marker
        return [*([] if marker == model.ALL_TESTS else ['-m', marker]), '-p', 'eb_pytorch_probe',
                f'--eb-pytorch-cases={self._cases}', f'--eb-pytorch-journal={self.journal}']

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

    def read_log(self) -> FromTheLog:
        output, tail, lacked_resources, last = RunnerOutput(), Tail(self.log), False, b''
        bad_exits = 0
        for chunk in tail.chunks():
            output.feed(chunk)
            lacked_resources |= bool(LACK_OF_RESOURCES.search(chunk))
            bad_exits += len(BAD_EXIT.findall(chunk))
            last = (last + chunk)[-LAST_BYTES:]
        tail.close()
        return FromTheLog(retries=sum(one.retries for one in output.launches), lacked_resources=lacked_resources,
                          was_signalled=any(one.signalled for one in output.launches),
                          told=output.failures.of_suite(self._job.suite), last_lines=last.decode(errors='replace'),
                          bad_exits=bad_exits)

    def add_to_log(self, text: str) -> None:
        with self.log.open('a', errors='replace') as file:
            file.write(text)

    def reports(self) -> list[Path]:
        return list((self._folder / 'reports').rglob('*.xml'))

    def publish_reports(self, without: Sequence[str]) -> list[Path]:
        """Move the reports to where the verdict reads them, without the cases that have run again."""
        for file in self.reports() if without else ():
            junit.remove_cases(file, self._job.suite, without)
        return [_move(file, self._folders.reports / file.relative_to(self._folder / 'reports'))
                for file in self.reports()]


def _move(source: Path, target: Path) -> Path:
    target.parent.mkdir(parents=True, exist_ok=True)
    return source.replace(target)
