"""Follow the journal that the shim and the probe keep of one attempt's test processes.

    ["collected", HAS_SERIAL_CASES]         a process has collected its cases
    ["case", CASE, IS_OURS] ... ["listed"]  the cases in their order, once for the attempt
    ["claim", CASE], ["start", CASE]        the case is the next to run, and it begins
    ["end", CASE, OUTCOME, SECONDS, LACKED_MEMORY, FIRST_FAILURE, IS_ON_A_SKIP_LIST]
    ["finished"]                            pytest has written its report
    ["left", NAMES]                         the test folder or TMPDIR is no longer clean
    ["exit", STATUS, IS_FOR_ONE_CASE]       a process has ended; with --subprocess, each case has one
    ["take", CASE]                          our own line: the case goes to another attempt, unless it is claimed

Any other line belongs to a stack dump.
"""
from __future__ import annotations

import json
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from eb_pytorch.records import model
from eb_pytorch.records.model import CaseEnd
from eb_pytorch.runner import rule
from eb_pytorch.runner.events import Progress
from eb_pytorch.runner.node.tail import Tail

# PyTorch's runner gives up on a case after three tries. With no case to blame, it goes on for ever.
MOST_RESTARTS = 6
WHY_GIVEN_UP = f'its test process failed {MOST_RESTARTS} times outside any test case'


class Journal:
    """What the test processes of one attempt have told so far."""

    def __init__(self, path: Path) -> None:
        self._path, self._tail = path, Tail(path)
        self._news = Progress()
        self._tries: list[CaseEnd] = []
        self._to_keep: list[CaseEnd] = []
        self._listed: dict[str, bool] = {}
        self._is_ours: dict[str, bool] = {}
        self._failed_in_this_process: list[str] = []
        self._stack: list[str] = []
        self.held: list[CaseEnd] = []
        """The passes that a resume may not reuse yet, because their process has not exited."""
        self.current: str | None = None
        """The case that has started and not ended."""
        self.has_collected = self.has_finished = self.died_at_an_exit = False
        self.exits = self.blameless_exits = 0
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

    def progress(self) -> Progress:
        """Return what has been read, for the ledger. The cases come only once."""
        news = self._news._replace(ended=self._tries)
        self._news, self._tries = self._news._replace(listed=None), []
        return news

    def take(self, cases: Sequence[str]) -> list[str]:
        """Take cases away from the attempt, and return those that it had not claimed. It will never run them."""
        with suppress(OSError), self._path.open('ab', buffering=0) as file:
            # A stack dump may be in the middle of a line.
            file.write(''.join(['\n', *(json.dumps(['take', case]) + '\n' for case in cases)]).encode())
        self.read()
        return [case for case in cases if not self._is_ours.get(case, True)]

    def results_to_keep(self) -> list[CaseEnd]:
        """Return the failures since the last call, and the passes that a resume may now reuse."""
        results, self._to_keep = self._to_keep, []
        return results

    def close(self) -> None:
        self.read()
        self._tail.close()

    def _on_collected(self, has_serial_cases: bool) -> None:
        self.has_collected = True
        self._news = self._news._replace(has_serial_cases=self._news.has_serial_cases or has_serial_cases)

    def _on_case(self, case: str, is_ours: bool) -> None:
        self._listed[case] = is_ours

    def _on_listed(self) -> None:
        self._news = self._news._replace(listed=self._listed)

    def _on_claim(self, case: str) -> None:
        self._is_ours.setdefault(case, True)

    def _on_take(self, case: str) -> None:
        self._is_ours.setdefault(case, False)

    def _on_start(self, case: str) -> None:
        if self._is_ours.setdefault(case, True):
            self.current, self._stack, self.has_finished = case, [], False

    def _on_end(self, case: str, outcome: str, seconds: float = 0.0, lacked_memory: bool = False,
                first_failure: str = '', is_on_a_skip_list: bool = False) -> None:
        ended = CaseEnd(case, sys.intern(outcome), seconds, lacked_memory, is_on_a_skip_list)
        if outcome == model.FAILED:
            self._to_keep.append(ended)
            self._failed_in_this_process.append(case)
            if case in self._listed and case not in self.last_words:  # the runner has come one case further
                self.blameless_exits = 0
        elif outcome == model.PASSED or case not in self.first_failures:  # to stock, a skip undoes no failure
            self.held.append(ended)
        if first_failure:
            self.first_failures.setdefault(case, first_failure)
        self._tries.append(ended)
        self.last_words[case], self.current = ended, None

    def _on_finished(self) -> None:
        self.has_finished = True

    def _on_left(self, names: list[str]) -> None:
        self._news = self._news._replace(left_behind=names)

    def _on_exit(self, status: int, is_for_one_case: bool) -> None:
        if self.current is not None:
            self.cut_short[self.current] = '\n'.join(self._stack) or self.cut_short.get(self.current, '')
            self._on_end(self.current, model.FAILED)
        has_failed = bool(self._failed_in_this_process)
        if self.has_finished:  # else a case has crashed, and the passes before it wait for the next process
            is_orderly = rule.is_orderly_exit(status, has_failed)
            self.died_at_an_exit |= not is_orderly
            if is_orderly and not self._news.left_behind:
                self._to_keep += [one for one in self.held if self.last_words[one.case or ''] is one]
            self.held = []
        if not is_for_one_case and self._listed.keys().isdisjoint(self._failed_in_this_process):
            self.blameless_exits += bool(status)
        self.exits, self.has_finished, self._failed_in_this_process = self.exits + 1, False, []
