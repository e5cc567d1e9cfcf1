"""A pytest plugin that skips the cases on a list, or runs only those on another. It works under any runner.

A case's id is SUITE::Class.test. In a pattern, * stands for any text, and the suite may be left out.
"""
from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Iterable
from functools import cache
from typing import Any, NamedTuple

# It names a JSON file with the fields of Choice.
VARIABLE = 'EBPYTORCH_CHOICE'
REASON = 'on the skip list of eb-pytorch: '


class Choice(NamedTuple):
    skips: dict[str, str]
    """The reason for each pattern."""
    only: list[str]
    shows_output: bool = False
    in_order: bool = False
    """Whether the cases before the chosen ones run too."""


class Patterns:
    """Finds the patterns that match a case. A list may have thousands, and most are plain ids."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self._plain = set(patterns)
        self._wild = {pattern: re.compile('.*'.join(map(re.escape, pattern.split('*'))), re.DOTALL)
                      for pattern in self._plain if '*' in pattern}
        self._plain -= self._wild.keys()

    def matching(self, suite: str, case: str) -> list[str]:
        names = (f'{suite}::{case}', case)
        return [*(name for name in names if name in self._plain),
                *(pattern for pattern, wild in self._wild.items() if any(map(wild.fullmatch, names)))]


def name_in_reports(case_id: str, module: str) -> str:
    """Return `Class.test` for pytest's id of a case, which is `Class::test[parameters]` without the file."""
    path, bracket, parameters = case_id.partition('[')
    *owners, test = module, *path.split('::')
    return f'{owners[-1]}.{test}{bracket}{parameters}'


def variables_that_load_it(folder: str) -> dict[str, str]:
    """Return the variables that make every pytest below this process load the copy of this file in `folder`."""
    return {'PYTEST_PLUGINS': ','.join(filter(None, [os.environ.get('PYTEST_PLUGINS'), 'eb_pytorch_choice'])),
            'PYTHONPATH': os.pathsep.join(filter(None, [os.environ.get('PYTHONPATH'), folder]))}


def stay_importable() -> None:
    """Let the processes of --subprocess find our plugins, though their suite may have set its own PYTHONPATH."""
    os.environ['PYTHONPATH'] = variables_that_load_it(os.path.dirname(os.path.abspath(__file__)))['PYTHONPATH']


def pytest_collection_finish(session: Any) -> None:
    if session.config.getoption('collectonly'):
        stay_importable()
    elif plugins := os.environ.pop('PYTEST_PLUGINS', None):  # a pytest that a test starts is not ours to choose for
        others = ','.join(name for name in plugins.split(',') if name != __name__)
        os.environ.update({'PYTEST_PLUGINS': others} if others else {})


@cache
def _choice() -> Choice:
    with open(os.environ[VARIABLE]) as file:
        return Choice(**json.load(file))


def pytest_load_initial_conftests(args: list[str]) -> None:
    if VARIABLE in os.environ and _choice().shows_output:
        args.append('-rfEXP')  # what a case prints is shown even if it passes


def pytest_collection_modifyitems(items: list[Any]) -> None:
    if VARIABLE not in os.environ:
        return
    suite = os.path.normpath(sys.argv[0]).removesuffix('.py')  # the runner starts each file in the test folder
    skips, only, staying = Patterns(_choice().skips), Patterns(_choice().only), []
    for item in items:
        case = name_in_reports(item.nodeid.partition('::')[2], os.path.basename(suite))
        for pattern in skips.matching(suite, case)[:1]:
            item.add_marker(sys.modules['pytest'].mark.skip(reason=REASON + _choice().skips[pattern]))
        if not _choice().only or only.matching(suite, case):
            staying.append(item)
    items[:] = items[:items.index(staying[-1]) + 1] if staying and _choice().in_order else staying
