"""Write results to stdout or a file, and complaints to stderr. A full disk is an error, and a closed pipe is not."""
from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import TextIO

from eb_pytorch import units
from eb_pytorch.errors import UserError

_discarded: set[TextIO] = set()


def write(text: str, encoding: str | None = None) -> None:
    if sys.stdout is None:
        raise UserError('The standard output is closed. To discard the output, send it to /dev/null.')
    try:
        sys.stdout.reconfigure(encoding=encoding, errors='backslashreplace')  # type: ignore[union-attr]
        sys.stdout.write(text)
        sys.stdout.flush()
    except OSError as error:
        _discard(sys.stdout)
        if not isinstance(error, BrokenPipeError):  # as under `| head`, where the exit status still counts
            raise UserError(f'Cannot write the output: {error.strerror}. Send it elsewhere.') from None


def say(line: str) -> None:
    write(f'{line}\n')


def has_no_reader() -> bool:
    return sys.stdout in _discarded


def save(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding='utf-8', errors='backslashreplace')
    except OSError as error:
        raise UserError(f'Cannot write {path}: {error.strerror}. Give another --output.') from None


def complain(message: str) -> None:
    try:
        if sys.stderr:
            print(f'eb-pytorch: {units.printable(message)}', file=sys.stderr, flush=True)
    except OSError:
        _discard(sys.stderr)


def _discard(stream: TextIO) -> None:
    """Point a broken stream at /dev/null, so that Python does not fail on it again when it exits."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    _discarded.add(stream)
