"""What to ask the batch system for."""
from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from eb_pytorch import units
from eb_pytorch.machine import budget
from eb_pytorch.planning import estimate, forecast, schedule
from eb_pytorch.planning.estimate import Estimates
from eb_pytorch.records import model
from eb_pytorch.records.model import Run
from eb_pytorch.torchtests import rules
from eb_pytorch.units import GIB

CPU_COUNTS = (2, 4, 8, 16, 32, 64, 128)
# More CPUs are advised for as long as the next size saves this share of the time.
WORTH_IT = 0.2
# Keyed by "is a GPU build". Orders of magnitude, model-labelled.
ROUGH_BUILD_CPU_SECONDS = {False: 10 * 3600, True: 40 * 3600}
ROUGH_SERIAL_BUILD_SECONDS = 1800
COMPILER_MARGIN, TIME_MARGIN, ROUGH_TIME_MARGIN = 1.2, 1.5, 3.0


class Size(NamedTuple):
    cpus: int
    memory_bytes: int
    build_seconds: float
    test_seconds: float
    total_seconds: float


class Advice(NamedTuple):
    chosen: Size
    sizes: list[Size]
    time_limit_seconds: float
    max_jobs: int
    sources: dict[str, str]
    notes: list[str]


def advise(runs: Sequence[Run], estimates: Estimates, cpu_model: str | None, most_cpus: int | None,
           most_memory: int | None) -> Advice:
    """`runs` are of one easyconfig, the one to learn most from first. There may be none."""
    last = runs[0] if runs else None
    gpu = bool(last and last.facts.gpu_build)
    tested = next((run for run in runs if run.suites), None)
    choices = forecast.choices_of(tested) if tested else list(map(schedule.assumed_choice, rules.typical_release()))
    serial, divisible, build_source = _build_work(runs, cpu_model, gpu)
    compiler, compiler_source = _compiler_bytes(runs, gpu)
    other_steps = next((sum(step.wall_seconds or 0 for step in run.steps if step.name not in ('build', 'test'))
                        for run in runs if run.end.status == model.SUCCESS), 0.0)
    least_memory = int(1.5 * (last.facts.memory_bytes or 0)) if last and _ran_out_of_memory(last) else 0
    sizes, test_sources = [], {}
    for cpus in sorted({*(n for n in CPU_COUNTS if n < (most_cpus or math.inf)), most_cpus or CPU_COUNTS[0]}):
        plan = schedule.plan(choices, estimates, forecast.capacity_for(cpus, most_memory, gpu),
                             forecast.overhead_of(tested) if tested else 0.0)
        needed = max(cpus * max(compiler, budget.COMPILER_BYTES[gpu]), _peak_memory(plan.slots))
        memory = min(math.ceil(max(needed / 0.9, needed + GIB, least_memory) / GIB) * GIB, most_memory or 2**62)
        build = serial + divisible / _max_jobs(cpus, memory, compiler)
        test, test_sources = plan.stock_seconds if gpu else plan.predicted_seconds, plan.sources
        sizes.append(Size(cpus, memory, build, test, build + test + other_steps))
    chosen = next((size for size, larger in zip(sizes, sizes[1:])
                   if larger.total_seconds > (1 - WORTH_IT) * size.total_seconds), sizes[-1])
    guessed = build_source == estimate.ROUGH or test_sources.get(estimate.ROUGH, 0) > len(choices) / 10
    limit = math.ceil(max(1.0, chosen.total_seconds) * (ROUGH_TIME_MARGIN if guessed else TIME_MARGIN) / 900) * 900
    if last and _ran_out_of_time(last) and chosen.cpus <= (last.facts.usable_cpus or 0):
        limit = max(limit, math.ceil(1.5 * (last.end.wall_seconds or 0) / 900) * 900)
    sources = {'build time': build_source, 'compiler memory': f'{units.size(compiler)}: {compiler_source}',
               'suites': ', '.join(f'{count} {source}' for source, count in test_sources.items())}
    return Advice(chosen, sizes, limit, _max_jobs(chosen.cpus, chosen.memory_bytes, compiler), sources,
                  list(_notes(last, compiler)) if last else [])


