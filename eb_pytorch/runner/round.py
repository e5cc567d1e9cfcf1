"""One try at all the cases of a suite, from a clean state: in pieces, or whole."""
from __future__ import annotations

from collections.abc import Iterable, Sequence

from eb_pytorch.planning import jobs
from eb_pytorch.planning.jobs import Job
from eb_pytorch.records import model
from eb_pytorch.records.model import Part
from eb_pytorch.resume.kept_cases import KeptCases
from eb_pytorch.runner import rule
from eb_pytorch.runner.events import Attempt, Progress, Standing
from eb_pytorch.runner.ledger import FAILURES, RESULTS, Ledger, State
from eb_pytorch.runner.rule import Reason, Rerun
from eb_pytorch.torch_side.eb_pytorch_protocol import SUBPROCESS, SelectedSuite
from eb_pytorch.torchtests import junit

REPORT_SECONDS = 1.0  # until we have read the end of a case in its journal


class Round:
    """The cases and attempts of the try. The dispatcher tells it what happens, and asks for jobs when none runs."""

    def __init__(self, selected: SelectedSuite, kept: KeptCases, first_jobs: Iterable[Job] = ()) -> None:
        self.selected, self.kept, self.ledger = selected, kept, Ledger()
        self.attempts: list[Attempt] = []
        self.has_serial_cases: bool | None = None
        self.listed_skips: set[str] = set()
        self.replaced_because: Reason | None = None
        self._next_jobs = list(first_jobs)
        self._unreached: list[Job] = []
        """The jobs for cases that followed a failure at which PyTorch's runner ended an attempt."""

    def begin(self, job: Job, part: Part) -> Attempt:
        self.ledger.move(job.tests.cases or (), State.ASSIGNED, part.number)
        self.attempts.append(Attempt(job, part._replace(reused_cases=len(self.kept.done)), not job.tests.cases))
        return self.attempts[-1]

    def note(self, attempt: Attempt, progress: Progress, alone_for: float) -> None:
        """Enter what a running attempt has told. No other piece has run in the last `alone_for` seconds."""
        self.has_serial_cases = self.has_serial_cases or progress.has_serial_cases
        if progress.left_behind and not attempt.part.left_behind:
            attempt.part = attempt.part._replace(left_behind=list(progress.left_behind))
        if progress.listed is not None and not attempt.job.tests.cases:
            self._enter(attempt, progress.listed)
            attempt.is_in_order &= all(progress.listed.values())
            names = {junit.name_of(self.selected.suite, case) for case in progress.listed}
            attempt.has_twins = len(names) < len(progress.listed)
        for tried in progress.ended:
            case = tried.case or ''
            self._enter(attempt, {case: True})  # a retry's process may have collected it under a new id
            failure = State.FAILED if attempt.is_in_order else State.UNCONFIRMED
            state = {model.PASSED: State.PASSED, model.SKIPPED: State.SKIPPED}.get(tried.outcome, failure)
            self.ledger.move([case], state, attempt.part.number)
            (attempt.short_of_memory.add if tried.lacked_memory else attempt.short_of_memory.discard)(case)
            if tried.is_on_a_skip_list:
                self.listed_skips.add(case)
            if state is State.UNCONFIRMED and tried.seconds + REPORT_SECONDS < alone_for:
                attempt.failed_by_itself.add(case)

    def give_up(self, attempt: Attempt, cases: Sequence[str], job: Job) -> Job:
        """Take cases from an attempt, and return `job` as the job for them. Their results there no longer count."""
        self.ledger.move(cases, State.WAITING)
        attempt.is_in_order = False
        return job._replace(tests=attempt.job.tests._replace(cases=tuple(cases)))

    def close(self, attempt: Attempt) -> Rerun | None:
        """Enter an attempt that has ended, and return its second attempt if it gets one."""
        ledger, number, job = self.ledger, attempt.part.number, attempt.job
        failed, unreached = ledger.of(number, *FAILURES), ledger.of(number, State.ASSIGNED)
        suspects = list(dict.fromkeys([*failed, *sorted(attempt.short_of_memory)]))
        # A rerun of a whole job is always noted, so that the next run avoids it.
        has_gained = job.checks_our_sharing and (not job.tests.cases or bool(ledger.of(number, State.PASSED)))
        attempt.part = attempt.part._replace(needed_stocks_conditions=has_gained)
        attempt.is_countable = rule.is_countable(attempt.outcome, len(failed))
        rerun = rule.rerun(attempt, self.selected, failed, ledger.of(number, State.UNCONFIRMED),
                           has_others=len(ledger.of(number, State.ASSIGNED, *RESULTS)) > len(suspects))
        if rerun:
            attempt.part = attempt.part._replace(how_run_again=rerun.reason.how, alone_again=rerun.job.needs.alone)
            if not rerun.is_for_some_cases:
                self._next_jobs.append(self.replace(attempt, rerun.job, rerun.reason.words))
                return rerun
            self._next_jobs.append(self.give_up(attempt, suspects, rerun.job._replace(is_guessed=True)))
            attempt.part = attempt.part._replace(status=model.PASSED, cases_run_again=sorted(suspects),
                                                 cases_run_again_because=rerun.reason.words)
            attempt.outcome, attempt.is_countable = attempt.outcome._replace(failure=None, counted=0), True
        if unreached and failed and attempt.outcome.ran_to_its_end and not attempt.is_in_order:
            self._unreached.append(self.give_up(attempt, unreached, job._replace(earlier_attempts=0, is_guessed=True)))
        else:
            ledger.move(unreached, State.WAITING)
            if attempt.is_in_order and attempt.outcome.ran_to_its_end:
                ledger.move(unreached, State.NOT_REACHED)
        return rerun

    def replace(self, attempt: Attempt, job: Job, words: str) -> Job:
        """Let nothing of an attempt count, and return `job` as the job that runs all its cases again."""
        attempt.part = attempt.part._replace(run_again_because=words)
        cases = set(self.ledger.of(attempt.part.number, State.ASSIGNED, *RESULTS))
        if job.tests.cases or attempt.has_given_a_piece:
            return self.give_up(attempt, [case for case in self.ledger if case in cases], job._replace(is_guessed=True))
        self.ledger.move(cases, State.WAITING)
        return job

    def next_job(self) -> Job | None:
        """Return the next job, now that no other of the suite runs or waits, or None if the round has ended."""
        if self._next_jobs:
            return self._next_jobs.pop(0)
        confirmed = rule.confirmed_failures(self.ledger) if self.selected.handler == SUBPROCESS else []
        for case in confirmed:
            self.ledger.move([case], State.FAILED, self.ledger.owner_of(case))
        if self._unreached and not confirmed:
            return self._unreached.pop(0)
        while self._unreached:  # stock's runner would end the file at that failure too
            self.ledger.move(self._unreached.pop().tests.cases or (), State.NOT_REACHED)
        return self._serial_job()

    def counting(self) -> list[Attempt]:
        return [attempt for attempt in self.attempts if not attempt.part.run_again_because]

    def failure(self) -> str | None:
        return next(filter(None, (attempt.outcome.failure for attempt in self.counting())), None)

    def standing(self) -> Standing:
        """Return what the round adds to the verdict. Ask when it has ended."""
        if self._is_in_order():
            counted = sum(attempt.outcome.counted or 0 for attempt in self.counting())
            return Standing(counted, is_missing=bool(self.failure()) and not counted)
        countable = [attempt.part.number for attempt in self.counting() if attempt.is_countable]
        confirmed = sum(len(self.ledger.of(number, State.FAILED)) for number in countable)
        return Standing(confirmed, self.ledger.count(*FAILURES) - confirmed, lacks_results=not self.is_complete(),
                        is_uncountable=len(countable) < len(self.counting()))

    def is_complete(self) -> bool:
        """Return whether each case that stock would reach has a result."""
        ran_through = all(attempt.outcome.ran_to_its_end for attempt in self.counting())
        return ran_through and (self._is_in_order() or not self.ledger.count(State.WAITING))

    def part_of(self, attempt: Attempt) -> Part:
        """Return the record of an attempt. None counts once the round is replaced."""
        if not self.replaced_because:
            return attempt.part
        return attempt.part._replace(run_again_because=self.replaced_because.words, how_run_again=model.WHOLE,
                                     alone_again=False, reused_cases=0)

    def parts(self) -> list[Part]:
        return list(map(self.part_of, self.attempts))

    def _is_in_order(self) -> bool:
        return all(attempt.is_in_order for attempt in self.counting())

    def _enter(self, attempt: Attempt, listed: dict[str, bool]) -> None:
        """Enter cases that an attempt has collected, each with whether it will run it."""
        for case, is_its_own in listed.items():
            if not self.ledger.state_of(case):
                self.ledger.move([case], State.REUSED if case in self.kept.done else State.WAITING)
            if is_its_own and self.ledger.state_of(case) is State.WAITING:
                self.ledger.move([case], State.ASSIGNED, attempt.part.number)

    def _serial_job(self) -> Job | None:
        """Return the job for the `serial` cases, unless it has run, or is known to be without effect."""
        counting = self.counting()
        if any(attempt.job.tests.marker != model.OTHER_TESTS for attempt in counting):
            return None
        job = jobs.serial_job(self.selected.suite, 0.0)._replace(is_whole_run=counting[0].job.is_whole_run)
        if not self.selected.has_serial_pass:
            return job if self.has_serial_cases else None
        # A file that passes without pytest has no markers; one that crashed may have.
        if self.has_serial_cases or (self.has_serial_cases is None and counting[0].outcome.failure):
            return job
        # Its import may be what leaves the files, and stock imports it twice.
        return job._replace(needs=jobs.Needs()) if any(one.part.left_behind for one in counting) else None
