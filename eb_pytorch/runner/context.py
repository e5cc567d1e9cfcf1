"""What the runner gets from the install."""
from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Callable, NamedTuple

from eb_pytorch.errors import Guard, Say
from eb_pytorch.machine.deadline import Deadline
from eb_pytorch.planning.decisions import Decisions
from eb_pytorch.planning.estimate import Estimates
from eb_pytorch.records.recorder import Recorder
from eb_pytorch.resume.witness import Witness
from eb_pytorch.runner.events import Allowed


class Context(NamedTuple):
    """The decisions that the runner follows, and the outputs that it writes to."""
    decisions: Decisions
    deadline: Deadline
    estimates: Estimates
    witness: Witness | None
    """What was seen of the build. Without it, no results are kept or reused."""
    recorder: Recorder
    environment: Mapping[str, str]
    """The environment before the stock test step set its own variables. What modules set counts as the user's."""
    say: Say
    warn: Say
    guard: Guard
    count_failures: Callable[[Path], int]
    """Counts the failed tests in a folder of reports as the stock easyblock does. It raises ValueError as that does."""
    allowed: Allowed
    has_every_case: bool = True
    """False if the user has asked for only some cases of the suites."""
    group: str | None = None
    """The id that the Slurm jobs of this test step have in common."""
    gives_verdict: bool = True
    """False in a job that only helps: it runs the suites that no other has claimed."""
