"""Ask nvidia-smi what the node has and what runs on it. It ignores CUDA_VISIBLE_DEVICES, and takes seconds."""
from __future__ import annotations

import glob
import os
import re
from collections.abc import Collection, Sequence
from functools import cache
from typing import NamedTuple

from eb_pytorch.machine import host
from eb_pytorch.units import MIB


class Device(NamedTuple):
    number: str
    uuid: str
    name: str
    memory_bytes: int | None
    compute_mode: str = 'Default'
    instances: Sequence[Device] = ()
    """The parts of a GPU that MIG has divided."""


class Activity(NamedTuple):
    """What the GPUs are doing. Each list has them in the job's order."""
    busy: list[float] | None = None
    memory_bytes: list[int] | None = None
    others_bytes: int | None = None


def _query(option: str, columns: int) -> list[list[str]] | None:
    listed = host.output_of('nvidia-smi', option, '--format=csv,noheader,nounits')
    rows = [line.split(', ', columns - 1) for line in (listed or '').splitlines()]
    return None if listed is None or any(len(row) != columns for row in rows) else rows


@cache
def devices() -> list[Device] | None:
    """Return the GPUs that this job can open, or None if there are signs of one that nvidia-smi cannot describe."""
    rows = _query('--query-gpu=index,uuid,memory.total,compute_mode,name', 5)
    if rows is None:
        return None if _may_have_a_gpu() else []
    listing = re.split(r'(?m)^GPU ', host.output_of('nvidia-smi', '-L') or '')
    return [Device(number, uuid, name, int(mebibytes) * MIB if mebibytes.isdecimal() else None, mode,
                   _instances(name, mode, ''.join(part for part in listing if uuid in part)))
            for number, uuid, mebibytes, mode, name in rows]


@cache
def driver_version() -> str | None:
    return next((row[0] for row in _query('--query-gpu=driver_version', 1) or ()), None)


def compute_capabilities(uuids: Collection[str]) -> list[str]:
    """Return the compute capability of each of these GPUs, or of all in the node if it has none of them."""
    rows = [row for row in _query('--query-gpu=uuid,compute_cap', 2) or () if re.fullmatch(r'\d+\.\d', row[1])]
    return [capability for uuid, capability in rows if uuid in uuids] or [capability for _, capability in rows]


def _may_have_a_gpu() -> bool:
    """Return whether the job may have a GPU that nvidia-smi has not listed. Status 6 is no device, and 9 no driver.

    A job that has asked for no GPU still sees /dev/nvidia0, but its cgroup does not let it open that file.
    """
    import subprocess
    try:
        return subprocess.run(['nvidia-smi', '-L'], capture_output=True, timeout=20,
                              stdin=subprocess.DEVNULL).returncode not in (6, 9)
    except FileNotFoundError:
        return any(os.access(file, os.R_OK) for file in glob.glob('/dev/nvidia[0-9]*'))
    except (OSError, subprocess.SubprocessError):
        return True


def _instances(name: str, mode: str, listing: str) -> list[Device]:
    """Return the MIG instances of a GPU.

    An instance has a little less than its name says, so that is read as decimal.
    """
    return [Device('', uuid, f'{name} MIG {profile}', int(gigabytes) * 10**9, mode)
            for profile, gigabytes, uuid in re.findall(r'MIG (\S*?(\d+)gb\S*) +Device.*UUID: (MIG-[^)]+)', listing)]


def activity(uuids: Sequence[str], own_pids: Collection[int]) -> Activity:
    """Return how busy and how full these GPUs are.

    In a container, nvidia-smi gives pids that mean nothing here. Those count as nobody's.
    """
    rows = {uuid: rest for uuid, *rest in _query('--query-gpu=uuid,utilization.gpu,memory.used', 3) or ()}
    if not uuids or not all(uuid in rows and all(map(str.isdecimal, rows[uuid])) for uuid in uuids):
        return Activity()
    programs = _query('--query-compute-apps=gpu_uuid,pid,used_memory', 3)
    others = None if programs is None else MIB * sum(
        int(used) for uuid, pid, used in programs if uuid in uuids and (pid + used).isdecimal()
        and int(pid) not in own_pids and host.process_start(int(pid)))
    return Activity([int(rows[uuid][0]) / 100 for uuid in uuids], [int(rows[uuid][1]) * MIB for uuid in uuids], others)
