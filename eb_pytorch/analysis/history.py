"""Find the runs of an easyconfig, or of a suite."""
from __future__ import annotations

from difflib import get_close_matches
from typing import NamedTuple

from eb_pytorch.errors import UserError
from eb_pytorch.records.model import Run
from eb_pytorch.records.store import Store


class History(NamedTuple):
    name: str
    suite: str | None
    runs: list[Run]


def find(store: Store, name: str, suite: str | None) -> History:
    """`name` is an easyconfig, or else a suite. With neither, it is the latest run's easyconfig."""
    if not name and not suite:
        name = store.latest().header.name
    chosen = [summary for summary in store.summaries() if not name or summary.header.name == name]
    if not chosen and not suite:
        chosen, suite = store.summaries(), name
    runs = list(store.runs(chosen))
    if found := [run for run in runs if not suite or suite in run.suites]:
        return History(name, suite, found)
    wanted = suite if chosen and suite else name
    known = {*(one for run in runs for one in run.suites), *(summary.header.name for summary in store.summaries())}
    near = get_close_matches(wanted, sorted(known), 1)
    raise UserError(f'No run in {store.folder} has an easyconfig or suite {wanted!r}. '
                    + (f'Did you mean {near[0]!r}?' if near else "'eb-pytorch list' shows the runs."))
