"""The thread in eb that the launchers talk to. It does the I/O for Admission, and tells a listener what happened."""
from __future__ import annotations

import marshal
import os
import selectors
import shlex
import shutil
import socket
import struct
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, Callable, NamedTuple

from eb_pytorch.builder import compiler_identity, launcher
from eb_pytorch.builder.tracker import Tracker
from eb_pytorch.compiling import ninja
from eb_pytorch.compiling.admission import Admission, Ticket
from eb_pytorch.errors import Guard
from eb_pytorch.machine import host, resident
from eb_pytorch.machine.counters import Counters
from eb_pytorch.records import model
from eb_pytorch.records.model import CompiledFile


class Outcome(NamedTuple):
    """A launcher's word on one try."""
    status: int
    killed: bool
    cached: bool
    cpu_seconds: float
    largest_process_bytes: int
    output: bytes


class Caller(NamedTuple):
    connection: socket.socket
    pid: int
    oom_kills_before: int | None


def install_launcher(folder: Path, bound: int, cache: dict[str, Any] | None) -> Path:
    """Returns the program to give to CMake. It is a copy, because the plugin may be upgraded during the compile."""
    for module in (launcher, compiler_identity):
        shutil.copy(str(module.__file__), folder)
    (folder / launcher.SETTINGS).write_bytes(marshal.dumps({'bound': bound, 'cache': cache}))
    program = folder / 'eb-pytorch-launcher'
    program.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, "-IS", str(folder / "launcher.py")])} "$@"\n')
    program.chmod(0o755)
    if host.output_of(str(program), '--', 'true') is None:
        raise ChildProcessError(f'{sys.executable} does not start with the modules of this build loaded')
    return program


