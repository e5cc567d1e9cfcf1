"""Unix sockets between eb and the programs that it starts. They have no file, so no tmp cleaner can take them."""
from __future__ import annotations

import os
import socket
import struct

# The path of a socket in a file system may have 107 bytes. torch adds 34 to TMPDIR, and multiprocessing 32.
LONGEST_TMPDIRS = 73, 75


def listen(kind: int) -> tuple[socket.socket, str]:
    """Return a listening socket, and its address in Linux's abstract namespace, without the leading NUL."""
    listener, address = socket.socket(socket.AF_UNIX, kind), f'eb-pytorch-{os.urandom(16).hex()}'
    listener.bind(f'\0{address}')
    listener.listen(1024)
    return listener, address


def accept(listener: socket.socket) -> socket.socket | None:
    """Return the next connection, unless it is another user's: such an address has no permissions."""
    connection = listener.accept()[0]
    if _credentials(connection)[1] == os.geteuid():
        return connection
    connection.close()
    return None


def peer_pid(connection: socket.socket) -> int:
    return _credentials(connection)[0]


def _credentials(connection: socket.socket) -> tuple[int, ...]:
    return struct.unpack('i2I', connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
