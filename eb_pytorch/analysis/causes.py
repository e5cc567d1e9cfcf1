"""Why two runs differ: the likely causes, each with its evidence, and the answer in a few sentences."""
from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from eb_pytorch import units
from eb_pytorch.analysis import builds, noise
from eb_pytorch.analysis.change import Change
from eb_pytorch.analysis.compare import Comparison
from eb_pytorch.records import model
from eb_pytorch.records.model import Run

# The least other load, and the least stalling, that count as a cause. Less comes and goes on a quiet machine.
OTHER_LOAD_CORES, OTHER_LOAD_SHARE, CROWDED_SHARE, STALLED_SHARE = 0.3, 0.1, 0.6, 0.1
OTHER_GPU_BYTES = 256 * units.MIB
_STALLS = {
    'throttling': ('throttled', 'The CPU quota throttled the job'),
    'io_pressure': ('io_pressure', 'Processes were stalled on I/O'),
    'memory_pressure': ('memory_pressure', 'Processes were stalled on memory'),
}
_SYMPTOMS = ('waiting', 'unknown', 'parallelism')
_EXPLAINED_BY = {'cpu_model': ('work', 'unknown'), 'gpu': ('work', 'waiting', 'unknown')}
_PLAIN_FACTS = (
    ('cpu_model', 'cpu_model', 'The CPU'), ('gpu', 'gpu', 'The GPU'),
    ('filesystem', 'build_filesystem', "The build folder's file system"), ('acl', 'acl', 'The Arm Compute Library'),
    ('dependency', 'pytorch', 'PyTorch'), ('dependency', 'toolchain', 'The toolchain'),
    ('dependency', 'easybuild', 'EasyBuild'), ('driver', 'driver', "The GPU's driver"),
    ('kernel', 'kernel', 'The kernel'), ('system', 'system', 'The operating system'),
)


class Cause(NamedTuple):
    """One likely reason why two runs differ, with its evidence in `text`."""
    kind: str
    text: str
    seconds: float | None = None
    """The wall time that it may account for, or None if its effect cannot be measured."""


def find(comparison: Comparison) -> list[Cause]:
    """Return the likely causes of the difference, with the one that explains most of it first."""
    direction = _direction(comparison)
    measured = [*_work_and_waiting(comparison), *_changed_selection(comparison), *_changed_compile(comparison)]
    conditions = list(_conditions(comparison.old, comparison.new, direction))
    if any(explains for _, explains in conditions):
        # A crowded or smaller machine shows as waiting or as less parallelism, so it replaces those causes. It gets
        # their time, or all the time that no other cause accounts for if that is more.
        symptoms = [c for c in measured if c.kind in _SYMPTOMS and (c.seconds or 0) * direction > 0]
        measured = [cause for cause in measured if cause not in symptoms]
        total = comparison.total.delta_seconds if comparison.total else 0.0
        rest = direction * max(direction * (total - sum(cause.seconds or 0 for cause in measured)),
                               direction * sum(cause.seconds or 0 for cause in symptoms))
        measured[:0] = [cause._replace(seconds=round(rest, 3)) for cause, explains in conditions if explains]
    measured.sort(key=lambda cause: -(direction or 1) * (cause.seconds or 0))
    unmeasured = [*(cause for cause, explains in conditions if not explains), *_changed_cases(comparison),
                  *_changed_facts(comparison)]
    # The same work takes another time on other hardware, so a new CPU or GPU is listed before its likely effects.
    for hardware in [cause for cause in unmeasured if cause.kind in _EXPLAINED_BY][::-1]:
        effects = [c for c in measured if c.kind in _EXPLAINED_BY[hardware.kind] and (c.seconds or 0) * direction > 0]
        if effects:
            unmeasured.remove(hardware)
            seconds = round(sum(cause.seconds or 0 for cause in effects), 3)
            place = sum(direction * (cause.seconds or 0) > direction * seconds + 0.01 for cause in measured)
            measured.insert(place, hardware._replace(seconds=seconds))
    known = [cause for cause in measured if cause.kind != 'unknown']
    return known + unmeasured + [cause for cause in measured if cause.kind == 'unknown']


