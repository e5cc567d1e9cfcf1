"""What the scheduler starts: jobs, each with the tests that it runs and what it needs."""
from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence
from enum import Enum, auto
from typing import NamedTuple

from eb_pytorch.machine import budget
from eb_pytorch.machine.gpus import STOCK_POOL_SIZE
from eb_pytorch.planning import estimate
from eb_pytorch.planning.estimate import Estimate, Estimates
from eb_pytorch.records import model
from eb_pytorch.torch_side.eb_pytorch_protocol import SelectedSuite
from eb_pytorch.torchtests import rules

SHORTEST_SHARD_SECONDS = 60
# What one more process costs to import torch and collect its tests.
START_SECONDS = 4.0
ALL_GPUS = 'distributed on all GPUs'


class Tests(NamedTuple):
    """A choice among the tests of a file: all, a shard or a list of cases, and of those the ones that a marker admits.
    """
    shard: int = 1
    shards: int = 1
    marker: str = model.ALL_TESTS
    cases: frozenset[str] | None = None

    def cover(self, other: Tests) -> bool:
        """Return whether every one of the other tests is among these."""
        return (self.marker in (model.ALL_TESTS, other.marker)
                and (self.shards == 1 or (self.shard, self.shards) == (other.shard, other.shards))
                and (self.cases is None or (other.cases is not None and other.cases <= self.cases)))


class GpuUse(Enum):
    """The ways in which a job can use the GPUs."""
    SHARED = auto()
    """A share of one GPU, to which its memory is capped."""
    AS_IN_STOCK = auto()
    """A third of one GPU, which it shares only with its like."""
    WHOLE = auto()
    EVERY = auto()
    """A share of each GPU. It has no cap, which would bind only the first GPU of each rank."""


class Needs(NamedTuple):
    """What a job takes of the machine while it runs."""
    cpus: int = 1
    memory_bytes: float = 0
    gpu_width: int = 0
    """It takes one of this many shares of a GPU. With 0, it takes none."""
    gpu_use: GpuUse | None = None
    locks: frozenset[str] = frozenset()
    """Two jobs with a lock in common never overlap."""
    alone: bool = False

    @property
    def gpu_share(self) -> float:
        return 1 / self.gpu_width if self.gpu_width else 0


class Capacity(NamedTuple):
    """What the machine has for all jobs together."""
    cpus: int
    memory_bytes: float = math.inf
    gpus: int = 0
    gpu_width: int = STOCK_POOL_SIZE
    """How many suites share a GPU."""


class Job(NamedTuple):
    """Some tests of one suite, which the scheduler starts as one process."""
    suite: str
    seconds: float
    tests: Tests = Tests()
    needs: Needs = Needs()
    earlier_attempts: int = 0
    is_our_shard: bool = False
    """Whether we split its file. The runner may have done so itself."""
    checks_our_sharing: bool = False
    """Whether it repeats, under stock's conditions, what had less than those."""

    def __str__(self) -> str:
        return f'{self.suite} {self.tests.shard}/{self.tests.shards}'

    @property
    def is_second_attempt(self) -> bool:
        return self.earlier_attempts > 0


def on_its_own(needs: Needs) -> Needs:
    return needs._replace(alone=True, gpu_width=0, gpu_use=None)


def in_stocks_pool(needs: Needs) -> Needs:
    return needs._replace(gpu_width=STOCK_POOL_SIZE, gpu_use=GpuUse.AS_IN_STOCK)


def is_as_in_stocks_pool(needs: Needs) -> bool:
    return needs.gpu_width == STOCK_POOL_SIZE and needs.gpu_use is not GpuUse.EVERY


def at_width(job: Job, gpu_width: int) -> Job:
    follows_the_width = job.needs.gpu_use in (GpuUse.SHARED, GpuUse.EVERY)
    return job._replace(needs=job.needs._replace(gpu_width=gpu_width)) if follows_the_width else job


def gpu_seconds(jobs: Iterable[Job], capacity: Capacity) -> float:
    """Return how long the jobs would keep all the GPUs full."""
    return sum(job.seconds * job.needs.gpu_share / (1 if job.needs.gpu_use is GpuUse.EVERY else capacity.gpus)
               for job in jobs if job.needs.gpu_share)


