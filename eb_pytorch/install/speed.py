"""Time the installed torch, and compare it with EB_PYTORCH_REFERENCE. Nothing in here can fail an install."""
from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

from eb_pytorch.bench import timing
from eb_pytorch.bench.results import Result
from eb_pytorch.bench.torches import Finder, Torch
from eb_pytorch.errors import UserError
from eb_pytorch.install.values import PYTORCH_VARIABLE, Outputs, Settled
from eb_pytorch.machine import host
from eb_pytorch.records import model
from eb_pytorch.records.model import SPEED, Check
from eb_pytorch.report import of_speed

REFERENCE = 'reference'
# To find the reference and compare with it may take nearly all of MOST_SECONDS, but seldom does.
FINDING_SECONDS, MOST_SECONDS = 30.0, 112.0
# The rest of the install must fit in the job too.
LEAST_SECONDS_LEFT = 15 * 60


def is_wanted(settled: Settled) -> bool:
    return settled.is_checked or (settled.request.builds and bool(settled.decisions.settings.reference))


def check_the_reference(settled: Settled, user_environment: Mapping[str, str]) -> Check:
    """Return whether the reference can be found, so that a mistake in its name shows before the compile."""
    found = _reference(settled, user_environment)
    return found if isinstance(found, Check) else Check(REFERENCE, model.OK, f'{found.name} has a torch.')


def measure(settled: Settled, installed: Torch, user_environment: Mapping[str, str], seconds_left: float,
            out: Outputs) -> list[Check]:
    """Run the short benchmark and record it. Return what the user is to be warned of."""
    if seconds_left < LEAST_SECONDS_LEFT:
        out.say("the job is near its time limit, so torch is not timed; 'eb-pytorch bench' does that later")
        return []
    budget, torches, checks, end = settled.decisions.budget, [installed], [], time.monotonic() + MOST_SECONDS
    if settled.decisions.settings.reference:
        found = _reference(settled, user_environment)
        if isinstance(found, Check):
            checks.append(found)
        else:
            torches.append(found)
    try:
        result, of_the_reference = _timed(torches, budget.cpus.amount, bool(budget.gpus and budget.gpus.amount), end)
    except UserError as error:
        return [*checks, Check(SPEED, model.WARNING, f'torch was not timed. {error}')]
    if not settled.is_checked:  # or else the checks have recorded them
        out.recorder.add(model.Facts(features=dict(result.features)))
    for one in result.timings:
        out.recorder.add(one)
    out.recorder.add(result.speed)
    return [*checks, *of_the_reference, *_judge(result, out)]


def _timed(torches: Sequence[Torch], cpus: int, may_use_a_gpu: bool, end: float) -> tuple[Result, list[Check]]:
    """If the two torches cannot be compared, the installed one is timed alone in the time that is left."""
    try:
        return timing.measure(torches, cpus, may_use_a_gpu, timing.SHORT), []
    except UserError as error:
        if len(torches) > 1:
            with suppress(UserError):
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


def _reference(settled: Settled, user_environment: Mapping[str, str]) -> Torch | Check:
    # eb removes PYTHONPATH from its own environment, and adds its folder of modules.
    environment = {**host.initial_environment(), 'MODULEPATH': user_environment.get('MODULEPATH', '')}
    finder = Finder(environment, settled.request.working_folder, FINDING_SECONDS)
    try:
        found = finder.find(settled.decisions.settings.reference)
    except UserError as error:
        return _unusable(error)
    is_replaced = found.environment.get(PYTORCH_VARIABLE) == settled.request.install_folder
    return _unusable(f'This install replaces {found.name}. Name another torch.') if is_replaced else found


def _unusable(why: object) -> Check:
    return Check(REFERENCE, model.WARNING, f'EB_PYTORCH_REFERENCE cannot be used. {why}')
