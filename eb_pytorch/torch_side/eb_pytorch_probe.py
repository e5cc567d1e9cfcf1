"""A pytest plugin that counts a file's `serial` tests, and narrows the file to a job's list of cases.

Only collection can tell whether there are `serial` tests: many files import them.
"""
from __future__ import annotations

import faulthandler
import json
import os
import signal
from collections.abc import Iterator
from typing import Any

import pytest


def pytest_addoption(parser: Any) -> None:
    parser.addoption('--eb-pytorch-probe', help='file that gets the number of tests with the serial marker')
    parser.addoption('--eb-pytorch-cases', help='file with a JSON list of the cases to run, each as Class::test')
    # For the stack of a hung test. SIGURG does no harm to a process that has no handler for it.
    faulthandler.register(signal.SIGURG, file=os.dup(2), all_threads=True)


@pytest.hookimpl(hookwrapper=True)
def pytest_collection_modifyitems(config: Any, items: list[Any]) -> Iterator[None]:
    collected = list(items)  # before the list, -m and the shard take their share
    if path := config.getoption('eb_pytorch_cases'):
        with open(path) as file:
            wanted = set(json.load(file))
        items[:] = [item for item in items if item.nodeid.partition('::')[2] in wanted]
    yield
    with open(config.getoption('eb_pytorch_probe'), 'a') as file:
        print(sum(item.get_closest_marker('serial') is not None for item in collected), file=file)
