"""The ledger of one suite: which cases it has, who has each, and how it ended."""
from __future__ import annotations

from collections import deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice

from eb_pytorch.records import model
from eb_pytorch.records.model import CaseEnd

# To keep a class together, a piece may be larger or smaller than asked by this share.
LEEWAY = 0.25


@dataclass
class Holding:
    """The cases that one attempt has."""
    left: deque[str] = field(default_factory=deque)
    """Those that have not ended, in the order in which it runs them."""
    ended: dict[str, str] = field(default_factory=dict)
    """The outcome of the last try at each of the others."""
    failed: dict[str, bool] = field(default_factory=dict)
    """Those that failed, each with whether it ran apart from its file."""
    short_of_memory: set[str] = field(default_factory=set)
    """Those that were skipped, or failed, for lack of memory."""
    is_listed: bool = False
    """Whether it is known which cases it has. Only its own collection tells that of a file's first job."""


class Ledger:
    """Each known case is in exactly one place: reused from an earlier run, waiting, or in the holding of an attempt.

    So no case has two results that count. Attempts are known by their number.
    """

    def __init__(self, reused: Mapping[str, str]) -> None:
        self.reused = reused
        """The outcome of each case that counts from an earlier run."""
        self._waiting: set[str] = set()
        self._holdings: dict[int, Holding] = {}

    def __getitem__(self, number: int) -> Holding:
        return self._holdings[number]

    @property
    def cases_ended(self) -> int:
        return len(self.reused) + sum(len(holding.ended) for holding in self._holdings.values())

    @property
    def cases_left(self) -> int:
        return len(self._waiting) + sum(len(holding.left) for holding in self._holdings.values())

    def hand_out(self, number: int, cases: Sequence[str] | None) -> None:
        """Give waiting cases to a new attempt. With None, it will list its own."""
        self._waiting.difference_update(cases or ())
        self._holdings[number] = Holding(deque(cases or ()), is_listed=cases is not None)

    def list_cases(self, number: int, cases: Iterable[str]) -> None:
        """Enter what an attempt has collected. One that was handed its cases owes those, whatever it has found."""
        if not (holding := self._holdings[number]).is_listed:
            holding.left, holding.is_listed = deque(dict.fromkeys(cases)), True

    def enter(self, number: int, tried: CaseEnd, is_apart: bool) -> None:
        """Enter one try at a case. It replaces the attempt's earlier tries at it."""
        holding, case = self._holdings[number], tried.case or ''
        if case not in holding.ended and case in holding.left:  # it is nearly always the first
            holding.left.remove(case)
        holding.ended[case] = tried.outcome
        holding.failed.pop(case, None)
        if tried.outcome == model.FAILED:
            holding.failed[case] = is_apart
        (holding.short_of_memory.add if tried.lacked_memory else holding.short_of_memory.discard)(case)

    def tail(self, number: int, count: int) -> list[str]:
        """Return about `count` of the attempt's last cases, from the start of a class if one is near.

        The attempt always keeps its first case.
        """
        left = self._holdings[number].left
        last = list(islice(reversed(left), int(count * (1 + LEEWAY)) + 1))
        at_a_class = [size for size in range(max(1, round(count * (1 - LEEWAY))), len(last))
                      if _class_of(last[size - 1]) != _class_of(last[size])]
        size = min(at_a_class, key=lambda size: abs(size - count), default=min(count, len(left) - 1))
        return last[:size][::-1]

    def take_back(self, number: int, cases: Collection[str]) -> None:
        """Make cases of an attempt wait again. Their results there no longer count."""
        holding, taken = self._holdings[number], set(cases)
        holding.left = deque(case for case in holding.left if case not in taken)
        for case in taken:
            holding.ended.pop(case, None)
            holding.failed.pop(case, None)
        holding.short_of_memory -= taken
        self._waiting |= taken

    def forget(self, number: int) -> None:
        """Drop an attempt with its cases, because the next one will list them anew."""
        del self._holdings[number]

    def waive(self, cases: Iterable[str]) -> None:
        """Drop waiting cases that stock would not have reached either."""
        self._waiting.difference_update(cases)


def _class_of(case: str) -> str:
    return case.partition('::')[0]
