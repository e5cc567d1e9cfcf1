"""Notice that files which an earlier run has put in the cache are compiled again, and say what has changed."""
from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from eb_pytorch import units
from eb_pytorch.records import model
from eb_pytorch.records.model import CompiledFile, Facts, Run

# So many files show how the rest will go, while there is still time to stop the build.
ENOUGH_FILES = 20
# The parts of CompiledFile.key, in its order.
_PARTS = ('the type of CPU or the toolchain', 'the compiler', "the compiler's options")
_TEXT = 'a source file or a header'


class Misses:
    """Compares each file with the latest of the `earlier` runs that had it. Those used the same cache."""

    def __init__(self, earlier: Sequence[tuple[Run, Sequence[CompiledFile]]], facts: Facts, held: float) -> None:
        """`held` is the number of entries that the cache has as the build begins."""
        self._before = {file.output: (run, file) for run, files in reversed(earlier) for file in files
                        if file.key and file.status in (model.COMPILED, model.CACHED)}
        self._facts, self._held = facts, held
        self._hits = 0
        self._causes: Counter[tuple[str, str]] = Counter()
        self._runs = {run.header.id: run for run, _ in earlier}
        self._is_told = False

    def add(self, file: CompiledFile) -> None:
        if file.key and file.output in self._before:
            run, before = self._before[file.output]
            if file.status == model.CACHED:
                self._hits += 1
            elif file.status == model.COMPILED:
                parts = zip(_PARTS, (before.key or '').split(), file.key.split())
                self._causes[run.header.id, next((name for name, old, new in parts if old != new), _TEXT)] += 1

    def news(self, is_the_end: bool) -> str | None:
        """Return what has changed, once, if most files so far have missed the cache."""
        misses = sum(self._causes.values())
        if self._is_told or misses <= max(1, self._hits) or not (is_the_end or misses >= ENOUGH_FILES):
            return None
        self._is_told = True
        (run_id, cause), _ = self._causes.most_common(1)[0]
        text = f'{misses} of {misses + self._hits} files that run {run_id} had in the cache were compiled again'
        if cause == _TEXT and self._held < misses:
            return f'{text}, because the cache has been emptied'
        changes = list(_changes(self._runs[run_id].facts, self._facts))
        return (f'{text}, because {cause} changed' + (', or the cache has evicted them' if cause == _TEXT else '')
                + (f'. Since that run: {units.some_of(changes, 8)}' if changes else ''))


def _changes(old: Facts, new: Facts) -> Iterator[str]:
    def described(facts: Facts) -> Mapping[str, str]:
        named = {'CPU': facts.cpu_model, 'toolchain': facts.toolchain, 'easybuild-pytorch': facts.plugin,
                 'system': facts.system}
        return {**{name: value for name, value in named.items() if value}, **(facts.options or {}),
                **(facts.dependencies or {})}

    yield from units.changed_entries(described(old), described(new))