def answer(comparison: Comparison, causes: Sequence[Cause]) -> list[str]:
    """Return the sentences that open a comparison: how much the time changed, where and why, and what newly fails."""
    old, new, total = comparison.old, comparison.new, comparison.total
    sentences = [_headline(total)]
    sentences += [f'The {which} run {"is still running" if run.end.status == model.RUNNING else "did not succeed"} '
                  f'({run.end.status}), so its time may be that of less work.'
                  for which, run in (('old', old), ('new', new)) if run.end.status != model.SUCCESS]
    if total and total.significant and comparison.shares:
        name, seconds = max(comparison.shares.items(), key=lambda part: part[1] * total.delta_seconds)
        sentences.append(f'The largest part of that is "{name}" ({units.duration(seconds, signed=True)}).')
    direction = _direction(comparison)
    if causes and causes[0].kind != 'unknown' and (causes[0].seconds or 0) * direction > 0:
        sentences.append(f'Most likely cause: {causes[0].text}')
    elif direction:
        changed = ' What changed is listed below.' if causes else ''
        sentences.append(f'The records do not show why.{changed}')
    sentences += [cause.text for cause in causes if cause.kind == 'cases']
    if comparison.newly_failing:
        sentences.append(f'Newly failing: {units.some_of(change.name for change in comparison.newly_failing)}.')
    for how, cases in (('newly fail', comparison.newly_failing_cases), ('newly pass', comparison.newly_passing_cases),
                       ('no longer fail, but were skipped or may not have run', comparison.no_longer_failing_cases)):
        if cases:
            names = (f'{one.suite} {one.finding.case}' for one in cases)
            sentences.append(f'Cases that {how}: {units.some_of(names)}.')
    if comparison.missing:
        sentences.append(f'{units.plural(len(comparison.missing), "suite")} of the old run did not run in the new one. '
                         'That is no speed-up.')
    return sentences


def _headline(total: Change | None) -> str:
    if total is None:
        return 'The total time of one of the runs is not known.'
    delta, old = total.delta_seconds, total.old_seconds
    share = f' ({delta / old:+.0%})' if old else ''
    return (f'The new run took {units.duration(total.new_seconds)} and the old one {units.duration(old)}: '
            f'{units.duration(abs(delta))} {"less" if delta < 0 else "more"}{share}'
            + ('.' if total.significant else ', which is within the noise.'))


def _direction(comparison: Comparison) -> int:
    """Return 1 if the new run is slower, -1 if it is faster, and 0 if nothing stands out."""
    total = comparison.total
    delta = total.delta_seconds if total and total.significant else sum(
        change.delta_seconds for change in (*comparison.suites, *comparison.steps) if change.significant)
    # What slowed some suites is no cause of a run that was shorter.
    return 0 if total and total.delta_seconds * delta < 0 else (delta > 0) - (delta < 0)


def _work_and_waiting(comparison: Comparison) -> Iterator[Cause]:
    """Group the significant changes of suites, steps and files into causes: more or less work, or waiting."""
    in_detail = {'test': bool(comparison.old.suites and comparison.new.suites), 'build': bool(comparison.compile)}
    changes = [(change, change.delta_seconds / comparison.overlap) for change in comparison.plain_changes()]
    changes += [(change._replace(name=f'the {change.name} step'), change.delta_seconds) for change in comparison.steps
                if not in_detail.get(change.name)]
    changes += _of_the_build_step(comparison)
    groups: dict[tuple[str, bool], list[tuple[Change, float]]] = {}
    for change, seconds in sorted(changes, key=lambda pair: -abs(pair[1])):
        if change.significant:
            groups.setdefault((_kind_of(change), seconds > 0), []).append((change, seconds))
    for (kind, slower), group in groups.items():
        names = units.some_of((change.name for change, _ in group), 3)
        wall = units.duration(sum(change.delta_seconds for change, _ in group), signed=True)
        cpu = units.duration(sum((c.new_cpu_seconds or 0) - (c.old_cpu_seconds or 0) for c, _ in group), signed=True)
        text = (f'Wall time changed by {wall} in {names}. There are no CPU times to show why.'
                if kind == 'unknown' else
                f'{"More" if slower else "Less"} {kind} in {names}: wall time {wall}, CPU time {cpu}.')
        yield Cause(kind, text, round(sum(seconds for _, seconds in group), 3))


def _of_the_build_step(comparison: Comparison) -> Iterator[tuple[Change, float]]:
    """Yield the changes within the build step, each with the wall time that it accounts for.

    Files whose own change is within the noise are also judged together, as their sum may be beyond it.
    """
    if not (compared := comparison.compile):
        return
    small = [change for change in compared.compared if not change.significant]
    together = _summed(f'{units.plural(len(small), "file")} together', small)
    for change in (*compared.compared, together):
        yield change, change.delta_seconds / compared.overlap
    step = next(step for step in comparison.steps if step.name == 'build')
    files = _summed('', [*compared.compared, *compared.cached_in_one, *compared.added, *compared.removed])
    outside = _judged(Change(
        f'the {builds.AROUND}',
        (step.old_seconds or 0) - compared.old.busy_seconds, (step.new_seconds or 0) - compared.new.busy_seconds,
        step.old_cpu_seconds and step.old_cpu_seconds - (files.old_cpu_seconds or 0),
        step.new_cpu_seconds and step.new_cpu_seconds - (files.new_cpu_seconds or 0)))
    # Links and code generators run beside the compiles. With a full cache they run alone, which is not waiting.
    cache = compared.parts(0.0)[builds.CACHE]
    uncovered = min(abs(cache), (outside.new_cpu_seconds if cache < 0 else outside.old_cpu_seconds) or 0)
    was_hidden = outside.delta_seconds * cache < 0 and abs(outside.delta_seconds) <= uncovered
    if not (was_hidden and _kind_of(outside) == 'waiting'):
        yield outside, outside.delta_seconds


