"""Write the record of an install as it happens. No fault in here reaches the install."""
from __future__ import annotations

import os
import resource
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from eb_pytorch.errors import Guard
from eb_pytorch.machine import host
from eb_pytorch.recording.monitor import Monitor
from eb_pytorch.records import model, record, store
from eb_pytorch.records.model import End, Facts, Header, Part, Sample, Step

COPY_PREFIX = 'eb-pytorch-'


class Recorder:
    """Until `begin`, and after a write has failed, it drops what it is given."""

    def __init__(self, guard: Guard) -> None:
        self.guard = guard
        self.id: str | None = None
        self.started = time.time()
        self._origin = time.monotonic()
        self._path: Path | None = None
        self._file: int | None = None
        self._written = self._steps = 0
        self._lock = threading.RLock()
        self._monitor: Monitor | None = None

    def now(self) -> float:
        return time.monotonic() - self._origin

    def begin(self, folder: Path, name: str) -> None:
        with self.guard(f'write a record in {folder}'):
            run_id = store.new_id(self.started, os.urandom(4).hex())
            folder.mkdir(parents=True, exist_ok=True)
            # It gets its name once it has a header, so a reader never takes it for a damaged record.
            draft, path = folder / f'.{run_id}.tmp', folder / f'{run_id}{store.SUFFIX}'
            try:
                draft.write_bytes(header := record.header_line(Header(
                    run_id, name, self.started, host.name(), os.getpid(), host.process_start(os.getpid()),
                    host.pid_space())))
                draft.rename(path)
            finally:
                draft.unlink(missing_ok=True)
            self._file, self._written = os.open(path, os.O_WRONLY | os.O_APPEND), len(header)
            self.id, self._path = run_id, path
            self._monitor = Monitor(self.now, self.add, self.guard)

    def add(self, item: Facts | Step | Part | Sample) -> None:
        with self.guard('write its record'):
            self._write(record.line_of(item))

    def selected(self, stock_alone: Mapping[str, bool]) -> None:
        with self.guard('write its record'):
            self._write(record.line('selected', {'suites': stock_alone}))

    def suite_done(self, suite: str, counts: Mapping[str, int] | None) -> None:
        with self.guard('write its record'):
            self._write(record.line('done', {'suite': suite, 'counts': counts}))

    @contextmanager
    def step(self, name: str) -> Iterator[None]:
        step, cpu_before, status = Step(self._steps, name, start=self.now()), _cpu_seconds(), model.INTERRUPTED
        self._steps += 1
        self.add(step)
        try:
            yield
            status = model.SUCCESS
        except Exception as error:
            status = getattr(error, 'run_status', model.FAILED)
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
        with self.guard('close its record'), self._lock:
            self._write(record.line_of(End(status, self.now(), reason and reason[:300]), offset=self._written))
            self._close()

    def copy_to(self, folder: Path) -> None:
        """With --read-only-installdir the folder is opened for a moment, as eb does for its log."""
        with self.guard(f'copy its record to {folder}'):
            if self._path:
                folder.mkdir(exist_ok=True)
                mode = folder.stat().st_mode
                folder.chmod(mode | 0o200)
                try:
                    copy = folder / f'{COPY_PREFIX}{self._path.name}'
                    copy.write_bytes(self._path.read_bytes())
                    copy.chmod(mode & 0o666)
                finally:
                    folder.chmod(mode)

    def _write(self, line: bytes) -> None:
        with self._lock:
            try:
                while line and self._file is not None:
                    count = os.write(self._file, line)
                    line, self._written = line[count:], self._written + count
            except OSError:
                self._path = None
                self._close()  # a later line would turn a cut last line into a damaged record
                raise

    def _close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            os.close(file)


def _cpu_seconds() -> float:
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)
