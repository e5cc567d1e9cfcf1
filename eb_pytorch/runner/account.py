"""The account of one suite: its ledger, its attempts, and what it still has to run."""
from __future__ import annotations

from collections.abc import Iterator, Sequence

from eb_pytorch import units
from eb_pytorch.planning import jobs
from eb_pytorch.planning.jobs import Job
from eb_pytorch.records import model
from eb_pytorch.records.model import Part
from eb_pytorch.resume.kept_cases import KeptCases
from eb_pytorch.runner import events, policy
from eb_pytorch.runner.events import Attempt, Order, Outcome, Progress
from eb_pytorch.runner.ledger import Ledger
from eb_pytorch.runner.policy import Again
from eb_pytorch.runner.whole_runs import Standing
from eb_pytorch.torch_side.eb_pytorch_protocol import SUBPROCESS, SelectedSuite
from eb_pytorch.torchtests import junit

WHY_WHOLE = 'the verdict depended on cases that ran apart from their file'


class Account:
    """The dispatcher tells it what happens to the suite's jobs, and asks for the next when none is left."""

    def __init__(self, selected: SelectedSuite, first_jobs: Sequence[Job], kept: KeptCases, keep_going: bool) -> None:
        self.selected, self._first_jobs = selected, first_jobs
        self.ledger = Ledger(kept.done)
        self._kept_seconds, self._failed_in_order_before = kept.seconds, kept.failed_in_order
        self._ends_at_a_failure = selected.handler == SUBPROCESS or not keep_going
        self.attempts: list[Attempt] = []
        self.pieces = 0
        """How many jobs have taken cases from others."""
        self._donors: set[int] = set()
        self._has_serial_cases = False
        self._may_lack_serial_pass = not any(job.tests.marker == model.SERIAL_TESTS for job in first_jobs)
        self._second_attempts: list[Job] = []
        self._unreached: list[Job] = []
        self._replaced_failures = {case for case in kept.failed if case and kept.are_failures_ours}
        self._failed_apart_from_any_case: set[int] = set()
        self._troubles_before_the_whole_run: set[str | None] | None = None
        self.is_cut_short = False

    def note(self, number: int, job: Job, progress: Progress) -> None:
        """Enter what a running attempt has told."""
        self._has_serial_cases |= bool(progress.serial_cases)
        if progress.listed is not None and self.selected.is_divisible:
            self.ledger.list_cases(number, progress.listed)
        for tried in progress.ended:
            self.ledger.enter(number, tried, self._is_apart(number, job))

    def piece_of(self, number: int, job: Job, cases: Sequence[str]) -> Job:
        """Return the job for cases that a running attempt has given up."""
        self.ledger.take_back(number, cases)
        self._donors.add(number)
        self.pieces += 1
        return job._replace(tests=job.tests._replace(cases=tuple(cases)), piece=self.pieces, is_guessed=False)

    def close(self, job: Job, part: Part, outcome: Outcome, again: Again | None) -> Iterator[Order]:
        """Enter an attempt that has ended, and its second attempt if it gets one."""
        number, held = part.number, self.ledger[part.number]
        part = part._replace(needed_stocks_conditions=policy.needed_stocks_conditions(job, held))
        # An attempt that has ended no case would not do better the next time.
        if held.left and held.ended and outcome.is_explained and not job.is_whole_run and (not again or again.cases):
            self._unreached.append(self._with_cases(job._replace(earlier_attempts=0), number, list(held.left)))
        if again:
            if again.cases:
                cases = [case for case in held.ended if case in again.cases]
                self._replaced_failures.update((held.failed.keys() & cases) - held.short_of_memory)
                self._second_attempts.append(self._with_cases(again.job, number, cases))
                part = part._replace(cases_run_again=sorted(cases), cases_run_again_because=again.reason)
                if not held.failed:
                    part, outcome = part._replace(status=model.PASSED), outcome._replace(failure=None)
            else:
                self._second_attempts.append(self.in_place_of(number, again.job))
                part = part._replace(run_again_because=again.reason)
            part = part._replace(how_run_again=again.how, alone_again=again.job.needs.alone)
            what = f'{job.suite}: {units.some_of(sorted(again.cases))}' if again.cases else job.label
            yield events.Announce(f'{what} will run again, {again.how}: {again.reason}')
        elif outcome.failure and not (outcome.is_explained and held.failed) and self._is_apart(number, job):
            self._failed_apart_from_any_case.add(number)
        self.attempts.append(Attempt(job, part, outcome))
        yield events.Record(part)

    def in_place_of(self, number: int, job: Job) -> Job:
        """Return the job that runs all the cases of an attempt again."""
        if job.tests.cases or number in self._donors:
            return self._with_cases(job, number, [*self.ledger[number].ended, *self.ledger[number].left])
        self.ledger.forget(number)
        # What stock runs alone, it runs in one process with its `serial` tests.
        if job.needs.alone and self.selected.stock_alone and job.tests == jobs.Tests(marker=model.OTHER_TESTS):
            return job._replace(tests=jobs.Tests())
        return job

    def next_job(self) -> Job | None:
        """Return the suite's next job, now that no other runs or waits, or None if it has none."""
        if self._second_attempts:
            return self._second_attempts.pop(0)
        while self._unreached:
            job = self._unreached.pop(0)
            if not (self._ends_at_a_failure and any(attempt.outcome.failure for attempt in self._counting())):
                return job
            self.ledger.waive(job.tests.cases or ())
        if self._may_lack_serial_pass and any(policy.may_have_serial_tests(job, self.selected, outcome)
                                              for job, _, outcome in self._counting()):
            self._may_lack_serial_pass = False
            return jobs.serial_job(self.selected.suite, 0.0)._replace(is_whole_run=self._has_run_whole)
        return None

    def standing(self) -> Standing:
        """Return what the suite adds to the verdict. Ask when it has no job left."""
        counted, unconfirmed = self._counted(), self._names(self._unconfirmed())
        if self._has_run_whole or self.is_cut_short:
            return Standing(len(counted))
        certain = counted & self._names(self._failed_in_order()).union(*(
            outcome.counted for job, part, outcome in self._counting()
            if not (part.cases_run_again or self._is_apart(part.number, job))))
        in_doubt = (counted | unconfirmed | self._names(self._replaced_failures - self._failed_in_order())) - certain
        is_apart = bool(self.ledger.reused) or any(job.tests.cases for job, _, _ in self.attempts)
        return Standing(
            len(certain), len(in_doubt), lacks_cases=is_apart and not self._is_complete(),
            cannot_be_counted=not counted and bool(unconfirmed or self._failed_apart_from_any_case),
            seconds=self._kept_seconds + sum(attempt.outcome.wall_seconds for attempt in self._counting()))

    def has_failed_for_certain(self) -> bool:
        """Return whether an attempt that counts has a failure that stock would have had too."""
        unconfirmed = self._unconfirmed()
        return any(outcome.failure and part.number not in self._failed_apart_from_any_case
                   and unconfirmed.isdisjoint(self.ledger[part.number].failed) for _, part, outcome in self._counting())

    def whole_run(self) -> list[Job]:
        """Return the jobs that run the file as stock does."""
        alone = self.selected.stock_alone
        return [job._replace(may_split=False, is_whole_run=True, earlier_attempts=1,
                             tests=job.tests._replace(marker=model.ALL_TESTS) if alone else job.tests,
                             needs=policy.as_in_stock(job, self.selected) if alone or job.needs.gpu_use else job.needs)
                for job in self._first_jobs]

    def begin_the_whole_run(self) -> Iterator[Order]:
        """Set aside all that has run of the suite."""
        yield events.Announce(f'{self.selected.suite} will run again, {model.WHOLE}: {WHY_WHOLE}')
        self._troubles_before_the_whole_run = self._troubles()
        self.ledger, self._failed_apart_from_any_case = Ledger({}), set()
        self._may_lack_serial_pass = not any(job.tests.marker == model.SERIAL_TESTS for job in self._first_jobs)
        self.attempts = [attempt._replace(part=attempt.part._replace(
            run_again_because=WHY_WHOLE, how_run_again=model.WHOLE, alone_again=False, reused_cases=0))
            for attempt in self.attempts]
        yield from (events.Record(attempt.part) for attempt in self.attempts)

    def publish(self) -> Iterator[Order]:
        """Hand the suite to the verdict."""
        if self._troubles_before_the_whole_run not in (None, self._troubles()):
            last = self.attempts[-1]
            self.attempts[-1] = last._replace(part=last.part._replace(needed_its_whole_file=True))
            yield events.Record(self.attempts[-1].part)
        yield events.Publish(self.selected.suite, self.attempts, self._is_complete(), self.ledger.reused,
                             unconfirmed=self._unconfirmed(), failed_in_order=self._failed_in_order(),
                             doubtful_passes=self._replaced_failures - self._failed().keys(),
                             standing=self.standing())

    @property
    def _has_run_whole(self) -> bool:
        return self._troubles_before_the_whole_run is not None

    def _is_apart(self, number: int, job: Job) -> bool:
        """Return whether the attempt has, by now, other cases beside it or before it than it would have in stock."""
        without_its_serial_cases = (self.selected.stock_alone and self._has_serial_cases
                                    and job.tests.marker != model.ALL_TESTS)
        return bool(job.tests.cases or number in self._donors or self.ledger.reused or without_its_serial_cases)

    def _with_cases(self, job: Job, number: int, cases: Sequence[str]) -> Job:
        self.ledger.take_back(number, cases)
        return job._replace(tests=job.tests._replace(cases=tuple(cases)), is_guessed=True)

    def _counting(self) -> list[Attempt]:
        return [attempt for attempt in self.attempts if attempt.counts]

    def _is_complete(self) -> bool:
        """Return whether each case has a result. Where stock's own way of running the file ends, it is complete too."""
        ran_through = all(attempt.outcome.ran_to_its_end for attempt in self._counting())
        return ran_through and not self.is_cut_short and (self._has_run_whole or not self.ledger.cases_left)

    def _failed(self) -> dict[str, bool]:
        """Return the failed cases that count, each with whether it has failed only apart from its file."""
        return {case: is_apart and case not in self._failed_in_order_before and not self._has_run_whole
                for _, part, outcome in self._counting() if outcome.failure
                for case, is_apart in self.ledger[part.number].failed.items()}

    def _unconfirmed(self) -> set[str]:
        return {case for case, is_apart in self._failed().items() if is_apart}

    def _failed_in_order(self) -> set[str]:
        return {case for case, is_apart in self._failed().items() if not is_apart}

    def _counted(self) -> set[str]:
        """Return the names of the tests that the verdict will count as failed."""
        return {name for _, part, outcome in self._counting()
                for name in outcome.counted - self._names(set(part.cases_run_again or ()))}

    def _names(self, cases: set[str]) -> set[str]:
        return {junit.name_of(self.selected.suite, case) for case in cases}

    def _troubles(self) -> set[str | None]:
        """Return the failed cases, and None among them if anything else is wrong."""
        is_sound = self._is_complete() and all(attempt.outcome.is_explained for attempt in self._counting())
        return {*self._failed(), *([] if is_sound else [None])}
