"""Write the record of an install as it happens. No fault in here reaches the install."""
from __future__ import annotations

import os
import resource
import shutil
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from eb_pytorch import units
from eb_pytorch.errors import Guard, is_from_a_signal
from eb_pytorch.machine import host
from eb_pytorch.records import attachments, model, record, store
from eb_pytorch.records.model import Cases, Compile, CompiledFile, End, Facts, Header, Part, Sample, Step, SuiteFindings
from eb_pytorch.records.monitor import Monitor


class AppendOnly:
    """A file of lines. After a write has failed it takes no more: they would turn a cut last line into damage."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.size = path.stat().st_size if path.exists() else 0
        self.is_whole = True
        self._file: int | None = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)

    def write(self, line: bytes) -> None:
        try:
            while line and self._file is not None:
                count = os.write(self._file, line)
                line, self.size = line[count:], self.size + count
        except OSError:
            self.is_whole = False
            self.close()
            raise

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            os.close(file)


class Recorder:
    """Writes one run's record and keeps its clock. Any thread may call it. Until `begin`, it drops what it is given."""

    def __init__(self, guard: Guard) -> None:
        self.guard = guard
        self.id: str | None = None
        self.started = time.time()
        self._origin = time.monotonic()
        self._record: AppendOnly | None = None
        self._attachments: dict[str, AppendOnly] = {}
        self._held: list[bytes] | None = None
        self._steps = 0
        self._lock = threading.RLock()
        self._monitor: Monitor | None = None

    def now(self) -> float:
        return time.monotonic() - self._origin

    def hold(self) -> None:
        """Keep what is given before `begin`, for a run that may turn out to need no record."""
        self._held = []

    def begin(self, folder: Path, name: str, facts: Facts | None = None, **more: Any) -> None:
        """Open the record. `more` are other fields of its header."""
        with self.guard(f'write a record in {folder}', 'Set EB_PYTORCH_STORE to a folder that you can write to'):
            run_id = store.new_id(self.started, os.urandom(4).hex())
            path = folder / f'{run_id}{store.SUFFIX}'
            store.write_whole(path, record.header_line(Header(
                run_id, name, self.started, host=host.name(), pid=os.getpid(),
                pid_start=host.process_start(os.getpid()), pid_space=host.pid_space(), user=host.user(), **more)))
            with self._lock:
                self.id, self._record = run_id, AppendOnly(path)
                self._write(b''.join([record.line_of(facts) if facts else b'', *(self._held or ())]))
            self._monitor = Monitor(self.now, self.add, self.guard)

    def watch_gpus(self, uuids: Sequence[str]) -> None:
        if self._monitor:
            self._monitor.gpus = uuids

    def add(self, item: (Facts | Step | Part | Sample | Compile | Cases | model.Check | model.Space | model.Speed
                         | model.Timing)) -> None:
        with self.guard('write its record'):
            self._write(record.line_of(item))

    @property
    def path(self) -> Path | None:
        return self._record.path if self._record else None

    def attach(self, item: CompiledFile | SuiteFindings, is_link: bool = False) -> None:
        with self.guard('write its record'):
            if isinstance(item, CompiledFile):
                self._attach_line(attachments.LINKS if is_link else attachments.COMPILED_FILES, record.line_of(item))
            else:
                self._attach_line(attachments.FINDINGS, record.findings_line(item))

    def attach_skips(self, suite: str, cases: Sequence[str]) -> None:
        with self.guard('write its record'):
            self._attach_line(attachments.SKIPPED, record.skipped_line(suite, cases))

    def _attach_line(self, name: str, line: bytes) -> None:
        with self._lock:
            if self._record:
                if name not in self._attachments:
                    (folder := attachments.folder_of(self._record.path)).mkdir(exist_ok=True)
                    self._attachments[name] = AppendOnly(folder / name)
                self._attachments[name].write(line)

    def attach_file(self, name: str, content: bytes) -> str | None:
        """Store a file beside the record. Return its name, or None if it could not be written."""
        with self.guard('keep a log', "eb's own log has it"):
            if self._record:
                store.write_whole(attachments.folder_of(self._record.path) / name, content)
                return name
        return None

    def selected(self, stock_alone: Mapping[str, bool]) -> None:
        with self.guard('write its record'):
            self._write(record.line('selected', {'suites': stock_alone}))

    def suite_done(self, suite: str, counts: Mapping[str, int] | None) -> None:
        with self.guard('write its record'):
            self._write(record.line('done', {'suite': suite, 'counts': counts}))

    @contextmanager
    def step(self, name: str) -> Iterator[None]:
        step, cpu_before = Step(self._steps, name, start=self.now()), _cpu_seconds()
        self._steps += 1
        self.add(step)
        try:
            yield
            status = model.SUCCESS
        except BaseException as error:
            status = status_after(error)
            raise
        finally:
            with self.guard(f'measure the {name} step'):
                step = step._replace(status=status, wall_seconds=self.now() - (step.start or 0),
                                     cpu_seconds=_cpu_seconds() - cpu_before)
                peak, compiler = self._monitor.take_peaks() if self._monitor else (None, None)
                step = step._replace(peak_memory_bytes=peak, compiler_memory_bytes=compiler)
            self.add(step)

    def end(self, status: str, reason: str | None = None) -> None:
        with self.guard('stop sampling'):
            if self._monitor:
                self._monitor.stop()
        end = End(status, self.now(), reason and units.headline(reason))
        with self.guard('write its record'):
            if self._record:
                end = store.read(self._record.path)._replace(end=end).summary().end
        with self.guard('write its record'), self._lock:
            if self._record:
                self._write(record.line_of(end, offset=self._record.size))
            for file in filter(None, (self._record, *self._attachments.values())):
                file.close()

    def copy_to(self, folder: Path) -> None:
        """Put the record beside eb's log. With --read-only-installdir the folder is opened for a moment, as eb does."""
        with self.guard(f'copy its record to {folder}', 'The store has it'):
            if self._record and self._record.is_whole:
                folder.mkdir(exist_ok=True)
                mode = folder.stat().st_mode
                folder.chmod(mode | 0o200)
                try:
                    copy = shutil.copyfile(self._record.path, folder / f'{store.COPY_PREFIX}{self._record.path.name}')
                    for file in (copy, *attachments.copy(self._record.path, copy)):
                        file.chmod(mode & 0o666)
                    with suppress(FileNotFoundError):
                        attachments.folder_of(copy).chmod(mode)
                finally:
                    folder.chmod(mode)

    def _write(self, line: bytes) -> None:
        with self._lock:
            if self._record:
                self._record.write(line)
            elif self._held is not None:
                self._held.append(line)


def status_after(error: BaseException) -> str:
    """Return the status of a step or run that this error has ended."""
    return model.INTERRUPTED if is_from_a_signal(error) else getattr(error, 'run_status', model.FAILED)


def _cpu_seconds() -> float:
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)
