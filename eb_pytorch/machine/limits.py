"""Probes of every limit on this process's CPUs and memory. The budget judges them."""
from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from eb_pytorch.errors import UserError
from eb_pytorch.machine import cgroups, kernel_files
from eb_pytorch.machine.nvidia import Device
from eb_pytorch.units import MIB

MACHINE = "the machine's memory"


class Limit(NamedTuple):
    amount: int
    reason: str


class Limits(NamedTuple):
    visible_cpus: int
    cpus: list[Limit]
    memory: list[Limit]
    ignored: list[str]
    """A sentence for each value that made no sense."""


def probe(environ: Mapping[str, str], root: Path | None = None) -> Limits:
    """Return the limits of this process, or those that `proc/` and `sys/` under `root` describe."""
    if root and not (root / 'proc').is_dir():
        raise UserError(f'{root} has no proc folder. Give a folder that holds copies of proc/ and sys/.')
    reader = _Reader(environ, root or cgroups.ROOT)
    visible = reader.affinity() if root else len(os.sched_getaffinity(0))
    # Of equal limits the first is named, so the most telling ones come first.
    cpus = [*reader.scheduler_cpus(), *reader.cgroup_cpus(), Limit(visible, 'CPU affinity')]
    memory = [*reader.scheduler_memory(), *reader.machine_memory(), *reader.cgroup_memory()]
    return Limits(visible, cpus, memory, reader.ignored)


def without_gpu_memory(found: Limits, devices: Iterable[Device]) -> Limits:
    """Return the limits without the memory of GPUs that the kernel counts as the machine's, as on a GH200."""
    of_gpus = sum(device.memory_bytes or 0 for device in devices if re.search(r'\bG[HB]\d{3}\b', device.name))
    return found._replace(memory=[
        Limit(limit.amount - of_gpus, f'{MACHINE}, without that of its GPUs')
        if limit.reason == MACHINE and 0 < of_gpus < limit.amount else limit for limit in found.memory])


class _Reader:
    def __init__(self, environ: Mapping[str, str], root: Path) -> None:
        self.environ, self.root = environ, root
        self.ignored: list[str] = []

    def number(self, text: str | None, origin: object, unlimited: tuple[str, ...] = ('max', '-1')) -> int | None:
        if text is None or text.strip() in unlimited:
            return None
        if re.fullmatch(r'[0-9]{1,20}', text.strip()) and int(text) > 0:
            return int(text)
        self.ignored.append(f'{origin} is ignored: {text[:40]!r} is not a limit')
        return None

    def file(self, path: Path) -> int | None:
        return self.number(kernel_files.read(path), path)

    def variable(self, name: str) -> int | None:
        return self.number(self.environ.get(name), name, unlimited=('', '0'))

    def field(self, path: Path, name: str) -> str | None:
        match = re.search(rf'(?m)^{name}:?[ \t]+(\S+)', kernel_files.read(path) or '')
        return match[1] if match else None

    def affinity(self) -> int:
        status = self.root / 'proc/self/status'
        listed = self.field(status, 'Cpus_allowed_list') or ''
        if re.fullmatch(r'[0-9]{1,5}(-[0-9]{1,5})?(,[0-9]{1,5}(-[0-9]{1,5})?)*', listed):
            spans = [[int(end) for end in span.split('-')] for span in listed.split(',')]
            return max(1, sum(span[-1] - span[0] + 1 for span in spans))
        self.ignored.append(f"{status} has no valid Cpus_allowed_list, so this process's own affinity is used")
        return len(os.sched_getaffinity(0))

    def cgroup_cpus(self) -> Iterator[Limit]:
        version, folders = cgroups.find('cpu', self.root)
        for folder in folders:
            if version == 1:
                quota, period = self.file(folder / 'cpu.cfs_quota_us'), self.file(folder / 'cpu.cfs_period_us')
            elif (text := kernel_files.read(folder / 'cpu.max')) is not None:
                first, _, second = text.partition(' ')
                quota = self.number(first, folder / 'cpu.max')
                period = quota and self.number(second or '100000', folder / 'cpu.max')
            else:
                continue
            if quota and period:
                yield Limit(max(1, quota // period), 'cgroup CPU quota')

    def scheduler_cpus(self) -> Iterator[Limit]:
        if cpus := self.variable('SLURM_CPUS_ON_NODE'):
            yield Limit(cpus, 'Slurm allocation')
        if self.environ.get('PBS_JOBID') and (cpus := self.variable('NCPUS')):
            yield Limit(cpus, 'PBS NCPUS, which follows ompthreads')
        # LSF counts the slots of all the job's hosts.
        hosts = {*self.environ.get('LSB_HOSTS', '').split(), *self.environ.get('LSB_MCPU_HOSTS', '').split()[::2]}
        if len(hosts) <= 1 and (cpus := self.variable('LSB_DJOB_NUMPROC')):
            yield Limit(cpus, 'LSF allocation')

    def machine_memory(self) -> Iterator[Limit]:
        meminfo = self.root / 'proc/meminfo'
        if kibibytes := self.number(self.field(meminfo, 'MemTotal'), meminfo):
            yield Limit(kibibytes * 1024, MACHINE)

    def cgroup_memory(self) -> Iterator[Limit]:
        version, folders = cgroups.find('memory', self.root)
        for folder in folders:
            for name in ('memory.limit_in_bytes',) if version == 1 else ('memory.max', 'memory.high'):
                if amount := self.file(folder / name):
                    yield Limit(amount, f'cgroup {name}')
            stat = folder / 'memory.stat'
            if version == 1 and (amount := self.number(self.field(stat, 'hierarchical_memory_limit'), stat)):
                yield Limit(amount, 'cgroup hierarchical_memory_limit')

    def scheduler_memory(self) -> Iterator[Limit]:
        if mebibytes := self.variable('SLURM_MEM_PER_NODE'):
            yield Limit(mebibytes * MIB, 'Slurm allocation')
        if (mebibytes := self.variable('SLURM_MEM_PER_CPU')) and (cpus := self.variable('SLURM_CPUS_ON_NODE')):
            yield Limit(mebibytes * cpus * MIB, 'Slurm memory per CPU')
