"""Read only what the history of many runs needs of each record. It searches the text, and parses a few lines."""
from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import NamedTuple

from eb_pytorch.records import model, record
from eb_pytorch.records.model import Run

_OF_THE_RUN = (b'facts', b'step', b'speed', b'end')
_BAD_ENDS = tuple(b'"status":"%s"' % status.encode() for status in model.BAD_ENDS)
_SUITE = re.compile(rb'"suite":"(?:[^"\\]|\\.)*"')


class Outline(NamedTuple):
    run: Run
    """The run with its facts and steps, and only some suites: the one asked for, or else all that failed."""
    suites: int


def of(data: bytes, suite: str | None, is_live: bool) -> Outline:
    """Return the outline of a record. Raise BadRecord if a line that it needs is damaged."""
    if suite:
        wanted = {b'"suite":%s' % json.dumps(suite).encode()}
    else:  # one reused suite shows that the run was resumed
        telling = [*(start for needle in _BAD_ENDS for start in _lines_with(data, needle)),
                   *filter(None, [next(_lines_with(data, b'"reused_'), None)])]
        wanted = {found[0] for start in telling if (found := _SUITE.search(_line(data, start)))}
    starts = {start for name in _OF_THE_RUN for start in _lines_with(data, b'{"event":"%s"' % name)}
    starts.update(_lines_of_suites(data, wanted))
    if not suite and (last_compile := data.rfind(b'{"event":"compile"')) > 0:
        starts.add(last_compile)
    run = record.RecordReader(b''.join(_line(data, start) for start in sorted({0, *starts}))).run(is_live)
    if suite:
        return Outline(run, len(run.suites))
    # Each suite of an install that has succeeded has a line that says that it is done.
    is_orderly = run.end.status == model.SUCCESS and not run.suites
    return Outline(run, data.count(b'{"event":"done"') if is_orderly else len(set(_SUITE.findall(data))))


def _lines_of_suites(data: bytes, wanted: set[bytes]) -> Iterator[int]:
    if len(wanted) < 8:
        return (start for needle in wanted for start in _lines_with(data, needle))
    return (data.rfind(b'\n', 0, found.start()) + 1 for found in _SUITE.finditer(data) if found[0] in wanted)


def _lines_with(data: bytes, needle: bytes) -> Iterator[int]:
    """Yield where each line begins that has the needle."""
    position = data.find(needle)
    while position >= 0:
        yield data.rfind(b'\n', 0, position) + 1
        position = data.find(needle, position + len(needle))


def _line(data: bytes, start: int) -> bytes:
    return data[start:data.find(b'\n', start) + 1 or None]
