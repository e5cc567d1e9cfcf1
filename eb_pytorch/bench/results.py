"""Sum up the times of a benchmark, and decide which workloads are clearly slower."""
from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from statistics import geometric_mean, median
from typing import NamedTuple, Union

from eb_pytorch.records.model import Run, Speed, Timing
from eb_pytorch.torch_side.eb_pytorch_workloads import METHODS, ON_THE_GPU

Turns = list[Sequence[Union[float, str]]]
"""The rounds of one workload in one set of processes. Each has the seconds, or the error, of every torch."""

INSTALLED = 'This torch'
"""The name of the torch that an install has made."""
NO_GPU = 'it sees no GPU'
# A workload is clearly slower if its speed is under SLOWER in each set of processes, and under BEHIND in most turns.
SLOWER, BEHIND, MOST_TURNS = 0.8, 0.9, 0.8
# With fewer turns than this, only a speed under FAR_SLOWER is clear.
FEW_TURNS, FAR_SLOWER = 6, 0.3
# A torch is clearly slower if the mean of all workloads is under this, and one of them is clearly slower. The
# mean of a torch against itself stays well within that.
SLOWER_IN_ALL = 0.95


class Result(NamedTuple):
    """What a benchmark has found."""
    name: str
    features: Mapping[str, str]
    speed: Speed
    timings: Sequence[Timing]

    @property
    def slower(self) -> list[Timing]:
        """The workloads that are clearly slower, the slowest first."""
        return sorted((one for one in self.timings if one.is_slower), key=lambda one: one.ratio or 0)

    @property
    def is_clearly_slower(self) -> bool:
        return bool(self.slower) and (self.speed.ratio or 1) < SLOWER_IN_ALL


def of_run(run: Run) -> Result | None:
    """Return the benchmark that an install has recorded."""
    return run.speed and Result(INSTALLED, run.facts.features or {}, run.speed, run.timings)


def speed_against(run: Run, other: Run) -> float | None:
    """Return the speed of one install's torch against another's, or None unless both were timed on like machines."""
    own, theirs = run.speed, other.speed
    if not (own and theirs and own.machine == theirs.machine and own.mean_microseconds and theirs.mean_microseconds):
        return None
    return theirs.mean_microseconds / own.mean_microseconds


def summed_up(names: Sequence[str], features: Sequence[dict[str, str]],
              turns: Mapping[tuple[str, int], Sequence[Turns]], machine: str, note: str | None) -> Result:
    """Return the result for the first torch. `turns` has the sessions of each workload and number of threads."""
    timings = [_timing(name, threads, sessions) for (name, threads), sessions in turns.items() if any(sessions)]
    on_the_cpu = [one.microseconds for one in timings if not one.name.startswith(ON_THE_GPU)]
    is_whole = len(on_the_cpu) % len(METHODS) == 0 and all(on_the_cpu)
    speed = Speed(machine, mean(on_the_cpu) if is_whole else None, note=note)
    if len(names) > 1:
        speed = speed._replace(reference=names[1], reference_features=features[1],
                               ratio=mean(one.ratio for one in timings))
    return Result(names[0], features[0], speed, timings)


def mean(values: Iterable[float | None]) -> float | None:
    """Return the geometric mean of the values that are known."""
    known = [value for value in values if value]
    return geometric_mean(known) if known else None


def _timing(name: str, threads: int, sessions: Sequence[Turns]) -> Timing:
    own, *others = zip(*(turn for session in sessions for turn in session))
    if error := _error_in(own):
        return Timing(name, threads, error=error)
    timing = Timing(name, threads, 1e6 * median(map(float, own)))
    if not others or (error := _error_in(others[0])):
        return timing._replace(error_of_the_reference=error)
    by_session = [[float(theirs) / float(ours) for ours, theirs in session] for session in sessions if session]
    ratios = [ratio for session in by_session for ratio in session]
    is_sure = len(by_session) > 1 and len(ratios) >= FEW_TURNS
    is_slower = (max(map(median, by_session)) < (SLOWER if is_sure else FAR_SLOWER)
                 and sum(ratio < BEHIND for ratio in ratios) >= MOST_TURNS * len(ratios))
    return timing._replace(ratio=median(ratios), is_slower=is_slower)


def _error_in(answers: Iterable[float | str]) -> str | None:
    return next((answer for answer in answers if isinstance(answer, str)), None)
