"""How far the compile is, and how long it still needs."""
from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Mapping
from functools import cache

from eb_pytorch.compiling import needs
from eb_pytorch.compiling.tasks import Task
from eb_pytorch.records import model
from eb_pytorch.records.model import CompiledFile

RECENT_FILES = 100
_rough_seconds = cache(needs.rough_seconds)


def time_left(expected: float, elapsed: float) -> float:
    """Return how long work that still runs may yet take.

    What is overdue by an hour is more likely to need another hour than another second.
    """
    return max(abs(expected - elapsed), 0.1 * elapsed)


def _weight(file: Task | CompiledFile) -> float:
    """Return a file's rough time. A build begins with its light files, so a plain mean would promise too much."""
    return _rough_seconds(file.name, file.architectures, file.threads)


class Progress:
    """Counts object files. `earlier` has what each took when it was last really compiled."""

    def __init__(self, earlier: Mapping[str, CompiledFile]) -> None:
        self._earlier = earlier
        self._planned: dict[str, Task] = {}
        self._done: dict[str, CompiledFile] = {}
        self._recent_pace: deque[tuple[float, float]] = deque(maxlen=RECENT_FILES)
        self._recent_new: deque[CompiledFile] = deque(maxlen=RECENT_FILES)
        self._first_start: float | None = None

    def plan(self, tasks: Iterable[Task]) -> None:
        self._planned.update((task.output, task) for task in tasks)

    def add(self, file: CompiledFile) -> None:
        if self._first_start is None:
            self._first_start = file.start
        if file.status in (model.COMPILED, model.CACHED):
            self._done[file.output] = file
            if before := self._earlier.get(file.output):
                self._recent_pace.append((file.wall_seconds, before.wall_seconds))
            else:
                self._recent_new.append(file)

    @property
    def done(self) -> int:
        return len(self._done)

    @property
    def cached(self) -> int:
        return sum(file.status == model.CACHED for file in self._done.values())

    @property
    def total(self) -> int | None:
        return len(self._planned.keys() | self._done.keys()) if self._planned else None

    def seconds_left(self, now: float, running: Mapping[str, float]) -> float | None:
        """Return how long the compile may yet take, or None if that is not known.

        `running` has the start of each file that is being compiled.
        """
        if not self._planned or not self._done or self._first_start is None:
            return None
        # Hits are in the pace: while they last, the files of an earlier run are expected to be hits too.
        took, took_before = (sum(pair[side] for pair in self._recent_pace) for side in (0, 1))
        pace = took / took_before if took_before else 1.0
        real = [file for file in self._done.values() if file.status == model.COMPILED]
        like_new_ones = real or list(self._earlier.values()) or list(self._done.values())
        usual = sum(file.wall_seconds for file in like_new_ones) / sum(map(_weight, like_new_ones))
        # A file of which no record tells may be in the cache all the same, as the last such files show.
        hits = [file.wall_seconds for file in self._recent_new if file.status == model.CACHED]
        share_of_hits = len(hits) / len(self._recent_new) if hits else 0.0
        for_a_hit = sum(hits) / len(self._recent_new) if hits else 0.0

        def expected(output: str) -> float:
            if output in self._earlier:
                return self._earlier[output].wall_seconds * pace
            task = self._planned.get(output) or Task(output.removesuffix('.o'), output)
            return for_a_hit + (1 - share_of_hits) * usual * _weight(task)

        begun = [time_left(expected(output), now - start) for output, start in running.items()]
        waiting = sum(map(expected, self._planned.keys() - self._done.keys() - running.keys()))
        worked = sum(file.wall_seconds for file in self._done.values()) + sum(now - start for start in running.values())
        at_once = max(1.0, worked / max(now - self._first_start, 1e-3))
        return max([(waiting + sum(begun)) / at_once, *begun])
