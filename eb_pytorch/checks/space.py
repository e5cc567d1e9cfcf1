"""Checks of the room on disks and in memory."""
from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from eb_pytorch import units
from eb_pytorch.machine import budget
from eb_pytorch.machine.disks import BUILD, CACHE, INSTALL, REMEDIES, SHARED_MEMORY, TEMPORARY, Room
from eb_pytorch.records import model
from eb_pytorch.records.model import Check, Space
from eb_pytorch.units import GIB

MEMORY = 'memory'
# Keyed by "is a GPU build". Orders of magnitude, model-labelled.
ROUGH = {
    False: {BUILD: Room(budget.BUILD_FOLDER_BYTES[False], 200_000), TEMPORARY: Room(2 * GIB, 50_000),
            SHARED_MEMORY: Room(GIB / 2, 1000), CACHE: Room(GIB, 10_000), INSTALL: Room(GIB, 20_000)},
    True: {BUILD: Room(budget.BUILD_FOLDER_BYTES[True], 200_000), TEMPORARY: Room(5 * GIB, 50_000),
           SHARED_MEMORY: Room(GIB, 1000), CACHE: Room(3 * GIB, 10_000), INSTALL: Room(3 * GIB, 20_000)}}
MARGIN = 1.1


class Need(NamedTuple):
    room: Room
    is_measured: bool


# The build folder of a run that only tests.
FOR_THE_SOURCE = Need(Room(3 * GIB, 150_000), is_measured=False)


class Folder(NamedTuple):
    """A folder that the install writes to, as it is now."""
    name: str
    path: str
    need: Need
    free: Room
    quota: Room = Room()
    device: int = 0
    is_in_memory: bool = False


def need_of(name: str, is_gpu_build: bool, earlier: Iterable[Space]) -> Need:
    """Return the most that the folder took in `earlier` installs of this easyconfig, or else a rough figure."""
    rough, taken = ROUGH[is_gpu_build][name], [one for one in earlier if one.folder == name]
    if not taken:
        return Need(rough, is_measured=False)
    most = Room(MARGIN * max(one.bytes for one in taken), MARGIN * max(one.inodes for one in taken))
    # What compilers and suites put into TMPDIR is gone by the time that it is measured.
    return Need(rough, False) if name == TEMPORARY and most.bytes < rough.bytes else Need(most, is_measured=True)


def of_folder(folder: Folder, all_folders: Sequence[Folder]) -> Check:
    """Check a folder's space, quota and inodes. Where several share a disk, the largest answers for their sum."""
    sharing = [one for one in all_folders if one.device == folder.device]
    together = sharing if max(sharing, key=lambda one: one.need.room.bytes) is folder else [folder]
    need = Room(*map(sum, zip(*(one.need.room for one in together))))
    others = [one.name for one in together if one is not folder]
    how = ('measured in an earlier install' if all(one.need.is_measured for one in together) else 'a rough figure') + (
        f', with {", ".join(others)} on the same disk' if others else '')
    for room, left in ((folder.free, 'free'), (folder.quota, 'left of your quota')):
        if room.bytes < need.bytes or room.inodes < need.inodes:
            has, needs = (map(units.size, (room.bytes, need.bytes)) if room.bytes < need.bytes else
                          (f'{room.inodes:,.0f} inodes', f'{need.inodes:,.0f}'))
            return Check(folder.name, model.WARNING, f'{folder.path} has {has} {left}, and the install needs about '
                                                     f'{needs} ({how}). Make room, or {REMEDIES[folder.name]}.')
    least = min(folder.free.bytes, folder.quota.bytes)
    has = 'no limit' if least == Room().bytes else f'{units.size(least)} free'
    return Check(folder.name, model.OK, f'{folder.path} has {has}, and needs about {units.size(need.bytes)} ({how}).')


def of_memory(folders: Sequence[Folder], memory_bytes: int, reason: str, compiler_bytes: int) -> Check:
    """Check that the folders on tmpfs leave most of the job's memory, and that the largest compiler fits."""
    in_memory = [one for one in folders if one.is_in_memory and one.name != SHARED_MEMORY]
    taken = sum(min(one.need.room.bytes, one.free.bytes) for one in in_memory)
    has = f'{units.size(memory_bytes)} ({reason})'
    if taken > memory_bytes / 2:
        return Check(MEMORY, model.WARNING, (
            f'The job has {has}, and about {units.size(taken)} of that goes to what is on tmpfs: '
            f'{", ".join(one.name for one in in_memory)}. Ask for more memory, or '
            f'{" and ".join(REMEDIES[one.name] for one in in_memory)}.'))
    if memory_bytes - taken < compiler_bytes:
        return Check(MEMORY, model.WARNING, f'The job has {has}, and one compiler may need '
                                            f'{units.size(compiler_bytes)}. Ask for more memory.')
    on_tmpfs = f', of which tmpfs takes {units.size(taken)}' if taken else ''
    return Check(MEMORY, model.OK, f'The job has {has}{on_tmpfs}.')


def of_a_full_disk(names: Sequence[str], path: str) -> Check:
    return Check(model.FULL + names[0], model.WARNING, (
        f'The disk of {path} ({", ".join(names)}) is full, which may cause failures from now on. Make room, '
        f'or {REMEDIES[names[0]]}.'))