def _summed(name: str, changes: Sequence[Change]) -> Change:
    return _judged(Change(
        name, model.total(one.old_seconds for one in changes), model.total(one.new_seconds for one in changes),
        model.total(one.old_cpu_seconds for one in changes), model.total(one.new_cpu_seconds for one in changes)))


def _judged(change: Change) -> Change:
    return change._replace(significant=abs(change.delta_seconds) > noise.threshold(change.old_seconds or 0, (), 0.0))


def _changed_compile(comparison: Comparison) -> Iterator[Cause]:
    if not (compared := comparison.compile):
        return
    old, new, shares = compared.old, compared.new, compared.parts(0.0)
    if compared.cached_in_one:
        yield Cause('cache', f'The compile cache had {new.hits} files of the new run, and {old.hits} of the old.',
                    round(shares[builds.CACHE], 3))
    for kind, changes, share, which in (('files_added', compared.added, builds.ADDED, 'new'),
                                        ('files_removed', compared.removed, builds.REMOVED, 'old')):
        if changes:
            yield Cause(kind, f'Only the {which} run compiled {units.some_of((one.name for one in changes), 3)}.',
                        round(shares[share], 3))
    if abs(shares[builds.OVERLAP]) > noise.threshold(min(old.busy_seconds, new.busy_seconds), (), 0.0):
        waits = ''
        if abs(new.waited_seconds - old.waited_seconds) > abs(shares[builds.OVERLAP]):
            waits = (f' Files waited {units.duration(new.waited_seconds)} for memory, '
                     f'against {units.duration(old.waited_seconds)}.')
        yield Cause('parallelism', f'{"Less" if new.at_once < old.at_once else "More"} parallelism in the compile: '
                                   f'{new.at_once:.1f} files at once, against {old.at_once:.1f}.{waits}',
                    round(shares[builds.OVERLAP], 3))


def _kind_of(change: Change) -> str:
    """Return 'work' if CPU time explains at least half of the change, else 'waiting'; 'unknown' with no CPU times."""
    if change.old_cpu_seconds is None or change.new_cpu_seconds is None:
        return 'unknown'
    # On N cores, N seconds of CPU time make one second of wall time.
    cores = max(1.0, min(change.old_cpu_seconds / (change.old_seconds or 1),
                         change.new_cpu_seconds / (change.new_seconds or 1)))
    explained = (change.new_cpu_seconds - change.old_cpu_seconds) / cores / change.delta_seconds
    return 'work' if explained >= 0.5 else 'waiting'


def _changed_selection(comparison: Comparison) -> Iterator[Cause]:
    retried = comparison.troubled_changes()
    reused = [c for c in comparison.not_compared
              if comparison.old.suites[c.name].reused_from or comparison.new.suites[c.name].reused_from]
    for kind, changes, what in (
            ('suites_added', comparison.added, 'ran only in the new run'),
            ('suites_removed', comparison.missing, 'ran only in the old run'),
            ('resumed', reused, 'came from an earlier run, and took no time in one of these'),
            ('retries', [c for c in retried if abs(c.delta_seconds) > noise.SECONDS],
             'failed, hung or had tests retried more often in one run')):
        if changes and (comparison.old.suites and comparison.new.suites):
            seconds = sum(change.delta_seconds for change in changes)
            text = (f'{units.plural(len(changes), "suite")} {what} ({units.duration(seconds, signed=True)} of '
                    f'suite time): {units.some_of((change.name for change in changes), 3)}.')
            yield Cause(kind, text, round(seconds / comparison.overlap, 3))


