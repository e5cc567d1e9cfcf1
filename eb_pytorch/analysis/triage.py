"""A run's failures, each judged against the other runs of the store, and grouped by cause."""
from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from eb_pytorch.analysis import kinds
from eb_pytorch.records import attachments, model
from eb_pytorch.records.model import Finding, Run, Statuses, SuiteFindings
from eb_pytorch.records.store import Store
from eb_pytorch.torchtests import findings

NEW, ALWAYS, FLAKY = 'new', 'always fails here', 'flaky'
ONLY_THIS_CPU, ONLY_THIS_GPU = 'fails only on some CPUs', 'fails only on some GPUs'
MOST_OTHER_RUNS = 100
# What PyTorch's generators add to the name of a test: its device, data type and parameters.
_VARIANT = re.compile(
    r'\[.*|_(?:cpu|cuda|meta|xpu|mps|b?float\d+|u?int\d+|complex\d+|bool|True|False|\d+)(?![a-zA-Z0-9]).*')
_TELLS_NOTHING = re.compile(r'(AssertionError(: (Tensor-likes|Scalars|False is not|True is not|# != #).*)?)?$')


class Failure(NamedTuple):
    """A case, or a suite as a whole, that did not simply pass."""
    suite: str | None
    """The name of the suite, or None if a log names only the case."""
    finding: Finding
    history: str | None = None
    """What other runs tell of the case, such as NEW or FLAKY, or None if they tell nothing."""


class OtherRun(NamedTuple):
    """What another run of the same easyconfig tells about the cases that failed in this one."""
    is_earlier: bool
    cpu_model: str | None
    gpu: str | None
    suites: Mapping[str, Statuses]


def failures_of(run: Run, found: Mapping[str, SuiteFindings]) -> list[Failure]:
    """Return the run's failures, sorted by name. Every suite that ended badly has at least one."""
    failures = [Failure(name or None, finding) for name, suite in found.items() for finding in suite.findings]
    explained = {one.suite for one in failures if one.finding.status != model.FLAKY}
    failures += [Failure(name, findings.of_the_suite(suite.status)._replace(log=run.header.imported_from))
                 for name, suite in run.suites.items() if suite.status in model.BAD_ENDS and name not in explained]
    return sorted((_with_its_circumstances(one, run) for one in failures),
                  key=lambda one: (one.suite or '', one.finding.case or ''))


def _with_its_circumstances(failure: Failure, run: Run) -> Failure:
    """Add what the record knows, where the process had no chance to say it."""
    finding, reason = failure.finding, None
    if finding.message.startswith(f'{model.DIED}got SIGKILL') and (suite := run.suites.get(failure.suite or '')):
        ends = [(part.start, part.start + (part.wall_seconds or 0)) for part in suite.parts if part.start is not None]
        if any(sample.oom_kills and start < sample.time < end + sample.seconds
               for sample in run.samples for start, end in ends):
            reason = kinds.OOM_KILL
    elif not finding.case and run.had_a_full_disk and kinds.of(finding).kind == kinds.OTHER:
        reason = kinds.FULL_DISK
    return failure._replace(finding=finding._replace(message=f'{finding.message}\n{reason}')) if reason else failure


def is_flaky(finding: Finding) -> bool:
    """Tell whether a case has passed on a retry, and the order of the cases does not explain that."""
    return finding.status == model.FLAKY and finding.note != model.ONLY_AFTER_OTHERS


def lasting_failures(run: Run) -> list[Failure]:
    """Return the run's failures, without the cases that passed on a retry."""
    return [one for one in failures_of(run, attachments.findings(run)) if one.finding.status != model.FLAKY]


def in_the_store(store: Store, run: Run) -> list[Failure]:
    """Return the run's failures, each with its history, and the flaky cases of the suites that it reused."""
    failures = failures_of(run, attachments.findings(run))
    for source in {suite.reused_from or '' for suite in run.suites.values()} - {''}:
        reused = [name for name, suite in run.suites.items()
                  if suite.reused_from == source and suite.status == model.PASSED]
        earlier = attachments.findings_of_some(store.path(source), reused)
        failures += [Failure(name, finding) for name, suite in earlier.items() for finding in suite.findings]
    suites = {one.suite for one in failures if one.suite}
    return with_history(run, failures, list(_other_runs(store, run, suites)) if suites else [])


def _other_runs(store: Store, run: Run, suites: set[str]) -> Iterator[OtherRun]:
    """Yield the latest other runs of the same easyconfig, oldest first, with their statuses for `suites`."""
    summaries = [one for one in store.summaries()
                 if one.header.name == run.header.name and one.header.id != run.header.id
                 and not one.header.is_a_helper]
    for other in summaries[-MOST_OTHER_RUNS:]:
        yield OtherRun((other.header.started or 0) <= (run.header.started or 0), other.cpu_model, other.gpu,
                       attachments.statuses(store.path(other.header.id), suites))


