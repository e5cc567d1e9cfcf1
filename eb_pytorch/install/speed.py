"""Time the installed torch, and compare it with EB_PYTORCH_REFERENCE. Nothing in here can fail an install."""
from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from eb_pytorch.bench import timing
from eb_pytorch.bench.results import Result
from eb_pytorch.bench.torches import Finder, NoAnswer, Torch
from eb_pytorch.bench.worker import Broken, OutOfTime
from eb_pytorch.checks import running
from eb_pytorch.errors import UserError
from eb_pytorch.install.values import Outputs, Settled
from eb_pytorch.machine import host
from eb_pytorch.records import model
from eb_pytorch.records.model import SPEED, Check
from eb_pytorch.report import of_speed

REFERENCE = 'reference'
# With the check before the compile, this stays under two minutes. It is seldom all used.
FINDING_SECONDS = 24.0
MOST_SECONDS = FINDING_SECONDS + timing.SHORT.most_seconds
# The rest of the install must fit in the job too.
LEAST_SECONDS_LEFT = 15 * 60


def is_wanted(settled: Settled) -> bool:
    return settled.is_checked or (settled.request.builds and bool(settled.decisions.settings.reference))


def check_the_reference(settled: Settled, user_environment: Mapping[str, str]) -> Check:
    """Return whether the reference can be found, so that a mistake in its name shows before the compile."""
    try:
        found = _reference(settled, user_environment, running.LONGEST_SECONDS)
    except NoAnswer as error:
        return Check(REFERENCE, model.UNKNOWN, str(error))
    except UserError as error:
        return _unusable(error)
    return Check(REFERENCE, model.OK, f'{found.name} has a torch.')


def measure(settled: Settled, installed: Torch, user_environment: Mapping[str, str], seconds_left: float,
            out: Outputs) -> list[Check]:
    """Run the short benchmark and record it. Return what the user is to be warned of."""
    if seconds_left < LEAST_SECONDS_LEFT:
        out.say("the job is near its time limit, so torch is not timed; 'eb-pytorch bench' does that later")
        return []
    budget, torches, checks, end = settled.decisions.budget, [installed], [], time.monotonic() + MOST_SECONDS
    if settled.decisions.settings.reference:
        try:
            torches.append(_reference(settled, user_environment, FINDING_SECONDS))
        except UserError as error:
            checks.append(_unusable(error))
    try:
        result, of_the_reference = _timed(torches, budget.cpus.amount, bool(budget.gpus and budget.gpus.amount), end)
    except Broken as error:
        return [*checks, Check(SPEED, model.WARNING, f'torch was not timed. {error}')]
    if not settled.is_checked:  # or else the checks have recorded them
        out.recorder.add(model.Facts(features=dict(result.features)))
    for one in result.timings:
        out.recorder.add(one)
    out.recorder.add(result.speed)
    return [*checks, *of_the_reference, *_judge(result, out)]


def _timed(torches: Sequence[Torch], cpus: int, may_use_a_gpu: bool, end: float) -> tuple[Result, list[Check]]:
    """If the reference breaks, the installed torch is timed alone in the time that is left."""
    try:
        return timing.measure(torches, cpus, may_use_a_gpu, timing.SHORT), []
    except Broken as error:
        if error.torch is torches[0]:
            raise
        with suppress(OutOfTime):
            rest = timing.SHORT._replace(most_seconds=end - time.monotonic())
            return timing.measure(torches[:1], cpus, may_use_a_gpu, rest), [_unusable(error)]
        raise


def _judge(result: Result, out: Outputs) -> list[Check]:
    text = ' '.join(of_speed.sentences(result))
    if result.is_clearly_slower or any(one.error for one in result.timings):
        return [Check(SPEED, model.WARNING, text)]
    if text:
        out.say(text)
    return []


def _reference(settled: Settled, user_environment: Mapping[str, str], seconds: float) -> Torch:
    # eb removes PYTHONPATH from its own environment, and adds its folder of modules.
    environment = {**host.initial_environment(), 'MODULEPATH': user_environment.get('MODULEPATH', '')}
    found = Finder(environment, settled.request.working_folder, seconds).find(settled.decisions.settings.reference)
    if Path(found.folder).is_relative_to(settled.request.install_folder):
        raise UserError(f'This install replaces {found.name}. Name another torch.')
    return found


def _unusable(why: UserError) -> Check:
    return Check(REFERENCE, model.WARNING, f'EB_PYTORCH_REFERENCE cannot be used. {why}')
