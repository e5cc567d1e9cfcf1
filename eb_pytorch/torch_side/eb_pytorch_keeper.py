"""Run a function in a process tree of its own, and leave nothing of that tree behind.

The keeper adopts every orphan below it. So a daemon cannot escape, and the CPU time of the whole tree is counted.
"""
from __future__ import annotations

import ctypes
import json
import os
import signal
import sys
import time
import traceback
from collections.abc import Container, Iterator
from contextlib import suppress
from typing import Callable

PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36
UNKILLABLE_SECONDS = 10  # a process that is stuck on a file server must not stop the run
ORPHAN_SECONDS = 10  # the helpers of torch and multiprocessing end when they notice that their parent has


def _prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def adopt_orphans() -> None:
    _prctl(PR_SET_CHILD_SUBREAPER, 1)


def start(work: Callable[[], None], output: str, result: int, close: list[int]) -> int:
    """Fork a keeper that runs `work`, and return its pid. SIGTERM to it, or the death of the caller, ends the tree.

    The tree stays in the process group of eb, so that it is suspended with the job, as stock's suites are.
    """
    sys.stdout.flush()
    sys.stderr.flush()
    parent = os.getpid()
    if pid := os.fork():
        return pid
    try:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        _prctl(PR_SET_PDEATHSIG, signal.SIGTERM)
        adopt_orphans()
        log = os.open(output, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        for stream in (1, 2):
            os.dup2(log, stream)
        for descriptor in (log, *close):
            os.close(descriptor)
        if os.getppid() == parent:
            worker = os.fork()
            if not worker:
                _be_worker(work)
            while os.wait()[0] != worker:
                pass
    except OSError as error:  # no process or file descriptor is left
        os.write(result, json.dumps({'refused': error.strerror}).encode())
    finally:
        try:
            for number in (signal.SIGTERM, signal.SIGINT):
                signal.signal(number, signal.SIG_IGN)
            kill_descendants()
        finally:
            os._exit(0)


def _be_worker(work: Callable[[], None]) -> None:
    try:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)  # `eb &` in a script ignores it, and so would a suite
        # If memory does run out, the kernel should take a suite and not eb.
        with suppress(OSError), open('/proc/self/oom_score_adj', 'r+') as file:
            file.write(str(min(1000, int(file.read()) + 500)))
        work()
    except BaseException:
        traceback.print_exc()
    finally:
        with suppress(OSError):
            sys.stdout.flush()
        os._exit(0)


def kill_descendants(spare: Container[int] = ()) -> None:
    """Kill all processes below this one, but for those to `spare`.

    The children of a killed child become ours, so this ends when there is no child left.
    """
    give_up = time.monotonic() + UNKILLABLE_SECONDS
    with suppress(ChildProcessError):
        while time.monotonic() < give_up:
            if os.waitpid(-1, os.WNOHANG)[0]:
                continue
            left = [pid for pid in children() if pid not in spare]
            if not left:
                return
            for pid in left:
                with suppress(OSError):
                    os.kill(pid, signal.SIGKILL)
            time.sleep(0.01)


def orphans() -> list[str]:
    """Return the processes that the worker's tests have left, and that do not end by themselves."""
    give_up = time.monotonic() + ORPHAN_SECONDS
    while (left := set(children(os.getppid())) - {os.getpid()}) and time.monotonic() < give_up:
        time.sleep(0.01)  # so busy that eb does not take the suite for idle
    return [f'process {pid}' for pid in sorted(left)]


def children(parent: int = 0) -> Iterator[int]:
    for pid in filter(str.isdigit, os.listdir('/proc')):
        with suppress(OSError, IndexError), open(f'/proc/{pid}/stat', 'rb') as file:
            if int(file.read().rpartition(b') ')[2].split()[1]) == (parent or os.getpid()):
                yield int(pid)
