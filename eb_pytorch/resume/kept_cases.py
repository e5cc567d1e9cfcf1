"""Keep the results of single cases of one suite: a folder with a file of lines for each run.

A pass is taken back by removing its line, never by a later one. So neither a line that a crash has cut, nor the order
of the files, can bring back a pass.
"""
from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from eb_pytorch.records import model, record, store
from eb_pytorch.records.model import CaseEnd


class KeptCases(NamedTuple):
    done: dict[str, CaseEnd]
    """The cases that passed or were skipped, by id."""
    failed: set[str | None]
    """The cases whose last result is a failure. None stands for a failure with no case to blame."""


def is_reusable(ended: CaseEnd) -> bool:
    """Return whether a resume may leave the case out. One that was skipped for lack of memory may run next time."""
    return ended.outcome == model.PASSED or (ended.outcome == model.SKIPPED and not ended.lacked_memory)


def read(folder: Path) -> KeptCases:
    """Return what all runs have left. A line that is cut or damaged only makes its case run again."""
    done, failed = {}, set()
    with suppress(OSError):
        for line in (line for file in sorted(folder.glob('*.jsonl')) for line in file.read_bytes().splitlines()):
            with suppress(record.BadRecord):
                ended = record.parse_line(CaseEnd, line)
                if ended.outcome == model.FAILED:
                    failed.add(ended.case)
                elif ended.case and is_reusable(ended):
                    done[ended.case] = ended
    return KeptCases(done, failed - done.keys())


def add(folder: Path, run_id: str, ended: Sequence[CaseEnd]) -> None:
    """Keep the cases that have `ended`, in that order."""
    last: dict[str | None, CaseEnd] = {}
    for one in ended:
        if one.case is None:  # any of the cases before may have been the cause
            last = {case: earlier for case, earlier in last.items() if earlier.outcome == model.FAILED}
        last[one.case] = one
    if failed := {one.case for one in ended if one.outcome == model.FAILED}:
        for file in folder.glob('*.jsonl'):
            _remove_passes(file, failed)
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / f'{run_id}.jsonl').open('ab') as own:
        own.writelines(record.line_of(one) for one in last.values() if one.outcome == model.FAILED or is_reusable(one))


def _remove_passes(file: Path, cases: set[str | None]) -> None:
    """Remove those of `cases` from the file, or all if None is among them."""
    outcome = b'"outcome":"%s"' % model.FAILED.encode()
    starts = tuple(record.line_of(CaseEnd(case, model.FAILED)).partition(outcome)[0] if case else b'' for case in cases)
    try:
        lines = file.read_bytes().splitlines(keepends=True)
        if len(staying := [line for line in lines if not line.startswith(starts) or outcome in line]) < len(lines):
            store.write_whole(file, b''.join(staying))
    except OSError:  # as on a full disk
        file.unlink(missing_ok=True)
