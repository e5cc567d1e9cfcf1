"""What the easyblock calls in place of an Install, where it is to behave as stock."""
from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any, Callable


class NoPlugin:
    """It stands in before the first step, without psutil, and where PyTorch is an extension of other software."""

    def _nothing(self, *_: object) -> AbstractContextManager[None]:
        return nullcontext()

    configuring = building = testing = sanity_checking = _nothing

    def run_test_command(self, run: Callable[[], Any]) -> Any:
        return run()

    def raise_what_cannot_be_ignored(self) -> None:
        pass

    def limit_compiles(self) -> None:
        pass

    def before_the_devel_module(self) -> None:
        pass
