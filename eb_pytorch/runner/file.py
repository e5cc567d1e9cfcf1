"""One selected suite from its first job to its verdict: its rounds, of which exactly one counts."""
from __future__ import annotations

from collections.abc import Iterator

from eb_pytorch import units
from eb_pytorch.planning.jobs import Job
from eb_pytorch.resume.kept_cases import KeptCases
from eb_pytorch.runner import events, rule
from eb_pytorch.runner.events import Order
from eb_pytorch.runner.ledger import FAILURES, State
from eb_pytorch.runner.round import Round
from eb_pytorch.runner.rule import Reason
from eb_pytorch.torch_side.eb_pytorch_protocol import SelectedSuite
from eb_pytorch.torchtests import junit


class File:
    """A suite begins with a round that may be split and may reuse results. Any later round runs it as stock does."""

    def __init__(self, selected: SelectedSuite, first_job: Job, kept: KeptCases) -> None:
        self._selected, self._first_job = selected, first_job
        self.round = Round(selected, kept)
        self.rounds = [self.round]
        self.fallback: Round | None = None
        """The round that has ended with unconfirmed results, while a whole run is under way to confirm them."""
        self.pieces = 0
        """How many jobs have taken cases from running ones."""

    def run_whole(self, reason: Reason) -> Iterator[Order]:
        """Replace the round with one in stock's order. The dispatcher stops what still runs of it."""
        old, selected = self.round, self._selected
        leaving = [attempt for one in self.rounds for attempt in one.attempts if attempt.part.left_behind]
        is_for_failures = reason not in (Reason.LEFT_FILES, Reason.SAME_NAMES)
        was_whole = any(attempt.job.is_whole_run for attempt in old.attempts)
        alone = was_whole or (selected.stock_alone and (is_for_failures or bool(old.has_serial_cases)))
        serial_pass_first = any(rule.is_serial_pass(attempt.job, selected) for attempt in leaving)
        self.round = Round(selected, KeptCases(), rule.whole_run(self._first_job, selected, alone, serial_pass_first))
        self.rounds.append(self.round)
        self.fallback, old.replaced_because = (old if is_for_failures else self.fallback), reason
        files = f' ({units.some_of(leaving[-1].part.left_behind or ())})' if reason is Reason.LEFT_FILES else ''
        yield events.Announce(f'{selected.suite} will run again, {reason.how}: {reason.words}{files}')
        yield from map(events.Record, old.parts())

    def fall_back(self, earlier: Round) -> Iterator[Order]:
        """Drop a whole run that is no longer needed, and let the `earlier` round count again."""
        dropped, self.round, self.fallback = self.round, earlier, None
        dropped.replaced_because, earlier.replaced_because = Reason.DECIDED, None
        yield events.Announce(f'{self._selected.suite} need not run again: {Reason.DECIDED.words}')
        yield from map(events.Record, [*dropped.parts(), *earlier.parts()])

    def publish(self) -> Iterator[Order]:
        """Hand the suite to the verdict."""
        first, last, ledger = self.rounds[0], self.round, self.round.ledger
        if _troubles(first) != _troubles(last) and first.replaced_because is not Reason.LEFT_FILES:
            last.attempts[-1].part = last.attempts[-1].part._replace(needed_its_whole_file=True)
            yield events.Record(last.attempts[-1].part)
        yield events.Publish(
            self._selected.suite, [part for one in self.rounds for part in one.parts()], last.counting(),
            last.is_complete(), last.failure(), standing=last.standing(), has_listed_skips=bool(last.listed_skips),
            passed_on_resume=self._passed_on_resume(),
            reused={case: last.kept.done[case] for case in ledger.all_in(State.REUSED)},
            unconfirmed=set(ledger.all_in(State.UNCONFIRMED)), failed_in_order=set(ledger.all_in(State.FAILED)))

    def _passed_on_resume(self) -> list[str | None]:
        kept, last = self.rounds[0].kept, self.round
        failed_before = set() if kept.are_failures_ours else set(kept.failed) - last.listed_skips
        passed = [case for case in last.ledger.all_in(State.PASSED, State.SKIPPED) if case in failed_before]
        if not passed and failed_before and not last.failure():
            return [None]
        return [junit.name_of(self._selected.suite, case) for case in passed]


def _troubles(one: Round) -> tuple[set[str], bool]:
    """Return the failed cases of a round, and whether all else is well."""
    return set(one.ledger.all_in(*FAILURES)), one.is_complete() and all(each.is_countable for each in one.counting())
