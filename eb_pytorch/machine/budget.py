"""From the limits on a job to one budget of CPUs and memory, and to MAX_JOBS."""
from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from eb_pytorch import units
from eb_pytorch.errors import UserError
from eb_pytorch.machine.gpus import STOCK_POOL_SIZE, Gpus
from eb_pytorch.machine.limits import Limit, Limits
from eb_pytorch.settings import Settings
from eb_pytorch.units import GIB

# Keyed by "is a GPU build". cc1plus peaks at 1.3 GB on a torch extension, nvcc at 4.5 GB on flash-attention.
COMPILER_BYTES = {False: int(1.5 * GIB), True: int(4.5 * GIB)}
# An allowance, not a measurement: the folder is still empty when the budget is made.
BUILD_FOLDER_BYTES = {False: 10 * GIB, True: 25 * GIB}
MOST_JOBS_FOR_A_SUITE = 4
SUITE_THREADS = 4  # stock's floor, which is there for numerics and not for speed
# With one, Inductor has no pool, and its tests are meant to exercise that.
FEWEST_INDUCTOR_WORKERS = 2
DEFAULT_MAX_PARALLEL = 16  # EasyBuild's


class Parallelism(NamedTuple):
    """The parallelism of eb, and the two options that it comes from. An easyconfig or a hook can lower it further."""
    actual: int
    parallel_option: int | None = None
    max_parallel_option: int = DEFAULT_MAX_PARALLEL

    def options_for(self, wanted: int, visible_cpus: int) -> list[str]:
        """Return the options of eb that would raise it to `wanted`. There are none if something else holds it down."""
        values = {'--parallel': self.parallel_option or visible_cpus, '--max-parallel': self.max_parallel_option}
        if self.actual < min(values.values()):
            return []
        return [f'{option}={wanted}' for option, value in values.items() if value < wanted]


