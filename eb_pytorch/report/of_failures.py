"""What `failures` says. eb prints its opening when the test step fails."""
from __future__ import annotations

import re
import xml.etree.ElementTree as ET
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

from eb_pytorch import units
from eb_pytorch.analysis import kinds, repeat, triage, verdict
from eb_pytorch.analysis.triage import Failure
from eb_pytorch.records import attachments, model
from eb_pytorch.records.model import Run
from eb_pytorch.report.document import ALARMS, Document, Entry, Snippet
from eb_pytorch.torchtests import case_lists, findings

LONGEST_LINE, LINES_SHOWN, NAMES_SHOWN, GROUPS_SHOWN = 200, 4, 3, 100
RETRIED = 'passed on a retry'
_JUNIT_TAGS = {model.FAILED: 'failure', model.FLAKY: 'flakyFailure'}


def data(run: Run, failures: Sequence[Failure]) -> list[dict[str, Any]]:
    command, answers = repeat.for_one_case(run), attachments.answers(run)
    return [{'suite': one.suite, **one.finding._asdict(), 'message': one.finding.message or None,
             **_diagnosis_data(kinds.of(one.finding)),
             'history': one.history, 'group': number,
             'command': command(one.suite, one.finding) if one.suite else None,
             'against': [{'torch': found.torch, 'answer': found.answer, 'detail': found.detail}
                         for found in answers.get((one.suite, one.finding.case), ())]}
            for number, group in enumerate(triage.groups(failures)) for one in group]


def _diagnosis_data(diagnosis: kinds.Diagnosis) -> dict[str, str | None]:
    return {'kind': diagnosis.kind, 'figures': diagnosis.figures, 'cause': diagnosis.cause, 'remedy': diagnosis.remedy}


def skip_list(failures: Sequence[Failure]) -> str:
    """Return the failed cases as a file for EB_PYTORCH_SKIP, each with its kind, figures and message for a reason."""
    return case_lists.text_of({
        case_lists.id_of(suite, finding.case):
        f'{kinds.of(finding)}: {units.headline(triage.first_line(finding) or finding.status)}'
        for suite, finding, _ in failures if suite and finding.own_case and finding.status != model.FLAKY})


def counts(failures: Sequence[Failure]) -> Iterator[str]:
    """Yield the sentence with the number of failures of each kind, gravest first."""
    found = Counter(map(_section, failures))
    if failures:
        yield 'By kind: ' + ', '.join(f'{found[kind]} {kind}' for kind in (*kinds.GRAVEST_FIRST, RETRIED)
                                      if found[kind]) + '.'


def opening(run: Run, failures: Sequence[Failure]) -> Iterator[str]:
    """Yield the sentences that say why the run failed, and the ways out."""
    yield from counts(failures)
    yield from verdict.reasons(run, failures)
    for way in verdict.ways_out(run, failures):
        yield way.what
        yield Snippet(way.to_paste)


def document(run: Run, failures: Sequence[Failure], with_tracebacks: bool = False) -> Document:
    groups = triage.groups(failures)
    notes = [f'... and {len(groups) - GROUPS_SHOWN} more causes.'] * (len(groups) > GROUPS_SHOWN)
    if len(groups) > GROUPS_SHOWN or any(len(group) > NAMES_SHOWN for group in groups):
        notes.append('--format json has every case, with its whole message and its command.')
    if not attachments.answers(run) and any(_section(one) in (kinds.WRONG, kinds.CRASH, kinds.OTHER, kinds.TOLERANCE)
                                            for one in failures):
        notes.append("To see whether the official wheel fails too, use 'eb-pytorch test --failed --against'.")
    return Document(_title(run), list(opening(run, failures)) or ['The run has no test results.'],
                    entries=_entries(run, groups, True, with_tracebacks), footnotes=notes,
                    has_failed=run.end.status in ALARMS)


def to_share(run: Run, failures: Sequence[Failure]) -> Document:
    """Return the failures for those who work on another machine: with its description, and no logs or commands."""
    facts = run.facts
    machine = {'CPU': facts.cpu_model, 'GPU': facts.gpu or (facts.cpu_model and 'none'),
               'Driver': facts.driver or (facts.cpu_model and not facts.gpu and 'none'), 'Toolchain': facts.toolchain}
    return Document(_title(run), [], entries=_entries(run, triage.groups(failures), False, False), lead=[
        *counts(failures), *verdict.reasons(run, failures),
        *(f'{name}: {value or "not known"}.' for name, value in machine.items())])


def _title(run: Run) -> str:
    return f'{run.header.name}, run {run.header.id}: {run.end.status}'


