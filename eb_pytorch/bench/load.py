"""How much other work runs on our CPUs.

Threads that wait for each other are up to 50 times slower if one of them has to share its CPU, and each OpenMP runtime
suffers differently. Taking turns cannot even that out, so such times are not used.
"""
from __future__ import annotations

import os
import time
from typing import Callable

from eb_pytorch.machine import counters

LOOK_SECONDS = 0.3
# So many CPUs, and this share of all, may be taken by daemons and a hypervisor.
USUAL_CPUS, USUAL_SHARE = 0.35, 0.01


class OtherWork:
    """Measures the work of other processes from now on. `own_seconds` gives the CPU time of the workers."""

    def __init__(self, own_seconds: Callable[[], float] = float) -> None:
        self._own_seconds = own_seconds
        self._began, self._before = time.monotonic(), self._seconds()

    def cpus(self) -> float:
        return (self._seconds() - self._before) / (time.monotonic() - self._began)

    def _seconds(self) -> float:
        return (counters.busy_seconds() or 0) - self._own_seconds() - time.process_time()


def has_room(threads: int, other_cpus: float, visible: int) -> bool:
    """Return whether each thread can have a CPU of its own. A single thread waits for no other."""
    return threads == 1 or threads + other_cpus <= visible + USUAL_CPUS + USUAL_SHARE * visible


def threads_with_room(cpus: int, other_cpus: float, visible: int) -> int:
    """Return how many threads to time. On a busy machine, some room is left for the other work to grow."""
    return cpus if has_room(cpus, other_cpus, visible) else max(1, min(cpus, int(visible - 1.5 * other_cpus)))


def other_cpus_now() -> float:
    """Return the least of a few looks, as a short burst should not lower the number of threads."""
    looks = []
    for _ in range(3):
        other = OtherWork()
        time.sleep(LOOK_SECONDS)
        looks.append(other.cpus())
    return min(looks)


def visible_cpus() -> int:
    return len(os.sched_getaffinity(0))