def with_history(run: Run, failures: Sequence[Failure], others: Sequence[OtherRun]) -> list[Failure]:
    """Return the failures, each with what the other runs tell of its case."""
    are_here = [_is_here(other, run) for other in others]

    @cache  # many cases have the same past
    def judge(status: str, past: tuple[str | None, ...]) -> str | None:
        return _history(run, status, [one for one in zip(others, past, are_here) if one[1]])

    @cache
    def pasts(suite: str | None) -> list[tuple[Mapping[str | None, str], bytes, str | None]]:
        known = (other.suites.get(suite or '', Statuses({}, is_whole=False)) for other in others)
        return [(statuses.by_case, statuses.skipped, statuses.of_other_cases()) for statuses in known]

    def past_of(suite: str | None, case: str | None) -> tuple[str | None, ...]:
        word = model.checksum(case or '')
        return tuple([by_case.get(case) or (None if word in skipped else otherwise)
                      for by_case, skipped, otherwise in pasts(suite)])

    return [Failure(suite, finding, None if finding.note == model.ONLY_AFTER_OTHERS else
                    judge(finding.status, past_of(suite, finding.case)))
            for suite, finding, _ in failures]


def _is_here(other: OtherRun, run: Run) -> bool:
    """Tell whether both runs had the same CPU and GPU. An unknown CPU, as in the log of a failed install, matches."""
    return other.cpu_model is None or run.facts.cpu_model is None or (
        (other.cpu_model, other.gpu) == (run.facts.cpu_model, run.facts.gpu))


def _history(run: Run, status: str, seen: Sequence[tuple[OtherRun, str | None, bool]]) -> str | None:
    """Judge a failed case as new, flaky, always failing or tied to some hardware; None if no other run tells.

    `seen` has each other run that tells of the case, its status there, and whether it ran on this run's hardware.
    """
    here = [(other.is_earlier, its_status) for other, its_status, is_here in seen if is_here]
    statuses = {its_status for _, its_status in here}
    if status == model.FLAKY or model.FLAKY in statuses:
        return FLAKY
    if model.PASSED in statuses:
        passed = [its_status == model.PASSED for is_earlier, its_status in here if is_earlier]
        passed_later = (False, model.PASSED) in here
        return NEW if passed == sorted(passed, reverse=True) and not passed_later else FLAKY
    failing = {(other.cpu_model, other.gpu) for other, its_status, _ in seen if its_status != model.PASSED}
    if passing := {(other.cpu_model, other.gpu) for other, _, _ in seen} - failing:
        return ONLY_THIS_CPU if any(gpu == run.facts.gpu for _, gpu in passing) else ONLY_THIS_GPU
    return ALWAYS if seen else None


def first_line(finding: Finding) -> str:
    """Return the first line of the finding's message or, if that is a stack dump, its innermost frame."""
    lines = finding.message.strip().splitlines()
    if len(lines) > 1 and lines[0].strip().endswith('Error:'):  # NumPy begins with a line break
        return f'{lines[0].strip()} {lines[1]}'
    return next((line.strip() for line in lines if line.startswith('  File ')), lines[0]) if (
        lines and lines[0].endswith('(most recent call first):')) else next(iter(lines), '')


def telling_lines(finding: Finding, most: int) -> list[str]:
    """Return the first lines of the finding's message. Of an assertion, the later ones say how far off it was."""
    if finding.status == model.HUNG:
        return [first_line(finding)]
    lines = finding.message.partition('To execute this test')[0].strip().splitlines()
    return [first := first_line(finding), *(line for line in map(str.strip, lines[1:]) if line not in first)][:most]


def groups(failures: Sequence[Failure]) -> list[list[Failure]]:
    """Group the failures by likely cause, worst first.

    Cases of one suite and kind belong together if they are variants of one test, or fail with the same telling words.
    A cause outside the tests unites those of all suites.
    """
    by_cause: dict[tuple[object, ...], list[Failure]] = {}
    found: list[list[Failure]] = []
    for failure in failures:
        finding, diagnosis = failure.finding, kinds.of(failure.finding)
        sort = diagnosis.kind, is_flaky(finding)
        words = re.sub(r'0x[0-9a-f]+|\d+(?:\.\d+)?(?:e[+-]?\d+)?', '#', first_line(finding))
        test = _VARIANT.sub('', (finding.case or '').partition('.')[2] or finding.case or '')
        causes: list[tuple[object, ...]] = [(failure.suite, sort, test, words.partition(':')[0])]
        if diagnosis.cause:
            causes = [(sort, diagnosis.cause)]
        elif not _TELLS_NOTHING.match(words):
            causes.append((failure.suite, sort, words, finding.message if diagnosis.kind == kinds.CRASH else None))
        group = next((by_cause[cause] for cause in causes if cause in by_cause), None)
        if group is None:
            found.append(group := [])
        group.append(failure)
        for cause in causes:
            by_cause.setdefault(cause, group)
    for group in found:
        group.sort(key=lambda one: -kinds.of(one.finding).times)
    return sorted(found, key=lambda group: (is_flaky(first := group[0].finding),
                                            kinds.GRAVEST_FIRST.index(kinds.of(first).kind), -len(group)))


def changes(old: Mapping[str, SuiteFindings], new: Mapping[str, SuiteFindings]) -> list[Failure]:
    """Return the cases that fail in `new` and did not in `old`, of the suites that ran to their end in `old`."""
    changed = []
    for name, suite in new.items():
        if suite.findings and name in old and old[name].is_whole:
            failed_before = {finding.case for finding in old[name].findings if finding.status != model.FLAKY}
            changed += [Failure(name, finding) for finding in suite.findings if None not in failed_before
                        and finding.case and finding.status != model.FLAKY and finding.case not in failed_before]
    return changed
