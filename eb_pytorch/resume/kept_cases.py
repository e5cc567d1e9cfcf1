"""Keep the results of single cases of one suite: a folder with a file of lines for each run.

A pass is taken back by removing its line, never by a later one. So neither a line that a crash has cut, nor the order
of the files, can bring back a pass.
"""
from __future__ import annotations

import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from eb_pytorch.records import model, record, store
from eb_pytorch.records.model import CaseEnd

_OUTCOME = b',"outcome":'


class KeptCases(NamedTuple):
    """What earlier runs have left of one suite. Cases are known by their id."""
    done: Mapping[str, str] = {}
    """The outcome of each case that passed or was skipped."""
    failed: Collection[str | None] = ()
    """The cases whose last result is a failure. None stands for a failure with no case to blame."""
    seconds: float = 0.0
    """The time that the `done` ones took."""
    are_failures_ours: bool = False
    """Whether the `failed` ones have failed in this same test step, and not in an earlier run."""


def is_reusable(ended: CaseEnd) -> bool:
    """Return whether a resume may leave the case out. A skip for lack of memory, or by a list, may not last."""
    is_lasting = not (ended.lacked_memory or ended.is_on_a_skip_list)
    return ended.outcome == model.PASSED or (ended.outcome == model.SKIPPED and is_lasting)


def read(folder: Path, runs: Collection[str] | None = None) -> KeptCases:
    """Return what these runs have left, or all."""
    done: dict[str, str] = {}
    failed, seconds = set(), 0.0
    for ended in _results(file for file in sorted(folder.glob('*.jsonl')) if runs is None or file.stem in runs):
        if ended.outcome == model.FAILED:
            failed.add(ended.case)
        elif ended.case and is_reusable(ended) and ended.case not in done:
            done[ended.case] = sys.intern(ended.outcome)
            seconds += ended.seconds
    return KeptCases(done, {case for case in failed if case not in done}, seconds)


def _results(files: Iterable[Path]) -> Iterator[CaseEnd]:
    """Yield the lines of the files. One that is cut or damaged only makes its case run again."""
    for file in files:
        with suppress(OSError), file.open('rb') as lines:
            for line in lines:
                with suppress(record.BadRecord):
                    yield record.parse_line(CaseEnd, line)


def add(folder: Path, run_id: str, ended: Sequence[CaseEnd]) -> None:
    """Keep the cases that have `ended`, in that order."""
    take_back(folder, {one.case for one in ended if one.case and one.outcome == model.FAILED})
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / f'{run_id}.jsonl').open('ab') as own:
        own.writelines(record.line_of(one) for one in {one.case: one for one in ended}.values()
                       if one.outcome == model.FAILED or is_reusable(one))


def take_back(folder: Path, cases: Collection[str]) -> None:
    """Remove the passes of these cases, whichever run has left them."""
    starts = {record.line_of(CaseEnd(case, '')).partition(_OUTCOME)[0] for case in cases}

    def stays(line: bytes) -> bool:
        start, _, outcome = line.partition(_OUTCOME)
        return start not in starts or outcome.startswith(b'"%s"' % model.FAILED.encode())

    for file in folder.glob('*.jsonl') if cases else ():
        try:
            lines = file.read_bytes().splitlines(keepends=True)
            if len(staying := list(filter(stays, lines))) < len(lines):
                store.write_whole(file, b''.join(staying))
        except OSError:  # as on a full disk
            file.unlink(missing_ok=True)
