"""How the test step ended, as one value, and whether that is a whole run. A half-run never passes.

Stock ignores the runner's exit status once any test has failed. So with one failure and a dead runner, it passes.
"""
from __future__ import annotations

import signal
from collections.abc import Collection, Mapping
from enum import Enum, auto
from typing import NamedTuple

from eb_pytorch import units
from eb_pytorch.resume.kept import KeptResults
from eb_pytorch.torchtests.output import RunnerOutput


class Ending(Enum):
    """The ways in which a test step can end."""
    FINISHED = auto()
    """Our loop ran to its end."""
    STOCK_LOOP = auto()
    """PyTorch's own loop did the work, or the rest of it, or the runner never got that far. Its output tells."""
    RUNNER_DIED = auto()
    OUT_OF_TIME = auto()
    INTERRUPTED = auto()


class StepResult(NamedTuple):
    """What the runner's session knows when the test command has ended."""
    ending: Ending
    selected: Collection[str] = ()
    published: Mapping[str, bool] = {}
    """The suites that our loop has handed to the verdict, each with whether all of it ran."""
    second_attempts: Mapping[str, list[str]] = {}
    """The suites that passed only then, with the reason, by how that attempt ran."""
    kept: KeptResults | None = None
    """The results that are kept for a resume of this build."""


class CommandEnd(NamedTuple):
    """What eb got from the test command."""
    output: str
    exit_status: int
    keep_going: bool


def shortfall(result: StepResult, command: CommandEnd | None) -> str | None:
    """Return why the test step is incomplete, or None if it is whole."""
    missing = {suite for suite, is_whole in result.published.items() if not is_whole}
    if result.ending is Ending.STOCK_LOOP:
        died, left_out = _judge_stock_loop(command) if command else (False, set())
        missing |= left_out - result.published.keys()
    else:
        died = result.ending is not Ending.FINISHED
        missing |= set(result.selected) - result.published.keys()
    problems = ['the test runner died'] if died else []
    if missing:
        problems.append(f'{units.plural(len(missing), "selected suite")} did not run to the end '
                        f'({units.some_of(sorted(missing), 20)})')
    return ', and '.join(problems) or None


def _judge_stock_loop(command: CommandEnd) -> tuple[bool, set[str]]:
    """Return whether the runner died, and the suites that it listed and did not get through."""
    output = RunnerOutput()
    output.feed(command.output.encode(errors='replace') + b'\n')
    # A line that was garbled on its way must not fail a run that is known to have gone through.
    if output.complete and (command.keep_going or not any(one.failed for one in output.launches)):
        return False, set()
    was_signalled = command.exit_status < 0 or 128 < command.exit_status < 128 + signal.NSIG
    return was_signalled and not output.complete, output.not_run_through()
