"""The thread in eb that the launchers talk to. It does the I/O for Admission, and tells the tracker what happened."""
from __future__ import annotations

import marshal
import os
import selectors
import shutil
import socket
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Callable, NamedTuple

import psutil

from eb_pytorch.compiling import launcher_copy, ninja
from eb_pytorch.compiling.admission import Admission, Ticket
from eb_pytorch.compiling.inputs import Inputs
from eb_pytorch.compiling.launcher import main as launcher
from eb_pytorch.compiling.setuptools_side.eb_pytorch_setuptools import NINJA_FILE
from eb_pytorch.compiling.tasks import Invocation, Task
from eb_pytorch.compiling.tracker import Tracker
from eb_pytorch.compiling.twins import Twins
from eb_pytorch.errors import Guard
from eb_pytorch.machine import resident, sockets
from eb_pytorch.machine.counters import Counters
from eb_pytorch.records import model
from eb_pytorch.records.model import CompiledFile


class Outcome(NamedTuple):
    """What a launcher reports of one try at its command."""
    status: int
    killed: bool
    cached: bool
    cpu_seconds: float
    largest_process_bytes: int
    output: bytes
    tools: str | None
    key: str | None


class Caller(NamedTuple):
    """A launcher that has asked for its turn."""
    connection: socket.socket
    pid: int
    invocation: Invocation
    oom_kills_before: int | None = None


