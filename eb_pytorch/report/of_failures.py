"""What `failures` says. eb prints its opening when the test step fails."""
from __future__ import annotations

import re
import xml.etree.ElementTree as ET
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, Callable, Optional

from eb_pytorch import units
from eb_pytorch.analysis import repeat, triage, verdict
from eb_pytorch.analysis.triage import Failure
from eb_pytorch.records import model
from eb_pytorch.records.model import Run
from eb_pytorch.report.document import Document, Snippet
from eb_pytorch.torchtests import case_lists

LONGEST_LINE, LINES_SHOWN, NAMES_SHOWN, GROUPS_SHOWN = 200, 4, 3, 100
Command = Callable[[Optional[str], Optional[str]], Optional[str]]
_JUNIT_TAGS = {model.FAILED: 'failure', model.FLAKY: 'flakyFailure'}


def data(run: Run, failures: Sequence[Failure]) -> list[dict[str, Any]]:
    command = _commands_of(run)
    return [{'suite': one.suite, **one.finding._asdict(), 'message': one.finding.message or None,
             'history': one.history, 'group': number, 'command': command(one.suite, one.finding.case)}
            for number, group in enumerate(triage.groups(failures)) for one in group]


def skip_list(failures: Sequence[Failure]) -> str:
    """Return the failed cases as a file for EB_PYTORCH_SKIP, each with its message for a reason."""
    return case_lists.text_of({
        case_lists.id_of(suite, finding.case): units.headline(triage.first_line(finding) or finding.status)
        for suite, finding, _ in failures if suite and finding.case and finding.status != model.FLAKY})


def _commands_of(run: Run) -> Command:
    one_case = repeat.for_one_case(run)
    return lambda suite, case: one_case(suite, case) if suite else None


def opening(run: Run, failures: Sequence[Failure]) -> Iterator[str]:
    """Yield the sentences that say why the run failed, and the ways out."""
    yield from verdict.reasons(run, failures)
    for way in verdict.ways_out(run, failures):
        yield way.what
        yield Snippet(way.to_paste)


def document(run: Run, failures: Sequence[Failure]) -> Document:
    groups = triage.groups(failures)
    notes = [f'... and {len(groups) - GROUPS_SHOWN} more causes.'] * (len(groups) > GROUPS_SHOWN)
    if len(groups) > GROUPS_SHOWN or any(len(group) > NAMES_SHOWN for group in groups):
        notes.append('--format json has every case, with its whole message and its command.')
    return Document(f'{run.header.name}, run {run.header.id}: {run.end.status}',
                    list(opening(run, failures)) or ['The run has no test results.'],
                    entries=_entries(run, groups), footnotes=notes)


def entries(run: Run, failures: Sequence[Failure]) -> list[list[str]]:
    return _entries(run, triage.groups(failures))


def _entries(run: Run, groups: Sequence[Sequence[Failure]]) -> list[list[str]]:
    command = _commands_of(run)
    return [list(_entry(group, command)) for group in groups[:GROUPS_SHOWN]]


def _entry(group: Sequence[Failure], command: Command) -> Iterator[str]:
    suite, finding, _ = group[0]
    histories = Counter(one.history for one in group if one.history and one.history != finding.status)
    history = ', '.join(text if count == len(group) else f'{count} {text}' for text, count in histories.most_common())
    cases = f'{len(group)} cases' if len(group) > 1 else finding.case or 'the suite as a whole'
    yield f'{finding.status}: {suite or "in a suite that the log does not name"}, {cases}' + (
        f' ({history})' if history else '')
    if len(group) > 1:
        yield units.some_of((one.finding.case or 'the suite as a whole' for one in group), NAMES_SHOWN)
    lines = (units.headline(line, LONGEST_LINE) for line in triage.telling_lines(finding, LINES_SHOWN))
    yield from filter(None, (*lines, finding.note))
    if finding.log:
        yield f'log: {finding.log}'
    yield from filter(None, (command(suite, one.finding.case) for one in group[:NAMES_SHOWN]))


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
