"""Print, log and fail as EasyBuild does. A terminal that has gone away is no reason to fail."""
from __future__ import annotations

import logging
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NoReturn

from easybuild.tools.build_log import EasyBuildError, print_msg, print_warning

from eb_pytorch import units
from eb_pytorch.errors import Guard, UserError
from eb_pytorch.install.values import Outputs
from eb_pytorch.records.recorder import Recorder, status_after


def outputs(log: Any) -> Outputs:
    """Return the outputs of an install that has this log."""
    guard = Guard(partial(warn, log=log), log.warning)
    return Outputs(Recorder(guard), guard, partial(say, log=log), partial(warn, log=log), partial(show, log=log),
                   log.warning)


@contextmanager
def as_easybuild_errors() -> Iterator[None]:
    """Turn a UserError into the error that eb shows without a traceback."""
    try:
        yield
    except UserError as error:
        converted = EasyBuildError('%s', str(error))
        converted.run_status = status_after(error)
        raise converted from None


def leave_no_trace() -> NoReturn:
    """End eb at once, and remove its temporary folder. At an orderly stop it would make a build folder for its log."""
    if os.path.basename(own := tempfile.gettempdir()).startswith('eb-'):
        shutil.rmtree(own, ignore_errors=True)
    os._exit(0)


def say(text: str, log: Any = None) -> None:
    with _whatever_becomes_of_it():
        print_msg(units.printable(text), log=log)
        sys.stdout.flush()  # to a Slurm output file it would otherwise come hours late


def show(lines: str, log: Any = None) -> None:
    """Print lines with no "==" in front, so that they can be pasted."""
    with _whatever_becomes_of_it():
        print_msg(f'\n{lines}', log=log, prefix=False)
        sys.stdout.flush()


def warn(text: str, log: Any = None) -> None:
    with _whatever_becomes_of_it():
        sys.stdout.flush()
        print_warning(units.printable(text), log=log)


@contextmanager
def _whatever_becomes_of_it() -> Iterator[None]:
    """Write without a complaint if that fails. With eb's log on a full disk, logging would print a traceback."""
    before, logging.raiseExceptions = logging.raiseExceptions, False
    try:
        with suppress(OSError, ValueError):
            yield
    finally:
        logging.raiseExceptions = before
