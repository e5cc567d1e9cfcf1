"""How large a change in a duration must be to be more than noise."""
from __future__ import annotations

from collections.abc import Sequence
from statistics import median

# In PyTorch's CI, suites over a minute move by 3% from day to day, and by 9% at the 90th percentile.
SHARE, SECONDS = 0.15, 5.0
# A whole run averages over its suites, so its thresholds are lower.
RUN_SHARE, RUN_SECONDS = 0.10, 3.0
FEWEST_RUNS, MOST_EARLIER_RUNS = 3, 5
# Three standard deviations of a difference of two, in median absolute deviations of one.
_DEVIATIONS = 3 * 2**0.5 * 1.48


def threshold(old: float, earlier: Sequence[float], error: float, whole_run: bool = False) -> float:
    """Return the seconds by which a duration must change from `old` to be significant.

    `earlier` has the same duration in like runs. `error` is what the precision of the two measurements leaves open.
    """
    share, seconds = (RUN_SHARE, RUN_SECONDS) if whole_run else (SHARE, SECONDS)
    values, spread = [old, *earlier], 0.0
    if len(values) >= FEWEST_RUNS:
        middle = median(values)
        spread = _DEVIATIONS * median([abs(value - middle) for value in values])
        share = min(share, max(0.05, 0.3 / len(values)))  # a few runs can agree by chance
    return max(seconds, share * old, spread, error)


def describe(earlier_runs: int) -> str:
    if earlier_runs + 1 >= FEWEST_RUNS:
        return (f'A change is significant if it is beyond the spread of {earlier_runs + 1} similar runs, '
                f'over {SECONDS:.0f} s, and over the error of the measurement.')
    return (f'A change is significant if it is over {SHARE:.0%}, over {SECONDS:.0f} s, and over the error of the '
            f'measurement ({RUN_SHARE:.0%} and {RUN_SECONDS:.0f} s for the whole run).')
