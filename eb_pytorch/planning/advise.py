"""What to ask the batch system for."""
from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Callable, NamedTuple

from eb_pytorch import units
from eb_pytorch.compiling import needs
from eb_pytorch.machine import budget
from eb_pytorch.machine.gpus import Gpus
from eb_pytorch.planning import estimate, forecast, schedule
from eb_pytorch.planning.estimate import Estimates
from eb_pytorch.records import model
from eb_pytorch.records.model import CompiledFile, Run
from eb_pytorch.torch_side.eb_pytorch_protocol import SelectedSuite
from eb_pytorch.units import GIB

CPU_COUNTS, GPU_COUNTS, NODE_COUNTS = (2, 4, 8, 16, 32, 64, 128), (1, 2, 4), (2, 4)
# More CPUs are advised for as long as the next size saves this share of the time.
WORTH_IT = 0.2
# Keyed by "is a GPU build". Orders of magnitude, model-labelled.
ROUGH_BUILD_CPU_SECONDS = {False: 10 * 3600, True: 40 * 3600}
ROUGH_COMPILER_BYTES = {False: (GIB, 2 * GIB), True: (2 * GIB, 5 * GIB)}  # as a rule, and at most
ROUGH_SERIAL_BUILD_SECONDS = 1800
# For software that is built on PyTorch. The times are model-labelled too. The memory is rounded up from that of
# torchvision, and of flash-attention with two threads, in docs/figures.rst.
ROUGH_EXTENSION_SECONDS = {False: 3600, True: 10 * 3600}
ROUGH_EXTENSION_BYTES = {False: (3 * GIB // 2, 2 * GIB), True: (8 * GIB, 11 * GIB)}
SHORT_QUEUE_SECONDS = 3600
COMPILER_MARGIN, TIME_MARGIN = 1.2, 1.5
# Public installs of one easyconfig differ by this factor between machines. The built-in estimates are for a fast one.
SPREAD = 4
REQUEUES = 3


class Size(NamedTuple):
    cpus: int
    memory_bytes: int
    build_seconds: float
    test_seconds: float | None
    total_seconds: float


class Advice(NamedTuple):
    chosen: Size
    sizes: list[Size]
    time_limit_seconds: float
    max_jobs: int
    sources: dict[str, str]
    notes: list[str]
    gpus: Gpus | None
    test_seconds_by_gpus: dict[int, float]
    """The time of the test step on the advised CPUs, by the number of GPUs."""
    test_seconds_by_nodes: dict[int, float]
    """The same by the number of such nodes, with `eb-pytorch test --jobs`."""
    is_measured: bool = True
    """Whether the times were measured on this kind of machine."""
    stock_seconds: float | None = None
    """The whole install on the advised CPUs, with PyTorch's own test loop."""
    requeues: int = 0

    def range_of(self, seconds: float) -> tuple[float, float]:
        """Return the least and the most that an estimate may come to."""
        return seconds, seconds * (1 if self.is_measured else SPREAD)


class Compilers(NamedTuple):
    """The memory of the build's files."""
    usual_bytes: int
    """The mean over the time of the compile."""
    largest_bytes: int
    source: str

    def at_once(self, cpus: int, memory: int) -> int:
        return max(1, min(cpus, budget.usable_memory(memory) // self.usual_bytes))

    def __str__(self) -> str:
        return (f'{units.size(self.usual_bytes)} for a typical file, {units.size(self.largest_bytes)} at most: '
                f'{self.source}')


def advise(runs: Sequence[Run], files_of: Callable[[Run], Sequence[CompiledFile]],
           selection: tuple[list[SelectedSuite], str | None], estimates: Estimates, cpu_model: str | None,
           most_cpus: int | None, most_memory: int | None, given_gpus: Gpus | None) -> Advice:
    """Return what to ask Slurm for.

    `runs` are of one easyconfig, the one to learn most from first. There may be none.
    """
    last = runs[0] if runs else None
    gpus = given_gpus or (forecast.gpus_of(last.facts) if last else None)
    if gpus and not gpus.amount and not given_gpus:  # without one, the CUDA tests skip and the install passes
        gpus = gpus._replace(amount=1, memory_bytes=forecast.SMALL_GPU_GIB * GIB)
    gpu = gpus is not None
    tested = next((run for run in runs if run.suites), None)
    selected, basis = selection
    alike = [run for run in runs if bool(run.facts.gpu_build) == gpu]  # a build for GPUs takes several times as long
    serial, divisible, build_source = _build_work(alike, cpu_model, gpu)
    compilers = _compilers(alike, [file for run in alike if not run.was_cached for file in files_of(run)], gpu)
    other_steps = next((sum(step.wall_seconds or 0 for step in run.steps if step.name not in ('build', 'test'))
                        for run in runs if run.end.status == model.SUCCESS and not run.was_stopped), 0.0)
    overhead = forecast.overhead_of(tested) if tested else 0.0
    sizes, test_sources, stock_seconds = [], {}, {}
    for cpus in _cpu_counts(most_cpus):
        plan = forecast.plan_for(selected, estimates, cpus, most_memory, gpus, overhead)
        # Each suite may start a compiler too.
        suites = min(cpus, gpus.amount * gpus.width(cpus)) if gpus and gpus.amount else cpus
        needed = max(cpus * compilers.usual_bytes, suites * budget.COMPILER_BYTES[gpu], compilers.largest_bytes,
                     _peak_memory(plan.bookings))
        memory = _to_ask_for(needed, last, most_memory)
        build = serial + divisible / compilers.at_once(cpus, memory)
        test, test_sources = plan.predicted_seconds, plan.sources
        sizes.append(Size(cpus, memory, build, test, build + test + other_steps))
        stock_seconds[cpus] = build + plan.stock_seconds + other_steps
    chosen = _worth_it(sizes)
    guessed = build_source != estimate.HERE or len(selected) / 10 < sum(
        test_sources.get(source, 0) for source in (estimate.ROUGH, estimate.ELSEWHERE))
    limit = _time_limit(chosen, guessed, last)
    sources = {'build time': build_source,
               'compiler memory': str(compilers),
               'suites': ', '.join(f'{count} {source}' for source, count in test_sources.items())}
    by_gpus = {count: forecast.plan_for(selected, estimates, chosen.cpus, most_memory, gpus._replace(amount=count),
                                        overhead).predicted_seconds
               for count in sorted({*GPU_COUNTS, gpus.amount} - {0})} if gpus else {}
    by_nodes = {1: chosen.test_seconds or 0.0, **{count: forecast.plan_on_nodes(
        count, selected, estimates, chosen.cpus, most_memory, gpus, overhead) for count in NODE_COUNTS}}
    notes = [*filter(None, [basis]), *_requeue_note(limit), *_gpu_notes(gpus, last, bool(given_gpus)),
             *(_notes(last, compilers) if last else ())]
    return Advice(chosen, sizes, limit, chosen.cpus, sources, notes, gpus, by_gpus, by_nodes, not guessed,
                  stock_seconds[chosen.cpus], REQUEUES * guessed)


def for_other_software(runs: Sequence[Run], files_of: Callable[[Run], Sequence[CompiledFile]], most_cpus: int | None,
                       most_memory: int | None) -> Advice:
    """Return what to ask for to compile software that depends on PyTorch. The first of its `runs` is the latest."""
    last, gpu = runs[0], bool(runs[0].facts.gpu_build)
    files = list(needs.latest_compiles(file for run in runs for file in files_of(run)).values())
    compilers = _compilers([], files, gpu) if files else Compilers(*ROUGH_EXTENSION_BYTES[gpu], estimate.ROUGH)
    whole = next((run for run in runs if run.end.status == model.SUCCESS and not run.was_stopped), None)
    longest, work = max((file.wall_seconds for file in files), default=0), sum(file.wall_seconds for file in files)
    if whole:
        own = files_of(whole)
        compiling = _busy_seconds(own)
        others = max(0.0, (whole.end.wall_seconds or 0) - compiling)
        if (whole.facts.max_jobs or 1) > 1 and compiling > 0.95 * sum(file.wall_seconds for file in own):
            longest = work  # it compiles one file at a time, as setuptools does without Ninja
    else:
        work, others = max(work, ROUGH_EXTENSION_SECONDS[gpu]), ROUGH_SERIAL_BUILD_SECONDS
    sizes = []
    for cpus in _cpu_counts(most_cpus):
        memory = _to_ask_for(max(cpus * compilers.usual_bytes, compilers.largest_bytes), last, most_memory)
        build = max(longest, work / compilers.at_once(cpus, memory))
        sizes.append(Size(cpus, memory, build, None, build + others))
    chosen = _worth_it(sizes)
    sources = {'build time': f'run {whole.header.id}' if whole else estimate.ROUGH, 'compiler memory': str(compilers)}
    note = 'This is for a compile with an empty cache. If the tests need a GPU, ask for that too.'
    return Advice(chosen, sizes, _time_limit(chosen, not whole, last), chosen.cpus, sources, [note], None, {}, {},
                  bool(whole))


def _busy_seconds(files: Sequence[CompiledFile]) -> float:
    """Return for how long at least one file was being compiled."""
    seconds = covered = 0.0
    for start, end in sorted((file.start, file.start + file.wall_seconds) for file in files):
        seconds, covered = seconds + max(0.0, end - max(start, covered)), max(covered, end)
    return seconds


def _cpu_counts(most: int | None) -> list[int]:
    return sorted({*(count for count in CPU_COUNTS if count < (most or math.inf)), most or CPU_COUNTS[0]})


def _to_ask_for(needed: float, last: Run | None, most_memory: int | None) -> int:
    """Return the memory with its reserve, in whole gibibytes. It is more than a run had that ran out of it."""
    least = 1.5 * (last.facts.memory_bytes or 0) if last and _ran_out_of_memory(last) else 0
    return min(math.ceil(max(needed / 0.9, needed + GIB, least) / GIB) * GIB, most_memory or 2**62)


def _worth_it(sizes: Sequence[Size]) -> Size:
    return next((size for size, larger in zip(sizes, sizes[1:])
                 if larger.total_seconds > (1 - WORTH_IT) * size.total_seconds), sizes[-1])


def _time_limit(chosen: Size, is_guessed: bool, last: Run | None) -> float:
    seconds = max(1.0, chosen.total_seconds)
    limit = units.rounded(SPREAD * seconds, math.ceil) if is_guessed else TIME_MARGIN * seconds
    if last and _ran_out_of_time(last) and chosen.cpus <= (last.facts.usable_cpus or 0):
        limit = max(limit, 1.5 * (last.end.wall_seconds or 0))
    return math.ceil(limit / 900) * 900


def _build_work(runs: Sequence[Run], cpu_model: str | None, gpu: bool) -> tuple[float, float, str]:
    """Return the seconds of the build that more CPUs cannot shorten, and those that they divide (Amdahl's law)."""
    for run in sorted((run for run in runs if not run.was_cached), key=lambda run: run.facts.cpu_model != cpu_model):
        for step in run.steps:
            if step.name == 'build' and step.status == model.SUCCESS and (wall := step.wall_seconds) is not None:
                width = run.facts.max_jobs or run.facts.parallel or 1
                cpu = wall * width if step.cpu_seconds is None else step.cpu_seconds
                divisible = min(cpu, wall)
                if width > 1:
                    divisible = min(wall * width, max(0.0, cpu - wall) * width / (width - 1))
                source = estimate.HERE if run.facts.cpu_model == cpu_model else estimate.ELSEWHERE
                return wall - divisible / width, divisible, source
    return ROUGH_SERIAL_BUILD_SECONDS, ROUGH_BUILD_CPU_SECONDS[gpu], estimate.ROUGH


def _compilers(runs: Sequence[Run], files: Sequence[CompiledFile], gpu: bool) -> Compilers:
    measured = [(file.peak_memory_bytes, file.wall_seconds) for file in needs.latest_compiles(files).values()
                if file.peak_memory_bytes and file.wall_seconds]
    margin = f'plus {COMPILER_MARGIN - 1:.0%}'
    if measured:
        usual = sum(peak * seconds for peak, seconds in measured) / sum(seconds for _, seconds in measured)
        return Compilers(math.ceil(usual * COMPILER_MARGIN), int(max(measured)[0] * COMPILER_MARGIN),
                         f'measured, {margin}')
    usual, largest = ROUGH_COMPILER_BYTES[gpu]
    if seen := max((step.compiler_memory_bytes or 0 for run in runs for step in run.steps), default=0):
        return Compilers(min(usual, seen), int(seen * COMPILER_MARGIN), f'the largest one measured, {margin}')
    return Compilers(usual, largest, estimate.ROUGH)


def _peak_memory(bookings: Sequence[schedule.Booking]) -> float:
    peak = level = 0.0
    for _, change in sorted([*((one.start, one.job.needs.memory_bytes) for one in bookings),
                             *((one.end, -one.job.needs.memory_bytes) for one in bookings)]):
        level += change
        peak = max(peak, level)
    return peak


def _ran_out_of_memory(run: Run) -> bool:
    """Return whether a run lacked memory. If the kernel took eb itself, the record ends with the memory nearly full."""
    last = max((sample.memory_bytes or 0 for sample in run.samples[-2:]), default=0)
    died_full = run.end.status == model.INTERRUPTED and last > 0.9 * (run.facts.memory_bytes or math.inf)
    return died_full or run.oom_kills > 0


def _ran_out_of_time(run: Run) -> bool:
    deadline = math.inf if run.facts.deadline is None else run.facts.deadline
    return run.end.status == model.INTERRUPTED and (run.end.wall_seconds or 0) > 0.95 * deadline


def _requeue_note(limit: float) -> Iterator[str]:
    if limit > SHORT_QUEUE_SECONDS:
        yield (f'If your queue allows less time, set EB_PYTORCH_REQUEUE={math.ceil(limit / SHORT_QUEUE_SECONDS)}: the '
               'job then queues itself again at its limit, and continues. That number is enough for one-hour jobs.')


def _gpu_notes(gpus: Gpus | None, last: Run | None, are_given: bool) -> Iterator[str]:
    if last and last.facts.gpus == 0:
        yield f'Run {last.header.id} had no GPU, so its CUDA tests were skipped and its times are far too short.'
    if gpus and gpus.amount and not are_given:
        yield f'This is for GPUs of {units.size(gpus.memory_bytes)}. --gpus 4x80G gives the advice for others.'
    if gpus and gpus.amount:
        yield 'Most distributed tests are skipped with one GPU, and run with several.'


def _notes(last: Run, compilers: Compilers) -> Iterator[str]:
    had = last.facts.memory_bytes
    if _ran_out_of_memory(last):
        fewer = max(1, min(compilers.at_once(last.facts.cpus or 1, had or 0), (last.facts.max_jobs or 2) // 2))
        yield (f'Run {last.header.id} ran out of memory (OOM) with {units.size(had)}. Ask for the memory above, or '
               f'keep that amount and pass --max-parallel={fewer}.')
    elif had and last.facts.cpus:
        yield (f'In the {units.size(had)} and {units.plural(last.facts.cpus, "CPU")} of the last run, '
               f'{compilers.at_once(last.facts.cpus, had)} typical files can compile at once.')
    if _ran_out_of_time(last):
        yield (f'Run {last.header.id} hit its time limit after {units.duration(last.end.wall_seconds)}. Ask for the '
               'time above, and set EB_PYTORCH_RESUME=1 to reuse the tests that passed, or EB_PYTORCH_REQUEUE=3 to '
               'have the job do that by itself.')
    if hung := [name for name, suite in last.suites.items() if suite.status == model.TIMEOUT]:
        yield (f'These suites hung until they were stopped: {units.some_of(hung)}. Add them to excluded_tests, or '
               'lower EB_PYTORCH_IDLE_TIMEOUT to lose less time on them.')
