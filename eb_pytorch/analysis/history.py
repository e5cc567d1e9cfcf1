"""Find the runs of an easyconfig, or of a suite."""
from __future__ import annotations

from typing import NamedTuple

from eb_pytorch.analysis import groups
from eb_pytorch.errors import UserError
from eb_pytorch.records.model import DOWNSTREAM, Summary
from eb_pytorch.records.outline import Outline
from eb_pytorch.records.store import Store

# For a suite whose name is near to a wrong one.
RUNS_TO_SEARCH = 10


class History(NamedTuple):
    """The runs of an easyconfig or of a suite, oldest first."""
    name: str
    suite: str | None
    runs: list[Outline]


class Machines(NamedTuple):
    """A filter for runs by host, CPU and GPU. Each text matches any part of the name, in upper or lower case."""
    host: str | None = None
    cpu: str | None = None
    gpu: str | None = None

    def __str__(self) -> str:
        return ''.join(f' with --{name} {wanted!r}' for name, wanted in self._asdict().items() if wanted)

    def of(self, store: Store) -> list[Summary]:
        return [one for one in groups.one_of_each(store.summaries()) if not any(self) or all(
            (wanted or '').lower() in (name or '').lower()
            for wanted, name in zip(self, (one.header.host, one.cpu_model, one.gpu)))]


def find(store: Store, name: str, suite: str | None, machines: Machines) -> History:
    """Return the runs of `name`, which is an easyconfig or else a suite, keeping those that have `suite`.

    With neither a name nor a suite, return the runs of the latest run's easyconfig.
    """
    summaries, name = machines.of(store), store.easyconfig_called(name) or name.removesuffix('.eb')
    if not name and not suite:
        of_pytorch = [summary for summary in summaries if summary.header.kind != DOWNSTREAM]
        name = (of_pytorch[-1] if of_pytorch else store.latest()).header.name
    chosen = [summary for summary in summaries if not name or summary.header.name == name]
    if not chosen and not suite:
        chosen, suite = summaries, name
    if found := [one for one in store.outlines(chosen, suite) if not suite or suite in one.run.suites]:
        return History(name, suite, found)
    from difflib import get_close_matches
    wanted = suite if chosen and suite else name
    known = {*(one for run in store.runs(chosen[-RUNS_TO_SEARCH:]) for one in run.suites),
             *(summary.header.name for summary in summaries)}
    near = get_close_matches(wanted, sorted(known), 1)
    raise UserError(f'No run in {store.folder}{machines} has an easyconfig or suite {wanted!r}. '
                    + (f'Did you mean {near[0]!r}?' if near else "'eb-pytorch list' shows the runs."))
