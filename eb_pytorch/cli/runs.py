"""Commands on recorded runs: list, report, compare, history and import."""
from __future__ import annotations

import json
import sys
from argparse import Namespace
from importlib import import_module
from itertools import islice
from typing import Any

from eb_pytorch import units
from eb_pytorch.analysis import noise
from eb_pytorch.cli import common
from eb_pytorch.errors import UserError
from eb_pytorch.records import model
from eb_pytorch.records.model import Run, Summary
from eb_pytorch.records.store import Store
from eb_pytorch.report.document import Cell, Document, Table, count, date, iso_date, seconds, size

_COLUMNS = ('id', 'easyconfig', 'status', 'started', 'wall')


def _summary_data(run: Run | Summary) -> dict[str, Any]:
    return {'id': run.header.id, 'name': run.header.name, 'status': run.end.status,
            'started': iso_date(run.header.started), 'wall_seconds': run.end.wall_seconds}


def _summary_row(run: Run | Summary) -> tuple[Cell, ...]:
    return run.header.id, run.header.name, run.end.status, date(run.header.started), seconds(run.end.wall_seconds)


def list_runs(arguments: Namespace) -> None:
    store = common.open_store()
    runs = store.summaries()
    common.show(arguments, lambda: list(map(_summary_data, runs)), lambda: Document(
        '', [] if runs else [f'No runs in {store.folder}.'], [Table('', _COLUMNS, list(map(_summary_row, runs)))]))


def report(arguments: Namespace) -> None:
    from eb_pytorch.report import exports, of_run
    run = common.find_run(common.open_store(), arguments.run)
    common.show(arguments, lambda: of_run.data(run), lambda: of_run.document(run),
                html=lambda: import_module('eb_pytorch.report.html').of_run(of_run.document(run), run),
                csv=lambda: exports.as_csv(of_run.CSV_COLUMNS, of_run.data(run)['suites']),
                trace=lambda: json.dumps(exports.trace([run])))


def compare_runs(arguments: Namespace) -> int:
    from eb_pytorch.analysis import causes, compare
    from eb_pytorch.report import exports, of_comparison
    store = common.open_store()
    if arguments.old and not arguments.new:
        raise UserError('compare takes two runs, OLD and NEW, or none.')
    old, new = ((common.find_run(store, given) for given in (arguments.old, arguments.new)) if arguments.old
                else _last_two(store))
    before = (summary for summary in store.newest_first(before=old.header.started or 0)
              if summary.header.name == old.header.name and summary.header.id not in (old.header.id, new.header.id))
    earlier = [run for run in store.runs(islice(before, noise.MOST_EARLIER_RUNS), outcomes_only=True)
               if compare.is_like(run, old)]
    result = compare.compare(old, new, earlier)
    found = causes.find(result)
    common.show(arguments, lambda: of_comparison.data(result, found), lambda: of_comparison.document(result, found),
                html=lambda: import_module('eb_pytorch.report.html').of_comparison(
                    of_comparison.document(result, found), result),
                csv=lambda: exports.as_csv(of_comparison.CSV_COLUMNS, of_comparison.csv_rows(result)),
                trace=lambda: json.dumps(exports.trace([old, new])))
    if arguments.fail_if_slower is not None and (failure := compare.why_too_slow(result, arguments.fail_if_slower)):
        print(f'eb-pytorch: {failure}', file=sys.stderr)
        return 1
    return 0


def _last_two(store: Store) -> tuple[Run, Run]:
    tried = set()
    for name in (summary.header.name for summary in store.newest_first()):
        if name not in tried:
            tried.add(name)
            runs = store.runs(summary for summary in store.newest_first()
                              if summary.header.name == name and summary.end.status != model.RUNNING)
            if (new := next(runs, None)) and (old := next(runs, None)):
                return old, new
    raise UserError(f'{store.folder} has no two ended runs of the same easyconfig. Name two runs or logs: '
                    'eb-pytorch compare OLD NEW')


def history(arguments: Namespace) -> None:
    from eb_pytorch.report.of_run import marked, suite_data
    store = common.open_store()
    name, suite = (arguments.name or '').removesuffix('.eb'), arguments.suite
    if not name and not suite:
        name = store.latest().header.name
    chosen = [summary for summary in store.summaries() if not name or summary.header.name == name]
    if not chosen and not suite:
        chosen, suite = store.summaries(), name
    data, rows = [], []
    suites_seen: set[str] = set()
    for run in store.runs(chosen):
        suites_seen.update(run.suites)
        if not suite:
            failed = sum(one.status in model.BAD_ENDS for one in run.suites.values())
            data.append({**_summary_data(run), 'build_seconds': run.step_seconds('build'), 'suites': len(run.suites),
                         'test_seconds': run.step_seconds('test'), 'failed_suites': failed})
            rows.append((*_summary_row(run), seconds(run.step_seconds('build')), seconds(run.step_seconds('test')),
                         count(len(run.suites)), count(failed), count(run.facts.usable_cpus), run.facts.runner or '-'))
        elif found := run.suites.get(suite):
            data.append({**_summary_data(run), **suite_data(found), 'easyconfig': run.header.name})
            rows.append((run.header.id, run.header.name, 'reused' if found.reused_from else found.status,
                         date(run.header.started), marked(found.wall_seconds, found.precision),
                         seconds(found.cpu_seconds), size(found.peak_memory_bytes)))
    if not rows:
        from difflib import get_close_matches
        wanted = suite if chosen else name
        near = get_close_matches(wanted, [*suites_seen, *{s.header.name for s in store.summaries()}], 1)
        raise UserError(f'No run in {store.folder} has an easyconfig or suite {wanted!r}. '
                        + (f'Did you mean {near[0]!r}?' if near else "'eb-pytorch list' shows the runs."))
    more = ('CPU', 'peak memory') if suite else ('build', 'tests', 'suites', 'failed', 'CPUs', 'runner')
    times = [entry['wall_seconds'] for entry in data
             if entry['status'] in (model.SUCCESS, model.PASSED) and entry['wall_seconds'] is not None]
    spread = (f' Those that went well took {units.duration(min(times))} to {units.duration(max(times))}, '
              f'with a median of {units.duration(noise.median(times))}.' if times else '')
    common.show(arguments, lambda: data, lambda: Document(
        '', [f'{suite or name}: {units.plural(len(rows), "run")}.{spread}'], [Table('', (*_COLUMNS, *more), rows)]))


def import_logs(arguments: Namespace) -> int:
    """A bad path does not keep the others out."""
    store, data, rows, status = common.open_store(), [], [], 0
    for path in arguments.paths:
        try:
            for run in common.runs_at(store, path):
                is_new = store.add(run)
                data.append({**_summary_data(run), 'suites': len(run.suites), 'added': is_new})
                rows.append((*_summary_row(run), count(len(run.suites)), 'added' if is_new else 'already there'))
        except UserError as error:
            print(f'eb-pytorch: {error}', file=sys.stderr)
            status = 2
    if rows:
        common.show(arguments, lambda: data, lambda: Document('', [], [Table('', (*_COLUMNS, 'suites', ''), rows)]))
    return status
