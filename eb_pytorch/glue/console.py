"""Speak and fail as EasyBuild does."""
from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from easybuild.tools.build_log import EasyBuildError, print_msg, print_warning

from eb_pytorch import units
from eb_pytorch.errors import UserError
from eb_pytorch.records import model


class OutOfTime(EasyBuildError):
    run_status = model.INTERRUPTED


@contextmanager
def as_easybuild_errors() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise EasyBuildError('%s', str(error)) from None


class Console:
    """Prints as eb does, and logs it too. A terminal that has gone away is no reason to fail."""

    def __init__(self, log: Any = None) -> None:
        self._log = log

    def say(self, text: str) -> None:
        with suppress(OSError, ValueError):
            print_msg(units.printable(text), log=self._log)
            sys.stdout.flush()  # to a Slurm output file it would otherwise come hours late

    def show(self, lines: str) -> None:
        """With no "==" in front, so that they can be pasted."""
        with suppress(OSError, ValueError):
            print_msg(f'\n{lines}', log=self._log, prefix=False)
            sys.stdout.flush()

    def warn(self, text: str) -> None:
        with suppress(OSError, ValueError):
            sys.stdout.flush()
            print_warning(units.printable(text), log=self._log)
