"""Plans from recorded runs: how long a test step would take, and how long a running install still needs."""
from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from eb_pytorch.compiling.progress import time_left
from eb_pytorch.machine import budget
from eb_pytorch.machine.gpus import Gpus
from eb_pytorch.planning import estimate, jobs, schedule
from eb_pytorch.planning.estimate import Estimate, Estimates
from eb_pytorch.planning.jobs import Capacity, Job
from eb_pytorch.records import model
from eb_pytorch.records.model import Part, Run
from eb_pytorch.torch_side.eb_pytorch_protocol import SelectedSuite
from eb_pytorch.torchtests import rules
from eb_pytorch.units import GIB

_ENOUGH_TO_CALIBRATE = 5
MOST_SHARDS, MOST_GPUS = 4096, 99
SMALL_GPU_GIB = 16
BY_PACE = 'the cases left, at their pace so far'


def selection_of(run: Run) -> list[SelectedSuite]:
    """Return the suites that the run was to test, also those that it never reached."""
    selected = run.selected or {}
    return [jobs.assumed_selection(name, selected.get(name), run.facts) for name in {**selected, **run.suites}]


def whole_selection(runs: Sequence[Run], excluded: Sequence[str] = ()) -> tuple[list[SelectedSuite], str | None]:
    """Return the suites of a whole install like the first of the `runs`, and where they are from if not from that."""
    whole = next((run for run in runs if (run.selected or run.suites) and not run.has_chosen_tests
                  and bool(run.facts.gpu_build) == bool(runs[0].facts.gpu_build)), None)
    if whole and whole is runs[0]:
        return selection_of(whole), None
    names = dict.fromkeys([*rules.typical_release(), *(runs[0].suites if runs else ())])
    selected = selection_of(whole) if whole else list(map(jobs.assumed_selection, names))
    source = f'those of run {whole.header.id}' if whole else 'those of a typical release: no recorded run has them all'
    return ([one for one in selected if not one.suite.startswith(tuple(excluded))],
            f'This estimate is for a complete install. Its suites are {source}.')


def capacity_for(cpus: int, memory_bytes: int | None, gpus: Gpus | None) -> Capacity:
    """Return the capacity that a real run with these limits would have."""
    usable = budget.usable_memory(memory_bytes) if memory_bytes else math.inf
    slots = int(max(1, min(cpus, usable / budget.COMPILER_BYTES[gpus is not None])))
    return Capacity(slots, usable, gpus.amount, gpus.width(slots)) if gpus else Capacity(slots, usable)


def gpus_of(facts: model.Facts) -> Gpus | None:
    """Return the GPUs of a recorded run, or None if it was no GPU build.

    A log or an older record has at most their names, and what it does not tell is taken as the least.
    """
    if not facts.gpu_build:
        return None
    if facts.gpus is not None or facts.gpu_obstacle:
        return Gpus(min(MOST_GPUS, facts.gpus or 0), facts.gpu_memory_bytes or 0, obstacle=facts.gpu_obstacle)
    count, size = (re.search(pattern, facts.gpu or '') for pattern in (r'^([1-9]) x ', r'\b([1-9]\d\d?) ?GB'))
    return Gpus(int(count[1]) if count else 1, (int(size[1]) if size else SMALL_GPU_GIB) * GIB)


def plan_for(selected: Sequence[SelectedSuite], estimates: Estimates, cpus: int, memory_bytes: int | None,
             gpus: Gpus | None, overhead: float) -> schedule.Plan:
    """Return the plan of a test step, with the runner that such a build would get."""
    return schedule.plan(selected, estimates, capacity_for(cpus, memory_bytes, gpus), overhead,
                         is_our_order=not (gpus and gpus.obstacle))


