"""Find the suites that skip far more cases than they did. Such a suite passes, although torch may lack a feature."""
from __future__ import annotations

from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

from eb_pytorch.records.model import Run, Suite
from eb_pytorch.records.store import Store

# A suite skips far more if the increase is at least FEWEST cases, and this share of its cases or else MANY cases that
# double the number.
FEWEST, SHARE, MANY = 3, 0.2, 100
RUNS_TO_SEARCH = 5


class MoreSkips(NamedTuple):
    suite: str
    tests: int
    skipped: int
    skipped_before: int
    earlier_run: str

    def __str__(self) -> str:
        return f'{self.suite} ({self.skipped} of {self.tests}, up from {self.skipped_before})'


def skipped_in(suite: Suite) -> int | None:
    return suite.counts.get('skipped', 0) if suite.counts else None


def since(earlier: Iterable[Run], run: Run) -> list[MoreSkips]:
    """Compare each suite with the first of the earlier runs that has counted its cases. The worst come first."""
    found, left = [], {name: suite for name, suite in run.suites.items() if (skipped_in(suite) or 0) >= FEWEST}
    for other in earlier if left else ():
        for name in [name for name in left if name in other.suites and not other.facts.chosen_cases]:
            if (before := skipped_in(other.suites[name])) is not None:
                counts = left.pop(name).counts or {}
                more, tests = counts['skipped'] - before, counts.get('tests', 0)
                if more >= max(FEWEST, min(SHARE * tests, max(MANY, before))):
                    found.append(MoreSkips(name, tests, counts['skipped'], before, other.header.id))
        if not left:
            break
    return sorted(found, key=lambda one: (one.skipped_before - one.skipped, one.suite))


def in_the_store(store: Store, run: Run) -> list[MoreSkips]:
    """Compare the run with the earlier ones of its easyconfig. Those of the same resumed build would hide a change."""
    same_build = {run.header.id, *(part.reused_from for suite in run.suites.values() for part in suite.parts)}

    def earlier() -> Iterable[Run]:
        before = (one for one in store.newest_first(before=run.header.started or 0)
                  if one.header.name == run.header.name and one.header.id not in same_build)
        yield from store.runs(islice(before, RUNS_TO_SEARCH), outcomes_only=True)

    return since(earlier(), run)
