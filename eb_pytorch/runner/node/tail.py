"""Follow a growing file in whole lines, in bounded memory."""
from __future__ import annotations

import os
from collections.abc import Iterator

CHUNK = 2**18


class Tail:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._file = open(path, 'rb', buffering=0)  # noqa: SIM115 (open for as long as the file grows)
        self._unfinished = b''
        self.bytes_read = 0

    def chunks(self) -> Iterator[bytes]:
        while not self._file.closed and (data := self._file.read(CHUNK)):
            self.bytes_read += len(data)
            whole, newline, rest = (self._unfinished + data).rpartition(b'\n')
            self._unfinished = rest[-8192:]  # of a very long line, only what may be glued to its end matters
            if newline:
                yield whole + newline

    def close(self) -> None:
        self._file.close()
