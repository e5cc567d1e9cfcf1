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


class Reusable(NamedTuple):
    whole: dict[str, KeptSuite]
    """The suites that need not run. Their reports are where the verdict reads them."""
    standings: dict[str, Standing]
    cases: dict[str, KeptCases]
    """What is kept of each other suite."""


def gather(context: Context, kept: KeptResults, suites: Iterable[str], reports_folder: Path) -> Reusable:
    """Return what can be reused. Without a resume, that is only what the helpers of this test step have left."""
    helpers = kept.runs_of(context.group) if context.group and context.gives_verdict else set()
    of_runs = None if context.decisions.settings.resume else helpers
    ended = {suite: found if (found := kept.find(suite)) and _counts(found, helpers, context) else None
             for suite in suites}
    standings = {suite: Standing(*found.standing) for suite, found in ended.items() if found}

    def restored(in_doubt: bool) -> dict[str, KeptSuite]:
        return {suite: found for suite, standing in standings.items()
                if standing.is_in_doubt == in_doubt and (found := kept.restore(suite, reports_folder))}

    whole = restored(in_doubt=False)
    # What a helper has left unconfirmed stands, if nothing is missing and the verdict does not depend on it.
    is_complete = all(suite in whole or standings.get(suite, Standing()).is_in_doubt for suite in ended)
    if is_complete and not rule.files_to_run_whole(standings, context.allowed, are_all_in=True):
        whole.update(restored(in_doubt=True))
    # To those who read the record, a helper's work is this run's own.
    return Reusable({suite: one._replace(parts=[part._replace(reused_from=None) for part in one.parts])
                     if one.run in helpers else one for suite, one in whole.items()},
                    {suite: standings[suite] for suite in whole},
                    {suite: kept.cases(suite, of_runs)._replace(are_failures_ours=bool(helpers))
                     for suite in ended if suite not in whole})


def _counts(suite: KeptSuite, helpers: set[str], context: Context) -> bool:
    if suite.run in helpers:
        return suite.is_whole
    is_known_failure = bool(suite.failure) and context.allowed.failures == math.inf and context.gives_verdict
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
