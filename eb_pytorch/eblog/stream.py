"""Read a log, compressed or not, as chunks of whole lines in UTF-8, in bounded memory."""
from __future__ import annotations

import io
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import xopen
from webencodings import iter_decode

from eb_pytorch import units
from eb_pytorch.errors import Say, UserError

LARGEST_LOG = 4 * units.GIB
CHUNK = 2**19
_TOO_LARGE = (f'holds more than {units.size(LARGEST_LOG)} of text, far more than any log of PyTorch. '
              'Cut out the build that you want')


def chunks(path: Path, warn: Say) -> Iterator[bytes]:
    """Yield the log in chunks of whole lines. They are bytes, because searching bytes makes a large log quick."""
    texts, _ = iter_decode(_blocks(path, warn), 'utf-8')
    rest = ''
    for text in map(io.IncrementalNewlineDecoder(None, translate=True).decode, texts):
        whole, newline, rest = (rest + text).rpartition('\n')
        if newline:
            yield (whole + newline).encode()
        if len(rest) > 4 * CHUNK:  # split a very long line, to bound the memory
            yield f'{rest}\n'.encode()
            rest = ''
    yield f'{rest}\n'.encode()


def _unpacked(file: BinaryIO) -> BinaryIO:
    """Open the file without xopen's faster readers, which drop the last part of a gzip file that is cut off."""
    faster = {name: getattr(xopen, name) for name in ('igzip', 'gzip_ng')}
    vars(xopen).update(dict.fromkeys(faster))
    try:
        return xopen.xopen(file, 'rb', threads=0)
    finally:
        vars(xopen).update(faster)


def _blocks(path: Path, warn: Say) -> Iterator[bytes]:
    if path.stat().st_size > LARGEST_LOG:
        raise UserError(_TOO_LARGE)
    total = 0
    # Opened with no name, so that xopen goes by the content: a browser may unpack a .gz and keep its name.
    with open(os.open(path, os.O_RDONLY), 'rb') as file, _unpacked(file) as unpacked:
        try:
            while total <= LARGEST_LOG and (block := unpacked.read1(CHUNK)):  # type: ignore[attr-defined]
                total += len(block)
                yield block
        except Exception as error:  # each format has errors of its own
            warn(f'is cut off or damaged ({error}). What comes before that is read.')
    if total > LARGEST_LOG:
        raise UserError(_TOO_LARGE)
