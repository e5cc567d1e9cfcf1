"""The cases that a test step skips or is asked for, and what came of them."""
from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

from eb_pytorch import units
from eb_pytorch.install import acl
from eb_pytorch.install.values import Outputs, Settled
from eb_pytorch.records import attachments, model
from eb_pytorch.records.model import Facts, Run
from eb_pytorch.torch_side.eb_pytorch_choice import Patterns
from eb_pytorch.torchtests import case_lists

CASES_NAMED = 20
# In the installation, beside eb's log.
SAVED_LIST = 'eb-pytorch-skip.txt'


def read_skip_list(settled: Settled) -> dict[str, str]:
    """Return the user's skip list as it is now. It may be added to while the compile runs."""
    file = settled.decisions.settings.skip
    return case_lists.read(file) if file else {}


def known_failures(settled: Settled) -> dict[str, str]:
    """Return the skip list of the cases that fail only because we have added ACL."""
    return {known.pattern: f'known to fail under ACL ({known.source})' for known in acl.failures_to_skip(settled)}


def save_with_the_installation(skips: Mapping[str, str], log_folder: Path) -> None:
    (log_folder / SAVED_LIST).unlink(missing_ok=True)  # keeppreviousinstall leaves the list of the last install
    if skips:
        log_folder.mkdir(parents=True, exist_ok=True)
        (log_folder / SAVED_LIST).write_text(case_lists.text_of(skips), encoding='utf-8')


def read_from_the_installation(log_folder: Path, out: Outputs) -> dict[str, str]:
    """Return the skip list that the module was installed with, and tell the user of it."""
    if not (file := log_folder / SAVED_LIST).exists():
        return {}
    skips = case_lists.read(file)
    out.say(f'using the skip list that the module was installed with ({units.plural(len(skips), "line")}, in {file}); '
            'pass --no-installed-skips to run those cases too')
    return skips


def tell_the_effect(skips: Mapping[str, str], of_the_user: Mapping[str, str], reports: Path, out: Outputs) -> None:
    """Name the cases that the `skips` have skipped, and the user's lines that matched nothing."""
    with out.guard('list the skipped cases', "The suites' XML reports have them"):
        effect = case_lists.effect_of(skips, reports)
        lines = [f'{units.some_of(cases, CASES_NAMED)} ({skips[pattern]})' for pattern, cases in effect.skipped.items()]
        unmatched = [pattern for pattern in effect.unmatched if pattern in of_the_user]
        out.recorder.add(Facts(skips=lines or None, unmatched_skips=unmatched or None))
        for line in lines:
            out.say(f'skipped by the skip list: {line}')
        if unmatched:
            out.warn(f'These lines of EB_PYTORCH_SKIP match no case of this run: {", ".join(unmatched)}')


def failed_in_order(cases: Sequence[str], run: Run) -> list[str]:
    """Return the chosen cases that have passed only on a retry, which PyTorch's runner gives them alone."""
    chosen = Patterns(cases)
    return [case_lists.id_of(suite, one.case) for suite, found in attachments.findings(run).items()
            for one in found.findings if one.note == model.ONLY_AFTER_OTHERS and chosen.matching(suite, one.case or '')]


def without_a_result(suites: Sequence[str], cases: Sequence[str], run: Run, reports: Path) -> str | None:
    """Return a sentence for each name that was asked for and was not tested, or None if all were.

    Where nothing is named, one tested suite is enough.
    """
    effect = case_lists.effect_of(cases, reports)
    unknown, untested = effect.unmatched, [name for name in effect.skipped if name not in effect.run]
    advice = " 'eb-pytorch failures --format skip' prints the ids of the cases that have failed."
    if not (unknown or untested):
        # A file that finds no GPU or no NCCL may exit with 0 before it has collected a case.
        idle = [name for name, suite in run.suites.items() if suite.status == model.PASSED
                and (counts := suite.counts or {}).get('tests', 0) == counts.get('skipped', 0)]
        unknown = [name for name in suites if name not in run.suites]
        untested = [name for name in idle if name in suites or len(idle) == len(run.suites)]
        advice = " PyTorch's test runner leaves out suites that do not fit this build or this machine."
    sentences = []
    if unknown:
        sentences.append(f'Nothing was run for {units.some_of(unknown, CASES_NAMED)}.{advice}')
    if untested:
        sentences.append(f'Nothing was tested for {units.some_of(untested, CASES_NAMED)}: no case ran, or every case '
                         'was skipped. That happens when a GPU or a library is missing.')
    return ' '.join(sentences) or None
