"""Those who are told how the suites go, and decide nothing: the record, the terminal and the kept results."""
from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Callable, NamedTuple

from eb_pytorch import units
from eb_pytorch.errors import Guard, Say
from eb_pytorch.records import model
from eb_pytorch.records.model import CaseEnd, Facts, Finding, Part
from eb_pytorch.records.recorder import Recorder
from eb_pytorch.resume.kept import KeptResults, KeptSuite
from eb_pytorch.runner.events import Publish
from eb_pytorch.torchtests import junit

SILENCE_SECONDS = 600


class AttemptEnd(NamedTuple):
    number: int
    suite: str
    findings: Sequence[Finding]
    tracebacks: str
    logs: Sequence[Path]
    suspects: Collection[str] = ()
    """The cases that it ran, if it has failed with none to blame, or stock cannot make sense of its reports."""


class SuiteEnd(NamedTuple):
    result: Publish
    reports: Sequence[Path]
    reports_folder: Path

    @property
    def passed(self) -> bool:
        return all(part.status == model.PASSED for part in self.result.parts if not part.run_again_because)

    def as_suite(self) -> model.Suite:
        return model.gather_suites(self.result.parts, {self.result.suite: None}, live=False)[self.result.suite]

    @property
    def is_reused(self) -> bool:
        return self.result.parts[0].start is None


class Listener:
    """A method for each thing that happens. Each does nothing until it is overridden."""
    activity = loss = ''
    """What the listener does and what is lost without it, for the warning if it fails."""

    def began(self, mode: str) -> None:
        pass

    def selected(self, stock_alone: Mapping[str, bool]) -> None:
        pass

    def attempt_changed(self, part: Part) -> None:
        pass

    def cases_ended(self, suite: str, ended: Sequence[CaseEnd]) -> None:
        pass

    def attempt_ended(self, end: AttemptEnd) -> None:
        pass

    def suite_ended(self, end: SuiteEnd) -> None:
        pass

    def still_running(self, labels: Iterable[str]) -> None:
        pass


class Listeners:
    """Tells each in turn. One that fails keeps nothing from the others, or from the tests."""

    def __init__(self, listeners: Sequence[Listener], guard: Guard) -> None:
        self.members, self._guard = list(listeners), guard

    def tell(self, news: Callable[[Listener], None]) -> None:
        for listener in self.members:
            with self._guard(listener.activity, listener.loss):
                news(listener)


class Record(Listener):
    activity, loss = 'record a suite', 'Its record may be incomplete'

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def began(self, mode: str) -> None:
        self._recorder.add(Facts(runner=mode))

    def selected(self, stock_alone: Mapping[str, bool]) -> None:
        self._recorder.selected(stock_alone)

    def attempt_changed(self, part: Part) -> None:
        self._recorder.add(part)

    def suite_ended(self, end: SuiteEnd) -> None:
        counts = None
        try:
            counts = junit.count(cases := junit.read(end.reports))
            if skipped := [name for name, case in cases.items() if case.outcome == model.SKIPPED]:
                self._recorder.attach_skips(end.result.suite, skipped)
        finally:
            self._recorder.suite_done(end.result.suite, counts)


class Terminal(Listener):
    activity, loss = 'show progress', "'eb-pytorch status' still shows it"

    def __init__(self, say: Say, clock: Callable[[], float]) -> None:
        self._say, self._clock = say, clock
        self._last_line = clock()
        self._total = 0
        self._done: set[str] = set()

    def selected(self, stock_alone: Mapping[str, bool]) -> None:
        self._total = len(stock_alone)

    def suite_ended(self, end: SuiteEnd) -> None:
        suite = end.as_suite()
        self._done.add(suite.name)
        if not end.is_reused:
            attempt = ' on a rerun' if suite.second_chance else ''
            self._line(f'{suite.name}: {suite.status}{attempt} ({units.duration(suite.wall_seconds)})')
        if end.result.passed_on_resume:
            cases = units.some_of((case or 'the suite as a whole' for case in end.result.passed_on_resume), 20)
            self._say(f'{suite.name}: {model.PASSED_ON_RESUME}: {cases}')

    def still_running(self, labels: Iterable[str]) -> None:
        if self._clock() - self._last_line > SILENCE_SECONDS:
            self._line(f'running {units.some_of(labels) or "nothing"}')

    def _line(self, text: str) -> None:
        self._last_line = self._clock()
        self._say(f'[{len(self._done)}/{self._total or "?"}] {text}')


class ForAResume(Listener):
    """Keeps results for a later run. A suite with a handler of its own is kept whole or not at all."""
    activity, loss = 'save test results', 'A resume would run those tests again'

    def __init__(self, kept: KeptResults, with_own_handler: Collection[str]) -> None:
        self._kept, self._with_own_handler = kept, with_own_handler

    def attempt_changed(self, part: Part) -> None:
        if part.left_behind:  # a resume would have to run it whole anyway
            self._kept.add_cases(part.suite, [], suspects=self._kept.cases(part.suite).done)

    def cases_ended(self, suite: str, ended: Sequence[CaseEnd]) -> None:
        if suite not in self._with_own_handler:
            self._kept.add_cases(suite, ended)

    def attempt_ended(self, end: AttemptEnd) -> None:
        if end.suspects or any(finding.case is None for finding in end.findings):
            self._kept.add_cases(end.suite, [CaseEnd(None, model.FAILED)], suspects=end.suspects)

    def suite_ended(self, end: SuiteEnd) -> None:
        if end.is_reused:
            return
        result, suite = end.result, end.result.suite
        failed = [CaseEnd(case, model.FAILED) for case in result.failed_in_order]
        if result.failure:
            self._kept.add_cases(suite, [CaseEnd(None, model.FAILED)] if suite in self._with_own_handler else failed)
        elif not all(attempt.outcome.counted == 0 for attempt in result.attempts):
            return  # stock fails an install whose reports disagree with the runner
        standing = result.standing if any(result.standing) else ()
        self._kept.keep(KeptSuite(list(result.parts), list(end.reports), '', result.failure, result.is_whole,
                                  result.has_listed_skips, standing), end.reports_folder)
