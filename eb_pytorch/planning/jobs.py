"""What the scheduler starts: jobs, each with the tests that it runs and what it needs."""
from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from eb_pytorch.machine import budget
from eb_pytorch.planning import estimate
from eb_pytorch.planning.estimate import Estimate, Estimates
from eb_pytorch.records import model
from eb_pytorch.torch_side.eb_pytorch_protocol import SelectedSuite
from eb_pytorch.torchtests import rules

SHORTEST_SHARD_SECONDS = 60
# What one more process costs to import torch and collect its tests.
START_SECONDS = 4.0


class Tests(NamedTuple):
    """Which tests of a file: all, or a shard, or a list of cases; and of those, the ones that the marker admits."""
    shard: int = 1
    shards: int = 1
    marker: str = model.ALL_TESTS
    cases: frozenset[str] | None = None

    def cover(self, other: Tests) -> bool:
        """Whether every one of the other tests is among these."""
        return (self.marker in (model.ALL_TESTS, other.marker)
                and (self.shards == 1 or (self.shard, self.shards) == (other.shard, other.shards))
                and (self.cases is None or (other.cases is not None and other.cases <= self.cases)))


class Needs(NamedTuple):
    cpus: int = 1
    memory_bytes: float = 0
    gpu_share: float = 0
    """Of one GPU."""
    locks: frozenset[str] = frozenset()
    """Two jobs with a lock in common never overlap."""
    alone: bool = False


class Capacity(NamedTuple):
    cpus: int
    memory_bytes: float = math.inf
    gpus: int = 0


class Job(NamedTuple):
    suite: str
    seconds: float
    tests: Tests = Tests()
    needs: Needs = Needs()
    is_second_attempt: bool = False

    def __str__(self) -> str:
        return f'{self.suite} {self.tests.shard}/{self.tests.shards}'


def assumed_selection(suite: str, stock_alone: bool | None = None) -> SelectedSuite:
    """For a plan, where the runner cannot be asked."""
    return SelectedSuite(suite, stock_alone=rules.stock_runs_alone(suite) if stock_alone is None else stock_alone,
                         own_handler=rules.has_own_handler(suite))


def our_jobs(selected: Sequence[SelectedSuite], estimates: Estimates, capacity: Capacity) -> list[Job]:
    """Every test but the `serial` ones, longest first, with the long files split."""
    splittable: list[Job] = []
    fixed: list[Job] = []
    for one in selected:
        expected = estimates(one.suite)
        job = _whole_job(one, expected, capacity)
        can_split = expected.may_split and not (one.own_handler or one.shards > 1 or job.needs.locks or job.needs.alone)
        (splittable if can_split else fixed).append(job)
    # No plan ends before this, so pieces of a third of it pack well enough.
    horizon = max([sum(job.seconds * job.needs.cpus for job in splittable + fixed) / capacity.cpus,
                   *(job.seconds for job in fixed)])
    jobs = fixed + [piece for job in splittable for piece in _split(job, horizon / 3, capacity)]
    chains = seconds_by_lock(jobs)
    places = {one.suite: place for place, one in enumerate(selected)}
    # The jobs of a lock run as one long chain. Jobs that need the whole machine go first, while it is empty anyway.
    return sorted(jobs, key=lambda job: (
        not job.needs.alone, -max([job.seconds, *map(chains.__getitem__, job.needs.locks)]), places[job.suite]))


def _whole_job(selected: SelectedSuite, expected: Estimate, capacity: Capacity) -> Job:
    traits = rules.traits_of(selected.suite, on_gpu=capacity.gpus > 0)
    # Short bursts of threads are no reason to keep a core free, and any two suites must be able to overlap.
    cpus = max(1, min(int(expected.cpus + 0.3), capacity.cpus // 2))
    memory: float = expected.memory_bytes
    if expected.source == estimate.ROUGH:
        memory = min(memory, capacity.memory_bytes / 2)
    if traits.builds_extensions:
        compilers = budget.extension_slots(capacity.cpus)
        cpus, memory = max(cpus, compilers), max(memory, compilers * budget.COMPILER_BYTES[False])
    return Job(selected.suite, expected.seconds / selected.shards,
               Tests(selected.shard, selected.shards, model.ALL_TESTS if traits.alone else model.OTHER_TESTS),
               Needs(cpus, min(memory, capacity.memory_bytes), locks=traits.locks, alone=traits.alone))


def _split(job: Job, piece_seconds: float, capacity: Capacity) -> list[Job]:
    count = min(math.ceil(job.seconds / (piece_seconds or 1)), int(job.seconds // SHORTEST_SHARD_SECONDS),
                capacity.cpus // job.needs.cpus)
    if count <= 1:
        return [job]
    seconds = (job.seconds + (count - 1) * START_SECONDS) / count
    return [job._replace(seconds=seconds, tests=job.tests._replace(shard=shard, shards=count))
            for shard in range(1, count + 1)]


def serial_job(suite: str, seconds: float, shard: int = 1, shards: int = 1) -> Job:
    return Job(suite, seconds, Tests(shard, shards, model.SERIAL_TESTS), Needs(alone=True))


def stock_jobs(selected: Sequence[SelectedSuite], estimates: Estimates) -> list[Job]:
    """Stock's three phases: some files alone, then the `serial` tests of each other file, then those in a pool."""
    alone, serial, pooled = [], [], []
    for one in selected:
        expected = estimates(one.suite)
        seconds = expected.seconds / one.shards
        if one.stock_alone:
            alone.append(Job(one.suite, seconds + expected.serial_seconds, Tests(one.shard, one.shards),
                             Needs(alone=True)))
        else:
            serial_seconds = expected.serial_seconds or min(START_SECONDS, expected.seconds)
            serial.append(serial_job(one.suite, serial_seconds, one.shard, one.shards))
            pooled.append(Job(one.suite, seconds, Tests(one.shard, one.shards, model.OTHER_TESTS)))
    return alone + serial + pooled


def seconds_by_lock(jobs: Iterable[Job]) -> dict[str, float]:
    seconds: dict[str, float] = {}
    for job in jobs:
        for lock in job.needs.locks:
            seconds[lock] = seconds.get(lock, 0.0) + job.seconds
    return seconds