def plan_on_nodes(nodes: int, selected: Sequence[SelectedSuite], estimates: Estimates, cpus: int,
                  memory_bytes: int | None, gpus: Gpus | None, overhead: float) -> float:
    """Return the time of a test step that this many equal nodes share, and one more job ends.

    The suites are dealt out in the order in which they start, each to the node that has least to do.
    """
    capacity, by_name = capacity_for(cpus, memory_bytes, gpus), {one.suite: one for one in selected}
    shares: list[list[Job]] = [[] for _ in range(nodes)]
    bounds = [0.0] * nodes
    for job in jobs.our_jobs(selected, estimates, capacity):
        place = bounds.index(min(bounds))
        shares[place].append(job)
        bounds[place] += job.seconds if job.needs.alone else schedule.busy_seconds([job], capacity)
    plans = (plan_for([by_name[job.suite] for job in share], estimates, cpus, memory_bytes, gpus, overhead)
             for share in shares)
    return max(plan.predicted_seconds for plan in plans) + overhead * (nodes > 1)


def overhead_of(run: Run) -> float:
    """Return the time of a finished test step outside its suites."""
    whole = any(step.name == 'test' and step.status in (model.SUCCESS, model.FAILED) for step in run.steps)
    span = run.suites_span()
    return max(0.0, (run.step_seconds('test') or 0) - span) if whole and span else 0.0


class Status(NamedTuple):
    run: Run
    step: str | None
    done: int
    total: int | None
    running: list[tuple[Part, float]]
    """The attempts that run now, with the seconds that each has run."""
    failed: list[str]
    eta_seconds: float | None
    eta_source: str | None

    @property
    def compile(self) -> model.Compile | None:
        """The state of the compile, or None if none is going on. Some easyconfigs compile in the test step."""
        if self.step == 'build':
            return self.run.compile or model.Compile()
        state = self.run.compile
        may_compile = self.run.header.kind == model.DOWNSTREAM or (self.step == 'test' and self.total is None)
        return state if may_compile and state and state.done != state.total else None


def status_of(run: Run, now: float, estimates: Estimates, earlier: Sequence[Run]) -> Status:
    """Return where a running install stands. `now` is in the run's own time."""
    step = run.steps[-1] if run.steps else None
    running = [(part, max(0.0, now - (part.start or 0))) for part in run.parts_run() if part.status == model.RUNNING]
    # A suite that has failed in one shard is not done while another runs.
    done = {name for name, suite in run.suites.items() if suite.status != model.RUNNING}
    done -= {part.suite for part, _ in running}
    like_this = [one for one in earlier if one.header.name == run.header.name]
    is_downstream = run.header.kind == model.DOWNSTREAM  # which may compile in any step
    later = None if is_downstream else _steps_to_come(run, like_this)
    eta, source = None, None
    if step and step.name == 'test' and run.selected is not None:
        left = [one for one in selection_of(run) if one.suite not in done]
        eta = _tests_left(run, now, left, running, _calibrated(run, estimates)) + (later or 0.0)
        source = _main_source(run, left, running, estimates)
    elif step and (step.name == 'build' or is_downstream) and run.compile and run.compile.seconds_left:
        eta = time_left(run.compile.seconds_left, max(0.0, now - run.compile.time)) + (later or 0.0)
        source = 'of the compile alone' if later is None else 'the compile so far, and earlier runs'
    elif step and later is not None and (usual := _usual_seconds(step.name, like_this)) is not None:
        eta, source = time_left(usual, max(0.0, now - (step.start or 0))) + later, 'earlier runs'
    return Status(run, step.name if step else None, done=len(done), running=running, eta_seconds=eta, eta_source=source,
                  total=None if run.selected is None else len(run.selected),
                  failed=[name for name, suite in run.suites.items() if suite.status in model.BAD_ENDS])


def _usual_seconds(step: str, earlier: Sequence[Run]) -> float | None:
    return next((seconds for run in earlier if (seconds := run.whole_step_seconds(step)) is not None), None)


def _steps_to_come(run: Run, earlier: Sequence[Run]) -> float | None:
    """Return the time of the steps that have not begun, each as in the last run that did all of it.

    It is None if no run did all of the compile or of the tests.
    """
    names = {'build', 'test', *(step.name for one in earlier for step in one.steps)} - {step.name for step in run.steps}
    if run.header.kind == model.TEST:
        names &= {'test'}
    usual = {name: _usual_seconds(name, earlier) for name in names}
    return None if None in (usual.get('build', 0), usual.get('test', 0)) else model.total(usual.values()) or 0.0


