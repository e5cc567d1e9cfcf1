"""Which two runs to compare when the user names none."""
from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import islice, tee

from eb_pytorch.records import model
from eb_pytorch.records.model import Run, Summary
from eb_pytorch.records.store import Store

RUNS_TO_SEARCH = 30


def last_comparable(store: Store, name: str | None) -> tuple[Run, Run] | None:
    """Return the latest two runs of one easyconfig and one kind of machine that both ran through."""
    @cache
    def if_run_through(summary: Summary) -> Run | None:
        return next(filter(has_run_through, store.runs([summary])), None)

    for newer, earlier in _each_with_the_earlier(_ended(store, name)):
        for older in (one for one in earlier if _is_of_a_kind(one, newer)):
            if not (new := if_run_through(newer)):
                break
            if old := if_run_through(older):
                return old, new
    return None


def last_two(store: Store, name: str | None) -> tuple[Run, Run] | None:
    """Return the latest two ended runs of one easyconfig that were to do the same, however they went.

    Whole installs are preferred to runs that were told to do less.
    """
    for its_name in dict.fromkeys(summary.header.name for summary in _ended(store, name)):
        by_task: dict[object, list[Run]] = {None: []}
        for run in store.runs(islice(_ended(store, its_name), RUNS_TO_SEARCH)):
            task = (run.was_stopped, frozenset(run.selected or run.suites)) if run.is_partial else None
            by_task.setdefault(task, []).append(run)
            if len(by_task[None]) == 2:
                break
        for runs in by_task.values():
            if len(runs) > 1:
                return runs[1], runs[0]
    return None


def on_equal_terms(old: Run, new: Run) -> tuple[Run, Run]:
    """Return both runs as they are or, if only one is an install, their test steps alone."""
    def tests_of(run: Run) -> Run:
        return run._replace(steps=[step for step in run.steps if step.name == 'test'], compile=None,
                            end=run.end._replace(wall_seconds=run.step_seconds('test')))

    return (old, new) if old.header.kind == new.header.kind else (tests_of(old), tests_of(new))


def has_run_through(run: Run) -> bool:
    """Tell whether the run did all the work of an install itself. It may still have failed by its verdict."""
    if run.is_partial or run.was_resumed or run.end.status not in (model.SUCCESS, model.FAILED):
        return False
    return run.end.status == model.SUCCESS or (bool(run.suites) and not run.unfinished_suites())


def _ended(store: Store, name: str | None) -> Iterator[Summary]:
    return (one for one in store.called(name) if one.end.status != model.RUNNING and not one.header.is_a_helper)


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
