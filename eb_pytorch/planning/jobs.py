"""What the scheduler starts: jobs, each with the tests that it runs and what it needs."""
from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from enum import Enum, auto
from typing import NamedTuple

from eb_pytorch.machine import budget
from eb_pytorch.machine.gpus import STOCK_POOL_SIZE
from eb_pytorch.planning import estimate
from eb_pytorch.planning.estimate import Estimate, Estimates
from eb_pytorch.records import model
from eb_pytorch.records.model import Facts
from eb_pytorch.torch_side import eb_pytorch_protocol as protocol
from eb_pytorch.torch_side.eb_pytorch_protocol import SelectedSuite
from eb_pytorch.torchtests import rules

# What one more process costs to import torch and collect its tests, until that is measured.
START_SECONDS = 4.0
SHORTEST_PIECE_SECONDS = 10.0
NOTHING_TOLD = Facts()


class Tests(NamedTuple):
    """A choice among the tests of a file: one of the runner's own shards, a marker, and a list of cases or all."""
    shard: int = 1
    shards: int = 1
    marker: str = model.ALL_TESTS
    cases: tuple[str, ...] | None = None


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
    """Jobs of two suites with a lock in common never overlap."""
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
    most_on_every_gpu: float = math.inf
    """How many of the jobs that use every GPU may run at once."""


class Job(NamedTuple):
    """Some tests of one suite, which the scheduler starts as one process."""
    suite: str
    seconds: float
    tests: Tests = Tests()
    needs: Needs = Needs()
    earlier_attempts: int = 0
    may_split: bool = False
    """Whether it may give up cases to other jobs while it runs."""
    piece: int = 0
    """Its number among the jobs that got their cases so, from 1."""
    is_guessed: bool = False
    """Whether `seconds` is only a rough figure."""
    checks_our_sharing: bool = False
    """Whether it reruns cases that had less GPU or memory than stock gives."""
    is_whole_run: bool = False
    """Whether it runs its file as stock does, in place of all that ran of it before."""
    hands_on_its_files: bool = False
    """Whether the suite's next job starts with the files that this one leaves."""

    def __str__(self) -> str:
        return f'{self.suite} {self.tests.shard}/{self.tests.shards}'

    @property
    def is_second_attempt(self) -> bool:
        return self.earlier_attempts > 0

    @property
    def label(self) -> str:
        """Its name on the terminal. `str` gives the one that PyTorch's runner has for it."""
        return f'{self.suite}, piece {self.piece + 1}' if self.piece else str(self)

    @property
    def empties_something(self) -> bool:
        """Whether the machine or a GPU must be emptied for it, which costs least at the end."""
        return self.needs.alone or self.needs.gpu_use is GpuUse.AS_IN_STOCK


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


def assumed_selection(suite: str, stock_alone: bool | None = None, told: Facts = NOTHING_TOLD) -> SelectedSuite:
    """Return a suite as the runner would select it, for a plan. What no runner has told comes from `rules`."""
    handler = protocol.PLAIN
    if suite in (rules.WITH_A_HANDLER if told.own_handlers is None else told.own_handlers):
        with_subprocess = rules.WITH_SUBPROCESS if told.subprocess_handlers is None else told.subprocess_handlers
        handler = protocol.SUBPROCESS if suite in with_subprocess else protocol.OWN_HANDLER
    return SelectedSuite(suite, rules.stock_runs_alone(suite) if stock_alone is None else stock_alone, handler)


def our_jobs(selected: Sequence[SelectedSuite], estimates: Estimates, capacity: Capacity) -> list[Job]:
    """Return our jobs for every test but the `serial` ones, in the order in which they start."""
    jobs = [_whole_job(one, estimates(one.suite), capacity) for one in selected]
    chains = seconds_by_lock(jobs)
    # Jobs that need an empty machine or GPU go first, while it is so. Then come those that free CPUs cannot help with
    # at the end, and then the longest. The jobs of a lock run as one long chain.
    return sorted(jobs, key=lambda job: (
        not job.needs.alone, job.needs.gpu_use is not GpuUse.WHOLE, job.needs.gpu_use is not GpuUse.AS_IN_STOCK,
        job.may_split, -max([job.seconds, *map(chains.__getitem__, job.needs.locks)])))


def own_share_first(queue: Sequence[Job], place: int, nodes: int) -> list[Job]:
    """Return the queue for one of several nodes. Else the first to start would take all the long suites.

    The shares of the others follow, and are expected to take no time here.
    """
    others = [job._replace(seconds=0.0, is_guessed=True) for number, job in enumerate(queue) if number % nodes != place]
    return [*queue[place::nodes], *others]


def seconds_to_spare(seconds_left: float, start_seconds: float) -> float:
    """Return how much work a running job should give to a new one, so that both end together.

    It is 0 if that would not repay the start of a process.
    """
    spare = (seconds_left - start_seconds) / 2
    return spare if spare >= max(start_seconds, SHORTEST_PIECE_SECONDS) else 0.0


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
    if capacity.gpus and not needs.alone:
        needs = _with_a_gpu(needs, selected, expected, capacity)
    takes_all = needs.alone and not selected.has_serial_pass
    return Job(selected.suite, expected.seconds / selected.shards,
               Tests(selected.shard, selected.shards, model.ALL_TESTS if takes_all else model.OTHER_TESTS), needs,
               may_split=expected.may_split and selected.is_divisible and traits.may_split and not needs.alone,
               is_guessed=expected.source == estimate.ROUGH)


def _with_a_gpu(needs: Needs, selected: SelectedSuite, expected: Estimate, capacity: Capacity) -> Needs:
    if expected.needs_stocks_conditions:
        return on_its_own(needs) if selected.stock_alone else in_stocks_pool(needs)
    if rules.is_distributed(selected.suite) and capacity.gpus > 1:
        return needs._replace(gpu_width=capacity.gpu_width, gpu_use=GpuUse.EVERY)
    # Not only for their memory: a cap starts CUDA at the import, and some of these test that it has not started.
    if selected.stock_alone and not rules.is_distributed(selected.suite):
        return needs._replace(gpu_width=1, gpu_use=GpuUse.WHOLE)
    return needs._replace(gpu_width=capacity.gpu_width, gpu_use=GpuUse.SHARED)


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
        elif one.is_pooled_whole:
            pooled.append(Job(one.suite, seconds + expected.serial_seconds, Tests(one.shard, one.shards)))
        else:
            serial_seconds = expected.serial_seconds or min(START_SECONDS, expected.seconds)
            serial.append(serial_job(one.suite, serial_seconds, one.shard, one.shards))
            pooled.append(Job(one.suite, seconds, Tests(one.shard, one.shards, model.OTHER_TESTS)))
    return [job._replace(is_guessed=estimates(job.suite).source == estimate.ROUGH) for job in alone + serial + pooled]


def seconds_by_lock(jobs: Iterable[Job]) -> dict[str, float]:
    """Return the time for which the jobs hold each lock, at the least."""
    seconds: dict[str, float] = {}
    for job in jobs:
        for lock in job.needs.locks:
            seconds[lock] = seconds.get(lock, 0.0) + job.seconds * (not job.may_split)
    return seconds