class Budget(NamedTuple):
    """The CPUs, memory and GPUs that an install may use, and how many compilers follow from that."""
    cpus: Limit
    memory: Limit
    visible_cpus: int
    parallelism: Parallelism
    gpus: Gpus | None
    """None unless the build is for GPUs."""
    given_max_jobs: Limit | None
    ignored: list[str]
    one_by_one: bool = False
    """Whether each compile of the build waits for its own memory, so that MAX_JOBS need not allow for the worst."""
    whole_memory: Limit | None = None
    """The job's memory with what a build folder on tmpfs will take of it."""

    @property
    def is_gpu_build(self) -> bool:
        return self.gpus is not None

    @property
    def usable_memory(self) -> int:
        return usable_memory(self.memory.amount)

    @property
    def compiler_bytes(self) -> int:
        return COMPILER_BYTES[self.is_gpu_build]

    @property
    def compilers_that_fit(self) -> int:
        return max(1, self.usable_memory // self.compiler_bytes)

    @property
    def slots(self) -> Limit:
        """How many compilers, or suites that may each start one, can run at once."""
        return min(self.usable_cpus, Limit(self.compilers_that_fit, f'memory: {self.memory.reason}'),
                   key=lambda limit: limit.amount)

    @property
    def usable_cpus(self) -> Limit:
        of_eb = Limit(self.parallelism.actual, "eb's own parallelism")
        return min(self.cpus, of_eb, key=lambda limit: limit.amount)

    @property
    def bound(self) -> Limit:
        """The value of MAX_JOBS that is safe even if every compiler is the largest."""
        return self.given_max_jobs or self.slots

    @property
    def max_jobs(self) -> Limit:
        """The value of MAX_JOBS for the build."""
        return self.given_max_jobs or (self.usable_cpus if self.one_by_one else self.slots)

    def suite_max_jobs(self, parallel_runner: bool, builds_extensions: bool = False) -> int:
        """Return a suite's share of the compilers. A value that the user gave is never divided."""
        if self.given_max_jobs:
            return self.given_max_jobs.amount
        if not parallel_runner:
            return max(1, self.slots.amount // STOCK_POOL_SIZE)
        return extension_slots(self.slots.amount) if builds_extensions else 1

    def announcement(self, parallel_runner: bool) -> str:
        plain, building = (self.suite_max_jobs(parallel_runner, builds) for builds in (False, True))
        by_need = self.one_by_one and not self.given_max_jobs
        memory = (f'compiles share {units.size(self.usable_memory)} of memory' if by_need else
                  f'memory allows {self.compilers_that_fit}')
        line = (f'MAX_JOBS={self.max_jobs.amount} for the build ({self.max_jobs.reason}; '
                f'{units.plural(self.visible_cpus, "CPU")} visible, {memory}), '
                f'MAX_JOBS={plain} for a test suite')
        if not self.given_max_jobs:
            at_once = self.slots.amount if parallel_runner else STOCK_POOL_SIZE
            more = f'; MAX_JOBS={building} for one that builds extensions' if building > plain else ''
            line += f' (up to {units.plural(at_once, "suite")} at once{more})'
        possible = self.cpus.amount if by_need else min(self.cpus.amount, self.compilers_that_fit)
        if options := self.parallelism.options_for(possible, self.visible_cpus):
            line += f'. The job has room for {possible}: pass {" ".join(options)} to use it'
        return line

    def reasons(self, parallel_runner: bool) -> list[str]:
        return [self.announcement(parallel_runner), f'CPUs: {self.cpus.amount} ({self.cpus.reason})',
                f'Memory: {units.size(self.memory.amount)} ({self.memory.reason}), of which '
                f'the install may use {units.size(self.usable_memory)}',
                f'MAX_JOBS={self.bound.amount} where the plugin cannot schedule each file, as in a build without Ninja '
                f'and in the sanity check ({self.bound.reason}; {units.size(self.compiler_bytes)} for a compiler)',
                *self.about_the_gpus(parallel_runner)]

    def about_the_gpus(self, parallel_runner: bool) -> list[str]:
        if not (self.gpus and self.gpus.amount):
            return []
        if not parallel_runner:
            return [f'GPUs: {self.gpus}']
        width = self.gpus.width(self.slots.amount)
        return [f'GPUs: {self.gpus}; up to {width} suites share each GPU, with '
                f'{units.size(self.gpus.cap_bytes(width))} for a suite']


def compile_variables(max_jobs: int, user_environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that limit the compiles of a process that runs tests.

    Inductor ignores MAX_JOBS, and would start up to 32 workers in each.
    """
    workers = min(32, max(FEWEST_INDUCTOR_WORKERS, max_jobs))
    threads = user_environment.get('TORCHINDUCTOR_COMPILE_THREADS') or str(workers)
    return {'MAX_JOBS': str(max_jobs), 'TORCHINDUCTOR_COMPILE_THREADS': threads}


def thread_variables(user_environment: Mapping[str, str]) -> dict[str, str]:
    """Return the OpenMP variables for a suite that shares the machine.

    Threads that spin while they wait would take the cores from the others.
    """
    threads = user_environment.get('OMP_NUM_THREADS') or str(SUITE_THREADS)
    # PBS sets it to the CPUs of the whole job, and so do many Slurm scripts. That is not meant for each of 64 suites.
    of_the_job = (user_environment.get(name) for name in ('NCPUS', 'SLURM_CPUS_PER_TASK', 'SLURM_CPUS_ON_NODE'))
    if threads.isdecimal() and threads in of_the_job:
        threads = str(min(int(threads), SUITE_THREADS))
    return {'OMP_NUM_THREADS': threads, 'OMP_WAIT_POLICY': user_environment.get('OMP_WAIT_POLICY') or 'PASSIVE'}


def usable_memory(limit: int) -> int:
    """Return how much of a memory limit is shared out. The rest is for eb, the runner and the page cache."""
    return max(limit // 2, limit - max(GIB, limit // 10))


def extension_slots(slots: int) -> int:
    return max(1, min(MOST_JOBS_FOR_A_SUITE, slots // 2))


def decide(limits: Limits, settings: Settings, parallelism: Parallelism, gpus: Gpus | None = None,
           build_folder_in_memory: bool = False, given_max_jobs: Limit | None = None,
           one_by_one: bool = False) -> Budget:
    cpus = Limit(settings.cpus, 'EB_PYTORCH_CPUS') if settings.cpus else min(limits.cpus, key=lambda c: c.amount)
    if settings.memory:
        memory = Limit(settings.memory, 'EB_PYTORCH_MEMORY')
    elif limits.memory:
        memory = min(limits.memory, key=lambda limit: limit.amount)
    else:
        raise UserError('The amount of memory is not known: proc/meminfo has no MemTotal. Set EB_PYTORCH_MEMORY.')
    whole_memory = memory
    if build_folder_in_memory:
        folder = min(BUILD_FOLDER_BYTES[gpus is not None], memory.amount // 2)
        memory = Limit(memory.amount - folder, f'{memory.reason}, less {units.size(folder)} for the build on tmpfs')
    if settings.max_jobs:
        given_max_jobs = Limit(settings.max_jobs, 'from EB_PYTORCH_MAX_JOBS')
    return Budget(cpus, memory, limits.visible_cpus, parallelism, gpus, given_max_jobs=given_max_jobs,
                  ignored=limits.ignored, one_by_one=one_by_one, whole_memory=whole_memory)