def _changed_cases(comparison: Comparison) -> Iterator[Cause]:
    """Yield a cause if suites of both runs ran more cases in one of them. A skipped case has not run."""
    run_by_suite = {change.name: [counts['tests'] - counts.get('skipped', 0) for run in (comparison.old, comparison.new)
                                  if 'tests' in (counts := run.suites[change.name].counts or {})]
                    for change in (*comparison.suites, *comparison.newly_failing)}
    changed = sorted(((name, both[0], both[1]) for name, both in run_by_suite.items() if len(set(both)) == 2),
                     key=lambda one: -abs(one[2] - one[1]))
    if changed:
        more = sum(new - old for _, old, new in changed)
        names = units.some_of((f'{name} from {old} to {new}' for name, old, new in changed), 3)
        amount = f'{abs(more)} {"more" if more > 0 else "fewer"}' if more else 'other'
        yield Cause('cases', f'In the same suites, the new run ran {amount} cases: {names}.')


def _conditions(old: Run, new: Run, direction: int) -> Iterator[tuple[Cause, bool]]:
    """Yield each change in what the runs had (CPUs, memory, GPUs, runner, load), and whether it fits `direction`."""
    before, after = old.facts.usable_cpus, new.facts.usable_cpus
    if before and after and before != after:
        yield (Cause('budget', f'{"Fewer" if after < before else "More"} CPUs: the new run could use {after}, '
                               f'the old one {before}.'), (before - after) * direction > 0)
    elif _differ(old.facts.max_jobs, new.facts.max_jobs):
        yield Cause('budget', f'MAX_JOBS changed from {old.facts.max_jobs} to {new.facts.max_jobs}.'), False
    memory = old.facts.memory_bytes or 0, new.facts.memory_bytes or 0
    if min(memory) and max(memory) > 1.05 * min(memory):
        yield Cause('budget', 'The memory budget changed from {} to {}.'.format(*map(units.size, memory))), False
    if _differ(old.facts.gpus, new.facts.gpus):
        yield Cause('gpu', f'The new run had {units.plural(new.facts.gpus or 0, "GPU")}, the old one {old.facts.gpus}. '
                           'That changes which tests run, and how many at once.'), bool(direction)
    if _differ(old.facts.runner, new.facts.runner):
        gain = (old.facts.runner == model.PARALLEL) - (new.facts.runner == model.PARALLEL)
        yield (Cause('runner', f'The test runner changed from {old.facts.runner} to {new.facts.runner}.'),
               gain * direction > 0)
    if direction:
        slow, fast = (new, old) if direction > 0 else (old, new)
        yield from ((cause, True) for cause in _interference(slow, fast, 'new' if direction > 0 else 'old'))


def _differ(before: object, after: object) -> bool:
    return before is not None and after is not None and before != after


def _interference(slow: Run, fast: Run, which: str) -> Iterator[Cause]:
    """Yield what held the slow run back more than the fast one: other load, stalls and OOM kills."""
    others, usual, visible = slow.mean('other_cpus'), fast.mean('other_cpus'), slow.facts.visible_cpus or 1
    if (others is not None and usual is not None and others - usual > max(OTHER_LOAD_CORES, OTHER_LOAD_SHARE * visible)
            and others + (slow.mean('cpus') or 0) > CROWDED_SHARE * visible):
        yield Cause('load', f'Other load on the node: other processes used {others:.1f} of the {visible} CPUs during '
                            f'the {which} run, against {usual:.1f}.')
    held, usual = slow.mean('other_gpu_memory_bytes'), fast.mean('other_gpu_memory_bytes')
    if held is not None and usual is not None and held - usual > OTHER_GPU_BYTES:
        yield Cause('gpu_load', f'Another job on the GPU: other processes held {units.size(held)} of its memory during '
                                f'the {which} run, against {units.size(usual)}.')
    for kind, (field, what) in _STALLS.items():
        share, usual = slow.mean(field), fast.mean(field)
        if share is not None and usual is not None and share - usual > STALLED_SHARE:
            yield Cause(kind, f'{what} for {share:.0%} of the {which} run, against {usual:.0%}.')
    if (kills := slow.oom_kills) > fast.oom_kills:
        yield Cause('memory_pressure', f'The OOM killer struck {units.plural(kills, "time")} during the {which} run.')


def _changed_facts(comparison: Comparison) -> Iterator[Cause]:
    old, new = comparison.old.facts, comparison.new.facts
    for kind, field, label in _PLAIN_FACTS:
        if _differ(before := getattr(old, field), after := getattr(new, field)):
            yield Cause(kind, f'{label} changed from {before} to {after}.')
    for kind, label, before, after in (('option', 'Options', old.options, new.options),
                                       ('option', 'Variables', old.environment, new.environment),
                                       ('dependency', 'Dependencies', old.dependencies, new.dependencies)):
        if before is not None and after is not None and before != after:
            yield Cause(kind, f'{label} changed: {units.some_of(units.changed_entries(before, after), 8)}.')
