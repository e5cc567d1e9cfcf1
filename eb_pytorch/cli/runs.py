"""Commands on recorded runs: list, report, failures, compare, history and import."""
from __future__ import annotations

import json
import sys
from argparse import Namespace
from importlib import import_module
from itertools import islice

from eb_pytorch.cli import common
from eb_pytorch.errors import UserError
from eb_pytorch.records import attachments, model
from eb_pytorch.records.model import Run
from eb_pytorch.records.store import Store
from eb_pytorch.report import of_history
from eb_pytorch.report.document import Document, Table, count
from eb_pytorch.report.of_history import COLUMNS, summary_data, summary_row


def list_runs(arguments: Namespace) -> None:
    store = common.open_store()
    runs = store.summaries()
    common.show(arguments, lambda: list(map(summary_data, runs)), lambda: Document(
        '', [] if runs else [f'No runs in {store.folder}.'], [Table('', COLUMNS, list(map(summary_row, runs)))]))


def report(arguments: Namespace) -> None:
    from eb_pytorch.analysis import chain, triage
    from eb_pytorch.report import exports, of_run
    store = common.open_store()
    run = common.find_run(store, arguments.run)
    files = attachments.compiled_files(run)
    details = of_run.Details(files, triage.failures_of(run, attachments.findings(run)), chain.up_to(store, run))
    common.show(arguments, lambda: of_run.data(run, details), lambda: of_run.document(run, details),
                html=lambda: import_module('eb_pytorch.report.html').of_run(of_run.document(run, details), run, files),
                csv=lambda: exports.as_csv(of_run.CSV_COLUMNS, map(of_run.suite_data, of_run.longest_first(run))),
                trace=lambda: json.dumps(exports.trace([run], [files])))


def failures(arguments: Namespace) -> None:
    from eb_pytorch.analysis import triage
    from eb_pytorch.report import of_failures
    store = common.open_store()
    run = common.find_run(store, arguments.run)
    found = triage.in_the_store(store, run)
    common.show(arguments, lambda: of_failures.data(found), lambda: of_failures.document(run, found),
                junit=lambda: of_failures.junit(run, found))


def compare_runs(arguments: Namespace) -> int:
    from eb_pytorch.analysis import causes, compare, noise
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
    files = [attachments.compiled_files(run) for run in (old, new)]
    result = compare.with_cases(compare.compare(old, new, earlier, files), *map(attachments.findings, (old, new)))
    found = causes.find(result)
    common.show(arguments, lambda: of_comparison.data(result, found), lambda: of_comparison.document(result, found),
                html=lambda: import_module('eb_pytorch.report.html').of_comparison(
                    of_comparison.document(result, found), result, files),
                csv=lambda: exports.as_csv(of_comparison.CSV_COLUMNS, of_comparison.csv_rows(result)),
                trace=lambda: json.dumps(exports.trace([old, new], files)))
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
    from eb_pytorch.analysis.history import find
    found = find(common.open_store(), (arguments.name or '').removesuffix('.eb'), arguments.suite)
    common.show(arguments, lambda: of_history.data(found), lambda: of_history.document(found))


def import_logs(arguments: Namespace) -> int:
    """A bad path does not keep the others out."""
    store, data, rows, status = common.open_store(), [], [], 0
    for path in arguments.paths:
        try:
            for run in common.runs_at(store, path):
                is_new = store.add(run)
                data.append({**summary_data(run), 'suites': len(run.suites), 'added': is_new})
                rows.append((*summary_row(run), count(len(run.suites)), 'added' if is_new else 'already there'))
        except UserError as error:
            print(f'eb-pytorch: {error}', file=sys.stderr)
            status = 2
    if rows:
        common.show(arguments, lambda: data, lambda: Document('', [], [Table('', (*COLUMNS, 'suites', ''), rows)]))
    return status
