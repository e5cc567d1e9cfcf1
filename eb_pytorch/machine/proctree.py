"""CPU time and memory of process trees."""
from __future__ import annotations

import os
import signal
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

import psutil

from eb_pytorch import paths

COMPILERS = frozenset({'cc1', 'cc1plus', 'cicc', 'ptxas', 'clang', 'clang++', 'lto1'})
GRACE_SECONDS = 2
_KERNEL_LISTS_CHILDREN = os.path.exists(f'/proc/{os.getpid()}/task/{os.getpid()}/children')


class Process(NamedTuple):
    handle: psutil.Process
    name: str
    command: list[str]
    cpu_seconds: float
    """The CPU time of the process, and of the children that it has waited for."""
    private_bytes: int
    shared_bytes: int
    children: list[Process]

    def walk(self) -> Iterator[Process]:
        waiting = [self]
        while waiting:
            process = waiting.pop()
            yield process
            waiting.extend(process.children)


def snapshot(root_pid: int) -> Process | None:
    """Return the tree under a process as it is now, or None if that process is gone."""
    seen: dict[int, Process] = {}
    # Parents are read first: a child that ends meanwhile is missed once, and never counted twice.
    for pid in children_by_parent(root_pid):
        with suppress(psutil.Error, OSError), (handle := psutil.Process(pid)).oneshot():
            parent = seen.get(handle.ppid()) or seen.get(root_pid)
            seen[handle.pid] = process = _read(handle, parent)
            if parent:
                parent.children.append(process)
    return seen.get(root_pid)


def children_by_parent(root_pid: int) -> dict[int, list[int]]:
    """Return the children of a process and of all below it, by their parent's pid. Parents come first."""
    # psutil reads every process of the node, and a large node has thousands.
    of_the_node = {} if _KERNEL_LISTS_CHILDREN else {p.pid: p.info['ppid'] for p in psutil.process_iter(['ppid'])}
    found: dict[int, list[int]] = {}
    waiting = [root_pid]
    for parent in waiting:
        children = _listed_children(parent) + [pid for pid, its_parent in of_the_node.items() if its_parent == parent]
        found[parent] = [pid for pid in children if pid not in found]
        waiting.extend(found[parent])
    return found


def _listed_children(pid: int) -> list[int]:
    children: list[int] = []
    with suppress(OSError):
        for thread in os.listdir(f'/proc/{pid}/task'):
            with suppress(OSError), open(f'/proc/{pid}/task/{thread}/children', 'rb', buffering=0) as file:
                children.extend(map(int, file.read().split()))
    return children


@lru_cache(maxsize=4096)
def _inherited_bytes(fork: psutil.Process, period: int) -> int:
    """Return the memory that a fork still shares with its parent. Counting is slow, so it is done once a period."""
    with suppress(psutil.AccessDenied):
        memory = fork.memory_full_info()
        return max(0, memory.rss - memory.shared - memory.uss)
    return 0


def _read(handle: psutil.Process, parent: Process | None) -> Process:
    command, memory = handle.cmdline(), handle.memory_info()
    private = memory.rss - memory.shared
    if parent and command and command == parent.command:
        only_waits = any(word.endswith(paths.SHIM) for word in command)
        private = 0 if only_waits else max(0, private - _inherited_bytes(handle, int(time.monotonic() / 30)))
    return Process(handle, handle.name(), command, sum(handle.cpu_times()[:4]), private, memory.shared, [])


def cpu_seconds(trees: Iterable[Process]) -> float:
    return sum(process.cpu_seconds for tree in trees for process in tree.walk())


def memory_bytes(trees: Iterable[Process]) -> int:
    """Return the memory that these trees use. Libraries are counted once, as every process maps the same torch."""
    processes = [process for tree in trees for process in tree.walk()]
    return sum(p.private_bytes for p in processes) + max((p.shared_bytes for p in processes), default=0)


def largest_compiler_bytes(tree: Process) -> int:
    return max((p.private_bytes + p.shared_bytes for p in tree.walk() if p.name in COMPILERS), default=0)


def send(processes: Iterable[Process], number: signal.Signals) -> None:
    """Send a signal to the processes. psutil checks that a pid has not gone to another process since the snapshot."""
    for process in processes:
        with suppress(psutil.Error):
            process.handle.send_signal(number)


def alive(process: Process) -> bool:
    try:
        return process.handle.is_running() and process.handle.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def output_file(process: Process) -> str | None:
    """Return a path that opens the file to which the process prints, whatever that file is called by now."""
    link = f'/proc/{process.handle.pid}/fd/1'
    return link if os.path.isfile(link) else None


def available_memory() -> int:
    return psutil.virtual_memory().available


class Command:
    """The processes that this one starts from now on. Those that it has already, such as a user's tee, are not ours."""

    def __init__(self) -> None:
        self._earlier = set(psutil.Process().children())

    def end(self) -> None:
        processes = self._freeze()
        send(processes, signal.SIGTERM)
        send(processes, signal.SIGCONT)
        # psutil.wait_procs would reap the command, whose exit status eb is waiting for.
        give_up = time.monotonic() + GRACE_SECONDS
        while time.monotonic() < give_up and any(map(alive, processes)):
            time.sleep(0.05)
        send([*processes, *self._freeze()], signal.SIGKILL)

    def _freeze(self) -> list[Process]:
        """Stop and return them all. One that started just before its parent ended would be out of reach."""
        frozen: dict[psutil.Process, Process] = {}
        while True:
            trees = filter(None, (snapshot(child.pid) for child in set(psutil.Process().children()) - self._earlier))
            if not (new := [one for tree in trees for one in tree.walk() if one.handle not in frozen]):
                return list(frozen.values())
            send(new, signal.SIGSTOP)
            frozen.update((one.handle, one) for one in new)


class Pacer:
    """Spaces out samples so that they take a set share of one core, on a small node and on a large one."""

    def __init__(self, share: float, shortest: float, longest: float) -> None:
        self._share, self._shortest, self._longest = share, shortest, longest
        self._began_cpu = self._next = self._last = 0.0

    def due(self, urgent: bool = False) -> bool:
        return time.monotonic() >= (self._last + self._shortest if urgent else self._next)

    def __enter__(self) -> None:
        self._began_cpu = time.thread_time()

    def __exit__(self, *_: object) -> None:
        pause = (time.thread_time() - self._began_cpu) / self._share
        self._last = time.monotonic()
        self._next = self._last + min(self._longest, max(self._shortest, pause))
