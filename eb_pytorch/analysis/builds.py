"""The difference between the build steps of two runs, file by file."""
from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from eb_pytorch.analysis import noise
from eb_pytorch.analysis.change import Change, largest_first
from eb_pytorch.records import model
from eb_pytorch.records.model import CompiledFile, Run

SLOWER, FASTER, ADDED, REMOVED = 'files that got slower', 'files that got faster', 'added files', 'removed files'
CACHE, OVERLAP, AROUND = 'the compile cache', 'how much compiled in parallel', 'build step outside its compiles'


class Side(NamedTuple):
    """One run's side of the comparison: the files of its build step, and their times."""
    tries: dict[str, list[CompiledFile]]
    """The tries at each object file."""
    work_seconds: float
    busy_seconds: float
    """The wall time in which at least one file was compiling."""
    waited_seconds: float

    @property
    def hits(self) -> int:
        return sum(map(_is_hit, self.tries.values()))

    @property
    def at_once(self) -> float:
        """The average number of files that compiled at once."""
        return self.work_seconds / self.busy_seconds if self.busy_seconds else 1.0


class CompileComparison(NamedTuple):
    """The files of two build steps, sorted into groups by what happened to them."""
    old: Side
    new: Side
    compared: list[Change]
    """The files that were compiled in both runs, or cached in both."""
    cached_in_one: list[Change]
    added: list[Change]
    removed: list[Change]

    @property
    def overlap(self) -> float:
        """The number of files compiled at once, by which a file's seconds are divided to give wall time.

        It is that of the run with more work, because the few files of a cached run say little about it.
        """
        return max(self.old, self.new, key=lambda side: side.work_seconds).at_once

    def parts(self, step_delta: float) -> dict[str, float]:
        """Split the change of the build step into named shares of wall time, which add up to `step_delta`."""
        groups = {SLOWER: [change for change in self.compared if change.delta_seconds > 0],
                  FASTER: [change for change in self.compared if change.delta_seconds < 0],
                  CACHE: self.cached_in_one, ADDED: self.added, REMOVED: self.removed}
        parts = {name: sum(one.delta_seconds for one in group) / self.overlap for name, group in groups.items()}
        busy_delta = self.new.busy_seconds - self.old.busy_seconds
        return {**parts, OVERLAP: busy_delta - sum(parts.values()), AROUND: step_delta - busy_delta}


def compare(old: Run, new: Run, files: Sequence[Sequence[CompiledFile]]) -> CompileComparison | None:
    """Compare the compiled `files` of the old run and of the new. Return None unless both runs have some."""
    before, after = (_side(run, own) for run, own in zip((old, new), files))
    if not (before.tries and after.tries):
        return None
    groups: dict[str, list[Change]] = {name: [] for name in (SLOWER, CACHE, ADDED, REMOVED)}
    for output in {**before.tries, **after.tries}:
        was, now = before.tries.get(output, []), after.tries.get(output, [])
        group = ADDED if not was else REMOVED if not now else CACHE if _is_hit(was) != _is_hit(now) else SLOWER
        groups[group].append(_change(was, now))
    return CompileComparison(before, after, *map(largest_first, groups.values()))


def _is_hit(tries: list[CompiledFile]) -> bool:
    return tries[-1].status == model.CACHED


def _change(was: list[CompiledFile], now: list[CompiledFile]) -> Change:
    old, new = (model.total(file.wall_seconds for file in tries) for tries in (was, now))
    old_cpu, new_cpu = (model.total(file.cpu_seconds for file in tries) for tries in (was, now))
    significant = old is not None and new is not None and abs(new - old) > noise.threshold(old, (), 0.0)
    return Change((now or was)[0].name, old, new, old_cpu, new_cpu, significant)


def _side(run: Run, files: Sequence[CompiledFile]) -> Side:
    """Sum up the files that began in the build step. Some easyconfigs compile in the test step too."""
    spans = [(step.start or 0, (step.start or 0) + (step.wall_seconds or 0)) for step in run.steps
             if step.name == 'build']
    own = [file for file in files if any(start <= file.start <= end for start, end in spans)]
    tries: dict[str, list[CompiledFile]] = {}
    for file in own:
        tries.setdefault(file.output, []).append(file)
    return Side(tries, work_seconds=sum(file.wall_seconds for file in own), busy_seconds=sum(_newly_covered(own)),
                waited_seconds=sum(file.waited_seconds for file in own))


def _newly_covered(files: Sequence[CompiledFile]) -> Iterator[float]:
    """Yield, for each file, the seconds of its compile that no earlier file's compile overlaps."""
    covered_until = 0.0
    for file in sorted(files, key=lambda one: one.start):
        end = file.start + file.wall_seconds
        yield max(0.0, end - max(file.start, covered_until))
        covered_until = max(covered_until, end)
