"""What the runner gets from the install."""
from __future__ import annotations

from collections.abc import Mapping
from typing import Callable, NamedTuple

from eb_pytorch.errors import Guard, Say
from eb_pytorch.machine.deadline import Deadline
from eb_pytorch.planning.decisions import Decisions
from eb_pytorch.planning.estimate import Estimates
from eb_pytorch.records.recorder import Recorder
from eb_pytorch.resume.kept import KeptResults


class Context(NamedTuple):
    decisions: Decisions
    deadline: Deadline
    estimates: Estimates
    open_kept_results: Callable[[], KeptResults | None]
    """Call once the test command runs: that command is part of what names them."""
    recorder: Recorder
    environment: Mapping[str, str]
    """Before the stock test step has set its own variables. What the modules set counts as the user's."""
    say: Say
    warn: Say
    guard: Guard
