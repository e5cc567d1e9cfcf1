"""A document and its pictures as one page that needs no other file."""
from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import jinja2

from eb_pytorch.analysis.compare import Comparison
from eb_pytorch.bench import results
from eb_pytorch.bench.results import Result
from eb_pytorch.records.model import CompiledFile, Run
from eb_pytorch.report import charts
from eb_pytorch.report.document import ALARMS, Amount, Document, Foldout, Snippet, text_of

_SPEEDS = 'Speed by workload'


def of_run(document: Document, run: Run, files: Sequence[CompiledFile]) -> str:
    pictures = [('Timeline', charts.timeline(run, files, 'timeline', run.end.wall_seconds or 0))]
    if (timed := results.of_run(run)) and timed.speed.ratio:
        pictures.append((_SPEEDS, charts.speeds(timed)))
    return page(document, pictures)


def of_comparison(document: Document, comparison: Comparison, files: Sequence[Sequence[CompiledFile]]) -> str:
    runs = {'old': comparison.old, 'new': comparison.new}
    longest = max(run.end.wall_seconds or 0 for run in runs.values())
    pictures = [('Where the difference is', charts.waterfall(comparison))] if comparison.shares else []
    pictures += [(f'The {which} run', charts.timeline(run, own, f'timeline-{which}', longest))
                 for (which, run), own in zip(runs.items(), files)]
    return page(document, pictures)


def of_speed(document: Document, result: Result) -> str:
    return page(document, [(_SPEEDS, charts.speeds(result))])


def page(document: Document, pictures: Sequence[tuple[str, str]] = ()) -> str:
    environment = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True,
                                     trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined)
    environment.filters['text'] = text_of
    environment.tests['amount'] = lambda cell: isinstance(cell, Amount)
    environment.tests['snippet'] = lambda sentence: isinstance(sentence, Snippet)
    environment.tests['foldout'] = lambda cell: isinstance(cell, Foldout)
    environment.tests['alarming'] = lambda row: any(text_of(cell) in ALARMS for cell in row)
    return environment.get_template('page.html').render(document=document, pictures=pictures)
