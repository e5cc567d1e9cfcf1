"""Notice a suite that PyTorch's runner would start again without end, as when its process aborts at every exit."""
from __future__ import annotations

# A case that fails on all of the runner's tries takes three.
MOST_RESTARTS = 6
WHY_GIVEN_UP = f'its test process ended badly {MOST_RESTARTS} times in a row, and finished no new case'


class RestartWatch:
    """Counts the bad exits of one attempt's test processes since the last of them that finished a new case."""

    def __init__(self) -> None:
        self._cases_ended = self._bad_exits_before = 0
        self.given_up = False

    def check(self, bad_exits: int, cases_ended: int) -> bool:
        """Take both counts of the attempt so far. Return True at the moment at which it is given up."""
        if cases_ended != self._cases_ended:
            self._cases_ended, self._bad_exits_before = cases_ended, bad_exits
        is_news = not self.given_up and bad_exits - self._bad_exits_before >= MOST_RESTARTS
        self.given_up |= is_news
        return is_news
