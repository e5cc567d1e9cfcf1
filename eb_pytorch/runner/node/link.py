"""eb's end of the connection to the shim."""
from __future__ import annotations

import socket
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path

from eb_pytorch.machine import sockets
from eb_pytorch.torch_side import eb_pytorch_protocol as protocol

POLL_SECONDS = 0.1


class Link:
    """The socket to one shim. A second, as from a replayed command, finds nobody and runs the stock way."""

    def __init__(self, private_folder: Path) -> None:
        self.folder = private_folder
        self._listener, address = sockets.listen(socket.SOCK_STREAM)
        (private_folder / protocol.ADDRESS).write_text(address)
        self._channel: protocol.Channel | None = None
        self.is_closed = False

    def receive(self) -> list[protocol.Message]:
        """Return the messages that have come, after a moment's wait at most."""
        if self.is_closed:
            return []
        if not self._channel:
            if wait([self._listener], POLL_SECONDS) and (connection := sockets.accept(self._listener)):
                self._listener.close()
                self._channel = protocol.Channel(connection)
            return []
        messages: list[protocol.Message] = []
        try:
            while self._channel.connection.poll(0 if messages else POLL_SECONDS):
                messages.append(self._channel.receive())
        except (EOFError, OSError):
            self.close()
        return messages

    def send(self, message: protocol.Message) -> None:
        if self._channel:
            with suppress(OSError):  # the shim is dead, and the next receive finds that out
                self._channel.send(message)
        else:
            self.close()

    def close(self) -> None:
        self.is_closed = True
        self._listener.close()
        if self._channel:
            self._channel.connection.close()
