"""A pytest plugin that narrows a file to a job's cases, and keeps a journal of them. runner/node/journal.py reads it.

pytest writes its report only at its end, so a crash, a hang or a kill would leave no word of the cases before. And only
collection can tell which cases a file has, and whether some are `serial`: many import them.
"""
from __future__ import annotations

import faulthandler
import json
import os
import re
import signal
from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING or __package__:
    from eb_pytorch.torch_side import eb_pytorch_choice as choice
else:
    import eb_pytorch_choice as choice

# How tests skip, and how CUDA and its libraries fail, when there is too little.
LACK_OF_MEMORY = re.compile(r'(?i)(insufficient|not enough|out of|requires|needs).{0,40}\b(memory|RAM)\b|'
                            r'OutOfMemoryError|_ALLOC(ATION)?_FAILED')
LONGEST_MESSAGE = 500


def pytest_addoption(parser: Any) -> None:
    parser.addoption('--eb-pytorch-journal', help='file that gets a line as each case starts and ends')
    parser.addoption('--eb-pytorch-cases', help='file with "only" or "without", and then a case on each line, in JSON')


def pytest_configure(config: Any) -> None:
    if path := config.getoption('eb_pytorch_journal'):
        journal = SharedJournal(path)
        config.pluginmanager.register(Selection(journal, config.getoption('eb_pytorch_cases')))
        config.pluginmanager.register(Results(journal))
        # For the stack of a hung test. SIGURG does no harm to a process that has no handler for it.
        faulthandler.register(signal.SIGURG, file=os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT))


def case_id(node_id: str) -> str:
    return node_id.partition('::')[2]


def message_of(report: Any) -> str:
    """Return why a try failed or was skipped. That is not the whole traceback, which may quote any words."""
    return str(getattr(getattr(report.longrepr, 'reprcrash', None), 'message', report.longrepr))


def is_skip(report: Any) -> bool:
    return bool(report.skipped and not hasattr(report, 'wasxfail'))


class SharedJournal:
    """The test processes' end of the journal. eb appends to it too, to take cases for another process.

    A case belongs to whoever names it first. Both sides append and then read, so they agree without a lock or a wait.
    """

    def __init__(self, path: str) -> None:
        self._path, self._bytes_read = path, 0
        self._is_ours: dict[str, bool] = {}
        self.has_the_list = False
        self._catch_up()

    def note(self, *lines: Sequence[object]) -> None:
        """Append lines in one write. The file is opened each time, because a test may close any descriptor."""
        with suppress(OSError), open(self._path, 'ab', buffering=0) as file:
            file.write(''.join(json.dumps(line) + '\n' for line in lines).encode())

    def claim(self, kind: str, case: str) -> bool:
        """Name the case in a line of this kind, and return whether it is ours to run."""
        if self.is_ours(case):
            self.note([kind, case])
            self._catch_up()
        return self.is_ours(case)

    def is_ours(self, case: str) -> bool:
        return self._is_ours.get(case, True)

    def _catch_up(self) -> None:
        with suppress(OSError), open(self._path, 'rb') as file:
            file.seek(self._bytes_read)
            for line in file:
                if not line.endswith(b'\n'):
                    return
                self._bytes_read += len(line)
                self.has_the_list |= line.startswith(b'["listed"')
                if line.startswith((b'["take"', b'["start"', b'["spawn"')):
                    with suppress(ValueError):
                        kind, case = json.loads(line)
                        self._is_ours.setdefault(case, kind != 'take')


class CasesToSpawn(list[str]):
    """The node ids for which PyTorch's --subprocess starts a process each. It leaves out those that eb takes."""

    def __init__(self, node_ids: Sequence[str], journal: SharedJournal) -> None:
        super().__init__(node_ids)
        self._journal = journal

    def __iter__(self) -> Iterator[str]:
        return (node_id for node_id in super().__iter__() if self._journal.claim('spawn', case_id(node_id)))


class Selection:
    """Lets pytest run only the cases that are this attempt's."""

    def __init__(self, journal: SharedJournal, cases: str | None) -> None:
        self._journal, self._cases = journal, cases

    @pytest.hookimpl(hookwrapper=True)
    def pytest_collection_modifyitems(self, items: list[Any]) -> Generator[None, Any, None]:
        if self._cases:
            with open(self._cases) as file:
                rule, *named = map(json.loads, file)
            cases = set(named)
            items[:] = [item for item in items if (case_id(item.nodeid) in cases) == (rule == 'only')]
        # Before -m and the shard take their share.
        self._journal.note(['collected', sum(item.get_closest_marker('serial') is not None for item in items)])
        yield

    @pytest.hookimpl(trylast=True)
    def pytest_collection_finish(self, session: Any) -> None:
        if not self._journal.has_the_list:  # later processes of the attempt have only a part of it
            self._journal.note(*(['case', case_id(item.nodeid)] for item in session.items), ['listed'])
        for plugin in session.config.pluginmanager.get_plugins():
            if type(plugin).__name__ == 'TestCollectorPlugin' and isinstance(getattr(plugin, 'tests', None), list):
                plugin.tests = CasesToSpawn(plugin.tests, self._journal)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: Any) -> bool | None:
        """Begin a case, or tell pytest that it is dealt with."""
        return None if self._journal.claim('start', case_id(item.nodeid)) else True


class Results:
    """Notes how each case ends."""

    def __init__(self, journal: SharedJournal) -> None:
        self._journal = journal
        self._reports: list[Any] = []

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_protocol(self, item: Any) -> Generator[None, Any, None]:
        reports = self._reports
        reports.clear()
        if not (yield).excinfo and self._journal.is_ours(case := case_id(item.nodeid)):
            reasons = [message_of(one) for one in reports if one.failed or is_skip(one)]
            is_listed = any(choice.REASON in reason for reason in reasons)
            first_failure = next((message_of(one) for one in reports if one.failed or one.outcome == 'rerun'), '')
            self._journal.note(['end', case, outcome_of(reports), round(sum(one.duration for one in reports), 3),
                                any(map(LACK_OF_MEMORY.search, reasons)) and not is_listed,
                                first_failure[:LONGEST_MESSAGE], is_listed])

    def pytest_runtest_logreport(self, report: Any) -> None:
        self._reports.append(report)


def outcome_of(reports: Sequence[Any]) -> str:
    """Return the outcome of a case as the verdict will count it. Some reports may be of subtests and earlier tries."""
    if any(report.failed for report in reports) or not reports:
        return 'failed'
    return 'skipped' if any(map(is_skip, reports)) else 'passed'
