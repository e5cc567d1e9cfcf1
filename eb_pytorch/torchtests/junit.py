"""Find and count a suite's XML reports."""
from __future__ import annotations

import glob
import xml.etree.ElementTree as ET
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

# As in the stock verdict, a test that passed on any try has passed.
_BEST_FIRST = ('passed', 'failed', 'errors', 'skipped')
_OUTCOME_OF_TAG = {'failure': 'failed', 'error': 'errors', 'skipped': 'skipped'}


def of_suite(reports: Path, suite: str) -> list[Path]:
    return list(reports.glob(f'*/{glob.escape(suite.replace("/", "."))}/*.xml'))


def count(files: Iterable[Path]) -> dict[str, int] | None:
    outcomes: dict[tuple[str | None, ...], str] = {}
    for file in files:
        with suppress(ET.ParseError):  # cut by a kill; the verdict will speak of it
            for _, element in ET.iterparse(file):
                if element.tag == 'testcase' and element.get('name'):
                    case = (file.parent.parent.name, element.get('classname'), element.get('name'))
                    outcome = next((_OUTCOME_OF_TAG[c.tag] for c in element if c.tag in _OUTCOME_OF_TAG), 'passed')
                    outcomes[case] = min(outcome, outcomes.get(case, outcome), key=_BEST_FIRST.index)
                    element.clear()
    counted = Counter(outcomes.values())
    return {'tests': len(outcomes), **{name: counted[name] for name in _BEST_FIRST}} if outcomes else None
