"""Probes of the machine: who it is, whether a process lives, and the counters of what can slow a run."""
from __future__ import annotations

import os
import re
import resource
import sys
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from eb_pytorch.machine import cgroups
from eb_pytorch.machine.cgroups import read

if TYPE_CHECKING:
    import socket

# Allowances. A suite is three processes, with threads for OpenMP, BLAS and autograd. eb follows two of its logs.
TASKS_FOR_A_SUITE, FILES_FOR_A_SUITE = 16, 4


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


def cpu_type() -> str:
    """Finer than the model, which a virtual machine may give as just "AMD EPYC". Equal nodes have the same."""
    text = read(Path('/proc/cpuinfo')) or ''
    fields = re.findall(r'(?m)^(?:vendor_id|cpu family|model|model name|cpu|CPU implementer|CPU part)\s*: .+', text)
    return ' '.join([cpu_model(), *sorted(set(fields))])


def listen(path: Path, kind: int) -> socket.socket:
    """A Unix socket at `path`, which may be longer than the limit of 108 bytes."""
    import socket
    listener, folder = socket.socket(socket.AF_UNIX, kind), os.open(path.parent, os.O_PATH)
    try:
        listener.bind(f'/proc/self/fd/{folder}/{path.name}')
    finally:
        os.close(folder)
    listener.listen(1024)
    return listener


def job_id(environ: Mapping[str, str]) -> str | None:
    return next(filter(None, map(environ.get, ('SLURM_JOB_ID', 'PBS_JOBID', 'LSB_JOBID'))), None)


def output_of(*command: str, timeout: float = 20, environment: Mapping[str, str] | None = None) -> str | None:
    """None if the command fails."""
    import subprocess
    try:
        return subprocess.run(command, capture_output=True, text=True, errors='replace', timeout=timeout, check=True,
                              stdin=subprocess.DEVNULL, env=environment).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return None


@cache
def _gpus() -> list[list[str]]:
    """The index, UUID and name of each. nvidia-smi ignores CUDA_VISIBLE_DEVICES, and takes seconds."""
    listed = output_of('nvidia-smi', '--query-gpu=index,uuid,name', '--format=csv,noheader') or ''
    return [line.split(', ', 2) for line in listed.splitlines()]


def _counted(names: list[str]) -> str:
    return ', '.join(f'{names.count(model)} x {model}' for model in sorted(set(names)))


def gpus() -> str | None:
    return _counted([gpu[-1] for gpu in _gpus()]) or None


def visible_gpus(environ: Mapping[str, str]) -> str:
    """How many of which kind the job sees. An entry that nvidia-smi does not list stands for itself."""
    if (entries := environ.get('CUDA_VISIBLE_DEVICES')) is None:
        return gpus() or 'all'
    return _counted([_name_of_gpu(entry) for entry in map(str.strip, entries.split(',')) if entry])


def _name_of_gpu(entry: str) -> str:
    return next((gpu[2] for gpu in _gpus() if len(gpu) == 3 and (entry == gpu[0] or gpu[1].startswith(entry))), entry)


def suites_that_ulimits_allow() -> int:
    """How many can run at once. Never fewer than in stock's pool."""
    tasks, files = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_NPROC, resource.RLIMIT_NOFILE))
    allowed = [limit // each for limit, each in ((tasks, TASKS_FOR_A_SUITE), (files, FILES_FOR_A_SUITE)) if limit > 0]
    return max(3, min(allowed, default=sys.maxsize))


def _number_in(path: Path, pattern: str) -> int | None:
    match = re.search(pattern, read(path) or '', re.MULTILINE)
    return int(match[1]) if match else None


class Totals(NamedTuple):
    """Running totals, in seconds but for the last."""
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
        return Totals(self._busy(), self._throttled(), self._pressure('io'), self._pressure('memory'), self.oom_kills())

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

    def _pressure(self, kind: str) -> float | None:
        files = [*(folder / f'{kind}.pressure' for folder in self._memory.folders[:1]),
                 Path('/proc/pressure', kind)]
        totals = (_number_in(file, r'^some .*total=(\d+)') for file in files)
        return next((microseconds / 1e6 for microseconds in totals if microseconds is not None), None)
