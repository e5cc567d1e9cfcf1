"""Decide which files run again whole, in stock's order, because the verdict depends on it.

A failure apart from its file is in doubt: the case may need an earlier one. So is a pass that has replaced a failure:
the case may fail only after an earlier one. docs/runner.rst has the argument.
"""
from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple


class Standing(NamedTuple):
    """What one suite adds to the verdict."""
    certain: int = 0
    """The failed tests that stock would count too."""
    doubtful: int = 0
    """The tests that stock may or may not count as failed."""
    cannot_be_counted: bool = False
    """Whether it failed apart from its file with no failed test to show for it, which no allowance covers."""
    lacks_cases: bool = False
    """Whether some cases got no result apart from their file."""
    seconds: float = 0.0
    """What a whole run would take."""

    @property
    def is_in_doubt(self) -> bool:
        return bool(self.doubtful or self.cannot_be_counted or self.lacks_cases)


def wanted(standings: Mapping[str, Standing], allowed: float) -> list[str]:
    """Return the suites to run whole now, cheapest first. `allowed` is infinite if no failure fails the install.

    They are the fewest that could make the install pass. Ask again when one has ended.
    """
    if sum(one.certain for one in standings.values()) > allowed:
        return []  # stock would fail it too
    by_cost = sorted(standings, key=lambda suite: standings[suite].seconds)
    chosen = [suite for suite in by_cost if standings[suite].lacks_cases
              or (standings[suite].cannot_be_counted and allowed < math.inf)]
    too_many = sum(one.certain + one.doubtful * (suite not in chosen) for suite, one in standings.items()) - allowed
    for suite in by_cost:
        if too_many > 0 and standings[suite].doubtful and suite not in chosen:
            chosen.append(suite)
            too_many -= standings[suite].doubtful
    return chosen
