"""What a resumed test step takes over from earlier runs, case by case."""
from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path

from eb_pytorch.planning import jobs
from eb_pytorch.planning.estimate import Estimate, Estimates
from eb_pytorch.records import model
from eb_pytorch.records.model import CaseEnd
from eb_pytorch.resume.kept_cases import KeptCases
from eb_pytorch.runner.listeners import Listener
from eb_pytorch.torchtests import junit

NOTHING = KeptCases({}, set())


class ReusedCases(Listener):
    """The cases that a resume takes over. It also listens for those that had failed and pass now."""
    activity, loss = 'follow the cases that had failed', 'Those that pass now may not be named'

    def __init__(self) -> None:
        self._by_suite: dict[str, KeptCases] = {}
        self._recovered: dict[str, list[str | None]] = {}

    def add(self, suite: str, kept: KeptCases) -> None:
        self._by_suite[suite] = kept

    def done_in(self, suite: str) -> Iterable[str]:
        return self._by_suite.get(suite, NOTHING).done.keys()

    def count(self, suite: str) -> int:
        return len(self._by_suite.get(suite, NOTHING).done)

    def write_report(self, suite: str, reports_folder: Path) -> list[Path]:
        """Write the report of a suite's reused cases, and return its file, if there are any.

        Call it only when the suite is published: PyTorch's own loop, if it has to take over, runs every case.
        """
        outcomes = {case: ended.outcome for case, ended in self._by_suite.get(suite, NOTHING).done.items()}
        return [junit.write_kept(reports_folder, suite, outcomes)] if outcomes else []

    def shortened(self, estimates: Estimates) -> Estimates:
        def of_the_rest(suite: str) -> Estimate:
            whole = estimates(suite)
            saved = sum(ended.seconds for ended in self._by_suite.get(suite, NOTHING).done.values())
            return whole._replace(seconds=max(min(jobs.START_SECONDS, whole.seconds), whole.seconds - saved))
        return of_the_rest

    def cases_ended(self, suite: str, ended: Sequence[CaseEnd]) -> None:
        failed = self._by_suite.get(suite, NOTHING).failed
        self._recovered.setdefault(suite, []).extend(
            junit.name_of(suite, one.case) for one in ended if one.case and one.case in failed
            and one.outcome != model.FAILED)

    def passed_now(self, suite: str, has_passed: bool) -> list[str | None]:
        """Return the cases of a suite that had failed and pass now. None among them stands for the suite as a whole."""
        recovered = list(dict.fromkeys(self._recovered.get(suite, ())))
        return recovered or ([None] if has_passed and self._by_suite.get(suite, NOTHING).failed else [])