class Gate:
    """Gives each launcher its turn. If it fails, the launchers go on without it."""

    def __init__(self, source_folder: Path, admission: Admission, tracker: Tracker, inputs: Inputs,
                 clock: Callable[[], float], guard: Guard, before_the_next: Callable[[], None] = lambda: None) -> None:
        """Start the thread. `before_the_next` is called as each command ends, before the build can start another."""
        self._source_folder, self._before_the_next = source_folder, before_the_next
        self._admission, self._tracker, self._clock, self._guard = admission, tracker, clock, guard
        self._counters, self._twins = Counters(), Twins(source_folder)
        self._callers: dict[Ticket, Caller] = {}
        self._lister = ThreadPoolExecutor(1)
        self._ninja_files: set[str] = set()
        self.before_the_first: Callable[[], None] | None = None
        self._listings: list[Future[list[Task]]] = []
        self._next_look = 0.0
        self._selector = selectors.DefaultSelector()
        self._listener, self.address = sockets.listen(socket.SOCK_SEQPACKET)
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._inputs = inputs
        self._closing = False
        self._thread = threading.Thread(target=self._serve, name='eb-pytorch compile', daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closing = True
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # wakes the thread
        self._thread.join()

    def _serve(self) -> None:
        with self._guard('schedule the compiles by their memory', 'Fewer files are compiled at once'):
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
            elif not self._closing and (connection := sockets.accept(self._listener)):
                self._selector.register(connection, selectors.EVENT_READ)
        now = self._clock()
        if self._admission.running and now >= self._next_look:
            self._look_at_memory(now)
        for ticket in self._admission.admit(now):
            self._callers[ticket] = self._callers[ticket]._replace(oom_kills_before=self._counters.oom_kills())
            self._answer(ticket, launcher.GO + (b'%d' % ticket.task.threads if ticket.is_narrowed else b''))
        if self._next_look <= now or now + self._admission.seconds_to_next_look() < self._next_look:
            self._next_look = now + self._admission.seconds_to_next_look()
        with self._guard('show the compile', 'Its progress may be missing'):
            for listing in [listing for listing in self._listings if listing.done()]:
                self._listings.remove(listing)
                self._tracker.planned(listing.result())
            self._tracker.tick(now, {ticket.task.output: ticket.started for ticket in self._admission.running
                                     if not ticket.task.is_link})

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
            with suppress(psutil.NoSuchProcess):  # the next receive finds that out
                self._greet(connection)

    def _greet(self, connection: socket.socket) -> None:
        process = psutil.Process(sockets.peer_pid(connection))
        words, folder = process.cmdline(), process.cwd()
        if '--' not in words:  # it is ending
            return
        if action := self.before_the_first:
            self.before_the_first = None
            action()
        with self._guard('align the times of generated headers', 'Some files may miss the cache'):
            self._twins.align()
        invocation = Invocation(words[words.index('--') + 1:], folder, process.environ())
        ticket = self._admission.ask(self._clock(), invocation.task(self._source_folder))
        self._callers[ticket] = Caller(connection, process.pid, invocation)
        self._selector.modify(connection, selectors.EVENT_READ, ticket)
        if (ninja_file := invocation.environment.get(NINJA_FILE) or f'{folder}/build.ninja') not in self._ninja_files:
            self._ninja_files.add(ninja_file)
            self._listings.append(self._lister.submit(self._planned_compiles, invocation, Path(ninja_file)))

    def _planned_compiles(self, first: Invocation, ninja_file: Path) -> list[Task]:
        ninja_program = shutil.which('ninja', path=first.environment.get('PATH'))
        if not (ninja_program and ninja_file.exists()):
            return []
        return [first._replace(words=words).task(self._source_folder)
                for words in ninja.compiles(ninja_program, Path(first.folder), ninja_file, launcher_copy.PROGRAM)]

    def _end(self, ticket: Ticket, outcome: Outcome) -> None:
        caller = self._callers[ticket]
        # A compiler that speaks another language is known to be killed only by the kernel's count.
        killed = outcome.killed or (outcome.status != 0 and self._counters.oom_kills() != caller.oom_kills_before)
        status = (model.KILLED if killed else model.FAILED if outcome.status else
                  model.CACHED if outcome.cached else model.COMPILED)
        file = self._file(ticket, status, outcome.cpu_seconds, outcome.largest_process_bytes)
        status, again = self._admission.end(ticket, status, file.peak_memory_bytes or 0)
        if not outcome.status:
            self._inputs.add(caller.invocation, outcome.tools)
        with self._guard('record the compile', 'Some files may be missing from the report'):
            self._tracker.ended(file._replace(status=status, key=outcome.key), ticket.task.is_link)
            if outcome.status and not again:
                self._tracker.command_failed(ticket.task, outcome.output.decode(errors='replace'), outcome.killed)
        if not again:
            self._before_the_next()
            self._answer(ticket, launcher.DONE)
            del self._callers[ticket]

    def _lose(self, ticket: Ticket) -> None:
        if ticket in self._admission.running:
            self._tracker.ended(self._file(ticket, model.UNFINISHED, None, 0), ticket.task.is_link)
        self._admission.forget(ticket)
        del self._callers[ticket]

    def _file(self, ticket: Ticket, status: str, cpu_seconds: float | None, largest_process_bytes: int) -> CompiledFile:
        task = ticket.task
        return CompiledFile(task.name, task.output, status, start=ticket.started,
                            wall_seconds=self._clock() - ticket.started, cpu_seconds=cpu_seconds,
                            peak_memory_bytes=max(ticket.peak_bytes, largest_process_bytes) or None,
                            waited_seconds=0.0 if ticket.least_bytes else ticket.started - ticket.asked,
                            architectures=task.architectures, threads=task.threads)

    def _answer(self, ticket: Ticket, word: bytes) -> None:
        with suppress(OSError):  # the launcher is gone, and the next receive finds that out
            self._callers[ticket].connection.send(word)

    def _look_at_memory(self, now: float) -> None:
        tree = resident.Tree(os.getpid())
        used = {ticket: tree.bytes_below(self._callers[ticket].pid) for ticket in self._admission.running}
        self._admission.observe(now, used, tree.bytes_below(os.getpid()) - sum(used.values()))
        # At every look: a launcher may have been between two of its commands at the last one.
        for ticket in self._admission.running:
            if ticket.is_being_stopped:
                tree.kill_below(self._callers[ticket].pid)
