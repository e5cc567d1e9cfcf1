"""What `compare` says."""
from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from eb_pytorch import units
from eb_pytorch.analysis import causes, skips
from eb_pytorch.analysis.causes import Cause
from eb_pytorch.analysis.change import Change, largest_first
from eb_pytorch.analysis.compare import Comparison
from eb_pytorch.bench import results
from eb_pytorch.bench.causes import differences
from eb_pytorch.records import model
from eb_pytorch.report.document import Cell, Document, Rows, Table, marked, seconds
from eb_pytorch.report.of_run import FAR_MORE_SKIPS, PRECISION_NOTE

CSV_COLUMNS = ('name', 'group', 'old_seconds', 'new_seconds', 'delta_seconds', 'old_cpu_seconds', 'new_cpu_seconds',
               'significant', 'precision')
_APART = {'newly_failing': 'Newly failing suites', 'added': 'New suites', 'missing': 'Missing suites',
          'not_compared': 'Suites that were reused or did not finish'}
_CASES = {'newly_failing_cases': 'Newly failing cases', 'newly_passing_cases': 'Newly passing cases',
          'no_longer_failing_cases': 'Cases that no longer fail, but were skipped or may not have run'}
_COLUMNS = ('old', 'new', 'change', 'CPU change', 'significant')
_SMALL_CHANGES_SHOWN, _FILES_SHOWN = 15, 10


def data(comparison: Comparison, found: Sequence[Cause]) -> dict[str, Any]:
    total = comparison.total
    return {
        'old': comparison.old.header.id, 'new': comparison.new.header.id,
        'delta_seconds': total and total.delta_seconds, 'significant': bool(total and total.significant),
        'summary': ' '.join(causes.answer(comparison, found)), 'causes': [cause._asdict() for cause in found],
        'parts': [{'name': name, 'delta_seconds': delta} for name, delta in comparison.shares.items()],
        **{group: [_change_data(change) for change in getattr(comparison, group)]
           for group in ('steps', 'suites', *_APART)},
        'files': [_change_data(change) for change in _files(comparison)],
        **{group: [{'suite': suite, 'case': finding.case, 'status': finding.status}
                   for suite, finding, _ in getattr(comparison, group)] for group in _CASES},
        'noise_rule': comparison.noise_rule, 'speed': results.speed_against(comparison.new, comparison.old),
        'features': [dict(zip(('name', 'old', 'new'), one)) for one in _changed_features(comparison)],
        'skipping_more': [one._asdict() for one in skips.since([comparison.old], comparison.new)],
    }


def _changed_features(comparison: Comparison) -> list[tuple[str, str, str]]:
    return differences(comparison.old.facts.features or {}, comparison.new.facts.features or {})


def _of_the_torch(comparison: Comparison) -> Iterator[str]:
    """Yield how the torch that was built has changed."""
    old, new = comparison.old, comparison.new
    if changed := [f'{name} from {before} to {after}' for name, before, after in _changed_features(comparison)]:
        yield f'The features of torch changed: {units.some_of(changed)}.'
    if ratio := results.speed_against(new, old):
        yield (f'The new torch has {ratio:.2f} times the speed of the old one. They were timed at different moments, '
               "so 'eb-pytorch bench --against' is more exact.")
    elif old.speed and new.speed and old.speed.machine != new.speed.machine:
        yield 'The speeds of the two torches are not compared, as they were timed on other CPUs or with other threads.'
    if more := skips.since([old], new):
        yield f'{FAR_MORE_SKIPS}: {units.some_of(map(str, more), 8)}.'


def _files(comparison: Comparison) -> list[Change]:
    """Return the changes of the compiled files, but not of those cached in only one run: that is the cache's doing."""
    compared = comparison.compile
    return largest_first([*compared.compared, *compared.added, *compared.removed]) if compared else []


def _change_data(change: Change) -> dict[str, Any]:
    return {**change._asdict(), 'delta_seconds': _delta(change)}


def _delta(change: Change) -> float | None:
    """Return the change in seconds, or None if either time is missing: what did not run has not got faster."""
    return None if change.old_seconds is None or change.new_seconds is None else change.delta_seconds


def csv_rows(comparison: Comparison) -> Iterator[dict[str, Any]]:
    for group in ('suites', *_APART):
        for change in getattr(comparison, group):
            yield {**_change_data(change), 'group': 'compared' if group == 'suites' else group}


def document(comparison: Comparison, found: Sequence[Cause]) -> Document:
    old, new = comparison.old.header, comparison.new.header
    suites = comparison.suites
    last_significant = max((place for place, change in enumerate(suites, 1) if change.significant), default=0)
    small = sum(delta for delta in comparison.shares.values() if abs(delta) < 0.1)
    parts = [*((name, delta) for name, delta in comparison.shares.items() if abs(delta) >= 0.1),
             *([('all the rest', small)] if abs(small) >= 0.05 else [])]
    tables = [
        Table('Likely causes', ('kind', 'accounts for', 'evidence'),
              [(cause.kind, seconds(cause.seconds, signed=True), cause.text) for cause in found]),
        Table('Parts of the difference', ('part', 'wall time'),
              [(name, seconds(delta, signed=True)) for name, delta in parts]),
        Table('Features of torch', ('feature', 'old', 'new'), _changed_features(comparison)),
        Table('Steps', ('step', *_COLUMNS), list(map(_row, comparison.steps))),
        Table('Compiled files', ('file', *_COLUMNS), Rows(_row, _files(comparison)), _FILES_SHOWN),
        *(Table(title, ('suite', *_COLUMNS[:2]), [_row(change)[:3] for change in getattr(comparison, group)], 30)
          for group, title in _APART.items()),
        *(Table(title, ('suite', 'case'), [(one.suite or '', one.finding.case or '')
                                           for one in getattr(comparison, group)], 30)
          for group, title in _CASES.items()),
        Table('Suites', ('suite', *_COLUMNS), Rows(_row, suites), max(last_significant, _SMALL_CHANGES_SHOWN)),
    ]
    notes = [comparison.noise_rule]
    if comparison.overlap > 1.05:
        notes.append(f'On average {comparison.overlap:.1f} suites ran at once, so their times add up to more than '
                     'the wall time.')
    if any(change.precision != model.MEASURED for change in suites):
        notes.append(PRECISION_NOTE)
    title = (f'{old.name}: run {old.id} against {new.id}' if old.name == new.name else
             f'{old.name}, run {old.id}, against {new.name}, run {new.id}')
    return Document(title, [*causes.answer(comparison, found), *_of_the_torch(comparison)], tables, notes)


def _row(change: Change) -> tuple[Cell, ...]:
    old_cpu, new_cpu = change.old_cpu_seconds, change.new_cpu_seconds
    return (change.name, marked(change.old_seconds, change.precision), marked(change.new_seconds, change.precision),
            marked(_delta(change), change.precision, signed=True),
            seconds(None if old_cpu is None or new_cpu is None else new_cpu - old_cpu, signed=True),
            'yes' if change.significant else '')
