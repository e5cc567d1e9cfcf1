"""Data for other programs: CSV for a spreadsheet, and a trace for Perfetto."""
from __future__ import annotations

import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from eb_pytorch import units
from eb_pytorch.records.model import CompiledFile, Run
from eb_pytorch.report import timeline


def as_csv(columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> str:
    import csv  # here, because every report loads this module and few write CSV
    output = io.StringIO()
    writer = csv.writer(output, lineterminator='\n')
    writer.writerow(columns)
    writer.writerows([_inert(row.get(column)) for column in columns] for row in rows)
    return output.getvalue()


def _inert(value: object) -> object:
    """Return the value as a safe cell. Text that starts like a formula gets a quote, or a spreadsheet would run it."""
    if not isinstance(value, str):
        return value
    text = units.printable(value)
    return f"'{text}" if text.lstrip().startswith(('=', '+', '-', '@')) else text


def trace(runs: Sequence[Run], files: Sequence[Sequence[CompiledFile]]) -> dict[str, Any]:
    """Return the runs in the Trace Event Format, with a process for each. `files` has the compiled files of each."""
    return {'displayTimeUnit': 'ms', 'traceEvents': [
        {'pid': pid, **event} for pid, (run, own) in enumerate(zip(runs, files), 1) for event in _events(run, own)]}


def _events(run: Run, files: Sequence[CompiledFile]) -> Iterator[dict[str, Any]]:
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
    for title, bars in (('files', timeline.of_files(files)), ('suites', timeline.of_suites(run))):
        first_row = max(rows) + 1
        for bar in bars:
            rows[first_row + bar.row] = title
            yield span(bar.label, first_row + bar.row, bar.start, bar.end, status=bar.status, **bar.details)
    for row, name in rows.items():
        yield {'ph': 'M', 'name': 'thread_name', 'tid': row, 'args': {'name': name}}
    for sample in run.samples:
        for field in ('cpus', 'other_cpus', 'memory_bytes', 'gpus_busy', 'gpus_memory_bytes', 'other_gpu_memory_bytes'):
            if (value := getattr(sample, field)) is not None:
                yield {'ph': 'C', 'name': field, 'ts': round(max(0.0, sample.time - sample.seconds) * 1e6),
                       'args': dict(enumerate(value)) if isinstance(value, list) else {'value': value}}
