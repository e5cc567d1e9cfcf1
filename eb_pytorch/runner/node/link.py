"""The supervisor's end of the socket to the shim. When either side dies, the other reads the end of the stream."""
from __future__ import annotations

import json
import os
import select
import socket
from contextlib import suppress
from pathlib import Path
from typing import Any


class Link:
    def __init__(self, private_folder: Path) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        self._unread = b''
        self.connected = self.closed = False
        folder = os.open(private_folder, os.O_PATH)
        try:
            self._socket.bind(f'/proc/self/fd/{folder}/socket')  # the real path may be over the limit of 108 bytes
        finally:
            os.close(folder)
        self._socket.listen(1)

    def receive(self, timeout: float) -> list[dict[str, Any]]:
        if not select.select([] if self.closed else [self._socket], [], [], timeout)[0]:
            return []
        if not self.connected:
            with self._socket as listener:
                self._socket, self.connected = listener.accept()[0], True
            return []
        data = b''
        with suppress(ConnectionError):
            data = self._socket.recv(2**20)
        if not data:
            self.close()
        *lines, self._unread = (self._unread + data).split(b'\n')
        return [json.loads(line) for line in lines]

    def send(self, do: str, **details: Any) -> None:
        with suppress(OSError):  # the shim is dead, and the next receive finds that out
            self._socket.sendall(json.dumps({'do': do, **details}).encode() + b'\n')

    def close(self) -> None:
        self.closed = True
        self._socket.close()
