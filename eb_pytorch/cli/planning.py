"""Commands that look ahead: plan, status and advise."""
from __future__ import annotations

import os
import time
from argparse import Namespace
from collections.abc import Mapping, Sequence
from pathlib import Path

from eb_pytorch import settings
from eb_pytorch.cli import common, output
from eb_pytorch.errors import UserError
from eb_pytorch.machine import budget, gpus, host, limits
from eb_pytorch.planning import advise, estimate, forecast, jobs
from eb_pytorch.records import attachments, model
from eb_pytorch.records.model import Run
from eb_pytorch.records.store import Store
from eb_pytorch.report import of_plans
from eb_pytorch.torchtests import ci_times

WATCH_SECONDS = 5


def _estimator(runs: Sequence[Run], had: model.Facts, given: gpus.Gpus | None = None) -> estimate.Estimator:
    """Return an estimator for the machine that a run `had`, as this command may be on a login node.

    GPUs that are `given` make it another machine, unless the run had those.
    """
    if given and (had.gpus, round((had.gpu_memory_bytes or 0) / given.memory_bytes, 1)) != (given.amount, 1):
        had = model.gpu_facts(given)._replace(cpu_model=had.cpu_model)
    return _amended_by_the_site(estimate.from_runs(runs, had))


def _amended_by_the_site(known: Mapping[str, estimate.Estimate]) -> estimate.Estimator:
    site = estimate.load_site_estimator(settings.load(os.environ).estimator)
    return estimate.Estimator(known, site, common.warn)


def _with_history(store: Store, run: Run) -> list[Run]:
    return [run, *(other for other in store.recent(run.header.name, estimate.RUNS_TO_READ)
                   if other.header.id != run.header.id)]


def _given_gpus(arguments: Namespace) -> gpus.Gpus | None:
    return gpus.declared(*arguments.gpus) if arguments.gpus else None


def plan(arguments: Namespace) -> None:
    if arguments.times and arguments.run:
        raise UserError('plan takes a RUN or --times, not both.')
    had, overhead = model.Facts(), 0.0
    if arguments.times:
        times = ci_times.read(Path(arguments.times))
        selected, estimator = list(map(jobs.assumed_selection, times)), _amended_by_the_site(estimate.from_times(times))
    else:
        store = common.open_store()
        run = common.find_run(store, arguments.run)
        had, selected, overhead = run.facts, forecast.selection_of(run), forecast.overhead_of(run)
        if not selected:
            raise UserError(f'Run {run.header.id} has no suites. Name another run, or give --times.')
        estimator = _estimator(_with_history(store, run), had, _given_gpus(arguments))
    cpus, memory = arguments.cpus or had.usable_cpus, arguments.memory or (None if arguments.cpus else had.memory_bytes)
    if not cpus:
        here = budget.decide(limits.probe(os.environ), settings.load(os.environ),
                             budget.Parallelism(budget.DEFAULT_MAX_PARALLEL))
        cpus, memory = here.cpus.amount, memory or here.memory.amount
    own = _given_gpus(arguments) or forecast.gpus_of(had)
    result = forecast.plan_for(selected, estimator, cpus, memory, own, overhead)
    common.show(arguments, lambda: of_plans.plan_data(result), lambda: of_plans.plan_document(result, own))


def status(arguments: Namespace) -> None:
    while _show_status(arguments) and arguments.watch and not output.has_no_reader():
        time.sleep(WATCH_SECONDS)


def _show_status(arguments: Namespace) -> bool:
    """Show the running installs once, and return whether there are any."""
    store, statuses = common.open_store(), []
    for run in store.runs(summary for summary in store.summaries() if summary.end.status == model.RUNNING):
        earlier = store.recent(run.header.name, estimate.RUNS_TO_READ)
        now = max(time.time() - (run.header.started or time.time()), run.end.wall_seconds or 0)
        statuses.append(forecast.status_of(run, now, _estimator(earlier, run.facts), earlier))
    if arguments.watch and common.is_on_screen(arguments):
        from eb_pytorch.report import screen
        screen.clear()
    if arguments.watch and arguments.format == 'table':
        output.say(time.strftime('%H:%M:%S'))
    common.show(arguments, lambda: list(map(of_plans.status_data, statuses)),
                lambda: of_plans.status_document(statuses))
    return bool(statuses)


def give_advice(arguments: Namespace) -> None:
    store = common.open_store()
    runs = _with_history(store, common.find_run(store, arguments.run)) if arguments.run or store.summaries() else []
    name, had = (runs[0].header.name, runs[0].facts) if runs else (None, model.Facts(cpu_model=host.cpu_model()))
    own = [run for run in runs if run.header.name == name]
    files = [file for run in own if not run.was_cached for file in attachments.compiled_files(run)]
    given = _given_gpus(arguments)
    advice = advise.advise(own, files, _estimator(runs, had, given), had.cpu_model, arguments.cpus, arguments.memory,
                           given)
    common.show(arguments, lambda: of_plans.advice_data(advice), lambda: of_plans.advice_document(advice, name))