def _max_jobs(cpus: int, memory: int, compiler: int) -> int:
    return max(1, min(cpus, budget.usable_memory(memory) // compiler))


def _build_work(runs: Sequence[Run], cpu_model: str | None, gpu: bool) -> tuple[float, float, str]:
    """The seconds of the build that more CPUs cannot shorten, and those that they divide (Amdahl's law)."""
    for run in sorted(runs, key=lambda run: run.facts.cpu_model != cpu_model):
        for step in run.steps:
            if step.name == 'build' and step.status == model.SUCCESS and (wall := step.wall_seconds) is not None:
                jobs = run.facts.max_jobs or run.facts.parallel or 1
                cpu = wall * jobs if step.cpu_seconds is None else step.cpu_seconds
                divisible = min(wall * jobs, max(0.0, cpu - wall) * jobs / (jobs - 1)) if jobs > 1 else min(cpu, wall)
                source = estimate.HERE if run.facts.cpu_model == cpu_model else estimate.ELSEWHERE
                return wall - divisible / jobs, divisible, source
    return ROUGH_SERIAL_BUILD_SECONDS, ROUGH_BUILD_CPU_SECONDS[gpu], estimate.ROUGH


def _compiler_bytes(runs: Sequence[Run], gpu: bool) -> tuple[int, str]:
    seen = max((step.compiler_memory_bytes or 0 for run in runs for step in run.steps), default=0)
    if seen:
        return int(seen * COMPILER_MARGIN), f'the largest one measured, plus {COMPILER_MARGIN - 1:.0%}'
    return budget.COMPILER_BYTES[gpu], estimate.ROUGH


def _peak_memory(slots: Sequence[schedule.Slot]) -> float:
    peak = level = 0.0
    for _, change in sorted([*((slot.start, slot.job.memory_bytes) for slot in slots),
                             *((slot.end, -slot.job.memory_bytes) for slot in slots)]):
        level += change
        peak = max(peak, level)
    return peak


def _ran_out_of_memory(run: Run) -> bool:
    """If the kernel took eb itself, the record ends with the memory nearly full."""
    last = max((sample.memory_bytes or 0 for sample in run.samples[-2:]), default=0)
    died_full = run.end.status == model.INTERRUPTED and last > 0.9 * (run.facts.memory_bytes or math.inf)
    return died_full or any(sample.oom_kills for sample in run.samples)


def _ran_out_of_time(run: Run) -> bool:
    deadline = math.inf if run.facts.deadline is None else run.facts.deadline
    return run.end.status == model.INTERRUPTED and (run.end.wall_seconds or 0) > 0.95 * deadline


def _notes(last: Run, compiler: int) -> Iterator[str]:
    had = last.facts.memory_bytes
    if _ran_out_of_memory(last):
        fewer = max(1, min(_max_jobs(last.facts.cpus or 1, had or 0, compiler), (last.facts.max_jobs or 2) // 2))
        yield (f'Run {last.header.id} ran out of memory (OOM) with {units.size(had)}. Ask for the memory above, or '
               f'keep that amount and pass --max-parallel={fewer}.')
    elif had and last.facts.cpus:
        yield (f'In the {units.size(had)} and {units.plural(last.facts.cpus, "CPU")} of the last run, '
               f'MAX_JOBS={_max_jobs(last.facts.cpus, had, compiler)} fits.')
    if _ran_out_of_time(last):
        yield (f'Run {last.header.id} hit its time limit after {units.duration(last.end.wall_seconds)}. Ask for the '
               'time above, and set EB_PYTORCH_RESUME=1 to reuse the suites that passed.')
    if hung := [name for name, suite in last.suites.items() if suite.status == model.TIMEOUT]:
        yield (f'These suites hung until they were stopped: {units.some_of(hung)}. Add them to excluded_tests, or '
               'lower EB_PYTORCH_IDLE_TIMEOUT to lose less time on them.')
