"""Which two runs to compare when the user names none."""
from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import tee

from eb_pytorch.records import model
from eb_pytorch.records.model import Run, Summary
from eb_pytorch.records.store import Store


def last_comparable(store: Store, name: str | None) -> tuple[Run, Run] | None:
    """Return the latest two runs of one easyconfig and one kind of machine that both ran through.

    Either both were ended by `eb --stop`, or neither was.
    """
    @cache
    def if_run_through(summary: Summary) -> Run | None:
        return next(filter(has_run_through, store.runs([summary])), None)

    for newer, earlier in _each_with_the_earlier(_ended(store, name)):
        for older in (one for one in earlier if _is_of_a_kind(one, newer)):
            if not (new := if_run_through(newer)):
                break
            if (old := if_run_through(older)) and old.was_stopped == new.was_stopped:
                return old, new
    return None


def last_two(store: Store, name: str | None) -> tuple[Run, Run] | None:
    """Return the latest two ended runs of one easyconfig, however they went."""
    for its_name in dict.fromkeys(summary.header.name for summary in _ended(store, name)):
        runs = store.runs(_ended(store, its_name))
        if (new := next(runs, None)) and (old := next(runs, None)):
            return old, new
    return None


def has_run_through(run: Run) -> bool:
    """Tell whether the run did all its work itself, with no resume. It may still have failed by its verdict."""
    is_tested = bool(run.suites) and not run.unfinished_suites()
    if run.was_resumed or run.end.status not in (model.SUCCESS, model.FAILED):
        return False
    return is_tested or (run.end.status == model.SUCCESS and not run.was_stopped)


def _ended(store: Store, name: str | None) -> Iterator[Summary]:
    return (one for one in store.newest_first() if one.end.status != model.RUNNING and name in (None, one.header.name))


def _each_with_the_earlier(summaries: Iterator[Summary]) -> Iterator[tuple[Summary, Iterator[Summary]]]:
    while newer := next(summaries, None):
        summaries, earlier = tee(summaries)
        yield newer, earlier


def _is_of_a_kind(one: Summary, other: Summary) -> bool:
    """Tell whether two runs have the same easyconfig, CPU and GPU. What is not known matches anything.

    A log does not tell its GPU, and that of a failed install not its CPU either. Then the hosts must agree.
    """
    def agree(pair: Sequence[str | None]) -> bool:
        return None in pair or pair[0] == pair[1]

    cpus = one.cpu_model, other.cpu_model
    return (one.header.name == other.header.name and agree(cpus) and agree((one.gpu, other.gpu))
            and (None not in cpus or agree((one.header.host, other.header.host))))
