"""Data for other programs: CSV for a spreadsheet, and a trace for Perfetto."""
from __future__ import annotations

import csv
import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from eb_pytorch import units
from eb_pytorch.records import model
from eb_pytorch.records.model import Part, Run


def as_csv(columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> str:
    output = io.StringIO()
    writer = csv.writer(output, lineterminator='\n')
    writer.writerow(columns)
    writer.writerows([_inert(row.get(column)) for column in columns] for row in rows)
    return output.getvalue()


def _inert(value: object) -> object:
    """A spreadsheet runs text that starts like a formula."""
    if not isinstance(value, str):
        return value
    text = units.printable(value)
    return f"'{text}" if text.lstrip().startswith(('=', '+', '-', '@')) else text


def lanes(run: Run) -> Iterator[tuple[int, Part, float, float]]:
    """Each part with its start and end, in the first row that is free at its start."""
    free_from: list[float] = []
    for part in sorted((part for part in run.parts_run() if part.start is not None), key=lambda p: p.start or 0):
        start = part.start or 0
        end = max(start, run.end.wall_seconds or 0) if part.wall_seconds is None else start + part.wall_seconds
        lane = next((n for n, moment in enumerate(free_from) if moment <= start + 0.002), len(free_from))
        start = max([start, *free_from[lane:lane + 1]])  # times are rounded to a millisecond
        free_from[lane:lane + 1] = [max(start, end)]
        yield lane, part, start, max(start, end)


def label_of(part: Part) -> str:
    return (part.suite + (f' {part.shard}/{part.shards}' if part.shards > 1 else '')
            + (' (serial tests)' if part.tests == model.SERIAL_TESTS else ''))


def trace(runs: Sequence[Run]) -> dict[str, Any]:
    """In the Trace Event Format, with a process for each run."""
    return {'displayTimeUnit': 'ms',
            'traceEvents': [{'pid': pid, **event} for pid, run in enumerate(runs, 1) for event in _events(run)]}


def _events(run: Run) -> Iterator[dict[str, Any]]:
    def span(name: str, row: int, start: float, end: float, **details: object) -> dict[str, Any]:
        begin = round(start * 1e6)
        return {'ph': 'X', 'name': name, 'tid': row, 'ts': begin, 'dur': round(end * 1e6) - begin, 'args': details}

    yield {'ph': 'M', 'name': 'process_name', 'args': {'name': f'{run.header.name} {run.header.id}'}}
    rows = {1: 'steps'}
    free_from = 0.0
    for step in run.steps:
        start = max(free_from, step.start or 0)
        free_from = max(start, (step.start or 0) + (step.wall_seconds or 0))
        yield span(step.name, 1, start, free_from, status=step.status, cpu_seconds=step.cpu_seconds)
    for lane, part, start, end in lanes(run):
        rows[lane + 2] = 'suites'
        yield span(label_of(part), lane + 2, start, end, status=part.status, precision=part.precision,
                   cpu_seconds=part.cpu_seconds, peak_memory_bytes=part.peak_memory_bytes)
    for row, name in rows.items():
        yield {'ph': 'M', 'name': 'thread_name', 'tid': row, 'args': {'name': name}}
    for sample in run.samples:
        for field in ('cpus', 'other_cpus', 'memory_bytes'):
            if (value := getattr(sample, field)) is not None:
                yield {'ph': 'C', 'name': field, 'ts': round(max(0.0, sample.time - sample.seconds) * 1e6),
                       'args': {'value': value}}
