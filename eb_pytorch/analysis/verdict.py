"""Why a run's test step ended as it did, in plain words, and the ways from there to an installed module."""
from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from eb_pytorch import units
from eb_pytorch.analysis import kinds
from eb_pytorch.analysis.triage import Failure
from eb_pytorch.records import model
from eb_pytorch.records.model import Run

_NO_REPORT = {model.CRASHED: 'crashed', model.HUNG: 'hung'}


class WayOut(NamedTuple):
    """One way to get past a failed test step: a sentence, and the command or easyconfig line that does it."""
    what: str
    to_paste: str


class Tally(NamedTuple):
    """A run's failures, split into those that count against max_failed_tests and those that cannot be counted."""
    counted: Counter[str | None]
    """The failed tests of each suite, as the stock verdict counts them."""
    uncounted: dict[str, str]
    """The suites that failed with no such test, each with its status."""

    @property
    def total(self) -> int:
        return sum(self.counted.values())


def tally(run: Run, failures: Sequence[Failure]) -> Tally:
    counted = Counter(one.suite for one in failures if one.finding.is_counted)
    for name, suite in run.suites.items():  # a record of an earlier release has the counts and no names
        if name not in counted and (count := sum((suite.counts or {}).get(key, 0) for key in ('failed', 'errors'))):
            counted[name] = count
    # A case with no suite may belong to any suite that failed, so then no suite is called uncounted.
    return Tally(counted, {one.suite: one.finding.status for one in failures if one.suite and one.suite not in counted
                           and one.finding.status != model.FLAKY and None not in counted})


def reasons(run: Run, failures: Sequence[Failure]) -> Iterator[str]:
    """Yield the sentences that say why the run ended as it did."""
    found, allowed = tally(run, failures), run.facts.max_failed_tests
    if run.compile and run.compile.error:
        yield f'The {run.compile.error}'
    if found.total:
        limit = '' if allowed is None else f' and {allowed} {"is" if allowed == 1 else "are"} allowed'
        yield f'{units.plural(found.total, "test")} failed{limit}.'
    for status in dict.fromkeys(found.uncounted.values()):
        names = [name for name, its_status in found.uncounted.items() if its_status == status]
        yield (f'{units.some_of(names)} {_NO_REPORT.get(status, "failed")} and left no report of a failed test. '
               'EasyBuild cannot count such a suite, and by default allows none.')
    if unfinished := _unfinished(run):
        yield (f'{units.plural(len(unfinished), "suite")} did not run to the end ({units.some_of(unfinished)}), so the '
               'test step cannot pass.')
    if run.facts.failures_ignored:
        yield 'The test step failed, and --ignore-test-failure let the install continue.'
    if run.suites and not (found.total or found.uncounted or unfinished):
        yield 'No test failed.'
    if run.end.reason and run.end.status != model.SUCCESS and not _has_failed_by_its_tests(run, found):
        yield f'The run ended with this error: {units.headline(run.end.reason)}'


def ways_out(run: Run, failures: Sequence[Failure]) -> list[WayOut]:
    """Return the ways to an installed module, or none if the run has succeeded or did not get to its tests."""
    found, allowed, command = tally(run, failures), run.facts.max_failed_tests or 0, run.facts.command
    if not (_has_failed_by_its_tests(run, found) or _unfinished(run) or has_failed_after_its_tests(run)):
        return []
    easyconfig = run.facts.easyconfig or f'{run.header.name}.eb'
    command = f'EB_PYTORCH_RESUME=1 {command or f"eb {easyconfig}"}'
    can_resume = run.facts.runner in (model.PARALLEL, model.STOCK_ORDER)
    if has_failed_after_its_tests(run):
        how = ', with the compile from the cache and the test results reused,' if can_resume else ','
        return [WayOut(f'To continue once that is fixed{how} run this in the same environment:', command)]
    lasting = [one for one in failures if one.finding.status != model.FLAKY]
    diagnoses = [kinds.of(one.finding) for one in lasting]
    causes = {one.cause: one for one in diagnoses if one.cause and one.remedy}
    first = ''.join(f'{cause[0].upper()}{cause[1:]}. {one.remedy} ' for cause, one in list(causes.items())[:5])
    ways = [WayOut(f'{first}To try again' + (', with only what failed or was not reached,' if can_resume else '')
                   + (' run this:' if first else ' run this in the same environment:'), command)]
    of_the_node = [one.kind for one in diagnoses if one.is_of_the_node]
    if of_the_node and (len(of_the_node) == len(lasting) or kinds.DISK in of_the_node):  # a full disk fails anything
        return ways
    if run.facts.chosen_cases:  # eb-pytorch test runs a case that is named, whatever the easyconfig and the list say
        return ways
    has_named_suites = run.header.kind == model.TEST and '--suites' in command.split()
    if not has_named_suites and (to_exclude := _fewest_to_exclude(found, allowed)):
        names = ', '.join(map(repr, to_exclude))
        also = [name for name in run.selected or () if name not in to_exclude and name.startswith(tuple(to_exclude))]
        ways.append(WayOut(
            f'To leave out what failed, add this to the end of {easyconfig}, and then run the first command'
            + (f' (it also leaves out {units.some_of(also)}, as PyTorch matches by prefix):' if also else ':'),
            f"excluded_tests = {{'': [{names}]}}" if run.facts.has_excluded_tests is False else
            f"excluded_tests.setdefault('', []).extend([{names}])"))
    if _would_pass_with_skips(lasting, allowed):
        ways.append(WayOut('To skip only the failed cases, write them to a list, and then run the first command:',
                           f'eb-pytorch failures {run.header.id} --format skip >> skip.txt; '
                           'export EB_PYTORCH_SKIP=$PWD/skip.txt'))
    if found.total > allowed and not found.uncounted:
        ways.append(WayOut('To allow that many failed tests, add this to the easyconfig instead:',
                           f'max_failed_tests = {found.total}'))
    if _has_failed_by_its_tests(run, found) and run.header.kind == model.INSTALL:
        ways.append(WayOut('To install despite the failures:', f'{command} --ignore-test-failure'))
    return ways


def has_failed_after_its_tests(run: Run) -> bool:
    has_left_them = bool(run.suites and run.steps) and run.steps[-1].name != 'test'
    return has_left_them and run.end.status in (model.FAILED, model.INTERRUPTED)


def _unfinished(run: Run) -> list[str]:
    return [] if run.end.status == model.RUNNING else run.unfinished_suites()


def _has_failed_by_its_tests(run: Run, found: Tally) -> bool:
    stopped_there = bool(run.steps) and run.steps[-1].name == 'test' and run.end.status != model.SUCCESS
    return stopped_there and bool(found.uncounted or found.total > (run.facts.max_failed_tests or 0))


def _would_pass_with_skips(failures: Sequence[Failure], allowed: int) -> bool:
    """A file that fails outside its cases goes on failing, whichever of them are skipped."""
    rest = [one.finding for one in failures if not (one.suite and one.finding.own_case)]
    return len(rest) < len(failures) and len(rest) <= allowed and all(one.is_counted for one in rest)


def _fewest_to_exclude(found: Tally, allowed: int) -> list[str]:
    """Return the fewest suites to exclude so that the verdict passes, or none if no choice of suites would do."""
    names, left = list(found.uncounted), found.total
    for name, count in found.counted.most_common():
        if name and left > allowed:
            names.append(name)
            left -= count
    return sorted(names) if left <= allowed else []
