"""The listener that notices which cases had failed in an earlier run, and pass on this resume."""
from __future__ import annotations

from collections.abc import Collection, Sequence

from eb_pytorch.records import model
from eb_pytorch.records.model import CaseEnd
from eb_pytorch.runner.listeners import Listener
from eb_pytorch.torchtests import junit


class Recoveries(Listener):
    activity, loss = 'follow the cases that had failed', 'Those that pass now may not be named'

    def __init__(self) -> None:
        self._failed_before: dict[str, Collection[str | None]] = {}
        self._recovered: dict[str, list[str | None]] = {}

    def expect(self, suite: str, failed_before: Collection[str | None]) -> None:
        self._failed_before[suite] = failed_before

    def cases_ended(self, suite: str, ended: Sequence[CaseEnd]) -> None:
        skipped = {one.case for one in ended if one.is_on_a_skip_list}
        self._failed_before[suite] = failed = set(self._failed_before.get(suite, ())) - skipped
        self._recovered.setdefault(suite, []).extend(
            junit.name_of(suite, one.case) for one in ended if one.case and one.case in failed
            and one.outcome != model.FAILED)

    def of(self, suite: str, has_passed: bool) -> list[str | None]:
        """Return the cases of a suite that had failed and pass now. None among them stands for the suite as a whole."""
        recovered = list(dict.fromkeys(self._recovered.get(suite, ())))
        return recovered or ([None] if has_passed and self._failed_before.get(suite) else [])
