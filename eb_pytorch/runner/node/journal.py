"""Follow the journal that the probe keeps in the test processes of one attempt.

    ["collected", SERIAL_CASES]    a process has collected its cases
    ["case", CASE] ... ["listed"]  the cases that the attempt is to run, in their order
    ["spawn", CASE]                with --subprocess: a process is started for it
    ["start", CASE]
    ["end", CASE, OUTCOME, SECONDS, LACKED_MEMORY, FIRST_FAILURE, IS_ON_A_SKIP_LIST]
    ["take", CASE]                 our own line: the case goes to another attempt, unless an earlier line has begun it

Any other line belongs to a stack dump.
"""
from __future__ import annotations

import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from eb_pytorch.records import model
from eb_pytorch.records.model import CaseEnd
from eb_pytorch.runner.events import Progress
from eb_pytorch.runner.node.tail import Tail


class Journal:
    """What the test processes of one attempt have told so far.

    Any case can make its process abort at the exit, which fails the suite. So a pass is held back from the kept results
    until its process is known to have ended as PyTorch's runner accepts it.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._tail = path, Tail(path)
        self._listing: list[str] = []
        self._listed: list[str] | None = None
        self._tries: list[CaseEnd] = []
        self._certain: list[CaseEnd] = []
        self._has_failed = False
        """Whether a case has failed in the process that runs now."""
        self._held_before = 0
        """How many of the `held` are of earlier processes."""
        self._stack: list[str] = []
        self._spawned: str | None = None
        self._taken: set[str] = set()
        self._last_to_end: str | None = None
        self.held: list[CaseEnd] = []
        self.failed_processes = 0
        """The number of processes in which a case failed, so that a bad exit status needs no other cause."""
        self.cases_ended = 0
        """The number of cases that have ended, where the retries of a case do not add to it."""
        self.current: str | None = None
        """The case that has started and not ended."""
        self.serial_cases: int | None = None
        self.last_words: dict[str, CaseEnd] = {}
        self.first_failures: dict[str, str] = {}
        """The message of each case that has failed on some try."""
        self.cut_short: dict[str, str] = {}
        """Each case that a process never ended, with its stack if it hung."""

    def read(self) -> None:
        for chunk in self._tail.chunks():
            for line in filter(None, chunk.decode(errors='replace').splitlines()):
                try:
                    kind, *fields = json.loads(line)
                    getattr(self, f'_on_{kind}')(*fields)
                except (ValueError, TypeError, AttributeError):
                    self._stack.append(line)

    def progress(self) -> Progress | None:
        """Return what has been read since the last call, for the ledger, or None if that is nothing."""
        news, self._listed, self._tries = Progress(self._listed, self._tries, self.serial_cases), None, []
        return news if news.listed is not None or news.ended else None

    def take(self, cases: Sequence[str]) -> list[str]:
        """Take cases away from the attempt, and return those that it had not begun. It will never run them."""
        with suppress(OSError), self._path.open('ab', buffering=0) as file:
            # A stack dump may be in the middle of a line.
            file.write(''.join(['\n', *(json.dumps(['take', case]) + '\n' for case in cases)]).encode())
        self.read()
        return [case for case in cases if case in self._taken]

    def take_certain(self) -> Iterator[CaseEnd]:
        """Return the results that have become certain since the last call."""
        certain, self._certain = self._certain, []
        return iter(certain)

    def release(self, passes: Sequence[CaseEnd]) -> None:
        """Make held passes certain, but for those whose case has had another result since."""
        self._certain += [one for one in passes if self.last_words[one.case or ''] is one]

    def close(self) -> None:
        self.read()
        self._blame_the_current_case()
        self._tail.close()

    def _on_collected(self, serial_cases: int) -> None:
        self._blame_the_current_case()
        if self._has_failed:  # the runner lays the exit of the last process to that case, and goes on
            self._release_those_of_the_last_process()
        self._has_failed, self._held_before = False, len(self.held)
        self.serial_cases = max(int(serial_cases), self.serial_cases or 0)

    def _on_case(self, case: str) -> None:
        self._listing.append(case)

    def _on_listed(self) -> None:
        self._listed, self._listing = self._listing, []

    def _on_spawn(self, case: str) -> None:
        self._release_those_of_the_last_process()  # PyTorch goes on to a next case only if that has exited well
        self._spawned = self._spawned if case in self._taken else case

    def _on_start(self, case: str) -> None:
        if case not in self._taken:
            self.current, self._stack = case, []

    def _on_take(self, case: str) -> None:
        if case not in self.last_words and case not in (self.current, self._spawned):
            self._taken.add(case)

    def _on_end(self, case: str, outcome: str, seconds: float = 0.0, lacked_memory: bool = False,
                first_failure: str = '', is_on_a_skip_list: bool = False) -> None:
        ended = CaseEnd(case, sys.intern(outcome), seconds, lacked_memory, is_on_a_skip_list)
        if outcome == model.FAILED:
            self.failed_processes += not self._has_failed
            self._has_failed = True
        (self._certain if outcome == model.FAILED else self.held).append(ended)
        if first_failure:
            self.first_failures.setdefault(case, first_failure)
        self._tries.append(ended)
        self.cases_ended += case != self._last_to_end
        self.last_words[case], self._last_to_end, self.current = ended, case, None

    def _release_those_of_the_last_process(self) -> None:
        self.release(self.held[self._held_before:])
        del self.held[self._held_before:]

    def _blame_the_current_case(self) -> None:
        if self.current is not None:
            self.cut_short[self.current] = '\n'.join(self._stack) or self.cut_short.get(self.current, '')
            self._on_end(self.current, model.FAILED)
