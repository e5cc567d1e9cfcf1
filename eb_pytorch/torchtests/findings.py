"""Put together what went wrong in one attempt, from its reports, its journal and its output."""
from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

from eb_pytorch.records import model
from eb_pytorch.records.model import Finding

if TYPE_CHECKING:
    from eb_pytorch.torchtests.junit import Case

_EXCEPTION = re.compile(r'(?m)^[\w.]*(?:Error|Exception)\b.*')


def of_cases(cases: Mapping[str, Case], cut_short: Iterable[Finding]) -> Iterator[Finding]:
    """Yield a finding for each case that did not simply pass.

    `cut_short` are the cases that crashed or hung on some try. What the reports say of a case has the last word.
    """
    unreported = {finding.case or '': finding for finding in cut_short}
    for name, case in cases.items():
        earlier = unreported.pop(name, None)
        if case.outcome in (model.FAILED, model.ERROR):
            yield Finding(name, case.outcome, case.message)
        elif earlier or (case.outcome == model.PASSED and case.message):
            yield Finding(name, model.FLAKY, earlier.message if earlier else case.message)
    yield from unreported.values()


def of_the_suite(status: str, end_of_output: str = '') -> Finding:
    """Return the finding for a suite that did not pass, with no case to blame."""
    if status == model.TIMEOUT:
        return Finding(None, model.HUNG, 'it hung outside its tests')
    if status == model.KILLED:
        signals = re.findall(r'(?:Received signal: |Got exit code -\d+ \()(SIG\w+)', end_of_output)
        return Finding(None, model.CRASHED, f'its process got {signals[-1] if signals else "a signal"}')
    exceptions = _EXCEPTION.findall(end_of_output)
    return Finding(None, model.ERROR, exceptions[-1] if exceptions else 'it failed, and no failed test is known')


def tracebacks(cases: Mapping[str, Case]) -> str:
    return ''.join(f'===== {name} =====\n{case.traceback}\n' for name, case in cases.items() if case.traceback)
