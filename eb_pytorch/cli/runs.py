"""Commands on recorded runs: list, report, failures, compare, history and import."""
from __future__ import annotations

import json
from argparse import Namespace
from itertools import islice

from eb_pytorch.analysis.history import Machines, find
from eb_pytorch.cli import common, output
from eb_pytorch.errors import UserError
from eb_pytorch.records import attachments
from eb_pytorch.records.model import Run
from eb_pytorch.records.store import Store
from eb_pytorch.report import of_history, text
from eb_pytorch.report.document import Document, Table, count
from eb_pytorch.report.fields import suite_data, summary_data
from eb_pytorch.report.of_history import COLUMNS, MACHINE_COLUMNS, machine_row, summary_row


def list_runs(arguments: Namespace) -> None:
    store = common.open_store()
    machines = _machines(arguments)
    runs = machines.of(store)
    common.show(arguments, lambda: list(map(summary_data, runs)), lambda: Document(
        '', [] if runs else [f'No runs in {store.folder}{machines}.'],
        [Table('', (*COLUMNS, *MACHINE_COLUMNS, 'user', 'notes'),
               [(*summary_row(run), *machine_row(run), *of_history.last_columns(run)) for run in runs])]))


def _machines(arguments: Namespace) -> Machines:
    return Machines(arguments.host, arguments.cpu, arguments.gpu)


def report(arguments: Namespace) -> None:
    from eb_pytorch.analysis import chain, skips, triage
    from eb_pytorch.report import exports, of_run
    store = common.open_store()
    run = common.find_run(store, arguments.run)
    files = attachments.compiled_files(run)
    details = of_run.Details(files, triage.failures_of(run, attachments.findings(run)), chain.up_to(store, run),
                             attachments.links(run), skips.in_the_store(store, run))

    def page() -> str:
        from eb_pytorch.report import html, of_failures
        whole, failed = of_run.document(run, details), of_failures.document(run, details.failures, with_tracebacks=True)
        sentences = [*whole.sentences[:1], *of_failures.counts(details.failures), *whole.sentences[1:]]
        return html.of_run(whole._replace(sentences=sentences, entries=failed.entries), run, files)

    def markdown() -> str:
        from eb_pytorch.report import of_failures
        failed = of_failures.to_share(run, details.failures)
        return text.markdown(of_run.document(run, details)._replace(lead=failed.lead, entries=failed.entries))

    common.show(arguments, lambda: of_run.data(run, details), lambda: of_run.document(run, details), html=page,
                markdown=markdown,
                csv=lambda: exports.as_csv(of_run.CSV_COLUMNS, map(suite_data, of_run.longest_first(run))),
                trace=lambda: json.dumps(exports.trace([run], [files])))


def failures(arguments: Namespace) -> None:
    from eb_pytorch.analysis import triage
    from eb_pytorch.report import of_failures
    store = common.open_store()
    run = common.find_run(store, arguments.run)
    found = triage.in_the_store(store, run)
    if damage := attachments.damage_to_the_findings(run):
        common.warn(f"The list of failures of run {run.header.id} is damaged ({damage}), so cases may be missing "
                    "here. eb's log has them all.")

    def page() -> str:
        from eb_pytorch.report import html
        return html.page(of_failures.document(run, found, with_tracebacks=True))

    common.show(arguments, lambda: of_failures.data(run, found), lambda: of_failures.document(run, found), html=page,
                markdown=lambda: text.markdown(of_failures.to_share(run, found)),
                junit=lambda: of_failures.junit(run, found), skip=lambda: of_failures.skip_list(found))


def compare_runs(arguments: Namespace) -> int:
    from eb_pytorch.analysis import causes, compare, noise, pairs
    from eb_pytorch.report import exports, of_comparison
    store = common.open_store()
    old, new = pairs.on_equal_terms(*_pair(store, arguments.old, arguments.new))
    before = (summary for summary in store.newest_first(before=old.header.started or 0)
              if summary.header.name == old.header.name and summary.header.id not in (old.header.id, new.header.id))
    earlier = [run for run in store.runs(islice(before, noise.MOST_EARLIER_RUNS), outcomes_only=True)
               if compare.is_like(run, old)]
    files = [attachments.compiled_files(run) for run in (old, new)]
    result = compare.with_cases(compare.compare(old, new, earlier, files), *attachments.findings_side_by_side(old, new))
    found = causes.find(result)

    def page() -> str:
        from eb_pytorch.report import html
        return html.of_comparison(of_comparison.document(result, found), result, files)

    common.show(arguments, lambda: of_comparison.data(result, found), lambda: of_comparison.document(result, found),
                html=page, csv=lambda: exports.as_csv(of_comparison.CSV_COLUMNS, of_comparison.csv_rows(result)),
                trace=lambda: json.dumps(exports.trace([old, new], files)))
    if arguments.fail_if_slower is not None and (failure := compare.why_too_slow(result, arguments.fail_if_slower)):
        output.complain(failure)
        return 1
    return 0


def _pair(store: Store, old: str | None, new: str | None) -> tuple[Run, Run]:
    """Return the two runs that the arguments name or, for an easyconfig or no argument, the last comparable pair."""
    from eb_pytorch.analysis import pairs
    name = store.easyconfig_called(old) if old and new in (None, old) else None
    if old and not name:
        if not new:
            raise UserError(f'compare takes two runs, or an easyconfig in the store, or nothing, and got {old!r}.')
        return common.find_run(store, old), common.find_run(store, new)
    if pair := pairs.last_comparable(store, name):
        return pair
    if pair := pairs.last_two(store, name):
        common.warn('There are no two complete installs of one easyconfig on the same hardware, so the last two '
                    'similar runs are compared.')
        return pair
    raise UserError(f'{store.folder} has no two similar runs of {name or "the same easyconfig"} that have ended. '
                    'Name two runs or logs: eb-pytorch compare OLD NEW')


def history(arguments: Namespace) -> None:
    found = find(common.open_store(), arguments.name or '', arguments.suite, _machines(arguments))
    common.show(arguments, lambda: of_history.data(found), lambda: of_history.document(found))


def import_logs(arguments: Namespace) -> int:
    """Add the runs at each path to the store. A bad path gives exit status 2, and the others are still imported."""
    store, data, rows, status = common.open_store(), [], [], 0
    for path in arguments.paths:
        try:
            for run in common.runs_at(store, path):
                is_new = store.add(run)
                run = store.as_stored(run)
                data.append({**summary_data(run), 'suites': len(run.suites), 'added': is_new})
                rows.append((*summary_row(run), count(len(run.suites)), 'added' if is_new else 'already there'))
        except UserError as error:
            output.complain(str(error))
            status = 2
    if rows:
        common.show(arguments, lambda: data, lambda: Document('', [], [Table('', (*COLUMNS, 'suites', ''), rows)]))
    return status