class Gate:
    """Lives from the configure step to the end of the install. If it fails, the launchers go on without it."""

    def __init__(self, program: Path, source_folder: Path, admission: Admission, tracker: Tracker,
                 clock: Callable[[], float], guard: Guard) -> None:
        self._program, self._source_folder = program, source_folder
        self._admission, self._tracker, self._clock, self._guard = admission, tracker, clock, guard
        self._counters = Counters()
        self._callers: dict[Ticket, Caller] = {}
        self._ninja = shutil.which('ninja')
        self._lister = ThreadPoolExecutor(1)
        self._build_folders: set[str] = set()
        self._listings: list[Future[list[str]]] = []
        self._next_look = 0.0
        self._selector = selectors.DefaultSelector()
        self._listener = host.listen(program.parent / launcher.SOCKET, socket.SOCK_SEQPACKET)
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._closing = False
        self._thread = threading.Thread(target=self._serve, name='eb-pytorch compile', daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closing = True
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # wakes the thread
        self._thread.join()

    def _serve(self) -> None:
        with self._guard('admit the compiles one by one', 'They go on, as many at once as the largest would allow'):
            try:
                while not self._closing:
                    self._step()
                for ticket in list(self._callers):
                    self._lose(ticket)
            finally:
                for key in list(self._selector.get_map().values()):
                    key.fileobj.close()  # type: ignore[union-attr]
                self._selector.close()
                self._lister.shutdown(wait=False)

    def _step(self) -> None:
        timeout = max(0.0, self._next_look - self._clock()) if self._callers else 1.0
        for key, _ in self._selector.select(timeout):
            if key.fileobj is not self._listener:
                self._receive(key.fileobj, key.data)  # type: ignore[arg-type]
            elif not self._closing:
                self._selector.register(self._listener.accept()[0], selectors.EVENT_READ)
        now = self._clock()
        if self._admission.running and now >= self._next_look:
            self._look_at_memory(now)
        for ticket in self._admission.admit(now):
            self._callers[ticket] = self._callers[ticket]._replace(oom_kills_before=self._counters.oom_kills())
            self._answer(ticket, launcher.GO)
        if self._next_look <= now or now + self._admission.seconds_to_next_look() < self._next_look:
            self._next_look = now + self._admission.seconds_to_next_look()
        with self._guard('show the compile', 'Its progress may be missing'):
            for listing in [listing for listing in self._listings if listing.done()]:
                self._listings.remove(listing)
                self._tracker.planned(listing.result())
            self._tracker.tick(now, {ticket.output: ticket.started for ticket in self._admission.running})

    def _receive(self, connection: socket.socket, ticket: Ticket | None) -> None:
        data = b''
        with suppress(ConnectionError):
            data = connection.recv(2 * launcher.MOST_OUTPUT_SENT)
        if not data:
            self._selector.unregister(connection)
            connection.close()
            if ticket in self._callers:
                self._lose(ticket)
        elif ticket:
            self._end(ticket, Outcome(**marshal.loads(data)))
        else:
            self._greet(connection, **marshal.loads(data))

    def _greet(self, connection: socket.socket, source: str, output: str, folder: str) -> None:
        ticket = self._admission.ask(self._clock(), self._name(folder, source), self._name(folder, output))
        pid = struct.unpack('3i', connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]
        self._callers[ticket] = Caller(connection, pid, None)
        self._selector.modify(connection, selectors.EVENT_READ, ticket)
        if folder not in self._build_folders:
            self._build_folders.add(folder)
            self._listings.append(self._lister.submit(self._object_files, folder))

    def _object_files(self, folder: str) -> list[str]:
        if not self._ninja or not Path(folder, 'build.ninja').exists():
            return []
        return [self._name(folder, name) for name in ninja.object_files(self._ninja, Path(folder), self._program.name)]

    def _name(self, folder: str, path: str) -> str:
        """The same in every run, wherever the build folder is."""
        return os.path.normpath(os.path.join(folder, path)).removeprefix(f'{self._source_folder}/')

    def _end(self, ticket: Ticket, outcome: Outcome) -> None:
        # A compiler that speaks another language is known to be killed only by the kernel's count.
        killed = outcome.killed or (outcome.status != 0
                                    and self._counters.oom_kills() != self._callers[ticket].oom_kills_before)
        status = (model.KILLED if killed else model.FAILED if outcome.status else
                  model.CACHED if outcome.cached else model.COMPILED)
        file = self._file(ticket, status, outcome.cpu_seconds, outcome.largest_process_bytes)
        status, again = self._admission.end(ticket, status, file.peak_memory_bytes or 0)
        with self._guard('record the compile', 'Some files may be missing from the report'):
            self._tracker.ended(file._replace(status=status))
            if outcome.status and not again:
                self._tracker.failed(ninja.Failure(ticket.name, ninja.first_error(
                    outcome.output.decode(errors='replace'), outcome.killed)))
        if not again:
            self._answer(ticket, launcher.DONE)
            del self._callers[ticket]

    def _lose(self, ticket: Ticket) -> None:
        if ticket in self._admission.running:
            self._tracker.ended(self._file(ticket, model.UNFINISHED, None, 0))
        self._admission.forget(ticket)
        del self._callers[ticket]

    def _file(self, ticket: Ticket, status: str, cpu_seconds: float | None, largest_process_bytes: int) -> CompiledFile:
        return CompiledFile(ticket.name, ticket.output, status, start=ticket.started,
                            wall_seconds=self._clock() - ticket.started, cpu_seconds=cpu_seconds,
                            peak_memory_bytes=max(ticket.peak_bytes, largest_process_bytes) or None,
                            waited_seconds=0.0 if ticket.least_bytes else ticket.started - ticket.asked)

    def _answer(self, ticket: Ticket, word: bytes) -> None:
        with suppress(OSError):  # the launcher is gone, and the next receive finds that out
            self._callers[ticket].connection.send(word)

    def _look_at_memory(self, now: float) -> None:
        tree = resident.Tree(os.getpid())
        used = {ticket: tree.bytes_below(self._callers[ticket].pid) for ticket in self._admission.running}
        for ticket in self._admission.observe(now, used, tree.bytes_below(os.getpid()) - sum(used.values())):
            tree.kill_below(self._callers[ticket].pid)