def _calibrated(run: Run, estimates: Estimates) -> Estimates:
    """Return the estimates, with those not measured here scaled by how such estimates have fared in this run."""
    guessed = (estimate.ROUGH, estimate.ELSEWHERE)
    pairs = [(suite.wall_seconds, guess.seconds) for name, suite in run.suites.items()
             if suite.status == model.PASSED and suite.wall_seconds and (guess := estimates(name)).source in guessed]
    scale = sum(real for real, _ in pairs) / sum(g for _, g in pairs) if len(pairs) >= _ENOUGH_TO_CALIBRATE else 1.0

    def scaled(suite: str) -> Estimate:
        found = estimates(suite)
        return found._replace(seconds=found.seconds * scale) if found.source in guessed else found
    return scaled


def _tests_left(run: Run, now: float, left: list[SelectedSuite], running: list[tuple[Part, float]],
                estimates: Estimates) -> float:
    """Return the time left of the tests. What runs goes by its cases left and its pace, once that is known."""
    selected = list(_as_sharded(run, left))
    if run.facts.runner == model.PARALLEL:
        capacity = capacity_for(run.facts.usable_cpus or 1, run.facts.memory_bytes, gpus_of(run.facts))
        queue = jobs.our_jobs(selected, estimates, capacity)
        queue += [jobs.serial_job(one.suite, seconds) for one in left
                  if (seconds := estimates(one.suite).serial_seconds)]
    else:
        capacity, queue = schedule.STOCK_CAPACITY, jobs.stock_jobs(selected, estimates)
    by_key = {_key(job.suite, job.tests.shard, job.tests.marker): job for job in queue}
    cases, begun = run.cases or model.Cases(0, 0, 0), []
    by_pace, left_in = dict(zip(cases.parts, cases.seconds_left)), dict(zip(cases.parts, cases.left_in_parts))
    for part, elapsed in running:
        job = by_key.get(_key(part.suite, part.shard, part.tests), Job(part.suite, 0.0))
        may_split = job.may_split and left_in.get(part.number, 0) > 1
        seconds = (time_left(by_pace[part.number], max(0.0, now - cases.time)) if part.number in by_pace
                   else time_left(job.seconds, elapsed))
        begun.append(schedule.Placed(job._replace(seconds=seconds, may_split=may_split), part.gpu))
    started = {_key(part.suite, part.shard, part.tests) for part in run.parts_run() if not part.run_again_because}
    waiting = [job for key, job in by_key.items() if key not in started]
    return schedule.makespan(schedule.simulate(waiting, capacity, begun))


def _main_source(run: Run, left: list[SelectedSuite], running: list[tuple[Part, float]],
                 estimates: Estimates) -> str | None:
    """Return the source of the estimates that stand for most of the work left."""
    by_pace = dict(zip(run.cases.parts, run.cases.seconds_left)) if run.cases else {}
    timed = [part for part, _ in running if part.number in by_pace]
    seconds = {BY_PACE: sum(by_pace[part.number] for part in timed)} if timed else {}
    for guess in map(estimates, sorted({one.suite for one in left} - {part.suite for part in timed})):
        seconds[guess.source] = seconds.get(guess.source, 0.0) + guess.seconds
    return max(seconds, key=seconds.__getitem__, default=None)


def _as_sharded(run: Run, selected: list[SelectedSuite]) -> Iterator[SelectedSuite]:
    """Yield the selected suites. One that has begun keeps the shards that it has."""
    for one in selected:
        parts = run.suites[one.suite].parts if one.suite in run.suites else ()
        shards = min(MOST_SHARDS, max((part.shards for part in parts if not part.run_again_because), default=1))
        yield from (one._replace(shard=shard, shards=shards) for shard in range(1, shards + 1))


def _key(suite: str, shard: int, marker: str) -> tuple[str, int, bool]:
    return suite, shard, marker == model.SERIAL_TESTS
