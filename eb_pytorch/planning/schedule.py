"""The scheduler: which job may start now and where, and how long all of them take. Runs and plans share it."""
from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from eb_pytorch.machine.gpus import STOCK_POOL_SIZE
from eb_pytorch.planning import jobs
from eb_pytorch.planning.estimate import Estimates
from eb_pytorch.planning.jobs import Capacity, GpuUse, Job, Needs
from eb_pytorch.torch_side.eb_pytorch_protocol import SelectedSuite

STOCK_CAPACITY = Capacity(STOCK_POOL_SIZE)
# A piece goes before the waiting jobs if it takes this share of the time that all the work left does.
AHEAD = 0.5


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
    """Return the first job that waits only for room, if it fits. Small jobs do not overtake it, or it would starve."""
    job = next(waiting_for_room(queue, running, capacity), None)
    return job and _place(job, running, capacity)


def next_piece(pieces: Sequence[Job], queue: Sequence[Job], running: Collection[Placed],
               capacity: Capacity) -> Job | None:
    """Return the first of the `pieces` that should start now. The `running` jobs have the seconds that they have left.

    A piece is what a running job could give up. It takes room that no waiting job can use, but not the room that the
    next job of a lock will need. It goes before the waiting jobs if its file would else still run when they have ended:
    then the step ends on short suites, and not on a slow case.
    """
    if not pieces:
        return None
    waiting = next(waiting_for_room((job for job in queue if not job.empties_something), running, capacity), None)
    if waiting and waiting.needs.gpu_use is GpuUse.EVERY and any(
            one.job.needs.gpu_use is GpuUse.WHOLE for one in running):
        # It waits for every GPU, and a piece on an empty one shortens that wait.
        waiting, pieces = None, [piece for piece in pieces if piece.needs.gpu_use is GpuUse.WHOLE]
    if waiting and (not waiting.may_split or waiting.piece or waiting.needs.gpu_use is GpuUse.WHOLE):
        return None
    with_successors, too_large = None, set()
    for piece in waiting_for_room(pieces, running, capacity):
        if piece.needs not in too_large and _place(piece, running, capacity):
            if waiting and piece.seconds < AHEAD * busy_seconds([*queue, *(one.job for one in running)], capacity):
                return None
            with_successors = with_successors or [_with_its_successors(one, queue) for one in running]
            if _place(piece, with_successors, capacity):
                return piece
        too_large.add(piece.needs)
    return None


def busy_seconds(some: Sequence[Job], capacity: Capacity) -> float:
    """Return how long these jobs keep all the CPUs full, or the memory, or the GPUs."""
    return max(sum(job.seconds * job.needs.cpus for job in some) / capacity.cpus,
               sum(job.seconds * job.needs.memory_bytes for job in some) / capacity.memory_bytes,
               jobs.gpu_seconds(some, capacity))


def waiting_for_room(queue: Iterable[Job], running: Collection[Placed], capacity: Capacity) -> Iterator[Job]:
    """Yield the jobs that do not wait for the end of another, with their lock or of their kind."""
    holders = {lock: other.job.suite for other in running for lock in other.job.needs.locks}
    has_enough = sum(other.job.needs.gpu_use is GpuUse.EVERY for other in running) >= capacity.most_on_every_gpu
    return (job for job in queue if not (has_enough and job.needs.gpu_use is GpuUse.EVERY) and not any(
        lock in holders and not (job.may_split and holders[lock] == job.suite) for lock in job.needs.locks))


def _with_its_successors(placed: Placed, queue: Iterable[Job]) -> Placed:
    """Return a running job with the largest needs of those that wait for its lock."""
    needs = placed.job.needs
    if not needs.locks or placed.job.piece:
        return placed
    for other in (job.needs for job in queue if needs.locks & job.needs.locks):
        needs = (other if other.gpu_use is GpuUse.EVERY else needs)._replace(
            cpus=max(needs.cpus, other.cpus), memory_bytes=max(needs.memory_bytes, other.memory_bytes))
    return placed._replace(job=placed.job._replace(needs=needs))


def _place(job: Job, running: Collection[Placed], capacity: Capacity) -> Placed | None:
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
    """Return when each job would run. The `begun` ones run from time 0, for the seconds that they have left.

    It assumes that a job which may be split can give up any share of its time.
    """
    queue, now = list(queued), 0.0
    bookings = [Booking(job, 0.0, job.seconds, gpu) for job, gpu in begun]
    running, pieces = list(range(len(bookings))), Counter[str]()
    while queue or running:
        running.sort(key=lambda number: -bookings[number].end)
        left = [Placed(Job(job.suite, end - now, needs=job.needs), gpu)
                for job, _, end, gpu in map(bookings.__getitem__, running)]
        # Until it is chosen, a piece has the number of the booking that gives it up.
        offers = [bookings[number].job._replace(seconds=spare, piece=number)
                  for number in running if bookings[number].job.may_split
                  and (spare := jobs.seconds_to_spare(bookings[number].end - now, jobs.START_SECONDS))]
        if piece := next_piece(offers, queue, left, capacity):
            job, start, end, gpu = bookings[piece.piece]
            end -= piece.seconds
            bookings[piece.piece] = Booking(job._replace(seconds=end - start), start, end, gpu)
            pieces[job.suite] += 1
            queue.insert(0, piece._replace(seconds=end - now, piece=pieces[job.suite]))
        if placed := next_job(queue, left, capacity):
            queue.remove(placed.job)
            running.append(len(bookings))
            bookings.append(Booking(placed.job, now, now + placed.job.seconds, placed.gpu))
        else:
            now = bookings[running.pop()].end
    return bookings


def makespan(bookings: Iterable[Booking]) -> float:
    return max((booking.end for booking in bookings), default=0.0)


def lower_bound(queued: Sequence[Job], capacity: Capacity) -> float:
    """Return the time before which no order of these jobs can end."""
    shared = [job for job in queued if not job.needs.alone]
    return sum(job.seconds for job in queued if job.needs.alone) + max([
        busy_seconds(shared, capacity), *(job.seconds for job in shared if not job.may_split),
        *jobs.seconds_by_lock(shared).values()])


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
