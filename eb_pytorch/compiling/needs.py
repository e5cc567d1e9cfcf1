"""How much memory the compile of a file will need: what it took before, else what files of its kind take."""
from __future__ import annotations

import re
from collections import defaultdict, deque
from collections.abc import Iterable
from typing import NamedTuple

from eb_pytorch.records import model
from eb_pytorch.records.model import CompiledFile
from eb_pytorch.units import GIB, MIB


class Kind(NamedTuple):
    pattern: str
    rough_bytes: int


# The first that matches counts. Orders of magnitude, model-labelled: they only have to get a first build going.
KINDS = (
    Kind(r'(flash_attn|flash-attention|mem_eff_attention|genai).*\.cu$', 5 * GIB),
    Kind(r'\.(cu|hip)$', 2 * GIB),
    Kind(r'/(Register|Operators_|VariableType|TraceType|python_|init\.)[^/]*cpp$', 2 * GIB),
    Kind(r'\.(c|s|S)$', 128 * MIB),
    Kind(r'', 768 * MIB),
)
MARGIN = 1.1
# Ninja takes similar files one after another, so the last few of a kind tell most about the next.
RECENT_FILES, ENOUGH_FILES = 8, 2


class Need(NamedTuple):
    memory_bytes: int
    is_guess: bool


def kind_of(name: str) -> Kind:
    return next(kind for kind in KINDS if re.search(kind.pattern, name))


def latest_compiles(files: Iterable[CompiledFile]) -> dict[str, CompiledFile]:
    """By object file. A hit of the cache tells nothing of what a file takes. Of two, the first given counts."""
    found: dict[str, CompiledFile] = {}
    for file in files:
        if file.status == model.COMPILED:
            found.setdefault(file.output, file)
    return found


class Needs:
    """Knows the files of earlier runs, and learns from those of this one."""

    def __init__(self, earlier: dict[str, CompiledFile]) -> None:
        self._earlier = earlier
        self._recent: dict[Kind, deque[int]] = defaultdict(lambda: deque(maxlen=RECENT_FILES))

    def of(self, name: str, output: str) -> Need:
        if (before := self._earlier.get(output)) and before.peak_memory_bytes:
            return Need(int(before.peak_memory_bytes * MARGIN), is_guess=False)
        kind = kind_of(name)
        recent = self._recent[kind]
        floor = 0 if len(recent) >= ENOUGH_FILES else kind.rough_bytes
        return Need(max(floor, int(max(recent, default=0) * MARGIN)), is_guess=True)

    def learn(self, name: str, peak_bytes: int) -> None:
        self._recent[kind_of(name)].append(peak_bytes)
