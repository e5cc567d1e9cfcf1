"""Read a suite's XML reports as the stock verdict does, and write one for cases that an earlier run has finished."""
from __future__ import annotations

import glob
import re
import xml.etree.ElementTree as ET
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from eb_pytorch.records.model import ERROR, FAILED, NEXT_MESSAGE, NOT_COLLECTED, PASSED, SKIPPED
from eb_pytorch.torch_side.eb_pytorch_choice import name_in_reports

# As in the stock verdict, a test that passed on any try has passed.
_BEST_FIRST = (PASSED, FAILED, ERROR, SKIPPED)
_OUTCOME_OF_TAG = {'failure': FAILED, 'error': ERROR, 'skipped': SKIPPED}
# pytest writes these characters as #x1B and the like.
_NOT_IN_XML = re.compile('[^\t\n\r -~\x80-\ud7ff\ue000-\ufffd]')
_LAST_ERROR = re.compile(r'(?ms)\A(?:.*\n)?^([\w.]*(?:Error|Exception)\b.*)')


class Case(NamedTuple):
    outcome: str
    message: str = ''
    """Why it failed or was skipped. If it passed, why an earlier try did not."""
    traceback: str = ''
    after_others: bool = False
    """Whether it has failed in a process in which other cases had run."""
    failed_as_expected: bool = False


def of_suite(reports: Path, suite: str) -> list[Path]:
    return list(reports.glob(f'*/{glob.escape(suite.replace("/", "."))}/*.xml'))


def read(files: Iterable[Path]) -> dict[str, Case]:
    """Return the cases in the reports by name, as `Class.test`. The same test under another backend is another case."""
    cases: dict[str, Case] = {}
    for file in files:
        folder, backend = file.parent.name, file.parent.parent.name
        suffix = '' if backend in ('python-pytest', 'python-unittest') else f' ({backend})'
        have_run: set[str] = set()
        with suppress(ET.ParseError):  # cut by a kill; the verdict will speak of it
            for _, element in ET.iterparse(file):
                if element.tag == 'testcase' and element.get('name') and folder != '-c':
                    # A process that is stopped has no time to shorten its class names.
                    owner = element.get('classname', '').removeprefix(f'test.{folder}.')
                    name, case = f'{owner}.{element.get("name")}{suffix}', _case(element)
                    if case.outcome in (FAILED, ERROR):
                        case = case._replace(after_others=len(have_run) > (name in have_run))
                    if case.outcome != SKIPPED:
                        have_run.add(name)
                    cases[name] = _merged(cases[name], case) if name in cases else case
                    element.clear()
    return cases


def _case(element: ET.Element) -> Case:
    for tag in (*_OUTCOME_OF_TAG, 'rerun'):
        if marks := [mark for mark in element.findall(tag) if mark.get('type') != 'pytest.xfail']:  # one for a subtest
            messages = dict.fromkeys(_with_its_cause(mark.get('message') or mark.text or tag, mark.text or '')
                                     for mark in marks[:1 if tag in ('skipped', 'rerun') else None])
            return Case(_OUTCOME_OF_TAG.get(tag, PASSED), NEXT_MESSAGE.join(messages),
                        '' if tag == 'skipped' else marks[0].text or '')
    return Case(PASSED, failed_as_expected=element.find('skipped') is not None)


def _with_its_cause(message: str, traceback: str) -> str:
    """Some messages only name the sample input or the file, and leave the reason to the traceback."""
    if message == NOT_COLLECTED:
        return f'{message}: {_last_error(traceback) or "".join(traceback.strip().splitlines()[-1:])}'.partition('\n')[0]
    cause = traceback.rpartition('\nThe above exception was the direct cause')[0]
    return f'{_last_error(cause)}\n\n{message}'.strip() if message.startswith('Exception: Caused by') else message


def _last_error(traceback: str) -> str:
    """pytest marks the lines of an error with E, unless it is told to use Python's own form."""
    marked = '\n'.join(re.findall(r'(?m)^E +(.*)', traceback))
    found = _LAST_ERROR.match(marked or traceback)
    return (found[1] if found else marked).strip()


def _merged(one: Case, other: Case) -> Case:
    best, worse = sorted((one, other), key=lambda case: _BEST_FIRST.index(case.outcome))
    return best if best.message or worse.outcome == SKIPPED else worse._replace(outcome=best.outcome)


def count(cases: Mapping[str, Case]) -> dict[str, int] | None:
    counted = Counter(case.outcome for case in cases.values())
    return {'tests': sum(counted.values()), 'passed': counted[PASSED], 'failed': counted[FAILED],
            'errors': counted[ERROR], 'skipped': counted[SKIPPED]} if counted else None


def class_and_test(suite: str, case_id: str) -> tuple[str, str]:
    """Return the class and the test of a case, as the reports have them.

    `case_id` is pytest's, without the file: `Class::test[parameters]`.
    """
    owner, _, test = name_of(suite, case_id).partition('.')
    return owner, test


def name_of(suite: str, case_id: str) -> str:
    name = name_in_reports(case_id, suite.rpartition('/')[2])
    return _NOT_IN_XML.sub(lambda found: f'#x{ord(found[0]):0{2 if found[0] <= chr(0xFF) else 4}X}', name)


def remove_cases(file: Path, suite: str, case_ids: Iterable[str]) -> None:
    """Remove cases from a report. The verdict refuses a report that is cut or has no case left, so that is deleted."""
    unwanted = {class_and_test(suite, case_id) for case_id in case_ids}
    with suppress(ET.ParseError):
        tree = ET.parse(file)
        for parent in tree.iter('testsuite'):
            parent[:] = [child for child in parent
                         if (child.get('classname', '').rpartition('.')[2], child.get('name')) not in unwanted]
        if any(element.get('name') for element in tree.iter('testcase')):
            tree.write(file)
            return
    file.unlink()


def write_kept(reports: Path, suite: str, outcomes: Mapping[str, str]) -> Path:
    """Write a report of kept cases, and return its file.

    `outcomes` says of each case id whether it passed or was skipped.
    """
    skipped = sum(outcome == SKIPPED for outcome in outcomes.values())
    root = ET.Element('testsuite', name='kept by eb-pytorch', tests=str(len(outcomes)), errors='0', failures='0',
                      skipped=str(skipped))
    # The verdict refuses a name that comes twice, and two nested classes can share one.
    for (owner, test), outcome in {class_and_test(suite, case_id): one for case_id, one in outcomes.items()}.items():
        element = ET.SubElement(root, 'testcase', classname=owner, name=test)
        if outcome == SKIPPED:
            ET.SubElement(element, 'skipped')
    folder = suite.replace('/', '.')
    (path := reports / 'python-pytest' / folder / f'{folder}-kept.xml').parent.mkdir(parents=True, exist_ok=True)
    ET.ElementTree(root).write(path)
    return path
