"""Which cases the test step skips or runs alone, and what came of that."""
from __future__ import annotations

from pathlib import Path

from eb_pytorch import units
from eb_pytorch.errors import UserError
from eb_pytorch.install import acl
from eb_pytorch.install.values import Outputs, Settled
from eb_pytorch.records.model import Facts
from eb_pytorch.torch_side.eb_pytorch_choice import Choice
from eb_pytorch.torchtests import case_lists

CASES_NAMED = 20


def of_the_user(settled: Settled) -> dict[str, str]:
    """Return the user's skip list as it is now. It may be added to while the compile runs."""
    file = settled.decisions.settings.skip
    return case_lists.read(file) if file else {}


def choose(settled: Settled, listed: dict[str, str]) -> Choice | None:
    """Return the choice for this test step, or None if every case runs. `listed` is the user's skip list."""
    order = settled.request.order
    skips = {known.pattern: f'known to fail under ACL ({known.source})' for known in acl.failures_to_skip(settled)}
    if order and order.cases:  # whoever asks for a case wants it to run
        return Choice({}, list(order.cases), order.shows_output)
    return Choice({**skips, **listed}, []) if skips or listed else None


def require_a_result(choice: Choice, reports: Path) -> None:
    """Raise UserError if none of the cases that the user has named has run. Call it if the runner has ended well."""
    if len(case_lists.effect_of(choice.only, reports).unmatched) == len(choice.only):
        raise UserError(f"No case is called {units.some_of(choice.only)}. 'eb-pytorch failures --format skip' gives "
                        'the ids of those that have failed.')


def tell_the_effect(listed: dict[str, str], reports: Path, out: Outputs) -> None:
    """Name what the user's list has skipped, and its lines that matched nothing."""
    effect = case_lists.effect_of(listed, reports)
    skips = [f'{units.some_of(cases, CASES_NAMED)} ({listed[pattern]})' for pattern, cases in effect.skipped.items()]
    out.recorder.add(Facts(skips=skips or None, unmatched_skips=effect.unmatched or None))
    for line in skips:
        out.say(f'skipped by EB_PYTORCH_SKIP: {line}')
    if effect.unmatched:
        out.warn(f'These lines of EB_PYTORCH_SKIP match no case of this run: {", ".join(effect.unmatched)}')
