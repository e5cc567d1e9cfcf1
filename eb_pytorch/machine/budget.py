"""From the limits on a job to one budget of CPUs and memory, and to MAX_JOBS."""
from __future__ import annotations

from typing import NamedTuple

from eb_pytorch import units
from eb_pytorch.errors import UserError
from eb_pytorch.machine.limits import Limit, Limits
from eb_pytorch.settings import Settings
from eb_pytorch.units import GIB

# Keyed by "is a GPU build". cc1plus peaks at 1.3 GB on a torch extension, nvcc at 4.5 GB on flash-attention.
COMPILER_BYTES = {False: int(1.5 * GIB), True: int(4.5 * GIB)}
# An allowance, not a measurement: the folder is still empty when the budget is made.
BUILD_FOLDER_BYTES = {False: 10 * GIB, True: 25 * GIB}
STOCK_POOL_SIZE = 3
MOST_JOBS_FOR_A_SUITE = 4
DEFAULT_MAX_PARALLEL = 16  # EasyBuild's


class Budget(NamedTuple):
    cpus: Limit
    memory: Limit
    visible_cpus: int
    parallel: int
    compiler_bytes: int
    given_max_jobs: Limit | None
    ignored: list[str]

    @property
    def usable_memory(self) -> int:
        return usable_memory(self.memory.amount)

    @property
    def compilers_that_fit(self) -> int:
        return max(1, self.usable_memory // self.compiler_bytes)

    @property
    def slots(self) -> Limit:
        """How many compilers, or suites that may each start one, can run at once."""
        return min(self.cpus, Limit(self.parallel, "eb's --parallel or --max-parallel"),
                   Limit(self.compilers_that_fit, f'memory: {self.memory.reason}'), key=lambda limit: limit.amount)

    @property
    def max_jobs(self) -> Limit:
        return self.given_max_jobs or self.slots

    def suite_max_jobs(self, parallel_runner: bool, builds_extensions: bool = False) -> int:
        """A suite's share of the compilers. A value that the user gave is never divided."""
        if self.given_max_jobs:
            return self.given_max_jobs.amount
        if not parallel_runner:
            return max(1, self.slots.amount // STOCK_POOL_SIZE)
        return extension_slots(self.slots.amount) if builds_extensions else 1

    def announcement(self, parallel_runner: bool) -> str:
        plain, building = (self.suite_max_jobs(parallel_runner, builds) for builds in (False, True))
        line = (f'MAX_JOBS={self.max_jobs.amount} for the build ({self.max_jobs.reason}; '
                f'{units.plural(self.visible_cpus, "CPU")} visible, memory allows {self.compilers_that_fit}), '
                f'MAX_JOBS={plain} for a suite')
        if not self.given_max_jobs:
            at_once = self.slots.amount if parallel_runner else STOCK_POOL_SIZE
            more = f'; {building} if it builds extensions' if building > plain else ''
            line += f' (up to {at_once} at once{more})'
        if (possible := min(self.cpus.amount, self.compilers_that_fit)) > self.parallel:
            flag = '--max-parallel' if self.parallel < self.visible_cpus else '--parallel'
            line += f'. The job has room for {possible}: pass {flag}={possible} to use it'
        return line

    def reasons(self, parallel_runner: bool) -> list[str]:
        return [self.announcement(parallel_runner), f'CPUs: {self.cpus.amount} ({self.cpus.reason})',
                f'Memory: {units.size(self.memory.amount)} ({self.memory.reason}), of which '
                f'{units.size(self.usable_memory)} is used, at {units.size(self.compiler_bytes)} for a compiler']


def usable_memory(limit: int) -> int:
    """Some is held back for eb, the runner, the linker and the page cache."""
    return max(limit // 2, limit - max(GIB, limit // 10))


def extension_slots(slots: int) -> int:
    return max(1, min(MOST_JOBS_FOR_A_SUITE, slots // 2))


def decide(limits: Limits, settings: Settings, parallel: int, gpu_build: bool = False,
           build_folder_in_memory: bool = False, given_max_jobs: Limit | None = None) -> Budget:
    cpus = Limit(settings.cpus, 'EB_PYTORCH_CPUS') if settings.cpus else min(limits.cpus, key=lambda c: c.amount)
    if settings.memory:
        memory = Limit(settings.memory, 'EB_PYTORCH_MEMORY')
    elif limits.memory:
        memory = min(limits.memory, key=lambda limit: limit.amount)
    else:
        raise UserError('The amount of memory is not known: proc/meminfo has no MemTotal. Set EB_PYTORCH_MEMORY.')
    if build_folder_in_memory:
        folder = min(BUILD_FOLDER_BYTES[gpu_build], memory.amount // 2)
        memory = Limit(memory.amount - folder, f'{memory.reason}, less {units.size(folder)} for the build on tmpfs')
    if settings.max_jobs:
        given_max_jobs = Limit(settings.max_jobs, 'from EB_PYTORCH_MAX_JOBS')
    return Budget(cpus, memory, limits.visible_cpus, parallel, COMPILER_BYTES[gpu_build], given_max_jobs,
                  limits.ignored)
