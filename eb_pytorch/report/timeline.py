"""Lay a run's files and suites out in rows, for the picture and for the trace."""
from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from eb_pytorch.records import model
from eb_pytorch.records.model import CompiledFile, Part, Run


class Bar(NamedTuple):
    """A file or an attempt on a timeline. Its times are seconds since the run began."""
    label: str
    start: float
    end: float
    status: str
    details: Mapping[str, object]
    row: int = 0


def label_of(part: Part) -> str:
    return (part.suite + (f' {part.shard}/{part.shards}' if part.shards > 1 else '')
            + (f', piece {part.piece + 1}' if part.piece else '')
            + (' (serial tests)' if part.tests == model.SERIAL_TESTS else ''))


def of_suites(run: Run) -> list[Bar]:
    def end_of(part: Part, start: float) -> float:
        return max(start, run.end.wall_seconds or 0) if part.wall_seconds is None else start + part.wall_seconds

    return list(_in_rows(Bar(label_of(part), part.start, end_of(part, part.start), part.status, {
        'precision': part.precision, 'cpu_seconds': part.cpu_seconds, 'peak_memory_bytes': part.peak_memory_bytes,
    }) for part in run.parts_run() if part.start is not None))


def of_files(files: Sequence[CompiledFile]) -> list[Bar]:
    return list(_in_rows(Bar(file.name, file.start, file.start + file.wall_seconds, file.status, {
        'cpu_seconds': file.cpu_seconds, 'peak_memory_bytes': file.peak_memory_bytes}) for file in files))


def merged(bars: Iterable[Bar], shortest: float) -> list[Bar]:
    """Join neighbours of one row and status into bars of up to `shortest` seconds: most files are under a pixel."""
    groups: list[list[Bar]] = []
    for bar in sorted(bars, key=lambda one: (one.row, one.start)):
        first = groups[-1][0] if groups else None
        if first and (first.row, first.status) == (bar.row, bar.status) and bar.end - first.start <= shortest:
            groups[-1].append(bar)
        else:
            groups.append([bar])
    return [first._replace(label=f'{first.label} and {len(rest)} more', end=rest[-1].end) if rest else first
            for first, *rest in groups]


def _in_rows(bars: Iterable[Bar]) -> Iterator[Bar]:
    """Place each bar in the first row that is free at its start."""
    free_from: list[float] = []
    for bar in sorted(bars, key=lambda one: one.start):
        row = next((n for n, moment in enumerate(free_from) if moment <= bar.start + 0.002), len(free_from))
        start = max([bar.start, *free_from[row:row + 1]])  # times are rounded to a millisecond
        free_from[row:row + 1] = [max(start, bar.end)]
        yield bar._replace(start=start, end=max(start, bar.end), row=row)
