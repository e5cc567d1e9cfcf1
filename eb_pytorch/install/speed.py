"""Time the installed torch, and compare it with EB_PYTORCH_REFERENCE. Nothing in here can fail an install."""
from __future__ import annotations

from collections.abc import Mapping

from eb_pytorch.bench import timing
from eb_pytorch.bench.results import Result
from eb_pytorch.bench.torches import Finder, Torch
from eb_pytorch.errors import UserError
from eb_pytorch.install.values import Outputs, Settled
from eb_pytorch.machine import host
from eb_pytorch.records import model
from eb_pytorch.records.model import SPEED, Check
from eb_pytorch.report import of_speed

REFERENCE = 'reference'
# With timing.SHORT, this stays under two minutes.
FINDING_SECONDS = 30.0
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
    budget, torches, checks = settled.decisions.budget, [installed], []
    if settled.decisions.settings.reference:
        found = _reference(settled, user_environment)
        if isinstance(found, Check):
            checks.append(found)
        else:
            torches.append(found)
    try:
        result = timing.measure(torches, budget.cpus.amount, bool(budget.gpus and budget.gpus.amount), timing.SHORT)
    except UserError as error:
        return [*checks, Check(SPEED, model.WARNING, f'torch was not timed. {error}')]
    for one in result.timings:
        out.recorder.add(one)
    out.recorder.add(result.speed)
    return [*checks, *_judge(result, out)]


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
        return finder.find(settled.decisions.settings.reference)
    except UserError as error:
        return Check(REFERENCE, model.WARNING, f'EB_PYTORCH_REFERENCE cannot be used. {error}')
