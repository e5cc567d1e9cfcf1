"""A pytest plugin that narrows a file to a job's cases, and keeps a journal of them. runner/node/journal.py reads it.

pytest writes its report only at its end, so a crash, a hang or a kill would leave no word of the cases before. And only
collection can tell which cases a file has, and whether some are `serial`: many import them.
"""
from __future__ import annotations

import faulthandler
import os
import re
import signal
from collections.abc import Generator, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING or __package__:
    from eb_pytorch.torch_side import eb_pytorch_choice as choice
    from eb_pytorch.torch_side.eb_pytorch_copy import Copy
    from eb_pytorch.torch_side.eb_pytorch_journal import SharedJournal
    from eb_pytorch.torch_side.eb_pytorch_protocol import Assignment
else:
    import eb_pytorch_choice as choice
    from eb_pytorch_copy import Copy
    from eb_pytorch_journal import SharedJournal
    from eb_pytorch_protocol import Assignment

# How tests skip, and how CUDA and its libraries fail, when there is too little.
LACK_OF_MEMORY = re.compile(r'(?i)(insufficient|not enough|out of|requires|needs).{0,40}\b(memory|RAM)\b|'
                            r'OutOfMemoryError|_ALLOC(ATION)?_FAILED')
LONGEST_MESSAGE = 500


def pytest_addoption(parser: Any) -> None:
    parser.addoption('--eb-pytorch-assignment', help='JSON file with the cases to run, and the journal to keep of them')


def pytest_configure(config: Any) -> None:
    if file := config.getoption('eb_pytorch_assignment'):
        assignment = Assignment.read(file)
        path = assignment.journal
        journal = SharedJournal(path, Copy(assignment.copy, assignment.temporary_folder))
        config.pluginmanager.register(Selection(journal, assignment))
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


def is_serial(item: Any) -> bool:
    return item.get_closest_marker('serial') is not None


class CasesToSpawn(list[str]):
    """The node ids for which PyTorch's --subprocess starts a process each. It leaves out those that eb takes."""

    def __init__(self, node_ids: Sequence[str], journal: SharedJournal) -> None:
        super().__init__(node_ids)
        self._journal = journal

    def __iter__(self) -> Iterator[str]:
        return (node_id for node_id in super().__iter__() if self._journal.claim(case_id(node_id)))


class Selection:
    """Lets pytest run only the cases that are this attempt's."""

    def __init__(self, journal: SharedJournal, assignment: Assignment) -> None:
        self._journal, self._assignment = journal, assignment
        self._before_a_gap: set[str] = set()
        """The node ids that stock would follow with one that we leave out."""

    @pytest.hookimpl(hookwrapper=True)
    def pytest_collection_modifyitems(self, items: list[Any]) -> Generator[None, Any, None]:
        self._journal.note(['collected', any(map(is_serial, items))])
        yield  # to -m, -k and the runner's retry, which leave the list that stock would run
        only, without, serial = set(self._assignment.only), set(self._assignment.without), self._assignment.serial
        is_ours = {item: (case in only if only else case not in without and serial in (None, is_serial(item)))
                   and self._journal.is_ours(case) for item in items for case in [case_id(item.nodeid)]}
        if not self._journal.has_the_list:  # later processes of the attempt have only a part of it
            self._journal.note(*(['case', case_id(item.nodeid), is_ours[item]] for item in items
                                 if is_ours[item] or not only), ['listed'])
        self._before_a_gap = {item.nodeid for item, following in zip(items, items[1:]) if not is_ours[following]}
        items[:] = filter(is_ours.get, items)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_finish(self, session: Any) -> None:
        for plugin in session.config.pluginmanager.get_plugins():
            if type(plugin).__name__ == 'TestCollectorPlugin' and isinstance(getattr(plugin, 'tests', None), list):
                plugin.tests = CasesToSpawn(plugin.tests, self._journal)
                self._journal.note_exits(is_for_one_case=True)
                choice.stay_importable()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: Any) -> bool | None:
        """Begin a case, or tell pytest that it is dealt with."""
        return None if self._journal.claim(case_id(item.nodeid), 'start') else True

    def pytest_runtest_logreport(self, report: Any) -> None:
        """Note the files that the next case would find in stock, before a tearDownClass can remove them."""
        if report.nodeid in self._before_a_gap and (report.when == 'call' or not report.passed):
            self._journal.note_what_is_left()

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_teardown(self, item: Any, nextitem: Any) -> None:
        """Make this case the last if eb has taken the next. Else a failing tearDownClass has no case to blame."""
        if nextitem and not self._journal.claim(case_id(nextitem.nodeid)):
            self._journal.note_what_is_left()
            item.config.pluginmanager.get_plugin('runner').pytest_runtest_teardown(item, None)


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
            lacked_memory = any(map(LACK_OF_MEMORY.search, reasons)) and not is_listed
            first_failure = next((message_of(one) for one in reports if one.failed or one.outcome == 'rerun'), '')
            if lacked_memory or is_listed:  # it may run later, without the files that it would find now
                self._journal.note_what_is_left()
            self._journal.note(['end', case, outcome_of(reports), round(sum(one.duration for one in reports), 3),
                                lacked_memory, first_failure[:LONGEST_MESSAGE], is_listed])

    def pytest_runtest_logreport(self, report: Any) -> None:
        self._reports.append(report)

    def pytest_unconfigure(self, config: Any) -> None:
        if not config.getoption('collectonly'):
            self._journal.note(['finished'])


def outcome_of(reports: Sequence[Any]) -> str:
    """Return the outcome of a case as the verdict will count it. Some reports may be of subtests and earlier tries."""
    if any(report.failed for report in reports) or not reports:
        return 'failed'
    return 'skipped' if any(map(is_skip, reports)) else 'passed'
