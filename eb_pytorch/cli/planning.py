"""Commands that look ahead: plan, status and advise."""
from __future__ import annotations

import os
import re
import time
from argparse import Namespace
from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path

from eb_pytorch import settings
from eb_pytorch.analysis import groups
from eb_pytorch.cli import common, output
from eb_pytorch.errors import UserError
from eb_pytorch.exchange import Answer
from eb_pytorch.machine import budget, gpus, host, limits
from eb_pytorch.planning import advise, estimate, forecast, jobs
from eb_pytorch.records import attachments, model
from eb_pytorch.records import store as records
from eb_pytorch.records.model import Run
from eb_pytorch.records.store import Store
from eb_pytorch.report import of_plans
from eb_pytorch.torchtests import ci_times

WATCH_SECONDS = 5
RUNS_TO_SEARCH = 30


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


def _earlier(store: Store, run: Run) -> list[Run]:
    wanted = records.has_compiled if run.header.kind == model.DOWNSTREAM else records.has_suites
    return store.recent(run.header.name, estimate.RUNS_TO_READ, wanted, run.header.kind)


def _with_history(store: Store, run: Run) -> list[Run]:
    return [run, *(other for other in _earlier(store, run) if other.header.id != run.header.id)]


def _latest_install(store: Store, name: str | None) -> Run | None:
    """Return the latest run of an easyconfig, or of any. A partial one counts only for lack of others."""
    latest = None
    for run in store.runs(islice(store.called(name), RUNS_TO_SEARCH)):
        if not run.is_partial:
            return run
        latest = latest or run
    return latest


def latest_or_first_run(store: Store, answer: Answer) -> Run:
    """Return the latest install of the easyconfig that eb has told of, or an empty run that stands for its first."""
    facts = model.Facts(gpu_build=answer.is_gpu_build, cpu_model=host.cpu_model())
    header = model.Header('', answer.name, kind=answer.kind)
    return _latest_install(store, answer.name) or Run(header, model.End(model.RUNNING), facts, [], {})


def _install_named(store: Store, given: str | None) -> tuple[Run | None, Sequence[str]]:
    """Return the latest install of what the user names, with its excluded suites if eb had to be asked.

    The run is None if they name a single run, or nothing in an empty store.
    """
    name = given and store.easyconfig_called(given)
    if name or not given:
        return _latest_install(store, name), ()
    if not (given.endswith('.eb') or (re.match('PyTorch[-/]', given) and not os.path.exists(given))):
        return None, ()
    from eb_pytorch.cli import through_eb
    answer = through_eb.ask(given, ()).answer
    return latest_or_first_run(store, answer), answer.excluded


def _given_gpus(arguments: Namespace) -> gpus.Gpus | None:
    return gpus.declared(*arguments.gpus) if arguments.gpus else None


def plan(arguments: Namespace) -> None:
    if arguments.times and arguments.run:
        raise UserError('plan takes a RUN or --times, not both.')
    had, overhead, basis = model.Facts(), 0.0, None
    if arguments.times:
        times = ci_times.read(Path(arguments.times))
        selected, estimator = list(map(jobs.assumed_selection, times)), _amended_by_the_site(estimate.from_times(times))
    else:
        store = common.open_store()
        install, excluded = _install_named(store, arguments.run)
        runs = _with_history(store, run := install or common.find_run(store, arguments.run))
        if run.header.kind == model.DOWNSTREAM:
            raise UserError(f"plan is for PyTorch's tests. For {run.header.name}, use 'eb-pytorch advise'.")
        had, overhead = run.facts, forecast.overhead_of(run)
        selected, basis = forecast.whole_selection(runs, excluded) if install else (forecast.selection_of(run), None)
        if not selected:
            raise UserError(f'Run {run.header.id} has no suites. Name another run, or give --times.')
        estimator = _estimator(runs, had, _given_gpus(arguments))
    cpus, memory = arguments.cpus or had.usable_cpus, arguments.memory or (None if arguments.cpus else had.memory_bytes)
    if not cpus:
        here = budget.decide(limits.probe(os.environ), settings.load(os.environ),
                             budget.Parallelism(budget.DEFAULT_MAX_PARALLEL))
        cpus, memory = here.cpus.amount, memory or here.memory.amount
    own = _given_gpus(arguments) or forecast.gpus_of(had)
    result = forecast.plan_for(selected, estimator, cpus, memory, own, overhead)
    by_nodes = {1: result.predicted_seconds, **{
        nodes: forecast.plan_on_nodes(nodes, selected, estimator, cpus, memory, own, overhead)
        for nodes in ([arguments.jobs] if arguments.jobs else advise.NODE_COUNTS)}}
    common.show(arguments, lambda: of_plans.plan_data(result, by_nodes),
                lambda: of_plans.plan_document(result, own, basis, by_nodes))


def status(arguments: Namespace) -> None:
    while _show_status(arguments) and arguments.watch and not output.has_no_reader():
        time.sleep(WATCH_SECONDS)


def _show_status(arguments: Namespace) -> bool:
    """Show the running installs once, and return whether there are any."""
    store, statuses = common.open_store(), []
    running = [one for one in groups.one_of_each(store.summaries()) if one.end.status == model.RUNNING]
    for run in (groups.as_one(store, one) for one in store.runs(running)):
        earlier = _earlier(store, run)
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


def advice_for(store: Store, run: Run | None, excluded: Sequence[str], cpus: int | None = None,
               memory: int | None = None, given: gpus.Gpus | None = None) -> advise.Advice:
    """Return the advice for a whole install like `run`, or for a typical one."""
    runs, had = (_with_history(store, run), run.facts) if run else ([], model.Facts(cpu_model=host.cpu_model()))
    if run and run.header.kind == model.DOWNSTREAM:
        return advise.for_other_software(runs, attachments.compiled_files, cpus, memory)
    own = [other for other in runs if run and other.header.name == run.header.name]
    return advise.advise(own, attachments.compiled_files, forecast.whole_selection(runs, excluded),
                         _estimator(runs, had, given), had.cpu_model, cpus, memory, given)


def give_advice(arguments: Namespace) -> None:
    store = common.open_store()
    run, excluded = _install_named(store, arguments.run)
    run = run or (common.find_run(store, arguments.run) if arguments.run else None)
    advice = advice_for(store, run, excluded, arguments.cpus, arguments.memory, _given_gpus(arguments))
    common.show(arguments, lambda: of_plans.advice_data(advice),
                lambda: of_plans.advice_document(advice, run.header.name if run else None))
