"""Decide when each compile or link may start, so that together they keep within the memory. It has no I/O.

Ninja limits how many there are. A task waits until its need fits beside the running ones. Needs can be wrong, so
real memory corrects them both ways: a guess is given up when the compiler has stopped growing far below it, and if the
compiles outgrow the memory, the youngest are stopped and wait again.
"""
from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from eb_pytorch.compiling.needs import Need, Needs
from eb_pytorch.compiling.tasks import Task
from eb_pytorch.records import model
from eb_pytorch.units import GIB

# A larger guess is kept for longer: nvcc preprocesses for seconds before it takes its gigabytes.
SETTLING_BYTES_PER_SECOND = GIB
SETTLED_MARGIN = 1.5
GROWTH = 1.02
# No compiler grows faster, which sets how often memory must be looked at.
FASTEST_GROWTH = GIB
SHORTEST_LOOK, LONGEST_LOOK = 0.05, 1.0


@dataclass(eq=False)
class Ticket:
    """One task's place in line, from its launcher's first word to its last. Only Admission writes to it."""
    task: Task
    asked: float
    started: float = 0.0
    need: Need = Need(0, False)
    least_bytes: float = 0
    """What an earlier try has shown it to need. Infinite for the try after a kill, which runs alone."""
    resident_bytes: int = 0
    peak_bytes: int = 0
    last_growth: float = 0.0
    is_being_stopped: bool = False
    is_narrowed: bool = False
    """Whether the task has fewer threads than its command asks for."""
    overtook: Sequence[Ticket] = ()

    @property
    def is_alone(self) -> bool:
        return math.isinf(self.least_bytes)

    def reserved(self, now: float) -> float:
        expected = self.need.memory_bytes
        if self.need.is_guess and self.peak_bytes and now - self.last_growth > expected / SETTLING_BYTES_PER_SECOND:
            expected = min(expected, int(self.peak_bytes * SETTLED_MARGIN))
        return max(expected, self.least_bytes, self.peak_bytes)


class Admission:
    def __init__(self, memory_bytes: float, needs: Needs) -> None:
        """Share out `memory_bytes`. If that is infinite, only the try after a kill ever waits."""
        self._memory_bytes, self._needs = memory_bytes, needs
        self._other_bytes = 0
        self.waiting: list[Ticket] = []
        self.running: list[Ticket] = []
        """The files that run now, oldest first."""

    def ask(self, now: float, task: Task) -> Ticket:
        self.waiting.append(ticket := Ticket(task, now))
        return ticket

    def admit(self, now: float) -> list[Ticket]:
        """Return the waiting files that may start now, and count them as running."""
        admitted = []
        for ticket in list(self.waiting):
            self._narrow(ticket)
            if self._fits(now, ticket, self.running) and self._does_not_delay_the_first(now, ticket):
                ticket.started = ticket.last_growth = now
                ticket.overtook = self.waiting[:self.waiting.index(ticket)]
                self.waiting.remove(ticket)
                self.running.append(ticket)
                admitted.append(ticket)
        return admitted

    def observe(self, now: float, resident: Mapping[Ticket, int], other_bytes: int) -> list[Ticket]:
        """Return those that must be stopped now. `other_bytes` is the rest of the build, such as code generators."""
        self._other_bytes = other_bytes
        for ticket in self.running:
            ticket.resident_bytes = resident.get(ticket, 0)
            if ticket.resident_bytes > ticket.peak_bytes * GROWTH:
                ticket.last_growth = now
            ticket.peak_bytes = max(ticket.peak_bytes, ticket.resident_bytes)
        # The oldest always goes on, so the build always gets somewhere.
        younger = [ticket for ticket in self.running if not ticket.is_being_stopped][:0:-1]
        stopped = []
        for ticket in sorted(younger, key=lambda one: one.resident_bytes <= one.need.memory_bytes):
            if self._headroom() < 0:
                ticket.is_being_stopped = True
                stopped.append(ticket)
        return stopped

    def seconds_to_next_look(self) -> float:
        return min(LONGEST_LOOK, max(SHORTEST_LOOK, self._headroom() / FASTEST_GROWTH / max(1, len(self.running))))

    def end(self, ticket: Ticket, status: str, peak_bytes: int) -> tuple[str, bool]:
        """Note that a try has ended. Return what it counts as, and whether the file now waits for another try."""
        self.running.remove(ticket)
        ticket.overtook = ()
        if ticket.is_being_stopped and status in (model.FAILED, model.KILLED):
            status = model.STOPPED
        if status != model.CACHED:
            self._needs.learn(ticket.task, peak_bytes)
        again = status == model.STOPPED or (status == model.KILLED and not ticket.is_alone)
        if again:
            ticket.least_bytes = math.inf if status == model.KILLED else max(ticket.least_bytes, 2 * peak_bytes)
            ticket.resident_bytes = ticket.peak_bytes = 0
            ticket.is_being_stopped = False
            self.waiting.insert(0, ticket)
        return status, again

    def forget(self, ticket: Ticket) -> None:
        """Drop a ticket whose launcher is gone."""
        self.waiting = [other for other in self.waiting if other is not ticket]
        self.running = [other for other in self.running if other is not ticket]

    def _narrow(self, ticket: Ticket) -> None:
        """Set what the file needs. nvcc gets fewer threads if it would not fit even alone, and one after a kill."""
        ticket.need = self._needs.of(ticket.task)
        while ticket.task.threads > 1 and (ticket.is_alone or ticket.need.memory_bytes > self._memory_bytes):
            ticket.task, ticket.is_narrowed = ticket.task._replace(threads=ticket.task.threads - 1), True
            ticket.need = self._needs.of(ticket.task)

    def _headroom(self) -> float:
        staying = sum(ticket.resident_bytes for ticket in self.running if not ticket.is_being_stopped)
        return self._memory_bytes - self._other_bytes - staying

    def _fits(self, now: float, ticket: Ticket, beside: list[Ticket]) -> bool:
        if not beside:
            return True
        wanted = ticket.reserved(now) + sum(other.reserved(now) for other in beside)
        return not math.isinf(wanted) and wanted + self._other_bytes <= self._memory_bytes

    def _does_not_delay_the_first(self, now: float, ticket: Ticket) -> bool:
        """Return whether a file may overtake: the first in line must still fit beside all that have overtaken it."""
        first = self.waiting[0]
        overtakers = [other for other in self.running if first in other.overtook]
        return ticket is first or self._fits(now, first, [ticket, *overtakers])
