"""Read a log, compressed or not, as chunks of whole lines, in bounded memory."""
from __future__ import annotations

import bz2
import codecs
import gzip
import io
import lzma
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Callable

from eb_pytorch import units
from eb_pytorch.errors import Say, UserError

LARGEST_LOG = 4 * units.GIB
CHUNK = 2**19
# By then a compressed file has shown its ratio, and one that would unpack past the limit is refused.
_RATIO_KNOWN_AFTER = 128 * units.MIB
_UNPACKERS: dict[bytes, Callable[[Any], Any]] = {b'\x1f\x8b': gzip.open, b'BZh': bz2.open, b'\xfd7zXZ\x00': lzma.open}
_TOO_LARGE = (f'holds more than {units.size(LARGEST_LOG)} of text, far more than any log of PyTorch. '
              'Cut out the build that you want')


class _Metered:
    """Hands a file to an unpacker in small pieces, so that how far it has got is known even for a tiny file."""

    def __init__(self, file: io.BufferedReader, size: int) -> None:
        self._file, self._piece, self.taken = file, max(16, size // 256) if size else CHUNK, 0

    def read(self, count: int) -> bytes:
        data = self._file.read(min(count, self._piece))
        self.taken += len(data)
        return data


def chunks(path: Path, warn: Say) -> Iterator[bytes]:
    rest = b''
    for block in _as_utf8(_blocks(path, warn)):
        if b'\n' not in block:
            block = block.replace(b'\r', b'\n')
        cut = block.rfind(b'\n') + 1
        if cut:
            yield rest + block[:cut] if rest else block[:cut]
            rest = block[cut:]
        elif len(rest := rest + block) > 4 * CHUNK:  # a line without end is taken for several
            yield rest + b'\n'
            rest = b''
    yield rest + b'\n'


def _blocks(path: Path, warn: Say) -> Iterator[bytes]:
    with open(path, 'rb') as file:
        size = os.fstat(file.fileno()).st_size
        if size > LARGEST_LOG:
            raise UserError(_TOO_LARGE)
        unpack = next((opener for magic, opener in _UNPACKERS.items() if file.peek(6).startswith(magic)), None)
        metered = _Metered(file, size)
        source = unpack(metered) if unpack else file
        total, ended = 0, False
        while not ended:
            pieces, wanted = [], CHUNK
            try:
                while wanted > 0 and (piece := source.read1(CHUNK)):
                    pieces.append(piece)
                    wanted -= len(piece)
                ended = wanted > 0
            except (EOFError, zlib.error, lzma.LZMAError, OSError) as error:
                if not unpack:
                    raise
                warn(f'is cut off or damaged ({error}). What comes before that is read.')
                ended = True
            total += CHUNK - wanted
            projected = total * size / metered.taken if unpack and total > _RATIO_KNOWN_AFTER else 0
            if max(total, projected) > LARGEST_LOG:
                raise UserError(_TOO_LARGE)
            yield b''.join(pieces)


def _as_utf8(blocks: Iterator[bytes]) -> Iterator[bytes]:
    first = next(blocks)
    if first.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # as PowerShell saves it
        decoder = codecs.getincrementaldecoder('utf-16')('replace')
        yield decoder.decode(first).encode()
        yield from (decoder.decode(block).encode() for block in blocks)
    elif first.count(0, 0, 4096) > 8 and not any(word in first for word in (b'== ', b'Running ')):
        raise UserError('is no log: it holds binary data. Give a log as text, or packed with gzip, bzip2 or xz')
    else:
        yield first
        yield from blocks
