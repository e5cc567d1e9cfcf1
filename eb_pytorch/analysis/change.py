"""One thing's time in two runs."""
from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from eb_pytorch.records import model


class Change(NamedTuple):
    """The time of one step, suite or file in two runs. It is `significant` if it changed by more than the noise."""
    name: str
    old_seconds: float | None
    new_seconds: float | None
    old_cpu_seconds: float | None = None
    new_cpu_seconds: float | None = None
    significant: bool = False
    precision: str = model.MEASURED

    @property
    def delta_seconds(self) -> float:
        return round((self.new_seconds or 0) - (self.old_seconds or 0), 3)


def largest_first(changes: Iterable[Change]) -> list[Change]:
    return sorted(changes, key=lambda change: (-abs(change.delta_seconds), change.name))
