"""Take over what other runs have kept: on a resume, and in the last of the jobs that share a test step."""
from __future__ import annotations

import math
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from eb_pytorch.records import attachments, model
from eb_pytorch.records.model import SuiteFindings
from eb_pytorch.records.store import Store
from eb_pytorch.resume.kept import KeptResults, KeptSuite
from eb_pytorch.resume.kept_cases import KeptCases
from eb_pytorch.runner import rule
from eb_pytorch.runner.context import Context
from eb_pytorch.runner.events import Standing
from eb_pytorch.torchtests import junit


class Reusable(NamedTuple):
    whole: dict[str, KeptSuite]
    """The suites that need not run. Their reports are where the verdict reads them."""
    failed_tests: int
    """The most that stock would count as failed in those."""
    cases: dict[str, KeptCases]
    """What is kept of each other suite."""


def is_wanted(context: Context) -> bool:
    return context.decisions.settings.resume or (context.group is not None and context.gives_verdict)


def gather(context: Context, kept: KeptResults, suites: Iterable[str], reports_folder: Path) -> Reusable:
    """Return what can be reused. Without a resume, that is only what the helpers of this test step have left."""
    helpers = kept.runs_of(context.group) if context.group and context.gives_verdict else set()
    of_runs = None if context.decisions.settings.resume else helpers
    ended = {suite: found if (found := kept.find(suite)) and _counts(found, helpers, context) else None
             for suite in suites}
    whole = {suite: restored for suite, found in ended.items()
             if found and not found.open_standing and (restored := kept.restore(suite, reports_folder))}
    failed = sum(case.outcome in (model.FAILED, model.ERROR) for one in whole.values() if one.failure
                 for case in junit.read(one.reports).values())
    in_doubt = {suite: Standing(*one.open_standing) for suite, one in ended.items() if one and one.open_standing}
    # What a helper has left in doubt stands, if nothing is missing and the verdict does not depend on it.
    is_complete = len(whole) + len(in_doubt) == len(ended)
    if is_complete and not rule.files_to_run_whole(in_doubt, context.allowed_failures - failed, are_all_in=True):
        for suite, standing in in_doubt.items():
            if restored := kept.restore(suite, reports_folder):
                whole[suite], failed = restored, failed + standing.confirmed + standing.unconfirmed
    # To those who read the record, a helper's work is this run's own.
    return Reusable({suite: one._replace(parts=[part._replace(reused_from=None) for part in one.parts])
                     if one.run in helpers else one for suite, one in whole.items()}, failed,
                    {suite: kept.cases(suite, of_runs)._replace(are_failures_ours=bool(helpers))
                     for suite in ended if suite not in whole})


def _counts(suite: KeptSuite, helpers: set[str], context: Context) -> bool:
    if suite.run in helpers:
        return suite.is_whole
    is_known_failure = bool(suite.failure) and context.allowed_failures == math.inf and context.gives_verdict
    return context.decisions.settings.resume and (suite.is_a_plain_pass or is_known_failure)


def findings_of(context: Context, suite: str, kept: KeptSuite) -> SuiteFindings | None:
    """Return the findings that must be in this run's own record: those of a failure, and those of a helper."""
    if kept.parts[0].reused_from and not kept.failure:
        return None
    source = Store(context.decisions.settings.store, context.warn).path(kept.run)
    found = attachments.findings_of_some(source, [suite]).get(suite)
    if not (found and kept.parts[0].reused_from):
        return found
    return found._replace(findings=[one._replace(note=model.KNOWN_FAILURE) for one in found.findings])
