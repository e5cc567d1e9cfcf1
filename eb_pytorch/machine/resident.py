"""The private memory of a process tree, cheaply enough to read it twenty times a second. proctree tells more."""
from __future__ import annotations

import os
import signal
from collections.abc import Iterator
from contextlib import suppress

from eb_pytorch.machine import proctree

PAGE_BYTES = os.sysconf('SC_PAGE_SIZE')


class Tree:
    def __init__(self, root_pid: int) -> None:
        self._children = proctree.children_by_parent(root_pid)
        self._bytes = {pid: _private_bytes(pid) for pid in self._below(root_pid)}

    def bytes_below(self, pid: int) -> int:
        return sum(self._bytes.get(one, 0) for one in self._below(pid))

    def kill_below(self, pid: int) -> None:
        """Kill all processes below one, parents first, so that none starts another child."""
        for one in self._below(pid):
            with suppress(OSError):
                os.kill(one, signal.SIGKILL)

    def _below(self, pid: int) -> Iterator[int]:
        for child in self._children.get(pid, ()):
            yield child
            yield from self._below(child)


def _private_bytes(pid: int) -> int:
    try:
        with open(f'/proc/{pid}/statm', 'rb', buffering=0) as file:
            resident, shared = map(int, file.read(200).split()[1:3])
    except (OSError, ValueError):
        return 0
    return (resident - shared) * PAGE_BYTES
