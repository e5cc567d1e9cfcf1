"""The Slurm jobs of one test step, seen as one run. Helpers share the suites, and the last job gives the verdict."""
from __future__ import annotations

from collections.abc import Sequence

from eb_pytorch.records import model
from eb_pytorch.records.model import Cases, Run, Summary
from eb_pytorch.records.store import Store

# Each job numbers its parts from 0, and has fewer than this.
PARTS_OF_A_JOB = 10**7


def one_of_each(summaries: Sequence[Summary]) -> list[Summary]:
    """Return the summaries with one for each group: its last job, or until that has begun its first helper."""
    groups: dict[str, list[Summary]] = {}
    for one in summaries:
        groups.setdefault(one.header.group or one.header.id, []).append(one)
    return [next((one for one in members if not one.header.is_a_helper), None)
            or members[0]._replace(end=_without_a_verdict([one.end for one in members])) for members in groups.values()]


def members(store: Store, group: str) -> list[Run]:
    return list(store.runs(one for one in store.summaries() if one.header.group == group))


def as_one(store: Store, run: Run) -> Run:
    """Return the run that stands for a helper's whole group, or any other run as it is."""
    if not (run.header.group and run.header.is_a_helper):
        return run
    runs = members(store, run.header.group) or [run]
    return next((one for one in runs if not one.header.is_a_helper), None) or _merged(runs)


def _without_a_verdict(ends: Sequence[model.End]) -> model.End:
    if any(end.status == model.RUNNING for end in ends):
        return model.End(model.RUNNING, max(end.wall_seconds or 0 for end in ends))
    return model.End(model.INTERRUPTED, max(end.wall_seconds or 0 for end in ends), 'its last job has not begun')


def _merged(helpers: Sequence[Run]) -> Run:
    """Return the first helper, with the suites of all in its time, and the CPUs and GPUs of those that run."""
    first, suites = helpers[0], {}
    cases = Cases(max(run.cases.time if run.cases else 0 for run in helpers), 0, 0)
    for place, run in enumerate(helpers):
        later, offset = (run.header.started or 0) - (first.header.started or 0), place * PARTS_OF_A_JOB
        suites.update({name: suite._replace(parts=[
            part._replace(number=offset + part.number, start=(part.start or 0) + later) for part in suite.parts])
            for name, suite in run.suites.items()})
        if own := run.cases:
            cases = Cases(max(cases.time, own.time + later), cases.ended + own.ended, cases.left + own.left,
                          [*cases.parts, *(offset + number for number in own.parts)],
                          cases.left_in_parts + own.left_in_parts, cases.seconds_left + own.seconds_left)
    furthest = max(helpers, key=lambda run: (run.end.status == model.RUNNING, run.selected is not None))
    nodes = max(1, sum(run.end.status == model.RUNNING for run in helpers))
    facts = furthest.facts._replace(**{name: amount * nodes for name in ('cpus', 'parallel', 'memory_bytes', 'gpus')
                                       if (amount := getattr(furthest.facts, name))})
    return first._replace(end=_without_a_verdict([run.end for run in helpers]), facts=facts, steps=furthest.steps,
                          suites=suites, selected=furthest.selected, cases=cases)
