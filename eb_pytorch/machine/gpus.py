"""The GPUs that a job may use, and how many suites can share each."""
from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from eb_pytorch import units
from eb_pytorch.machine import nvidia
from eb_pytorch.machine.kernel_files import read
from eb_pytorch.machine.nvidia import Device
from eb_pytorch.units import GIB

VARIABLE = 'CUDA_VISIBLE_DEVICES'
STOCK_POOL_SIZE = 3
LEAST_FOR_A_SUITE = 6 * GIB
# PyTorch's allowance for the libraries of each process.
_CONTEXT_BYTES = 0.85 * GIB


class Gpus(NamedTuple):
    """The first `amount` of the visible ones get suites. They are all alike."""
    amount: int = 0
    memory_bytes: int = 0
    visible: Sequence[str] = ()
    """The job's GPUs, as CUDA_VISIBLE_DEVICES names them."""
    uuids: Sequence[str] = ()
    obstacle: str | None = None
    """Why suites cannot be placed on them."""

    def __str__(self) -> str:
        return f'{self.amount} x {units.size(self.memory_bytes or None)}' if self.amount else 'none'

    @property
    def are_missing(self) -> bool:
        return not (self.amount or self.obstacle)

    def rotated(self, first: int) -> str:
        """Return a CUDA_VISIBLE_DEVICES that has all GPUs, with number `first` in front.

        Hiding a GPU would change which tests exist.
        """
        return ','.join([*self.visible[first:], *self.visible[:first]])

    def width(self, cpus: int) -> int:
        """Return how many suites share one GPU. That is no more than can run, so each gets as much as possible."""
        most = min(-(-cpus // max(1, self.amount)), int(self.memory_bytes // (LEAST_FOR_A_SUITE + _CONTEXT_BYTES)))
        return next((width for width in range(most, STOCK_POOL_SIZE, -1)
                     if LEAST_FOR_A_SUITE <= self.cap_bytes(width) <= self.memory_bytes / width), STOCK_POOL_SIZE)

    def cap_bytes(self, width: int) -> float:
        """Return the GPU memory that PyTorch lets a test process use under NUM_PARALLEL_PROCS=width."""
        return round((self.memory_bytes - width * _CONTEXT_BYTES) / self.memory_bytes / width, 2) * self.memory_bytes


FOR_ROCM = Gpus(obstacle='this is a build for ROCm')


def declared(count: int, memory_bytes: int) -> Gpus:
    return Gpus(count, memory_bytes, list(map(str, range(count))))


def probe(environ: Mapping[str, str], given: tuple[int, int] | None) -> Gpus:
    """Return the GPUs that the job has.

    `given` is a count and a size that override what is detected. It cannot show a GPU that is hidden.
    """
    found = of_the_job(environ, nvidia.devices())
    if given is None:
        return found
    visible = found.visible or _entries(environ)
    if visible is None:
        return declared(*given)
    return Gpus(min(given[0], len(visible)), given[1], visible, found.uuids[:given[0]])


def _entries(environ: Mapping[str, str]) -> list[str] | None:
    """Return the entries of CUDA_VISIBLE_DEVICES that count, or None if it is not set.

    CUDA stops at the first that is not valid, such as -1 or Slurm's NoDevFiles.
    """
    if VARIABLE not in environ:
        return None
    return list(takewhile(lambda entry: entry.isdecimal() or entry.startswith(('GPU-', 'MIG-')),
                          map(str.strip, environ[VARIABLE].split(','))))


def _seen(environ: Mapping[str, str], devices: Sequence[Device]) -> dict[str, Device]:
    entries, seen = _entries(environ), {}
    everything = [*devices, *(instance for device in devices for instance in device.instances)]
    for entry in [device.number for device in devices] if entries is None else entries:
        device = next((one for one in everything if entry == one.number or one.uuid.startswith(entry)), None)
        if device is None:
            break
        seen[entry] = device.instances[0] if device.instances else device
    return seen


def of_the_job(environ: Mapping[str, str], devices: Sequence[Device] | None) -> Gpus:
    seen, entries = _seen(environ, devices or ()), _entries(environ)
    if not seen:
        is_unread = entries != [] and (devices is None or bool(entries))
        return Gpus(obstacle='nvidia-smi does not show which GPUs the job has' if is_unread else None)
    used = list(seen.values())
    if any(device.uuid.startswith('MIG-') for device in used):  # a process can use only one instance
        used = [next(device for device in used if device.uuid.startswith('MIG-'))]
    # CUDA and nvidia-smi may number GPUs of different kinds differently.
    is_unsure = any(map(str.isdecimal, seen)) and environ.get('CUDA_DEVICE_ORDER') != 'PCI_BUS_ID'
    kinds = {(device.name, device.memory_bytes) for device in ((devices or ()) if is_unsure else used)}
    modes = sorted({device.compute_mode for device in used} - {'Default', '[N/A]'})
    obstacle = (f'a GPU is in compute mode {modes[0]}' if modes else
                'nvidia-smi does not show the memory of a GPU' if not all(one.memory_bytes for one in used) else
                'the GPUs are of different kinds' if len(kinds) > 1 else None)
    return Gpus(len(used), min(device.memory_bytes or 0 for device in used), list(seen),
                [device.uuid for device in used], obstacle)


def _counted(names: list[str]) -> str:
    return ', '.join(f'{names.count(model)} x {model}' for model in sorted(set(names)))


def kinds_in_the_node() -> str | None:
    return _counted([device.name for device in nvidia.devices() or ()]) or None


def kinds_in_sight(environ: Mapping[str, str]) -> str:
    """Return how many GPUs of which kind the job sees. Where nvidia-smi does not tell, the variable stands for them."""
    return _counted([device.name for device in _seen(environ, nvidia.devices() or ()).values()]) or ','.join(
        _entries(environ) or ())


def driver() -> str:
    """Return the version of the driver of the node's GPUs, as each source has it. It is empty without one."""
    modules = (read(Path(f'/sys/module/{name}/version')) for name in ('nvidia', 'amdgpu'))
    return ' '.join(filter(None, (nvidia.driver_version(), *modules)))
