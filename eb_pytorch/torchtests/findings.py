"""Put together what went wrong in one attempt, from its reports, its journal and its output."""
from __future__ import annotations

import mmap
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from eb_pytorch.records import model
from eb_pytorch.records.model import Finding

if TYPE_CHECKING:
    from eb_pytorch.torchtests.junit import Case

LAST_WORDS, LONGEST_CASE_OUTPUT, LONGEST_TRACEBACK = 3, 2**20, 8000
NOT_KNOWN = 'it failed, and no failed test is known'
_EXCEPTION = re.compile(r'(?m)^[\w.]*(?:Error|Exception)\b.*')
_DEATH = re.compile(r'Fatal Python error|Got exit code')
_HEADING = '===== {} =====\n'


def of_cases(cases: Mapping[str, Case], cut_short: Iterable[Finding]) -> Iterator[Finding]:
    """Yield a finding for each case that did not simply pass.

    `cut_short` are the cases that crashed or hung on some try. What the reports say of a case has the last word.
    """
    unreported = {finding.case or '': finding for finding in cut_short}
    for name, case in cases.items():
        earlier = unreported.pop(name, None)
        if case.outcome in (model.FAILED, model.ERROR):
            found = Finding(name, case.outcome, case.message)
            yield found if found.own_case else found._replace(note=model.NO_CASE_RAN)
        elif earlier or (case.outcome == model.PASSED and case.message):
            yield Finding(name, model.FLAKY, earlier.message if earlier else case.message,
                          note=model.ONLY_AFTER_OTHERS if case.after_others else None)
    yield from unreported.values()


def of_the_suite(status: str, end_of_output: str = '', has_run_cases: bool = True) -> Finding:
    """Return the finding for a suite that did not pass, with no case to blame."""
    if status == model.TIMEOUT:
        return Finding(None, model.HUNG, 'it hung outside its tests')
    if status == model.KILLED:
        signals = re.findall(r'(?:Received signal: |Got exit code -\d+ \()(SIG\w+)', end_of_output)
        words = last_words(end_of_output) if _DEATH.search(end_of_output) else ''
        return Finding(None, model.CRASHED, f'{model.DIED}got {signals[-1] if signals else "a signal"}{words}')
    if refusal := re.search(r'error: unrecognized arguments.*', end_of_output):  # the runner's own error follows it
        return Finding(None, model.ERROR, f'pytest: {refusal[0]}', note=model.NO_CASE_RAN)
    if exceptions := _EXCEPTION.findall(end_of_output):
        is_at_import = not has_run_cases and ', in <module>' in end_of_output
        own = [one for one in exceptions if 'stepcurrent' not in one] or exceptions  # the runner looks for that file
        return Finding(None, model.ERROR, own[-1], note=model.NO_CASE_RAN if is_at_import else None)
    return Finding(None, model.ERROR, NOT_KNOWN)


def with_last_words(finding: Finding, logs: Sequence[Path]) -> Finding:
    """If the case has crashed, add what its process printed between the name of the case and its death."""
    if not (finding.case and finding.message.startswith(model.DIED)):
        return finding
    owner, _, test = finding.case.partition(' (')[0].partition('.')
    name = re.compile(f'::(?:{re.escape(owner)}::|(?<=py::)){re.escape(test)} (?:<- \\S+ )?'.encode(errors='replace'))
    for log in logs:
        with suppress(OSError, ValueError), log.open('rb') as file, \
                mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
            for start in [found.end() for found in name.finditer(content)]:
                said, *death = _DEATH.split(content[start:start + LONGEST_CASE_OUTPUT].decode(errors='replace'), 1)
                if death and not re.search(r'(PASSED|FAILED|RERUN) \[', said):
                    return finding._replace(message=finding.message + last_words(said))
    return finding


def last_words(output: str) -> str:
    """Return the last lines before Python's or the runner's report of a death, each after a line break."""
    lines = list(filter(str.strip, _DEATH.split(output)[0].splitlines()))
    return ''.join(f'\n{line.strip()[-400:]}' for line in lines[-LAST_WORDS:])


def tracebacks(cases: Mapping[str, Case]) -> str:
    """Return the text with which the saved log of an attempt begins."""
    found = [f'{_HEADING.format(name)}{case.traceback}\n' for name, case in cases.items() if case.traceback]
    return ''.join([*found, _HEADING.format('the output')] if found else [])


def tracebacks_in(log: str) -> dict[str, str]:
    """Return the traceback of each case in a saved log."""
    with suppress(OSError):
        _, *pieces = re.split(f'(?m)^{_HEADING.format("(.+)")}', Path(log).read_text('utf-8', 'replace'))
        return {name: text[-LONGEST_TRACEBACK:] for name, text in zip(pieces[::2], pieces[1::2])}
    return {}
