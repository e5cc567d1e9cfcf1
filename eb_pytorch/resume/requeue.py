"""Decide whether a Slurm job that has run out of time is worth queueing again."""
from __future__ import annotations

from typing import NamedTuple

from eb_pytorch import units


class Reached(NamedTuple):
    """How far a job has come, in what it leaves to the next. The one that has come further compares as greater."""
    suites: int = 0
    """The suites that are kept as passed."""
    cases: int = 0
    """The reusable cases of the other suites."""
    files: int = 0
    """The files of this build that are in the compile cache."""


def obstacle(most: int, restarts: int, before: Reached, now: Reached) -> str | None:
    """Return why the job is not queued again, or None if it is. `before` is how far the job before it came."""
    if restarts >= most:
        return f'it has been queued again {units.plural(restarts, "time")}, the most that EB_PYTORCH_REQUEUE allows'
    return None if now > before else 'it has added nothing to the compile cache or the saved test results'
