"""The scheduler: which job may start now and where, and how long all of them take. Runs and plans share it."""
from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from eb_pytorch.machine.gpus import STOCK_POOL_SIZE
from eb_pytorch.planning import jobs
from eb_pytorch.planning.estimate import Estimates
from eb_pytorch.planning.jobs import Capacity, GpuUse, Job, Needs
from eb_pytorch.torch_side.eb_pytorch_protocol import SelectedSuite

STOCK_CAPACITY = Capacity(STOCK_POOL_SIZE)


class Placed(NamedTuple):
    job: Job
    gpu: int | None = None
    """Which of the GPUs has its share, counted from 0."""


class Booking(NamedTuple):
    job: Job
    start: float
    end: float
    gpu: int | None


def next_job(queue: Iterable[Job], running: Collection[Placed], capacity: Capacity) -> Placed | None:
    """Return the first job whose locks are free, if it fits. Small jobs do not overtake it, or it would starve."""
    held = {lock for other in running for lock in other.job.needs.locks}
    job = next((job for job in queue if held.isdisjoint(job.needs.locks)), None)
    if job is None:
        return None
    # Suites spread out, but for those that would each keep a GPU from all others.
    packs = -1 if job.needs.gpu_use is GpuUse.AS_IN_STOCK else 1
    on_one_gpu = job.needs.gpu_use not in (None, GpuUse.EVERY)
    gpus = sorted(range(capacity.gpus), key=lambda gpu: packs * _taken(on_gpu(gpu, running))) if on_one_gpu else []
    choices = [Placed(job, gpu) for gpu in gpus] or [Placed(job)]
    return next((placed for placed in choices if not running or _fit_together([placed, *running], capacity)), None)


def on_gpu(gpu: int, placed: Iterable[Placed]) -> list[Needs]:
    return [one.job.needs for one in placed if one.gpu == gpu or one.job.needs.gpu_use is GpuUse.EVERY]


def _taken(needs: Iterable[Needs]) -> float:
    return round(sum(one.gpu_share for one in needs), 9)


def _fit_together(placed: Sequence[Placed], capacity: Capacity) -> bool:
    needs = [one.job.needs for one in placed]
    return (not any(one.alone for one in needs)
            and sum(one.cpus for one in needs) <= capacity.cpus
            and sum(one.memory_bytes for one in needs) <= capacity.memory_bytes
            and all(_fit_on_a_gpu(on_gpu(gpu, placed)) for gpu in range(capacity.gpus)))


def _fit_on_a_gpu(needs: Sequence[Needs]) -> bool:
    wants_stocks_company = any(one.gpu_use is GpuUse.AS_IN_STOCK for one in needs)
    return _taken(needs) <= 1 and (not wants_stocks_company or all(map(jobs.is_as_in_stocks_pool, needs)))


def simulate(queued: Iterable[Job], capacity: Capacity, begun: Iterable[Placed] = ()) -> list[Booking]:
    """Return when each job would run. The `begun` ones run from time 0, for the seconds that they have left."""
    queue, now = list(queued), 0.0
    bookings = [Booking(job, 0.0, job.seconds, gpu) for job, gpu in begun]
    running = sorted((one.end, number, Placed(one.job, one.gpu)) for number, one in enumerate(bookings))
    while queue:
        if placed := next_job(queue, [one for _, _, one in running], capacity):
            queue.remove(placed.job)
            heapq.heappush(running, (now + placed.job.seconds, len(bookings), placed))
            bookings.append(Booking(placed.job, now, now + placed.job.seconds, placed.gpu))
        else:
            now = heapq.heappop(running)[0]
    return bookings


def makespan(bookings: Iterable[Booking]) -> float:
    return max((booking.end for booking in bookings), default=0.0)


def lower_bound(queued: Sequence[Job], capacity: Capacity) -> float:
    """Return the time before which no order of these jobs can end."""
    shared = [job for job in queued if not job.needs.alone]
    return sum(job.seconds for job in queued if job.needs.alone) + max([
        sum(job.seconds * job.needs.cpus for job in shared) / capacity.cpus,
        sum(job.seconds * job.needs.memory_bytes for job in shared) / capacity.memory_bytes,
        jobs.gpu_seconds(shared, capacity), *(job.seconds for job in shared), *jobs.seconds_by_lock(shared).values()])


class Plan(NamedTuple):
    capacity: Capacity
    bookings: list[Booking]
    predicted_seconds: float
    stock_seconds: float
    lower_bound_seconds: float
    sources: dict[str, int]
    """How many suites have their estimate from each source."""


def plan(selected: Sequence[SelectedSuite], estimates: Estimates, capacity: Capacity, overhead: float = 0.0,
         is_our_order: bool = True) -> Plan:
    """Return the predicted course of a test step, and stock's time for it.

    `overhead` is the time of the test step outside its suites: the trial install and the runner's start.
    """
    expected = {one.suite: estimates(one.suite) for one in selected}
    ours = jobs.our_jobs(selected, expected.__getitem__, capacity)
    ours += [jobs.serial_job(suite, one.serial_seconds) for suite, one in expected.items() if one.serial_seconds]
    stock = simulate(jobs.stock_jobs(selected, expected.__getitem__), Capacity(min(capacity.cpus, STOCK_CAPACITY.cpus)))
    bookings = simulate(ours, capacity) if is_our_order else stock
    return Plan(capacity, bookings, predicted_seconds=makespan(bookings) + overhead,
                stock_seconds=makespan(stock) + overhead, lower_bound_seconds=lower_bound(ours, capacity) + overhead,
                sources=dict(Counter(one.source for one in expected.values())))
