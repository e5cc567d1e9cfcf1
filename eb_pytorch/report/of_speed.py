"""What `bench` says, and what the other reports say of the features and the speed of an install's torch."""
from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from eb_pytorch import units
from eb_pytorch.bench import causes, results
from eb_pytorch.bench.results import Result
from eb_pytorch.records.model import Timing
from eb_pytorch.report.document import Amount, Document, Table, ratio
from eb_pytorch.torch_side.eb_pytorch_features import FOLDER
from eb_pytorch.torch_side.eb_pytorch_workloads import ON_THE_GPU

CSV_COLUMNS = ('name', 'threads', 'seconds', 'ratio', 'is_slower', 'error', 'error_of_the_reference')
METHOD = ('The speed is the time of the other torch divided by the time of this one: 1 is equal, and 0.5 is half as '
          'fast. It is the median of several turns, and the overall speed is the geometric mean of the workloads.')
_NAMED_IN_A_SENTENCE = 5


def data(result: Result) -> dict[str, Any]:
    speed = result.speed
    return {'ratio': speed.ratio, 'is_slower': result.is_clearly_slower if speed.reference else None,
            'against': speed.reference, 'causes': _causes(result), 'note': speed.note,
            'workloads': [workload_data(one) for one in result.timings],
            'features': dict(result.features), 'features_of_the_reference': speed.reference_features}


def workload_data(timing: Timing) -> dict[str, Any]:
    fields = {**timing._asdict(), 'seconds': timing.microseconds and timing.microseconds / 1e6}
    return {name: fields[name] for name in CSV_COLUMNS}


def document(result: Result) -> Document:
    reference = result.speed.reference
    return Document(f'{result.name} against {reference}' if reference else result.name,
                    list(sentences(result)) if reference else [_without_a_reference(result), *sentences(result)],
                    [workloads_table(result), features_table(result.features, result.speed.reference_features)],
                    [METHOD] if reference else [])


def sentences(result: Result) -> Iterator[str]:
    """Yield the one ratio, the workloads that are clearly slower and their likely cause, and what could not run."""
    speed, timings = result.speed, result.timings
    if speed.ratio:
        by_place: dict[str, list[float | None]] = {}
        for one in timings:
            by_place.setdefault(place_of(one), []).append(one.ratio)
        parts = [f'{mean:.2f} {place}' for place, ratios in by_place.items() if (mean := results.mean(ratios))]
        yield (f'{result.name} has {speed.ratio:.2f} times the speed of {speed.reference}'
               + (f' ({", ".join(parts)}).' if len(parts) > 1 else '.'))
        if result.features.get(FOLDER) == (speed.reference_features or {}).get(FOLDER):
            yield f'Both are the same torch, in {result.features.get(FOLDER)}.'
        yield from _of_the_slower(result)
    for whose, errors in ((result.name, [(one, one.error) for one in timings]),
                          (speed.reference, [(one, one.error_of_the_reference) for one in timings])):
        if failed := {one.name: error for one, error in errors if error}:
            yield (f'{whose} could not run {units.some_of(failed, _NAMED_IN_A_SENTENCE)} '
                   f'({next(iter(failed.values()))}).')
    if speed.note:
        yield speed.note


def _without_a_reference(result: Result) -> str:
    timed = sum(not one.error for one in result.timings)
    return (f'{units.plural(timed, "workload")} timed. To learn whether these times are good, add '
            '--against with another torch, such as the official wheel.')


def _of_the_slower(result: Result) -> Iterator[str]:
    if not result.slower:
        yield 'No workload is clearly slower.'
        return
    named = (f'{one.name} ({one.ratio:.2f} {place_of(one)})' for one in result.slower)
    yield f'Clearly slower: {units.some_of(named, _NAMED_IN_A_SENTENCE)}.'
    differences = causes.differences(result.features, result.speed.reference_features or {})
    if likely := _causes(result):
        yield f'Likely cause: {"; ".join(likely)}.'
    elif differences:
        yield ('No known cause applies. The two differ in '
               f'{units.some_of(f"{name} ({own} against {other})" for name, own, other in differences)}.')
    else:
        yield 'Their features show no cause.'


def _causes(result: Result) -> list[str]:
    return causes.likely(result.features, result.speed.reference_features or {}) if result.slower else []


def place_of(timing: Timing) -> str:
    return 'on the GPU' if timing.name.startswith(ON_THE_GPU) else f'with {units.plural(timing.threads, "thread")}'


def workloads_table(result: Result, rows_on_a_terminal: int | None = None) -> Table:
    rows = [(one.name, Amount(str(one.threads), one.threads), _time(one.microseconds), ratio(one.ratio),
             'clearly slower' if one.is_slower else 'failed' if one.error else '')
            for one in slowest_first(result.timings)]
    if result.speed.reference:
        return Table('Workloads', ('workload', 'threads', 'time', 'speed', ''), rows, rows_on_a_terminal)
    return Table('Workloads', ('workload', 'threads', 'time'), [row[:3] for row in rows], rows_on_a_terminal)


def slowest_first(timings: Sequence[Timing]) -> list[Timing]:
    return sorted(timings, key=lambda one: (not one.error, not one.ratio, one.ratio or 0))


def features_table(own: causes.Features, other: causes.Features | None) -> Table:
    if other is None:
        return Table('Features of torch', ('feature', 'value'), list(own.items()))
    return Table('Features of torch', ('feature', 'this torch', 'the other'),
                 [(name, own.get(name, '-'), other.get(name, '-')) for name in {**own, **other}])


def _time(microseconds: float | None) -> Amount:
    return Amount('-' if microseconds is None else f'{microseconds / 1000:.3f} ms', microseconds)
