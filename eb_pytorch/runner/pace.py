"""How fast a running attempt gets through its cases."""
from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from statistics import median

from eb_pytorch.planning import jobs

RECENT_CASES = 5


class Pace:
    """Times one attempt. Until that has run for a while, it goes by what was expected of it."""

    def __init__(self, now: float, expected_seconds: float, start_seconds: float = jobs.START_SECONDS) -> None:
        """`expected_seconds` is for all of its cases, and 0 if nothing is known."""
        self._started, self._expected_seconds = now, expected_seconds
        self._listed: float | None = None
        self._cases_at_first = self._cases_ended = 0
        self._recent: deque[float] = deque(maxlen=RECENT_CASES)
        self.start_seconds = start_seconds
        """What it takes to start a process of this suite, and to collect its cases."""

    def expect(self, cases: int) -> None:
        """Note for how many cases the expected time is."""
        self._cases_at_first = self._cases_at_first or cases

    def note_the_list(self, now: float) -> None:
        self._listed, self.start_seconds = now, now - self._started

    def note_cases(self, seconds: Iterable[float]) -> None:
        for one in seconds:
            self._cases_ended += 1
            self._recent.append(one)

    def seconds_for_a_case(self, now: float) -> float:
        """Return the mean time, or that of the latest cases if they are slower: a file's classes differ a lot."""
        return max(self._mean(now), median(self._recent) if len(self._recent) == RECENT_CASES else 0.0)

    def seconds_to_start(self, now: float) -> float:
        """Return how long it will be until the first case begins."""
        return max(0.0, self._started + self.start_seconds - now) if self._listed is None else 0.0

    def seconds_left(self, now: float, cases: int) -> float | None:
        """Return the time that this many cases will take, or None if nothing tells yet."""
        return self.seconds_to_start(now) + cases * mean if (mean := self._mean(now)) else None

    def _mean(self, now: float) -> float:
        """Return the mean time of a case. The expected time counts as one more case, as does the one that runs now."""
        expected = self._expected_seconds / self._cases_at_first if self._cases_at_first else 0.0
        watched = 0.0 if self._listed is None else now - self._listed
        if watched < jobs.START_SECONDS:  # the first case of a process is often slow
            return expected
        return (watched + expected) / (self._cases_ended + 1 + bool(expected))
