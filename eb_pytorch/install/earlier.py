"""What an install learns from the earlier runs in the store."""
from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import islice
from typing import NamedTuple

from eb_pytorch.analysis import chain
from eb_pytorch.install.values import Outputs, Settled
from eb_pytorch.machine import host, slurm
from eb_pytorch.planning import estimate
from eb_pytorch.records import model, store
from eb_pytorch.records.model import Facts, Run, Space
from eb_pytorch.resume.requeue import Reached


class Earlier(NamedTuple):
    """What is known from before. The defaults are those of a first install."""
    compiled: Sequence[Run] = ()
    """The latest runs that compiled, for the time and the memory of each file."""
    estimates: estimate.Estimates = estimate.rough
    install_seconds: float | None = None
    """How long the last whole install of this easyconfig took."""
    job_before: Reached = Reached()
    """How far this Slurm job came before it was queued again."""


def space_taken(settled: Settled, out: Outputs) -> list[Space]:
    """Return what the folders took in the last whole installs of this easyconfig."""
    name, runs = settled.request.name, store.Store(settled.decisions.settings.store, out.log)
    with out.guard('read the earlier runs', 'Rough estimates are used'):
        own = (one for one in runs.newest_first() if one.header.name == name and one.end.status == model.SUCCESS)
        return [one for run in runs.runs(islice(own, estimate.RUNS_TO_READ), outcomes_only=True) for one in run.space]
    return []


def read(settled: Settled, here: Facts, environ: Mapping[str, str], out: Outputs) -> Earlier:
    """Read the store, for the machine that `here` describes. Each part that cannot be read keeps its default."""
    settings, name, found = settled.decisions.settings, settled.request.name, Earlier()
    runs, tested = store.Store(settings.store, out.log), []
    with out.guard('read the earlier runs', 'Rough estimates are used'):
        if out.recorder.id:
            found = found._replace(compiled=runs.recent(name, estimate.RUNS_TO_READ, store.has_compiled))
            tested = runs.recent(name, estimate.RUNS_TO_READ, store.has_suites)
    with out.guard('estimate from the earlier runs', 'Rough estimates are used'):
        estimates = estimate.Estimator(estimate.from_runs(tested, here),
                                       estimate.load_site_estimator(settings.estimator), out.warn)
        found = found._replace(estimates=estimates, install_seconds=next(
            (run.end.wall_seconds for run in tested
             if run.header.name == name and run.end.status == model.SUCCESS and not run.shortcuts()), None))
    with out.guard('find the job before this one', 'This one counts as the first'):
        job = host.job_id(environ) if slurm.restarts(environ) and out.recorder.id else None
        if before := job and chain.last_run_of_job(runs, name, job, out.recorder.id):
            out.recorder.add(Facts(continues=before.header.id))
            left = (before.facts.left_suites, before.facts.left_cases, before.facts.left_files)
            found = found._replace(job_before=Reached(*(count or 0 for count in left)))
    return found
