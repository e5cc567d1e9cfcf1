"""The scheduler: which job may start now and where, and how long all of them take. Runs and plans share it."""
from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from eb_pytorch.machine import budget
from eb_pytorch.planning import jobs
from eb_pytorch.planning.estimate import Estimates
from eb_pytorch.planning.jobs import Capacity, Job
from eb_pytorch.torch_side.eb_pytorch_protocol import SelectedSuite

STOCK_CAPACITY = Capacity(budget.STOCK_POOL_SIZE)


class Placed(NamedTuple):
    job: Job
    gpu: int | None = None
    """Which of the GPUs has its share, counted from 0."""


class Booking(NamedTuple):
    job: Job
    start: float
    end: float


def next_job(queue: Iterable[Job], running: Collection[Placed], capacity: Capacity) -> Placed | None:
    """The first job whose locks are free, if it fits. Small jobs do not overtake it, or it would starve."""
    held = {lock for other in running for lock in other.job.needs.locks}
    job = next((job for job in queue if held.isdisjoint(job.needs.locks)), None)
    if job is None:
        return None
    placed = Placed(job, _emptiest_gpu(running, capacity) if job.needs.gpu_share else None)
    return placed if not running or _fit_together([placed, *running], capacity) else None


def _emptiest_gpu(running: Collection[Placed], capacity: Capacity) -> int | None:
    return min(range(capacity.gpus), key=lambda gpu: _share_of(gpu, running), default=None)


def _share_of(gpu: int, placed: Iterable[Placed]) -> float:
    return sum(one.job.needs.gpu_share for one in placed if one.gpu == gpu)


def _fit_together(placed: Sequence[Placed], capacity: Capacity) -> bool:
    needs = [one.job.needs for one in placed]
    return (not any(one.alone for one in needs)
            and sum(one.cpus for one in needs) <= capacity.cpus
            and sum(one.memory_bytes for one in needs) <= capacity.memory_bytes
            and all(round(_share_of(gpu, placed), 9) <= 1 for gpu in range(capacity.gpus)))


def simulate(queued: Iterable[Job], capacity: Capacity, begun: Iterable[Job] = ()) -> list[Booking]:
    """When each job would run. The `begun` ones run from time 0, for the seconds that they have left."""
    queue, now = list(queued), 0.0
    bookings = [Booking(job, 0.0, job.seconds) for job in begun]
    running = sorted((booking.end, number, Placed(booking.job)) for number, booking in enumerate(bookings))
    while queue:
        if placed := next_job(queue, [one for _, _, one in running], capacity):
            queue.remove(placed.job)
            heapq.heappush(running, (now + placed.job.seconds, len(bookings), placed))
            bookings.append(Booking(placed.job, now, now + placed.job.seconds))
        else:
            now = heapq.heappop(running)[0]
    return bookings


def makespan(bookings: Iterable[Booking]) -> float:
    return max((booking.end for booking in bookings), default=0.0)


def lower_bound(queued: Sequence[Job], capacity: Capacity) -> float:
    """No order of these jobs ends sooner."""
    shared = [job for job in queued if not job.needs.alone]
    return sum(job.seconds for job in queued if job.needs.alone) + max([
        sum(job.seconds * job.needs.cpus for job in shared) / capacity.cpus,
        sum(job.seconds * job.needs.memory_bytes for job in shared) / capacity.memory_bytes,
        *(job.seconds for job in shared), *jobs.seconds_by_lock(shared).values()])


class Plan(NamedTuple):
    capacity: Capacity
    bookings: list[Booking]
    predicted_seconds: float
    stock_seconds: float
    lower_bound_seconds: float
    sources: dict[str, int]
    """How many suites have their estimate from each source."""


def plan(selected: Sequence[SelectedSuite], estimates: Estimates, capacity: Capacity, overhead: float = 0.0) -> Plan:
    """`overhead` is the time of the test step outside its suites: the trial install and the runner's start."""
    expected = {one.suite: estimates(one.suite) for one in selected}
    ours = jobs.our_jobs(selected, expected.__getitem__, capacity)
    ours += [jobs.serial_job(suite, one.serial_seconds) for suite, one in expected.items() if one.serial_seconds]
    bookings = simulate(ours, capacity)
    stock = simulate(jobs.stock_jobs(selected, expected.__getitem__), Capacity(min(capacity.cpus, STOCK_CAPACITY.cpus)))
    return Plan(capacity, bookings, predicted_seconds=makespan(bookings) + overhead,
                stock_seconds=makespan(stock) + overhead, lower_bound_seconds=lower_bound(ours, capacity) + overhead,
                sources=dict(Counter(one.source for one in expected.values())))
