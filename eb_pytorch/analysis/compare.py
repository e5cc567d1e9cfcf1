"""The difference between two runs, by step and by suite, and in parts that add up to it."""
from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from eb_pytorch.analysis import builds, noise, triage
from eb_pytorch.analysis.change import Change, largest_first
from eb_pytorch.analysis.triage import Failure
from eb_pytorch.records import attachments, model
from eb_pytorch.records.model import CompiledFile, Run, Step, Suite, SuiteFindings

SLOWER, FASTER, ADDED, REMOVED = 'suites that got slower', 'suites that got faster', 'added suites', 'removed suites'
RETRIED, CUT_SHORT = 'retries, hangs and new failures', 'reused or unfinished suites'
OVERLAP, AROUND, BETWEEN = 'how much ran in parallel', 'test step outside its suites', 'between the steps'


class Comparison(NamedTuple):
    """All that differs in time and outcome between two runs."""
    old: Run
    new: Run
    total: Change | None
    steps: list[Change]
    suites: list[Change]
    added: list[Change]
    missing: list[Change]
    newly_failing: list[Change]
    not_compared: list[Change]
    retried: frozenset[str]
    """The suites whose number of retries or hangs differs between the runs."""
    shares: dict[str, float]
    """The named parts of the difference, in seconds of wall time. They add up to the total."""
    overlap: float
    """How many suites ran at once, on average. A suite's seconds, divided by it, are wall time."""
    noise_rule: str
    compile: builds.CompileComparison | None = None
    newly_failing_cases: Sequence[Failure] = ()
    newly_passing_cases: Sequence[Failure] = ()
    no_longer_failing_cases: Sequence[Failure] = ()
    """The other cases that failed only in the old run. They are skipped, or the new run does not show that they ran."""

    def plain_changes(self) -> list[Change]:
        """Return the changes of the suites that had as many retries and hangs in both runs."""
        return [change for change in self.suites if change.name not in self.retried]

    def troubled_changes(self) -> list[Change]:
        """Return the changes of the suites that newly fail, or whose retries or hangs differ between the runs."""
        return [*self.newly_failing, *(change for change in self.suites if change.name in self.retried)]


def is_like(run: Run, other: Run) -> bool:
    """Tell whether two runs have the same easyconfig, hardware and runner, so that their spread is noise."""
    same = ('cpu_model', 'cpus', 'parallel', 'runner', 'gpus')
    is_the_same_task = (run.header.name, run.header.kind) == (other.header.name, other.header.kind)
    return is_the_same_task and all(getattr(run.facts, field) == getattr(other.facts, field) for field in same)


def compare(old: Run, new: Run, earlier: Sequence[Run] = (),
            files: Sequence[Sequence[CompiledFile]] = ((), ())) -> Comparison:
    """Compare two runs. `files` has the compiled files of the old run and of the new.

    `earlier` are runs like the old one, whose spread tells how much of a change is noise.
    """
    suites, newly_failing, not_compared, retried = [], [], [], set()
    for name, before in old.suites.items():
        if (after := new.suites.get(name)) is None:
            continue
        if after.status in model.BAD_ENDS and before.status == model.PASSED:
            newly_failing.append(_suite_change(name, before, after))
        elif not (_is_whole(before) and _is_whole(after)):
            not_compared.append(_suite_change(name, before, after))
        else:
            history = [s.wall_seconds or 0 for run in earlier if (s := run.suites.get(name)) and _is_whole(s)]
            suites.append(_suite_change(name, before, after, noise.threshold(
                before.wall_seconds or 0, history, before.error_seconds + after.error_seconds)))
            if (before.retries, before.hangs) != (after.retries, after.hangs):
                retried.add(name)
    added = [_suite_change(name, None, suite) for name, suite in new.suites.items() if name not in old.suites]
    missing = [_suite_change(name, suite, None) for name, suite in old.suites.items() if name not in new.suites]
    steps = _step_changes(old, new, earlier)
    overlap = (_overlap(old) + _overlap(new)) / 2
    comparison = Comparison(
        old, new, total=_total_change(old, new, earlier), steps=largest_first(steps), suites=largest_first(suites),
        added=largest_first(added), missing=largest_first(missing), newly_failing=largest_first(newly_failing),
        not_compared=largest_first(not_compared), retried=frozenset(retried), shares={}, overlap=overlap,
        noise_rule=noise.describe(len(earlier)), compile=builds.compare(old, new, files))
    return comparison._replace(shares=_parts(comparison))


def with_cases(comparison: Comparison, old: Mapping[str, SuiteFindings],
               new: Mapping[str, SuiteFindings]) -> Comparison:
    """Return the comparison with the cases that newly fail and newly pass, from the findings of both runs."""
    mended, run = triage.changes(new, old), comparison.new
    skipped = attachments.skipped_cases(Path(run.path), {one.suite or '' for one in mended}) if run.path else {}

    def has_passed(suite: str, case: str) -> bool:
        """A record names only failed and skipped cases. Any other has passed, unless the suite has lost some."""
        before, after = (one.suites[suite].counts or {} if suite in one.suites else {} for one in (comparison.old, run))
        word = model.checksum(case)
        may_be_skipped = after.get('skipped') and word in skipped.get(suite, word)
        return after.get('tests', 0) >= before.get('tests', 1) and not may_be_skipped

    by_fate: dict[bool, list[Failure]] = {True: [], False: []}
    for one in mended:
        by_fate[has_passed(one.suite or '', one.finding.case or '')].append(one)
    return comparison._replace(newly_failing_cases=triage.changes(old, new), newly_passing_cases=by_fate[True],
                               no_longer_failing_cases=by_fate[False])


