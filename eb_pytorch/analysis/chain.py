"""The runs that are one piece of work: of a Slurm job that queued itself again, or of the jobs of one test step."""
from __future__ import annotations

from contextlib import suppress
from itertools import islice

from eb_pytorch.analysis import groups
from eb_pytorch.errors import UserError
from eb_pytorch.records.model import Run
from eb_pytorch.records.store import Store

RUNS_TO_SEARCH = 50


def last_run_of_job(store: Store, name: str, job_id: str, but_for: str | None) -> Run | None:
    """Return the latest run of easyconfig `name` in that Slurm job, other than the run `but_for`."""
    others = (one for one in store.newest_first() if one.header.name == name and one.header.id != but_for)
    runs = store.runs(islice(others, RUNS_TO_SEARCH), outcomes_only=True)
    return next((run for run in runs if run.facts.job_id == job_id), None)


def up_to(store: Store, run: Run) -> list[Run]:
    """Return the runs that led to this one and the run itself, oldest first, as far back as the store has them."""
    if run.header.group:
        return groups.members(store, run.header.group) or [run]
    runs = {run.header.id: run}
    with suppress(UserError):
        while run.facts.continues and run.facts.continues not in runs:
            earlier = store.find(run.facts.continues)
            runs[run.facts.continues], run = earlier, earlier
    return list(runs.values())[::-1]
