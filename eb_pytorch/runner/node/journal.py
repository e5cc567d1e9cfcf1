"""Follow the journal that the probe keeps in the test processes of one attempt.

    ["collected", SERIAL_CASES]    ["start", CASE]    ["end", CASE, OUTCOME, SECONDS, LACKED_MEMORY]

Any other line belongs to a stack dump.
"""
from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from eb_pytorch.records import model
from eb_pytorch.records.model import CaseEnd
from eb_pytorch.runner.node.tail import Tail


class Journal:
    """What the test processes of one attempt have told so far.

    Any case can make its process abort at the exit, which fails the suite. So a pass is held back until its process is
    known to have ended as PyTorch's runner accepts it.
    """

    def __init__(self, path: Path) -> None:
        self._tail = Tail(path)
        self._ended: list[CaseEnd] = []
        self._has_failed = False
        """Whether a case has failed in the process that runs now."""
        self._held_before = 0
        """How many of the `held` are of earlier processes."""
        self._stack: list[str] = []
        self.held: list[CaseEnd] = []
        self.failed_processes = 0
        """The number of processes in which a case failed, so that a bad exit status needs no other cause."""
        self.current: str | None = None
        """The case that has started and not ended."""
        self.serial_cases: int | None = None
        self.last_words: dict[str, CaseEnd] = {}
        self.cut_short: dict[str, str] = {}
        """Each case that a process never ended, with its stack if it hung."""

    def read(self) -> None:
        for chunk in self._tail.chunks():
            for line in chunk.decode(errors='replace').splitlines():
                try:
                    self._apply(*json.loads(line))
                except (ValueError, TypeError):
                    self._stack.append(line)

    def take_ended(self) -> Iterator[CaseEnd]:
        """Return the results that have become certain since the last call."""
        ended, self._ended = self._ended, []
        return iter(ended)

    def release(self, passes: Sequence[CaseEnd]) -> None:
        """Make held passes certain, but for those whose case has had another result since."""
        self._ended += [one for one in passes if self.last_words[one.case or ''] is one]

    def close(self) -> None:
        self.read()
        self._blame_the_current_case()
        self._tail.close()

    def _apply(self, kind: str, first: str | int, outcome: str = '', seconds: float = 0.0,
               lacked_memory: bool = False) -> None:
        if kind == 'collected':
            self._begin_a_process()
            self.serial_cases = max(int(first), self.serial_cases or 0)
        elif kind == 'start':
            self.current, self._stack = str(first), []
        else:
            self._end(CaseEnd(str(first), outcome, seconds, lacked_memory))
            self.current = None

    def _begin_a_process(self) -> None:
        self._blame_the_current_case()
        if self._has_failed:  # the runner lays the exit of the last one to that case, and goes on
            self.release(self.held[self._held_before:])
            del self.held[self._held_before:]
        self._has_failed, self._held_before = False, len(self.held)

    def _blame_the_current_case(self) -> None:
        if self.current is not None:
            self.cut_short[self.current] = '\n'.join(self._stack) or self.cut_short.get(self.current, '')
            self._end(CaseEnd(self.current, model.FAILED))
        self.current = None

    def _end(self, ended: CaseEnd) -> None:
        if ended.outcome == model.FAILED:
            self.failed_processes += not self._has_failed
            self._has_failed = True
            self._ended.append(ended)
        else:
            self.held.append(ended)
        self.last_words[ended.case or ''] = ended
