"""The scheduler: which jobs there are, which may start now, and how long it all takes. Runs and plans share it."""
from __future__ import annotations

import heapq
import math
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from eb_pytorch.machine import budget
from eb_pytorch.planning import estimate
from eb_pytorch.planning.estimate import Estimate, Estimates
from eb_pytorch.records import model
from eb_pytorch.torchtests import rules

SHORTEST_SHARD_SECONDS = 60
# What one more process costs to import torch and collect its tests.
START_SECONDS = 4.0


class Choice(NamedTuple):
    """A suite that the runner chose, or one shard of it if the runner has split it already."""
    suite: str
    stock_alone: bool
    own_handler: bool
    shard: int = 1
    shards: int = 1


class Capacity(NamedTuple):
    cpus: int
    memory_bytes: float = math.inf


class Job(NamedTuple):
    suite: str
    seconds: float
    shard: int = 1
    shards: int = 1
    tests: str = model.ALL_TESTS
    cpus: int = 1
    memory_bytes: float = 0
    group: str | None = None
    alone: bool = False
    second_attempt: bool = False

    def __str__(self) -> str:
        return f'{self.suite} {self.shard}/{self.shards}'


class Slot(NamedTuple):
    job: Job
    start: float
    end: float


STOCK_CAPACITY = Capacity(budget.STOCK_POOL_SIZE)


def assumed_choice(suite: str, stock_alone: bool | None = None) -> Choice:
    """For a plan, where the runner cannot be asked."""
    return Choice(suite, rules.stock_runs_alone(suite) if stock_alone is None else stock_alone,
                  rules.has_own_handler(suite))


