"""A folder of records, one file for each run. It takes no locks: many jobs write to it at once, often over NFS."""
from __future__ import annotations

import math
import os
import re
import time
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Callable

from eb_pytorch import units
from eb_pytorch.errors import Say, UserError
from eb_pytorch.machine import host
from eb_pytorch.records import attachments, model, outline, record
from eb_pytorch.records.model import Header, Run, Summary
from eb_pytorch.records.outline import Outline
from eb_pytorch.records.record import BadRecord

SUFFIX = '.jsonl'
COPY_PREFIX = 'eb-pytorch-'  # in an install folder
# A live run writes at least every 30 s. The rest allows for NFS caches and for clocks that differ.
HEARTBEAT_TIMEOUT = 300
LARGEST_RECORD = 256 * units.MIB
# What `new_id` makes.
OWN_ID = re.compile(r'(\d{8}-\d{6}|undated)-[0-9a-f]{6,}')
Filter = Callable[[Run], bool]


def new_id(started: float | None, unique: str) -> str:
    return f'{time.strftime("%Y%m%d-%H%M%S", time.localtime(started)) if started else "undated"}-{unique}'


def has_suites(run: Run) -> bool:
    return bool(run.suites)


def has_compiled(run: Run) -> bool:
    return run.compile is not None and run.compile.done > run.compile.cached


def write_whole(target: Path, content: bytes) -> None:
    """Write a file so that a reader finds all of it or nothing, never half of it."""
    draft = target.with_name(f'.{os.urandom(8).hex()}.tmp')
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        draft.write_bytes(content)
        draft.rename(target)
    finally:
        draft.unlink(missing_ok=True)


def is_a_record(path: Path) -> bool:
    return record.MAGIC in _head(str(path))[:30]


def read(path: Path) -> Run:
    try:
        return _read(str(path))
    except (BadRecord, OSError) as error:
        raise UserError(_complaint(str(path), error)) from None


def _read(path: str, outcomes_only: bool = False) -> Run:
    with open(path, 'rb') as file:
        status = os.fstat(file.fileno())
        if status.st_size > LARGEST_RECORD:
            raise BadRecord(f'is over {units.size(LARGEST_RECORD)}, far more than any run writes')
        contents = record.RecordReader(file.read(), outcomes_only)
    return contents.run(live=contents.end is None and _is_live(contents.header, status.st_mtime))._replace(path=path)


def _is_live(header: Header, last_write: float) -> bool:
    if header.pid and header.host == host.name() and header.pid_space == host.pid_space():
        return host.process_start(header.pid) == header.pid_start
    return time.time() - last_write < HEARTBEAT_TIMEOUT


def _summary(path: str) -> Summary:
    """Return the summary of a record. For a run that has ended, its first two lines and its last are enough."""
    file = os.open(path, os.O_RDONLY)  # a file object costs as much as the reading
    try:
        if len(lines := os.read(file, 8192).split(b'\n', 2)) < 3:
            lines = [*os.pread(file, 2 * units.MIB, 0).split(b'\n', 2), b'']
        tail_start = max(0, os.lseek(file, 0, os.SEEK_END) - 2048)
        tail = os.pread(file, 2048, tail_start)
    finally:
        os.close(file)
    header, last_line = record.parse_header(lines[0]), tail.rfind(b'\n', 0, -1) + 1
    end = record.parse_end(tail[last_line:], tail_start + last_line) or _read(path).summary().end
    return Summary(header, end, *record.peek_machine(lines[1]))


def _ended(run: Run) -> Run:
    """Return the run as one that has ended.

    A fresh copy of a record that has no end looks alive, but nothing will ever be added to it.
    """
    if run.end.status != model.RUNNING or not run.path:
        return run
    found = record.RecordReader(Path(run.path).read_bytes()).run(live=False)._replace(path=run.path)
    return found._replace(end=found.end._replace(reason=model.COPIED_BEFORE_ITS_END))


