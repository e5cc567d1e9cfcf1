"""A pytest plugin that tells whether a file has `serial` tests. Only collection can tell: many files import them."""
from __future__ import annotations

import faulthandler
import os
import signal
from collections.abc import Iterator
from typing import Any

import pytest


def pytest_addoption(parser: Any) -> None:
    parser.addoption('--eb-pytorch-probe', help='file that gets the number of tests with the serial marker')
    # For the stack of a hung test. SIGURG does no harm to a process that has no handler for it.
    faulthandler.register(signal.SIGURG, file=os.dup(2), all_threads=True)


@pytest.hookimpl(hookwrapper=True)
def pytest_collection_modifyitems(config: Any, items: list[Any]) -> Iterator[None]:
    collected = list(items)  # before -m and the shard take their share
    yield
    with open(config.getoption('eb_pytorch_probe'), 'a') as file:
        print(sum(item.get_closest_marker('serial') is not None for item in collected), file=file)
