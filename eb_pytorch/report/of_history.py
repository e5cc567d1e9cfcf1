"""What `list`, `import` and `history` say: a row for each run."""
from __future__ import annotations

from typing import TYPE_CHECKING, Any

from eb_pytorch import units
from eb_pytorch.records import model
from eb_pytorch.records.model import Run, Summary
from eb_pytorch.report.document import Cell, Document, Table, count, date, marked, ratio, seconds, size
from eb_pytorch.report.fields import suite_data, summary_data

if TYPE_CHECKING:
    from eb_pytorch.analysis.history import History

COLUMNS = ('id', 'easyconfig', 'status', 'started', 'wall')
MACHINE_COLUMNS = ('host', 'CPU model', 'GPU')
SPEED_NOTE = ('The speed is that of the installed torch, against the last one that was timed. It is only given for '
              'runs on the same kind of CPU, with as many threads.')


def summary_row(run: Run | Summary) -> tuple[Cell, ...]:
    return run.header.id, run.header.name, run.end.status, date(run.header.started), seconds(run.end.wall_seconds)


def machine_row(run: Summary) -> tuple[Cell, ...]:
    return run.header.host or '-', run.cpu_model or '-', run.gpu or '-'


def last_columns(run: Summary) -> tuple[Cell, ...]:
    """Return who made the run, and what it was if that is not a whole install of PyTorch."""
    kind = [] if run.header.kind == model.INSTALL else [run.header.kind]
    return run.header.user or '-', ', '.join([*kind, *run.end.marks()])


def data(history: History) -> list[dict[str, Any]]:
    if history.suite:
        return [{**summary_data(run), **suite_data(run.suites[history.suite]), 'easyconfig': run.header.name,
                 'shortcuts': ['resumed'] * run.suites[history.suite].is_resumed} for run, _ in history.runs]
    return [{**summary_data(run), 'build_seconds': run.step_seconds('build'), 'suites': suites,
             'test_seconds': run.step_seconds('test'), 'failed_suites': _failed_suites(run),
             'shortcuts': run.shortcuts(), 'speed': speed}
            for (run, suites), speed in zip(history.runs, _speeds(history))]


def _speeds(history: History) -> list[float | None]:
    """Return the speed of each run's torch against that of the last one that was timed, if on a like machine."""
    last = next((run for run, _ in reversed(history.runs) if run.speed and run.speed.mean_microseconds), None)
    if not last:
        return [None] * len(history.runs)
    from eb_pytorch.bench.results import speed_against  # which `list` would pay for
    return [speed_against(run, last) for run, _ in history.runs]


def document(history: History) -> Document:
    from statistics import median
    notes = []
    if history.suite:
        table = Table('', (*COLUMNS, 'CPU', 'peak memory', *MACHINE_COLUMNS),
                      [_suite_row(run, history.suite) for run, _ in history.runs])
    else:
        table = Table('', (*COLUMNS, 'build', 'tests', 'suites', 'failed', 'CPUs', 'runner', *MACHINE_COLUMNS),
                      [_run_row(*one) for one in history.runs])
        if any(speeds := _speeds(history)):
            table = Table('', (*table.columns, 'speed'), [(*row, ratio(one)) for row, one in zip(table.rows, speeds)])
            notes = [SPEED_NOTE]
    times = [entry['wall_seconds'] for entry in data(history)
             if entry['status'] in (model.SUCCESS, model.PASSED) and entry['wall_seconds'] is not None
             and not entry['shortcuts']]
    spread = (f' The complete, successful ones took {units.duration(min(times))} to {units.duration(max(times))}, '
              f'with a median of {units.duration(median(times))}.' if times else '')
    answer = f'{history.suite or history.name}: {units.plural(len(history.runs), "run")}.{spread}'
    return Document('', [answer], [table], notes)


def _failed_suites(run: Run) -> int:
    return sum(suite.status in model.BAD_ENDS for suite in run.suites.values())


def _run_row(run: Run, suites: int) -> tuple[Cell, ...]:
    status = ', '.join([run.end.status, *run.shortcuts()])
    return (run.header.id, run.header.name, status, date(run.header.started), seconds(run.end.wall_seconds),
            seconds(run.step_seconds('build')), seconds(run.step_seconds('test')), count(suites),
            count(_failed_suites(run)), count(run.facts.usable_cpus), run.facts.runner or '-',
            *machine_row(run.summary()))


def _suite_row(run: Run, name: str) -> tuple[Cell, ...]:
    suite = run.suites[name]
    status = 'reused' if suite.reused_from else suite.status + ', resumed' * suite.is_resumed
    return (run.header.id, run.header.name, status, date(run.header.started),
            marked(suite.wall_seconds, suite.precision), seconds(suite.cpu_seconds), size(suite.peak_memory_bytes),
            *machine_row(run.summary()))