def _is_an_earlier_copy(stored: Path, run: Run) -> bool:
    try:
        end = _read(str(stored)).end
    except BadRecord:
        return False
    return end.reason == model.COPIED_BEFORE_ITS_END and (
        (run.end.wall_seconds or 0) > (end.wall_seconds or 0) or run.end.reason != end.reason)


def _complaint(path: str, error: Exception) -> str:
    problem = f'cannot be read: {error.strerror}' if isinstance(error, OSError) else error
    return f'The record {path} {problem}.'


def _head(path: str) -> bytes:
    file = os.open(path, os.O_RDONLY)
    try:
        return os.read(file, 512)
    finally:
        os.close(file)


class Store:
    """A folder of records, as it was when first asked. A bad record is skipped with a warning."""

    def __init__(self, folder: Path, warn: Say) -> None:
        self.folder = folder
        self._warn = warn
        self._summaries: dict[str, Summary | None] = {}
        self._files: dict[str, str] = {}

    def path(self, run_id: str) -> Path:
        return Path(self._files.get(run_id) or self.folder / f'{run_id}{SUFFIX}')

    def summaries(self) -> list[Summary]:
        """Return the summaries of all runs, oldest first."""
        found = {summary.header.id: summary for summary in map(self._summary, self._paths) if summary}
        return sorted(found.values(), key=lambda summary: (summary.header.started or 0, summary.header.id))

    def newest_first(self, before: float = math.inf) -> Iterator[Summary]:
        """Yield the summaries, newest first. This reads no more of a large store than the caller takes."""
        seen = set()
        for started, path in self._by_start:
            if started < before and (summary := self._summary(path)) and summary.header.id not in seen:
                seen.add(summary.header.id)
                yield summary

    def of_pytorch(self) -> Iterator[Summary]:
        """Yield the summaries of PyTorch's own runs, newest first. Other software is only meant where it is named."""
        return (summary for summary in self.newest_first() if summary.header.kind != model.DOWNSTREAM)

    def called(self, name: str | None) -> Iterator[Summary]:
        """Yield the summaries of one easyconfig, or without a name those of any PyTorch, newest first."""
        return (one for one in self.newest_first() if one.header.name == name) if name else self.of_pytorch()

    def runs(self, summaries: Iterable[Summary], outcomes_only: bool = False) -> Iterator[Run]:
        for summary in summaries:
            path = str(self.path(summary.header.id))
            try:
                yield _read(path, outcomes_only)
            except (BadRecord, OSError) as error:
                self._skip(path, error)

    def outlines(self, summaries: Iterable[Summary], suite: str | None) -> Iterator[Outline]:
        """Yield what a history needs of each run, or of one suite in it."""
        for summary in summaries:
            path = self.path(summary.header.id)
            try:
                found = outline.of(path.read_bytes(), suite, summary.end.status == model.RUNNING)
                yield found._replace(run=found.run._replace(end=summary.end))
            except (BadRecord, OSError) as error:
                self._skip(str(path), error)

    def find(self, prefix: str) -> Run:
        """Return the run whose id starts with `prefix`, or the latest run of the easyconfig of that name."""
        named = [path for path in self._paths if os.path.basename(path).startswith(prefix)]
        if len(named) == 1 or str(self.path(prefix)) in named:
            return read(Path(named[0]) if len(named) == 1 else self.path(prefix))
        # A copy from an install folder has another file name than its id.
        ids = [summary.header.id for summary in self.summaries() if summary.header.id.startswith(prefix)]
        if len(ids) > 1 and prefix not in ids:
            raise UserError(f'{prefix!r} matches {len(ids)} runs: {units.some_of(ids)}. Give more of the id.')
        if not ids:
            name = self.easyconfig_called(prefix)
            for run in self.runs(self.called(name) if name else ()):
                return run
            raise UserError(f'{prefix!r} is neither a file nor a run or an easyconfig in {self.folder}. '
                            "See 'eb-pytorch list'.")
        return read(self.path(prefix if prefix in ids else ids[0]))

    def easyconfig_called(self, given: str) -> str | None:
        """Return the name of the easyconfig that is `given` by its name, file or module, if the store has a run of it.
        """
        name = os.path.basename(given).removesuffix('.eb') if given.endswith('.eb') else given.replace('/', '-')
        return name if any(summary.header.name == name for summary in self.newest_first()) else None

    def running(self) -> list[Header]:
        return [summary.header for summary in self.summaries() if summary.end.status == model.RUNNING]

    def latest(self) -> Run:
        for run in self.runs(self.of_pytorch()):
            return run
        for other in self.newest_first():
            raise UserError(f'{self.folder} has no run of PyTorch itself. To see one of other software, name it, as in '
                            f"'eb-pytorch report {other.header.name}'.")
        raise UserError(f"{self.folder} has no runs. Install with the plugin, read old logs with 'eb-pytorch import', "
                        'or set EB_PYTORCH_STORE to the folder that the install used.')

    def recent(self, name: str | None, count: int, wanted: Filter = has_suites, kind: str = model.INSTALL) -> list[Run]:
        """Return up to `count` ended runs that are `wanted`: those of easyconfig `name` first, and the newest first.

        One PyTorch learns from any other. A run of another `kind` of software only learns from its own easyconfig.
        """
        alike = self.called(name) if kind == model.DOWNSTREAM else self.of_pytorch()
        ended = [summary for summary in alike if summary.end.status != model.RUNNING]
        ended.sort(key=lambda summary: summary.header.name != name)
        return list(islice((run for run in self.runs(ended[:10 * count]) if wanted(run)), count))

    def add(self, run: Run) -> bool:
        """Store a run as it is now, unless as much of it is there. Return whether it was stored."""
        target = self.folder / f'{run.header.id}{SUFFIX}'
        findings = attachments.folder_of(target) / attachments.FINDINGS
        try:
            if run.findings and not findings.exists():  # also for a log that an earlier release has imported
                write_whole(findings, b''.join(map(record.findings_line, run.findings.values())))
            if target.exists() and not _is_an_earlier_copy(target, _ended(run)):
                return False
            if run.path:
                attachments.copy(Path(run.path), target)
            write_whole(target, record.dump(_ended(run)))
        except OSError as error:
            raise UserError(f'Cannot write to {self.folder}: {error.strerror}. '
                            'Set EB_PYTORCH_STORE to a folder that you can write to.') from None
        return True

    def as_stored(self, run: Run) -> Run:
        return read(self.path(run.header.id)) if run.end.status == model.RUNNING else run

    @cached_property
    def _paths(self) -> list[str]:
        try:
            with os.scandir(self.folder) as entries:
                return [entry.path for entry in entries if entry.name.endswith(SUFFIX) and entry.is_file()]
        except FileNotFoundError:
            return []
        except OSError as error:
            raise UserError(f'Cannot read the store {self.folder}: {error.strerror}. Check EB_PYTORCH_STORE.') from None

    @cached_property
    def _by_start(self) -> list[tuple[float, str]]:
        starts = []
        for path in self._paths:
            try:
                started = record.peek_start(_head(path))
            except OSError:
                started = None
            if started is None and (summary := self._summary(path)):
                started = summary.header.started
            starts.append((started or 0.0, path))
        return sorted(starts, reverse=True)

    def _summary(self, path: str) -> Summary | None:
        if path not in self._summaries:
            try:
                self._summaries[path] = summary = _summary(path)
                self._files[summary.header.id] = path
            except (BadRecord, OSError) as error:
                self._skip(path, error)
        return self._summaries[path]

    def _skip(self, path: str, error: Exception) -> None:
        if self._summaries.get(path, True):
            self._warn(f'{_complaint(path, error)} It is skipped.')
        self._summaries[path] = None
