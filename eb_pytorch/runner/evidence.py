"""The listener that keeps what went wrong beside the record, where it outlives the build folder."""
from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from itertools import chain, repeat
from pathlib import Path
from urllib.parse import quote

from eb_pytorch import units
from eb_pytorch.records import model
from eb_pytorch.records.model import Finding, SuiteFindings
from eb_pytorch.records.recorder import Recorder
from eb_pytorch.runner.listeners import AttemptEnd, Listener, SuiteEnd
from eb_pytorch.torchtests import findings, junit

LARGEST_LOG, ALL_LOGS = units.MIB, 64 * units.MIB
LONG_MESSAGES, LONG_MESSAGE, SHORT_MESSAGE = 200, 4000, 600
_HOW_TO_REPEAT = re.compile(r'(?s)\s+To execute this test.{,2000}?PYTORCH_PRINT_REPRO_ON_FAILURE=0')


class Evidence(Listener):
    activity, loss = "save a suite's failures", "'eb-pytorch failures' may lack them; eb's log has them"

    def __init__(self, recorder: Recorder, has_every_case: bool) -> None:
        self._recorder, self._has_every_case = recorder, has_every_case
        self._by_attempt: dict[int, list[Finding]] = {}
        self._so_far: dict[str, list[Finding]] = {}
        self._bytes_left = ALL_LOGS

    def attempt_ended(self, end: AttemptEnd) -> None:
        """Save the attempt's findings and log now, in case eb is killed before the suite ends."""
        if end.findings:
            log = self._keep_log(end)
            lengths = chain([LONG_MESSAGE] * LONG_MESSAGES, repeat(SHORT_MESSAGE))
            self._by_attempt[end.number] = found = [
                _shortened(findings.with_last_words(finding, end.logs), length)._replace(log=log)
                for finding, length in zip(end.findings, lengths)]
            self._so_far.setdefault(end.suite, []).extend(found)
            self._recorder.attach(SuiteFindings(end.suite, self._so_far[end.suite], is_whole=False))

    def suite_ended(self, end: SuiteEnd) -> None:
        self._so_far.pop(end.result.suite, None)
        if not end.is_reused:
            self._recorder.attach(SuiteFindings(end.result.suite, list(self._sum_up(end)), self._has_every_case))

    def _sum_up(self, end: SuiteEnd) -> Iterator[Finding]:
        """Yield one finding for each case. A replaced attempt only tells of cases that the last one passed."""
        seen: set[str | None] = set()
        unconfirmed = {junit.name_of(end.result.suite, case) for case in end.result.unconfirmed}
        for part in sorted(end.result.parts, key=lambda one: (bool(one.run_again_because), -one.number)):
            run_again = {junit.name_of(part.suite, case) for case in part.cases_run_again or ()}
            for finding in self._by_attempt.pop(part.number, ()):
                why = part.run_again_because or (finding.case in run_again and part.cases_run_again_because)
                if finding.case not in seen and (finding.case or end.passed or not why):
                    seen.add(finding.case)
                    if why:
                        finding = finding._replace(status=model.FLAKY, note=f'passed when the plugin reran it: {why}')
                    yield finding._replace(note=model.UNCONFIRMED) if finding.case in unconfirmed else finding
        for case in end.result.passed_on_resume:
            if case not in seen:
                yield Finding(case, model.FLAKY, note=model.PASSED_ON_RESUME)

    def _keep_log(self, end: AttemptEnd) -> str | None:
        if self._bytes_left < LARGEST_LOG:
            return None
        content = end.tracebacks.encode(errors='replace')[:LARGEST_LOG // 4]
        content += _head_and_tail(end.logs, LARGEST_LOG - len(content))
        self._bytes_left -= len(content)
        return self._recorder.attach_file(f'{quote(end.suite, safe="")}-{end.number}.log', content)


def _shortened(finding: Finding, most: int) -> Finding:
    """The reason may be at either end: a distributed test's message begins with the stack of its worker."""
    text = finding.message if len(finding.message) <= most else _HOW_TO_REPEAT.sub('', finding.message)
    return finding._replace(message=text if len(text) <= most else text[:most // 2] + model.CUT + text[-most // 2:])


def _head_and_tail(files: Sequence[Path], most: int) -> bytes:
    gap, pieces = b'\n[eb-pytorch has left out the middle]\n', []
    share = most // max(1, len(files)) - len(gap)
    for path in files:
        with path.open('rb') as file:
            if os.fstat(file.fileno()).st_size > share:
                pieces += [file.read(share // 4), gap]
                file.seek(-(share - share // 4), os.SEEK_END)
            pieces.append(file.read(share))
    return b''.join(pieces)