def _section(failure: Failure) -> str:
    return RETRIED if triage.is_flaky(failure.finding) else kinds.of(failure.finding).kind


def _entries(run: Run, groups: Sequence[Sequence[Failure]], is_for_this_machine: bool,
             with_tracebacks: bool) -> list[Entry]:
    command, answers = repeat.for_one_case(run), attachments.answers(run)
    tracebacks_in = cache(findings.tracebacks_in)
    entries = []
    for group in groups[:GROUPS_SHOWN]:
        first, shown = group[0].finding, group[:NAMES_SHOWN]
        elsewhere = [found for one in group for found in answers.get((one.suite, one.finding.case), ())]
        lines = [*_description(group), *_on_other_torches(elsewhere)]
        if is_for_this_machine:
            lines += filter(None, (kinds.of(first).remedy, first.log and f'log: {first.log}',
                                   *(command(one.suite, one.finding) for one in shown if one.suite)))
        details = [(_name(one), text) for one in shown if with_tracebacks and one.finding.log
                   and (text := tracebacks_in(one.finding.log).get(one.finding.case or '') or one.finding.message)]
        entries.append(Entry(_heading(group), lines, _section(group[0]), details))
    return entries


def _name(failure: Failure) -> str:
    return failure.finding.own_case or 'the suite as a whole'


def _heading(group: Sequence[Failure]) -> str:
    suite, finding, _ = group[0]
    label = model.FLAKY if triage.is_flaky(finding) else kinds.of(finding).kind
    histories = Counter(one.history for one in group if one.history and one.history != label)
    history = ', '.join(text if count == len(group) else f'{count} {text}' for text, count in histories.most_common())
    suites = len({one.suite for one in group})
    what = (f'{len(group)} failures in {suites} suites' if suites > 1 else
            f'{suite or "in a suite that the log does not name"}, '
            + (f'{len(group)} cases' if len(group) > 1 else _name(group[0])))
    return f'{label}: {what}' + (f' ({history})' if history else '')


def _description(group: Sequence[Failure]) -> Iterator[str]:
    """Yield the lines that say which cases have failed, and how. The first of the group is its worst."""
    finding, diagnosis = group[0].finding, kinds.of(group[0].finding)
    if len({one.suite for one in group}) > 1:
        yield units.some_of((f'{one.suite} {one.finding.own_case or "as a whole"}' for one in group), NAMES_SHOWN)
    elif len(group) > 1:
        yield units.some_of(map(_name, group), NAMES_SHOWN)
    if said := diagnosis.figures or diagnosis.cause:
        of_the_worst = f' ({_name(group[0])})' if diagnosis.figures and len(group) > 1 else ''
        yield f'{said[0].upper()}{said[1:]}{of_the_worst}.'
    lines = (units.headline(line, LONGEST_LINE) for line in triage.telling_lines(finding, LINES_SHOWN))
    yield from filter(None, (*lines, finding.note))


def _on_other_torches(answers: Sequence[model.Elsewhere]) -> Iterator[str]:
    for torch in dict.fromkeys(one.torch for one in answers):
        own = [one for one in answers if one.torch == torch]
        counted = Counter(one.answer for one in own).most_common()
        yield f'against {torch}: ' + (str(own[0]) if len(own) == 1 else
                                      ', '.join(f'{answer} ({count})' for answer, count in counted))


def junit(run: Run, failures: Sequence[Failure]) -> str:
    """Return the failures as JUnit XML. A flaky case passes, with the element that Maven's Surefire gives it."""
    root = ET.Element('testsuites', name=_legal(run.header.name))
    suites: dict[str | None, ET.Element] = {}
    for suite, finding, _ in failures:
        if suite not in suites:
            suites[suite] = ET.SubElement(root, 'testsuite', name=_legal(suite or 'unknown'))
        case = ET.SubElement(suites[suite], 'testcase', classname=_legal(suite or 'unknown'),
                             name=_legal(finding.case or suite or ''))
        mark = ET.SubElement(case, _JUNIT_TAGS.get(finding.status, 'error'), type=_legal(finding.status),
                             message=_legal(triage.first_line(finding)))
        mark.text = _legal('\n'.join(filter(None, (finding.message, finding.note, finding.log))))
    for element in (root, *root):
        for attribute, tag in (('tests', 'testcase'), ('failures', 'failure'), ('errors', 'error')):
            element.set(attribute, str(len(element.findall(f'.//{tag}'))))
    ET.indent(root)
    return ET.tostring(root, encoding='unicode') + '\n'


def _legal(text: str) -> str:
    """Escape the control characters other than newlines, because XML has no way to write most of them."""
    return re.sub(r'[^\n]+', lambda line: units.printable(line[0]), text)
