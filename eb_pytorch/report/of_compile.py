"""What `report` says of the compile."""
from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from eb_pytorch import units
from eb_pytorch.records import model
from eb_pytorch.records.model import Compile, CompiledFile
from eb_pytorch.report.document import Table, seconds, size

FILES_SHOWN = 10


def _costliest_first(files: Sequence[CompiledFile]) -> list[CompiledFile]:
    """Return the last try at each file, longest first."""
    return sorted({file.output: file for file in files}.values(), key=lambda file: -file.wall_seconds)


def _counts(state: Compile, files: Sequence[CompiledFile]) -> tuple[int, int]:
    """Return how many files were compiled, and how many came from the cache.

    The larger count wins: after a kill the list of files is ahead of the record, and it may also have been deleted.
    """
    compiled, cached = (len({file.output for file in files if file.status == status})
                        for status in (model.COMPILED, model.CACHED))
    return max(compiled, state.done - state.cached), max(cached, state.cached)


def _names_of(status: str, files: Sequence[CompiledFile]) -> list[str]:
    return list(dict.fromkeys(file.name for file in files if file.status == status))


def data(state: Compile, files: Sequence[CompiledFile], links: Sequence[CompiledFile]) -> dict[str, Any]:
    compiled, cached = _counts(state, files)
    return {
        'compiled': compiled, 'cached': cached, 'total': state.total, 'cache': state.cache,
        'files': [file._asdict() for file in _costliest_first(files)],
        'links': [link._asdict() for link in _costliest_first(links)],
        'killed': _names_of(model.KILLED, [*files, *links]), 'stopped': _names_of(model.STOPPED, [*files, *links]),
        'error': state.error_file and {'file': state.error_file, 'text': state.error_text, 'kind': state.error_kind},
    }


def sentences(state: Compile, files: Sequence[CompiledFile], links: Sequence[CompiledFile]) -> Iterator[str]:
    if state.error:
        yield f'The {state.error}'
    compiled, cached = _counts(state, files)
    hits = f'{cached} came from the cache' if state.cache else 'there was no cache'
    yield f'Of {units.plural(state.total or compiled + cached, "file")}, {compiled} were compiled and {hits}.'
    if killed := _names_of(model.KILLED, [*files, *links]):
        yield f'Run again, alone, after being killed or running out of memory: {units.some_of(killed, 8)}.'
    if stopped := _names_of(model.STOPPED, [*files, *links]):
        yield f'Stopped and compiled later, to keep within the memory: {units.some_of(stopped, 8)}.'


def table(files: Sequence[CompiledFile]) -> Table:
    return Table('Costliest files', ('file', 'wall', 'CPU', 'peak memory', 'status'), [
        (file.name, seconds(file.wall_seconds), seconds(file.cpu_seconds), size(file.peak_memory_bytes), file.status)
        for file in _costliest_first(files) if file.status != model.CACHED], FILES_SHOWN)