def our_jobs(choices: Sequence[Choice], estimates: Estimates, capacity: Capacity) -> list[Job]:
    """Every test but the `serial` ones, longest first, with the long files split."""
    whole = [(_job(choice, estimates(choice.suite), capacity), _can_split(choice)) for choice in choices]
    # No plan ends before this, so pieces of a third of it pack well enough.
    horizon = max([sum(job.seconds * job.cpus for job, _ in whole) / capacity.cpus,
                   *(job.seconds for job, can_split in whole if not can_split)])
    jobs = []
    for job, can_split in whole:
        count = min(math.ceil(3 * job.seconds / (horizon or 1)), int(job.seconds // SHORTEST_SHARD_SECONDS),
                    capacity.cpus // job.cpus)
        if can_split and count > 1:
            seconds = (job.seconds + (count - 1) * START_SECONDS) / count
            jobs += [job._replace(shard=shard, shards=count, seconds=seconds) for shard in range(1, count + 1)]
        else:
            jobs.append(job)
    # A group runs as one long chain. Jobs that need the whole machine go first, while it is empty anyway.
    chains = _group_seconds(jobs)
    return sorted(jobs, key=lambda job: (not job.alone, -(chains[job.group] if job.group else job.seconds)))


def _can_split(choice: Choice) -> bool:
    rule = rules.rule_for(choice.suite)
    return not (choice.own_handler or choice.shards > 1 or rule.one_at_a_time or rule.alone)


def _job(choice: Choice, need: Estimate, capacity: Capacity) -> Job:
    rule = rules.rule_for(choice.suite)
    # Short bursts of threads are no reason to keep a core free, and any two suites must be able to overlap.
    cpus = max(1, min(int(need.cpus + 0.3), capacity.cpus // 2))
    memory = need.memory_bytes if need.source != estimate.ROUGH else min(need.memory_bytes, capacity.memory_bytes / 2)
    if rule.builds_extensions:
        compilers = budget.extension_slots(capacity.cpus)
        cpus, memory = max(cpus, compilers), max(memory, compilers * budget.COMPILER_BYTES[False])
    return Job(choice.suite, need.seconds / choice.shards, choice.shard, choice.shards,
               model.ALL_TESTS if rule.alone else model.OTHER_TESTS, cpus, min(memory, capacity.memory_bytes),
               rule.reason if rule.one_at_a_time else None, rule.alone)


def serial_job(suite: str, seconds: float, shard: int = 1, shards: int = 1) -> Job:
    return Job(suite, seconds, shard, shards, model.SERIAL_TESTS, alone=True)


def stock_jobs(choices: Sequence[Choice], estimates: Estimates) -> list[Job]:
    """Stock's three phases: some files alone, then the `serial` tests of each other file, then those in a pool."""
    alone, serial, pooled = [], [], []
    for choice in choices:
        need = estimates(choice.suite)
        job = Job(choice.suite, need.seconds / choice.shards, choice.shard, choice.shards)
        if choice.stock_alone:
            alone.append(job._replace(seconds=job.seconds + need.serial_seconds, alone=True))
        else:
            seconds = need.serial_seconds or min(START_SECONDS, need.seconds)
            serial.append(serial_job(choice.suite, seconds, choice.shard, choice.shards))
            pooled.append(job._replace(tests=model.OTHER_TESTS))
    return alone + serial + pooled


def next_job(queue: Iterable[Job], running: Collection[Job], capacity: Capacity) -> Job | None:
    """The first job of the queue whose group is free, if it fits. Small jobs do not overtake it, or it would starve."""
    busy_groups = {job.group for job in running if job.group}
    job = next((job for job in queue if job.group not in busy_groups), None)
    if job is None or not running:
        return job
    together = [job, *running]
    fits = (not any(other.alone for other in together) and sum(other.cpus for other in together) <= capacity.cpus
            and sum(other.memory_bytes for other in together) <= capacity.memory_bytes)
    return job if fits else None


def simulate(jobs: Iterable[Job], capacity: Capacity, begun: Iterable[Job] = ()) -> list[Slot]:
    """When each job would run. The `begun` ones run from time 0, for the seconds that they have left."""
    queue, now = list(jobs), 0.0
    slots = [Slot(job, 0.0, job.seconds) for job in begun]
    running = sorted((slot.end, number, slot.job) for number, slot in enumerate(slots))
    while queue:
        if job := next_job(queue, [job for _, _, job in running], capacity):
            queue.remove(job)
            heapq.heappush(running, (now + job.seconds, len(slots), job))
            slots.append(Slot(job, now, now + job.seconds))
        else:
            now = heapq.heappop(running)[0]
    return slots


def makespan(slots: Iterable[Slot]) -> float:
    return max((slot.end for slot in slots), default=0.0)


def lower_bound(jobs: Sequence[Job], capacity: Capacity) -> float:
    """No order of these jobs ends sooner."""
    shared = [job for job in jobs if not job.alone]
    return sum(job.seconds for job in jobs if job.alone) + max([
        sum(job.seconds * job.cpus for job in shared) / capacity.cpus,
        sum(job.seconds * job.memory_bytes for job in shared) / capacity.memory_bytes,
        *(job.seconds for job in shared), *_group_seconds(shared).values()])


def _group_seconds(jobs: Iterable[Job]) -> dict[str, float]:
    seconds: dict[str, float] = {}
    for job in jobs:
        if job.group:
            seconds[job.group] = seconds.get(job.group, 0.0) + job.seconds
    return seconds


class Plan(NamedTuple):
    capacity: Capacity
    slots: list[Slot]
    predicted_seconds: float
    stock_seconds: float
    lower_bound_seconds: float
    sources: dict[str, int]
    """How many suites have their estimate from each source."""


def plan(choices: Sequence[Choice], estimates: Estimates, capacity: Capacity, overhead: float = 0.0) -> Plan:
    """`overhead` is the time of the test step outside its suites: the trial install and the runner's start."""
    needs = {choice.suite: estimates(choice.suite) for choice in choices}
    jobs = our_jobs(choices, needs.__getitem__, capacity)
    jobs += [serial_job(suite, need.serial_seconds) for suite, need in needs.items() if need.serial_seconds]
    slots = simulate(jobs, capacity)
    stock = simulate(stock_jobs(choices, needs.__getitem__), Capacity(min(capacity.cpus, STOCK_CAPACITY.cpus)))
    return Plan(capacity, slots, makespan(slots) + overhead, makespan(stock) + overhead,
                lower_bound(jobs, capacity) + overhead, dict(Counter(need.source for need in needs.values())))
