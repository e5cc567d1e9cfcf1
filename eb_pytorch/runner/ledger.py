"""The ledger of one round of a suite: the state and the owner of each case."""
from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from enum import Enum, auto
from itertools import islice

# To keep a class together, a piece may be larger or smaller than asked by this share.
LEEWAY = 0.25


class State(Enum):
    """The states of a case. WAITING, REUSED and NOT_REACHED have no owner; in the others, one attempt owns it."""
    WAITING = auto()
    ASSIGNED = auto()
    PASSED = auto()
    SKIPPED = auto()
    FAILED = auto()
    """Failed in stock's order, so that stock would count it too."""
    UNCONFIRMED = auto()
    """Failed without some of the cases that precede it in stock."""
    REUSED = auto()
    """Passed or skipped in an earlier run of the same build."""
    NOT_REACHED = auto()
    """PyTorch's runner ended the file before it, as it would in stock."""


FAILURES = (State.FAILED, State.UNCONFIRMED)
RESULTS = (State.PASSED, State.SKIPPED, *FAILURES)
TRANSITIONS: dict[State | None, tuple[State, ...]] = {
    None: (State.WAITING, State.REUSED),  # pytest has collected it
    State.WAITING: (State.ASSIGNED, State.NOT_REACHED),
    State.ASSIGNED: (*RESULTS, State.WAITING),  # it has run, or its attempt has given it up
    **dict.fromkeys(RESULTS, (*RESULTS, State.WAITING)),  # PyTorch's runner has retried it, or we will
    State.REUSED: (),
    State.NOT_REACHED: (),
}


class Ledger:
    """Each case is in exactly one place, so none has two results that count. Attempts are known by their number."""

    def __init__(self) -> None:
        self._places: dict[str, tuple[State, int | None]] = {}
        self._cases: defaultdict[tuple[State, int | None], dict[str, None]] = defaultdict(dict)

    def __iter__(self) -> Iterator[str]:
        """Yield the cases in the order in which they were collected."""
        return iter(self._places)

    def state_of(self, case: str) -> State | None:
        return self._places[case][0] if case in self._places else None

    def owner_of(self, case: str) -> int | None:
        return self._places[case][1]

    def move(self, cases: Iterable[str], state: State, owner: int | None = None) -> None:
        """Give cases a new state. Raise ValueError for a move that is not in the table, or between two attempts."""
        place = state, owner
        for case in list(map(sys.intern, cases)):  # or else a name is in memory twice
            before, earlier_owner = self._places.get(case, (None, None))
            if state not in TRANSITIONS[before] or (None not in (owner, earlier_owner) and owner != earlier_owner):
                raise ValueError(f'{case} cannot go from {before} in attempt {earlier_owner} to {state} in {owner}')
            if before:
                del (left := self._cases[before, earlier_owner])[case]
                if not left:
                    left.clear()  # only this frees its table
            self._places[case] = place
            self._cases[place][case] = None

    def of(self, owner: int | None, *states: State) -> list[str]:
        return [case for state in states for case in self._cases[state, owner]]

    def all_in(self, *states: State) -> list[str]:
        return [case for (state, _), cases in self._cases.items() if state in states for case in cases]

    def count(self, *states: State) -> int:
        return sum(len(cases) for (state, _), cases in self._cases.items() if state in states)

    def count_assigned(self, owner: int) -> int:
        return len(self._cases[State.ASSIGNED, owner])

    def tail(self, owner: int, count: int) -> list[str]:
        """Return about `count` of an attempt's last cases, from the start of a class if one is near. One case stays."""
        left = self._cases[State.ASSIGNED, owner]
        last = list(islice(reversed(left), int(count * (1 + LEEWAY)) + 1))
        at_a_class = [size for size in range(max(1, round(count * (1 - LEEWAY))), len(last))
                      if last[size - 1].partition('::')[0] != last[size].partition('::')[0]]
        size = min(at_a_class, key=lambda size: abs(size - count), default=min(count, len(left) - 1))
        return last[:size][::-1]
