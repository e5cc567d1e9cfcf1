"""What the text of a test step says of single cases. An old log has nothing else, and XML never tells of a crash."""
from __future__ import annotations

import re
import signal

from eb_pytorch.records import model
from eb_pytorch.records.model import Finding
from eb_pytorch.torchtests import junit

STOCK_LIST = b' individual tests '
NEEDLES = (b'FAIL', b'ERROR', b'Running only ', b'following tests failed', b'allows up to ', STOCK_LIST)
_ID = r'(?:test/)?([\w/.+-]{1,300})\.py::'
_PYTEST = re.compile(rf'(FAILED|ERROR) (?:\[[\d.]+s\] )?{_ID}([^\s\[]+(?:\[.*?\])?)(?: - (.*))?$')
_UNITTEST = re.compile(r'(FAIL|ERROR)(?: \[[\d.]+s\])?: (test\w*) \((?:[\w.]*?\.)??(\w+)(?:\.\2)?\)')
_RETRIED = re.compile(rf'Running only {_ID}(.+)')
_SUMMED_UP = re.compile(r'following tests failed (consistently|and then succeeded)')
_STOCK = re.compile(r'Found \d+ individual tests (that exited with an error|with failed assertions): (.*)')
# pytest's own after SIGINT, and that of the runner's time-out.
_HUNG_EXIT_CODES = (2, 124)
_SIGNAL_NAMES = {one.value: one.name for one in signal.Signals}


def crash_message(exit_code: int | None) -> str:
    if exit_code is None:
        return 'its process ended in the middle of the test'
    if name := _SIGNAL_NAMES.get(-exit_code):
        return f'its process got {name} (signal {-exit_code})'
    return f'its process exited with status {exit_code} in the middle of the test'


class FailureLines:
    """The failed cases that a log tells of. It is fed the lines that hold one of the needles, in their order."""

    def __init__(self) -> None:
        self.allowed: int | None = None
        """max_failed_tests, if the stock easyblock has told it."""
        self._found: dict[str, dict[str, Finding]] = {}
        self._counted_by_stock: dict[str, str] = {}
        self._exit_code: int | None = None

    def feed(self, line: str, printing_suite: str | None) -> None:
        if found := re.search(r'Got exit code (-?\d{1,3})', line):
            self._exit_code = int(found[1])
        elif found := _PYTEST.match(line):
            self._add(found[2], junit.name_of(found[2], found[3]), found[1], found[4] or '')
        elif (found := _UNITTEST.match(line)) and printing_suite:
            self._add(printing_suite, f'{found[3]}.{found[2]}', found[1], '')
        elif found := _RETRIED.search(line):
            self._blame(found[1], found[2])
        elif found := _SUMMED_UP.search(line):
            for suite, case_id in re.findall(rf"'{_ID}(.+?)'[,\]]", line):
                finding = self._blame(suite, case_id)
                if found[1] != 'consistently':
                    self._found[suite][finding.case or ''] = finding._replace(status=model.FLAKY)
        elif found := _STOCK.search(line):
            status = model.ERROR if 'error' in found[1] else model.FAILED
            self._counted_by_stock.update(dict.fromkeys(re.split(r', (?![^\[]*\])', found[2]), status))
        elif found := re.search(r'EasyBuild allows up to (\d{1,9}) tests', line):
            self.allowed = int(found[1])

    def of_suite(self, suite: str) -> list[Finding]:
        return list(self._found.get(suite, {}).values())

    def as_the_verdict_counted(self, failed_suites: list[str]) -> dict[str, list[Finding]]:
        """Return the findings of a whole log, by suite.

        Stock's own list has the last word. It names no suites, so the cases that only it has come under ''.
        """
        by_last_part: dict[str, list[str]] = {}
        for name in self._counted_by_stock:
            by_last_part.setdefault(name.rpartition('.')[2], []).append(name)
        unplaced = dict(self._counted_by_stock)
        result: dict[str, list[Finding]] = {}
        for suite, findings in self._found.items():
            for name, finding in findings.items():
                counted = [one for one in by_last_part.get(name.rpartition('.')[2], ())
                           if f'.{name}'.endswith(f'.{one}') or one.endswith(f'.{name}')]
                if counted:
                    unplaced.pop(counted[0], None)
                    finding = finding._replace(status=self._counted_by_stock[counted[0]])
                elif suite not in failed_suites or (self._counted_by_stock and finding.is_counted):
                    finding = finding._replace(status=model.FLAKY)
                result.setdefault(suite, []).append(finding)
        for name, status in unplaced.items():
            result.setdefault(failed_suites[0] if len(failed_suites) == 1 else '', []).append(Finding(name, status))
        return result

    def _add(self, suite: str, name: str, word: str, message: str) -> None:
        status = model.ERROR if word == 'ERROR' else model.FAILED
        self._found.setdefault(suite, {})[name] = Finding(name, status, message)

    def _blame(self, suite: str, case_id: str) -> Finding:
        """Return the finding for the case that, as the runner says, was running when the last process ended."""
        name, code = junit.name_of(suite, case_id), self._exit_code
        finding = (Finding(name, model.FAILED) if code in (None, 0, 1) else
                   Finding(name, model.HUNG, 'it was interrupted') if code in _HUNG_EXIT_CODES else
                   Finding(name, model.CRASHED, crash_message(code)))
        return self._found.setdefault(suite, {}).setdefault(name, finding)
