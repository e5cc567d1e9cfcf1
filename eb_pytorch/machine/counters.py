"""The kernel's counters of what can slow a run."""
from __future__ import annotations

import os
import re
from pathlib import Path
from typing import NamedTuple

from eb_pytorch.machine import cgroups
from eb_pytorch.machine.kernel_files import read


def _number_in(path: Path, pattern: str) -> int | None:
    match = re.search(pattern, read(path) or '', re.MULTILINE)
    return int(match[1]) if match else None


def busy_seconds() -> float | None:
    """Return the time that anyone, a hypervisor too, has used on the CPUs that we may use."""
    # psutil.cpu_times drops the numbers of the CPUs, which have gaps where some are offline.
    ours = {f'cpu{number}' for number in os.sched_getaffinity(0)}
    rows = [row for row in map(str.split, (read(Path('/proc/stat')) or '').splitlines()) if row[0] in ours]
    ticks = sum(int(value) for row in rows for value in row[1:4] + row[6:9])
    return ticks / os.sysconf('SC_CLK_TCK') if rows else None


class Totals(NamedTuple):
    """The kernel's running totals. The times among them are in seconds."""
    busy: float | None
    throttled: float | None
    io_pressure: float | None
    memory_pressure: float | None
    oom_kills: int | None


class Counters:
    """Reads the totals of this job's cgroup, or else of the machine."""

    def __init__(self) -> None:
        self._cpu, self._memory = cgroups.find('cpu'), cgroups.find('memory')

    def read(self) -> Totals:
        return Totals(busy_seconds(), self._throttled(), self._pressure('io'), self._pressure('memory'),
                      self.oom_kills())

    def oom_kills(self) -> int | None:
        own = 'memory.events' if self._memory.version == 2 else 'memory.oom_control'
        files = [*(folder / own for folder in self._memory.folders[:1]), Path('/proc/vmstat')]
        return next((n for n in (_number_in(file, r'^oom_kill (\d+)') for file in files) if n is not None), None)

    def _throttled(self) -> float | None:
        """Return the length of the periods in which a quota ran out, in the cgroup that has most of them."""
        period_file = 'cpu.max' if self._cpu.version == 2 else 'cpu.cfs_period_us'
        found = [(_number_in(folder / 'cpu.stat', r'^nr_throttled (\d+)'), _number_in(folder / period_file, r'(\d+)$'))
                 for folder in self._cpu.folders]
        return max((count * period / 1e6 for count, period in found if count is not None and period), default=None)

    def _pressure(self, kind: str) -> float | None:
        files = [*(folder / f'{kind}.pressure' for folder in self._memory.folders[:1]),
                 Path('/proc/pressure', kind)]
        totals = (_number_in(file, r'^some .*total=(\d+)') for file in files)
        return next((microseconds / 1e6 for microseconds in totals if microseconds is not None), None)
