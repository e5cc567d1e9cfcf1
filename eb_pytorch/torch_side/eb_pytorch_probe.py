"""A pytest plugin that narrows a file to a job's cases, and keeps a journal of them. runner/node/journal.py reads it.

pytest writes its report only at its end, so a crash, a hang or a kill would leave no word of the cases before. And only
collection can tell whether a file has `serial` tests: many import them.
"""
from __future__ import annotations

import faulthandler
import json
import os
import re
import signal
from collections.abc import Generator
from contextlib import suppress
from typing import Any

import pytest

# How tests skip, and how CUDA and its libraries fail, when there is too little.
LACK_OF_MEMORY = re.compile(r'(?i)(insufficient|not enough|out of|requires|needs).{0,40}\b(memory|RAM)\b|'
                            r'OutOfMemoryError|_ALLOC(ATION)?_FAILED')

def pytest_addoption(parser: Any) -> None:
    parser.addoption('--eb-pytorch-journal', help='file that gets a line as each case starts and ends')
    parser.addoption('--eb-pytorch-cases', help='JSON file with the cases to run ("only") and to leave out ("without")')


def pytest_configure(config: Any) -> None:
    if path := config.getoption('eb_pytorch_journal'):
        config.pluginmanager.register(Probe(path, config.getoption('eb_pytorch_cases')))
        # For the stack of a hung test. SIGURG does no harm to a process that has no handler for it.
        faulthandler.register(signal.SIGURG, file=os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT))


def case_id(item: Any) -> str:
    return str(item.nodeid).partition('::')[2]


def lacked_memory(report: Any) -> bool:
    """Return whether a case failed or was skipped for lack of memory.

    This does not go by the whole traceback, which may quote such words from the source.
    """
    if report.skipped and not hasattr(report, 'wasxfail'):
        return bool(LACK_OF_MEMORY.search(str(report.longrepr)))
    said = getattr(getattr(report.longrepr, 'reprcrash', None), 'message', report.longrepr)
    return bool(report.failed and LACK_OF_MEMORY.search(str(said)))


class Probe:
    def __init__(self, journal: str, cases: str | None) -> None:
        self._journal, self._cases = journal, cases
        self._reports: list[Any] = []

    @pytest.hookimpl(hookwrapper=True)
    def pytest_collection_modifyitems(self, items: list[Any]) -> Generator[None, Any, None]:
        if self._cases:
            with open(self._cases) as file:
                chosen = json.load(file)
            wanted = set(map(case_id, items) if chosen['only'] is None else chosen['only']) - set(chosen['without'])
            items[:] = [item for item in items if case_id(item) in wanted]
        # Before -m and the shard take their share.
        self._note('collected', sum(item.get_closest_marker('serial') is not None for item in items))
        yield

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_protocol(self, item: Any) -> Generator[None, Any, None]:
        self._reports = []
        self._note('start', case_id(item))
        if not (yield).excinfo:
            self._note('end', case_id(item), self._outcome(), round(sum(one.duration for one in self._reports), 3),
                       any(map(lacked_memory, self._reports)))

    def pytest_runtest_logreport(self, report: Any) -> None:
        self._reports.append(report)

    def _outcome(self) -> str:
        """Return the outcome of the case as the verdict will count it.

        Of its reports, some may be of subtests and of earlier tries.
        """
        if any(report.failed for report in self._reports) or not self._reports:
            return 'failed'
        is_skipped = any(report.skipped and not hasattr(report, 'wasxfail') for report in self._reports)
        return 'skipped' if is_skipped else 'passed'

    def _note(self, *fields: object) -> None:
        """Add a line to the journal. The file is opened each time, because a test may close any descriptor."""
        with suppress(OSError), open(self._journal, 'a') as file:
            file.write(json.dumps(fields) + '\n')
