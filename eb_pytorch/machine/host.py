"""Probes of the machine: who it is, whether a process lives, and the counters of what can slow a run."""
from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from eb_pytorch.machine import cgroups
from eb_pytorch.machine.cgroups import read


def name() -> str:
    return os.uname().nodename


def pid_space() -> str | None:
    """Where a pid has its meaning: this boot and this pid namespace. Containers can share a host name."""
    try:
        return f'{read(Path("/proc/sys/kernel/random/boot_id"))} {os.readlink("/proc/self/ns/pid")}'
    except OSError:
        return None


def process_start(pid: int) -> int | None:
    """The clock tick at which a living process began. With it, a reused pid is not taken for the old one."""
    fields = (read(Path(f'/proc/{pid}/stat')) or '').rpartition(') ')[2].split()
    return int(fields[19]) if len(fields) > 19 and fields[0] not in 'ZX' else None


def process_age() -> float:
    uptime = float((read(Path('/proc/uptime')) or '0').split()[0])
    return max(0.0, uptime - (process_start(os.getpid()) or 0) / os.sysconf('SC_CLK_TCK'))


def cpu_model() -> str:
    text = read(Path('/proc/cpuinfo')) or ''
    if named := re.search(r'(?m)^(?:model name|cpu)\s*: (.+)', text):
        return ' '.join(named[1].split())
    # Arm kernels give numbers only.
    return ' '.join([os.uname().machine, *re.findall(r'(?m)^CPU (?:implementer|part)\s*: (.+)', text)[:2]])


def job_id(environ: Mapping[str, str]) -> str | None:
    return next(filter(None, map(environ.get, ('SLURM_JOB_ID', 'PBS_JOBID', 'LSB_JOBID'))), None)


def output_of(*command: str) -> str | None:
    import subprocess
    try:
        return subprocess.run(command, capture_output=True, text=True, errors='replace', timeout=20, check=True,
                              stdin=subprocess.DEVNULL).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return None


def gpus() -> str | None:
    names = (output_of('nvidia-smi', '--query-gpu=name', '--format=csv,noheader') or '').splitlines()
    return ', '.join(f'{names.count(model)} x {model}' for model in sorted(set(names))) or None


def _number_in(path: Path, pattern: str) -> int | None:
    match = re.search(pattern, read(path) or '', re.MULTILINE)
    return int(match[1]) if match else None


def available_memory() -> int | None:
    kibibytes = _number_in(Path('/proc/meminfo'), r'^MemAvailable:\s+(\d+)')
    return None if kibibytes is None else kibibytes * 1024


class Counts(NamedTuple):
    """Running totals, in seconds but for the last."""
    busy: float | None
    throttled: float | None
    io_pressure: float | None
    memory_pressure: float | None
    oom_kills: int | None


class Counters:
    def __init__(self) -> None:
        self._cpu, self._memory = cgroups.find('cpu'), cgroups.find('memory')

    def read(self) -> Counts:
        return Counts(self._busy(), self._throttled(), self._pressure('io'), self._pressure('memory'), self.oom_kills())

    def oom_kills(self) -> int | None:
        own = 'memory.events' if self._memory.version == 2 else 'memory.oom_control'
        files = [*(folder / own for folder in self._memory.folders[:1]), Path('/proc/vmstat')]
        return next((n for n in (_number_in(file, r'^oom_kill (\d+)') for file in files) if n is not None), None)

    def _busy(self) -> float | None:
        """Time that anyone, a hypervisor too, has used on the CPUs that we may use."""
        ours = {f'cpu{number}' for number in os.sched_getaffinity(0)}
        rows = [row for row in map(str.split, (read(Path('/proc/stat')) or '').splitlines()) if row[0] in ours]
        ticks = sum(int(value) for row in rows for value in row[1:4] + row[6:9])
        return ticks / os.sysconf('SC_CLK_TCK') if rows else None

    def _throttled(self) -> float | None:
        """The length of the periods in which a quota ran out, in the cgroup that has most of them."""
        period_file = 'cpu.max' if self._cpu.version == 2 else 'cpu.cfs_period_us'
        found = [(_number_in(folder / 'cpu.stat', r'^nr_throttled (\d+)'), _number_in(folder / period_file, r'(\d+)$'))
                 for folder in self._cpu.folders]
        return max((count * period / 1e6 for count, period in found if count is not None and period), default=None)

    def _pressure(self, resource: str) -> float | None:
        files = [*(folder / f'{resource}.pressure' for folder in self._memory.folders[:1]),
                 Path('/proc/pressure', resource)]
        totals = (_number_in(file, r'^some .*total=(\d+)') for file in files)
        return next((microseconds / 1e6 for microseconds in totals if microseconds is not None), None)
