"""What a compile or a link will need: what it took before, else what others of its kind take."""
from __future__ import annotations

import math
import re
from collections import defaultdict, deque
from collections.abc import Iterable
from typing import NamedTuple

from eb_pytorch.compiling.tasks import Task
from eb_pytorch.records import model
from eb_pytorch.records.model import CompiledFile
from eb_pytorch.units import GIB, MIB


class Kind(NamedTuple):
    """A group of source files that cost about the same. The figures of a CUDA file are for each architecture."""
    name: str
    pattern: str
    rough_bytes: int
    rough_seconds: float
    host_seconds: float = 0
    """The time of a CUDA file's pass for the host, which comes once."""


# The first that matches counts. They only have to get a first build going. The figures of CUDA files are rounded from
# those in docs/figures.rst, with room for larger files than were measured. The others are model-labelled.
KINDS = (
    Kind('flash attention', r'(flash_attn|flash-attention|genai).*\.cu$', 11 * GIB // 2, 300, host_seconds=16),
    Kind('memory-efficient attention', r'mem_eff_attention.*\.cu$', 3 * GIB // 2, 50, host_seconds=16),
    Kind('other CUDA', r'\.(cu|hip)$', 3 * GIB // 2, 23, host_seconds=16),
    Kind('large C++', r'/(Register|Operators_|VariableType|TraceType|python_|init\.)[^/]*cpp$', 2 * GIB, 40),
    Kind('C', r'\.(c|s|S)$', 128 * MIB, 2.5),
    Kind('other C++', r'', 768 * MIB, 15),
)
# A linker holds the objects and archives that it reads, and its tables. GNU ld took 2.5 to 2.7 times their size.
LINK_BASE_BYTES, LINK_BYTES_PER_BYTE = 128 * MIB, 3
MARGIN = 1.1
# Ninja takes similar files one after another, so the last few of a kind tell most about the next.
RECENT_FILES, ENOUGH_FILES = 8, 2


class Need(NamedTuple):
    memory_bytes: int
    is_guess: bool


def kind_of(name: str) -> Kind:
    return next(kind for kind in KINDS if re.search(kind.pattern, name))


def rough_seconds(name: str, architectures: int = 1, threads: int = 1) -> float:
    """Return the wall time of a file's kind. nvcc takes its architectures in rounds of `threads`."""
    kind = kind_of(name)
    return kind.host_seconds + kind.rough_seconds * math.ceil(architectures / threads)


def latest_compiles(files: Iterable[CompiledFile]) -> dict[str, CompiledFile]:
    """Return the first real compile of each output. A hit of the cache tells nothing of what a file takes."""
    found: dict[str, CompiledFile] = {}
    for file in files:
        if file.status == model.COMPILED:
            found.setdefault(file.output, file)
    return found


class Needs:
    """Knows the files and links of earlier runs, and learns from the files of this one."""

    def __init__(self, earlier: dict[str, CompiledFile]) -> None:
        self._earlier = earlier
        self._recent: dict[Kind, deque[float]] = defaultdict(lambda: deque(maxlen=RECENT_FILES))

    def of(self, task: Task) -> Need:
        """Return the memory and time that a task is expected to need.

        nvcc compiles one architecture after another, so its memory grows only with those that run at once.
        """
        if (before := self._earlier.get(task.output)) and before.peak_memory_bytes:
            is_the_same = (before.architectures, before.threads) == (task.architectures, task.threads)
            return Need(int(before.peak_memory_bytes * MARGIN * task.threads / before.threads), not is_the_same)
        if task.linked_bytes is not None:
            return Need(LINK_BASE_BYTES + LINK_BYTES_PER_BYTE * task.linked_bytes, is_guess=True)
        kind = kind_of(task.name)
        recent = self._recent[kind]
        floor = 0 if len(recent) >= ENOUGH_FILES else kind.rough_bytes
        return Need(int(max(floor, max(recent, default=0) * MARGIN) * task.threads), is_guess=True)

    def learn(self, task: Task, peak_bytes: int) -> None:
        if not task.is_link:
            self._recent[kind_of(task.name)].append(peak_bytes / task.threads)