def assumed_selection(suite: str, stock_alone: bool | None = None,
                      own_handlers: Collection[str] | None = None) -> SelectedSuite:
    """Return a suite as the runner would select it, for a plan. What no runner has told comes from `rules`."""
    return SelectedSuite(suite, stock_alone=rules.stock_runs_alone(suite) if stock_alone is None else stock_alone,
                         own_handler=rules.has_own_handler(suite) if own_handlers is None else suite in own_handlers)


def our_jobs(selected: Sequence[SelectedSuite], estimates: Estimates, capacity: Capacity) -> list[Job]:
    """Return our jobs for every test but the `serial` ones, longest first, with the long files split."""
    splittable: list[Job] = []
    fixed: list[Job] = []
    for one in selected:
        expected = estimates(one.suite)
        job = _whole_job(one, expected, capacity)
        can_split = expected.may_split and not (one.own_handler or one.shards > 1 or job.needs.locks or job.needs.alone)
        (splittable if can_split else fixed).append(job)
    # No plan ends before this, so pieces of a third of it pack well enough.
    horizon = max([sum(job.seconds * job.needs.cpus for job in splittable + fixed) / capacity.cpus,
                   gpu_seconds(splittable + fixed, capacity), *(job.seconds for job in fixed)])
    jobs = fixed + [piece for job in splittable for piece in _split(job, horizon / 3, capacity)]
    chains = seconds_by_lock(jobs)
    places = {one.suite: place for place, one in enumerate(selected)}
    # The jobs of a lock run as one long chain. Jobs that need an empty machine or GPU go first, while it is so.
    return sorted(jobs, key=lambda job: (
        not job.needs.alone, job.needs.gpu_use is not GpuUse.WHOLE, job.needs.gpu_use is not GpuUse.AS_IN_STOCK,
        -max([job.seconds, *map(chains.__getitem__, job.needs.locks)]), places[job.suite]))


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
    needs = Needs(cpus, min(memory, capacity.memory_bytes), locks=traits.locks, alone=traits.alone)
    return Job(selected.suite, expected.seconds / selected.shards,
               Tests(selected.shard, selected.shards, model.ALL_TESTS if traits.alone else model.OTHER_TESTS),
               _with_a_gpu(needs, selected, expected, capacity) if capacity.gpus and not needs.alone else needs)


def _with_a_gpu(needs: Needs, selected: SelectedSuite, expected: Estimate, capacity: Capacity) -> Needs:
    if expected.needs_stocks_conditions:
        return on_its_own(needs) if selected.stock_alone else in_stocks_pool(needs)
    if rules.is_distributed(selected.suite) and capacity.gpus > 1:
        return needs._replace(gpu_width=capacity.gpu_width, gpu_use=GpuUse.EVERY, locks=needs.locks | {ALL_GPUS})
    # Not only for their memory: a cap starts CUDA at the import, and some of these test that it has not started.
    if selected.stock_alone and not rules.is_distributed(selected.suite):
        return needs._replace(gpu_width=1, gpu_use=GpuUse.WHOLE)
    return needs._replace(gpu_width=capacity.gpu_width, gpu_use=GpuUse.SHARED)


def _split(job: Job, piece_seconds: float, capacity: Capacity) -> list[Job]:
    count = min(math.ceil(job.seconds / (piece_seconds or 1)), int(job.seconds // SHORTEST_SHARD_SECONDS),
                capacity.cpus // job.needs.cpus)
    if job.needs.gpu_width:
        count = min(count, capacity.gpus * job.needs.gpu_width)
    if count <= 1:
        return [job]
    seconds = (job.seconds + (count - 1) * START_SECONDS) / count
    return [job._replace(seconds=seconds, tests=job.tests._replace(shard=shard, shards=count), is_our_shard=True)
            for shard in range(1, count + 1)]


def serial_job(suite: str, seconds: float, shard: int = 1, shards: int = 1) -> Job:
    return Job(suite, seconds, Tests(shard, shards, model.SERIAL_TESTS), Needs(alone=True))


def stock_jobs(selected: Sequence[SelectedSuite], estimates: Estimates) -> list[Job]:
    """Return the jobs of stock's three phases.

    These are some files alone, then the `serial` tests of each other file, then the rest of those in a pool.
    """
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
