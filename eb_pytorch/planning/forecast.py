"""Plans from recorded runs: how long a test step would take, and how long a running install still needs."""
from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from eb_pytorch.machine import budget
from eb_pytorch.planning import estimate, schedule
from eb_pytorch.planning.estimate import Estimate, Estimates
from eb_pytorch.planning.schedule import Capacity, Choice, Job
from eb_pytorch.records import model
from eb_pytorch.records.model import Part, Run

_ENOUGH_TO_CALIBRATE = 5


def choices_of(run: Run) -> list[Choice]:
    """The suites that the run was to test, also those that it never reached."""
    selected = run.selected or {}
    return [schedule.assumed_choice(name, selected.get(name)) for name in {**selected, **run.suites}]


def capacity_for(cpus: int, memory_bytes: int | None, gpu_build: bool = False) -> Capacity:
    """As the budget of a real run with these limits would have it."""
    if not memory_bytes:
        return Capacity(cpus)
    usable = budget.usable_memory(memory_bytes)
    return Capacity(max(1, min(cpus, usable // budget.COMPILER_BYTES[gpu_build])), usable)


def overhead_of(run: Run) -> float:
    """The time of a finished test step outside its suites."""
    whole = any(step.name == 'test' and step.status in (model.SUCCESS, model.FAILED) for step in run.steps)
    span = run.suites_span()
    return max(0.0, (run.step_seconds('test') or 0) - span) if whole and span else 0.0


class Status(NamedTuple):
    run: Run
    step: str | None
    done: int
    total: int | None
    running: list[tuple[Part, float]]
    """With the seconds that each has run."""
    failed: list[str]
    eta_seconds: float | None
    eta_source: str | None


def status_of(run: Run, now: float, estimates: Estimates, earlier: Sequence[Run]) -> Status:
    """`now` is in the run's own time."""
    step = run.steps[-1] if run.steps else None
    running = [(part, max(0.0, now - (part.start or 0))) for part in run.parts_run() if part.status == model.RUNNING]
    # A suite that has failed in one shard is not done while another runs.
    done = {name for name, suite in run.suites.items() if suite.status != model.RUNNING}
    done -= {part.suite for part, _ in running}
    model_run = next((other for other in earlier if other.header.name == run.header.name
                      and other.end.status == model.SUCCESS), None)
    eta, source = None, None
    if step:
        begun = {one.name for one in run.steps}
        later = sum(one.wall_seconds or 0 for one in model_run.steps if one.name not in begun) if model_run else 0.0
        if step.name == 'test' and run.selected is not None:
            left = [choice for choice in choices_of(run) if choice.suite not in done]
            eta = _tests_left(run, left, running, _calibrated(run, estimates)) + later
            sources = [estimates(choice.suite).source for choice in left]
            source = max(set(sources), key=sources.count, default=None)
        elif model_run:
            eta = max(0.0, (model_run.step_seconds(step.name) or 0) - (now - (step.start or 0))) + later
            source = f'run {model_run.header.id}'
    failed = [name for name, suite in run.suites.items() if suite.status in model.BAD_ENDS]
    total = None if run.selected is None else len(run.selected)
    return Status(run, step.name if step else None, len(done), total, running, failed, eta, source)


def _calibrated(run: Run, estimates: Estimates) -> Estimates:
    """Estimates that were not measured here are scaled by how such estimates have fared in this run."""
    guessed = (estimate.ROUGH, estimate.ELSEWHERE)
    pairs = [(suite.wall_seconds, guess.seconds) for name, suite in run.suites.items()
             if suite.status == model.PASSED and suite.wall_seconds and (guess := estimates(name)).source in guessed]
    scale = sum(real for real, _ in pairs) / sum(g for _, g in pairs) if len(pairs) >= _ENOUGH_TO_CALIBRATE else 1.0

    def scaled(suite: str) -> Estimate:
        found = estimates(suite)
        return found._replace(seconds=found.seconds * scale) if found.source in guessed else found
    return scaled


def _tests_left(run: Run, left: list[Choice], running: list[tuple[Part, float]], estimates: Estimates) -> float:
    choices = list(_as_sharded(run, left))
    if run.facts.runner == 'parallel':
        capacity = capacity_for(run.facts.usable_cpus or 1, run.facts.memory_bytes)
        jobs = schedule.our_jobs(choices, estimates, capacity)
        jobs += [schedule.serial_job(choice.suite, seconds) for choice in left
                 if (seconds := estimates(choice.suite).serial_seconds)]
    else:
        capacity, jobs = schedule.STOCK_CAPACITY, schedule.stock_jobs(choices, estimates)
    started = {_identity(part) for part in run.parts_run() if not part.run_again_because}
    expected = {_identity(job): job for job in jobs}
    begun = []
    for part, elapsed in running:
        job = expected.get(_identity(part), Job(part.suite, 0.0))
        begun.append(job._replace(seconds=max(job.seconds - elapsed, 0.1 * elapsed)))  # overdue, but not over
    waiting = [job for job in jobs if _identity(job) not in started]
    return schedule.makespan(schedule.simulate(waiting, capacity, begun))


def _as_sharded(run: Run, choices: list[Choice]) -> Iterator[Choice]:
    """A suite that has begun keeps the shards that it has."""
    for choice in choices:
        if suite := run.suites.get(choice.suite):
            shards = max(part.shards for part in suite.parts)
            yield from (choice._replace(own_handler=True, shard=n, shards=shards) for n in range(1, shards + 1))
        else:
            yield choice


def _identity(item: Part | Job) -> tuple[str, int, bool]:
    return item.suite, item.shard, item.tests == model.SERIAL_TESTS