def _is_whole(suite: Suite) -> bool:
    """Tell whether the suite has ended and its time is that of all its tests."""
    return (suite.status not in (model.RUNNING, model.UNFINISHED) and suite.wall_seconds is not None
            and not suite.is_resumed)


def _suite_change(name: str, before: Suite | None, after: Suite | None, threshold: float = float('inf')) -> Change:
    (old, old_cpu), (new, new_cpu) = ((suite.wall_seconds, suite.cpu_seconds) if suite and not suite.reused_from
                                      else (None, None) for suite in (before, after))
    precision = max((suite.precision for suite in (before, after) if suite), key=model.PRECISIONS.index)
    return Change(name, old, new, old_cpu, new_cpu, abs((new or 0) - (old or 0)) > threshold, precision)


def _step_changes(old: Run, new: Run, earlier: Sequence[Run]) -> list[Change]:
    changes = []
    for name in dict.fromkeys(step.name for step in (*old.steps, *new.steps)):
        before, after = ([step for step in run.steps if step.name == name] for run in (old, new))
        change = Change(name, old.step_seconds(name), new.step_seconds(name), _cpu(before), _cpu(after))
        history = [seconds for run in earlier if (seconds := run.step_seconds(name)) is not None]
        error = sum(step.error_seconds for step in before + after)
        both_ended = all(own and own[-1].status in (model.SUCCESS, model.FAILED) for own in (before, after))
        changes.append(change._replace(significant=both_ended and abs(change.delta_seconds) > noise.threshold(
            change.old_seconds or 0, history, error)))
    return changes


def _cpu(steps: Iterable[Step]) -> float | None:
    return model.total(step.cpu_seconds for step in steps)


def _total_change(old: Run, new: Run, earlier: Sequence[Run]) -> Change | None:
    before, after = old.end.wall_seconds, new.end.wall_seconds
    if before is None or after is None:
        return None
    history = [run.end.wall_seconds for run in earlier if run.end.status == old.end.status and run.end.wall_seconds]
    threshold = noise.threshold(before, history, 0.0, whole_run=True)
    return Change('total', before, after, _cpu(old.steps), _cpu(new.steps), abs(after - before) > threshold)


def _overlap(run: Run) -> float:
    span = run.suites_span()
    return max(1.0, sum(part.wall_seconds or 0 for part in run.parts_run()) / span) if span else 1.0


def _parts(comparison: Comparison) -> dict[str, float]:
    """Split the total difference into named shares, largest first. What no step accounts for is BETWEEN."""
    if comparison.total is None:
        return {}
    parts: dict[str, float] = {}
    for step in comparison.steps:
        if step.name == 'test' and comparison.old.suites and comparison.new.suites:
            parts.update(_test_step_parts(comparison, step.delta_seconds))
        elif step.name == 'build' and comparison.compile:
            parts.update(comparison.compile.parts(step.delta_seconds))
        else:
            parts[f'{step.name} step'] = step.delta_seconds
    parts[BETWEEN] = comparison.total.delta_seconds - sum(parts.values())
    return {name: round(seconds, 3) for name, seconds in sorted(parts.items(), key=lambda part: -abs(part[1]))
            if abs(seconds) >= 0.0005}


def _test_step_parts(comparison: Comparison, step_delta: float) -> dict[str, float]:
    """Split the change of the test step into named shares of wall time.

    Suites overlap, so their seconds are scaled to wall time. What that leaves over is a change in the overlap.
    """
    plain = comparison.plain_changes()
    groups = {
        SLOWER: [change for change in plain if change.delta_seconds > 0],
        FASTER: [change for change in plain if change.delta_seconds < 0],
        ADDED: comparison.added, REMOVED: comparison.missing, CUT_SHORT: comparison.not_compared,
        RETRIED: comparison.troubled_changes(),
    }
    parts = {name: sum(change.delta_seconds for change in group) / comparison.overlap for name, group in groups.items()}
    span_delta = (comparison.new.suites_span() or 0) - (comparison.old.suites_span() or 0)
    parts[OVERLAP] = span_delta - sum(parts.values())
    parts[AROUND] = step_delta - span_delta
    return parts


def why_too_slow(comparison: Comparison, allowed_share: float) -> str | None:
    """Return why --fail-if-slower fails, or None. A new run that failed where the old one succeeded never passes."""
    old, new, total = comparison.old, comparison.new, comparison.total
    if old.end.status == model.SUCCESS != new.end.status:
        return f'the new run did not succeed ({new.end.status}), so it does not show that nothing got slower'
    if total is None:
        return 'the total time of one of the runs is not known'
    if total.delta_seconds > allowed_share * (total.old_seconds or 0):
        return f'the new run is more than {allowed_share * 100:g}% slower'
    return None
