"""Follow the journal that the probe keeps in the test processes of one attempt.

    ["collected", SERIAL_CASES]    ["start", CASE]    ["end", CASE, OUTCOME, SECONDS, LACKED_MEMORY]

Any other line belongs to a stack dump.
"""
from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Callable

from eb_pytorch.records import model
from eb_pytorch.records.model import CaseEnd
from eb_pytorch.runner.node.tail import Tail


class Journal:
    """What the test processes of one attempt have told so far.

    If a process aborts at its exit, PyTorch's runner blames the last case. So that one's result is held back, until the
    process starts another case or the attempt has ended.
    """

    def __init__(self, path: Path) -> None:
        self._tail = Tail(path)
        self._ended: list[CaseEnd] = []
        self._last_passes: list[CaseEnd] = []
        self._may_go_on = False
        """Whether the last of `_last_passes` is of the process that runs now."""
        self._stack: list[str] = []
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

    def settle(self, is_blamed: Callable[[str], bool]) -> None:
        """Release the results that are held back. Call it when the attempt has run to its end."""
        self._ended += [CaseEnd(one.case, model.FAILED) if is_blamed(one.case or '') else one
                        for one in self._last_passes if self.last_words[one.case or ''] is one]
        self._last_passes = []

    def close(self) -> None:
        self.read()
        self._process_has_ended()
        self._tail.close()

    def _apply(self, kind: str, first: str | int, outcome: str = '', seconds: float = 0.0,
               lacked_memory: bool = False) -> None:
        if kind == 'collected':
            self._process_has_ended()
            self.serial_cases = max(int(first), self.serial_cases or 0)
        elif kind == 'start':
            if self._may_go_on:
                self._ended.append(self._last_passes.pop())
            self.current, self._stack, self._may_go_on = str(first), [], False
        else:
            self._end(CaseEnd(str(first), outcome, seconds, lacked_memory))
            self.current = None

    def _process_has_ended(self) -> None:
        if self.current is not None:
            self.cut_short[self.current] = '\n'.join(self._stack) or self.cut_short.get(self.current, '')
            self._end(CaseEnd(self.current, model.FAILED))
        self.current, self._may_go_on = None, False

    def _end(self, ended: CaseEnd) -> None:
        self._may_go_on = ended.outcome != model.FAILED
        if self._may_go_on:
            self._last_passes.append(ended)
        else:
            self._ended.append(ended)
        self.last_words[ended.case or ''] = ended
