"""Probes of file systems: the room that a folder has, and the room that it takes."""
from __future__ import annotations

import math
import os
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from eb_pytorch.machine import host
from eb_pytorch.units import MIB

# A row of `quota` or `lfs quota`: used, soft limit, hard limit and grace, for KiB and then for files.
_QUOTA_ROW = re.compile(r'(?<!\S)(\d+)\*?\s+(\d+)\s+(\d+)\s+(\S+)\s+(\d+)\*?\s+(\d+)\s+(\d+)\s+(\S+)')
DAY_SECONDS = 86400
# The folders that an install writes to, by the names that a user reads.
BUILD, TEMPORARY, SHARED_MEMORY, CACHE, INSTALL = 'build folder', 'TMPDIR', '/dev/shm', 'cache', 'install folder'
REMEDIES = {BUILD: 'give eb another --buildpath', TEMPORARY: 'give eb another --tmpdir',
            SHARED_MEMORY: 'mount a larger one, as with --shm-size in a container',
            CACHE: 'set EB_PYTORCH_CCACHE to another folder', INSTALL: 'give eb another --installpath'}
FULL_BYTES, FULL_SHARE = 16 * MIB, 0.02
# A compiler that fills a disk removes its files as it fails.
REMEMBERED_SECONDS = 60


class Room(NamedTuple):
    """An amount of disk. What has no limit is infinite."""
    bytes: float = math.inf
    inodes: float = math.inf


def nearest_existing(folder: Path) -> Path:
    return next(one for one in (folder, *folder.parents) if os.path.exists(one))


def free(folder: Path) -> Room:
    """Return what the file system has left. One that does not count blocks or inodes reports a total of none."""
    status = os.statvfs(nearest_existing(folder))
    return Room(status.f_bavail * status.f_frsize if status.f_blocks else math.inf,
                status.f_favail if status.f_files else math.inf)


def has_filled(at_first: Room, now: Room) -> bool:
    """Return whether a disk is as good as full. A small one is not, merely for being small."""
    return now.inodes < 1 or now.bytes <= min(FULL_BYTES, FULL_SHARE * at_first.bytes)


class Disk(NamedTuple):
    """The disk of a folder, at its fullest in the last minute."""
    folder: str
    free_bytes: float = math.inf
    is_full: bool = False
    device: int = 0


class Watch:
    """Follows how full the disks of some folders are."""

    def __init__(self, folders: Mapping[str, Path]) -> None:
        self._disks = {name: Disk(str(folder)) for name, folder in folders.items()}
        self._at_first: dict[str, Room] = {}
        self._fullest_at = dict.fromkeys(folders, 0.0)

    def look(self) -> dict[str, Disk]:
        for name, before in self._disks.items():
            with suppress(OSError):  # eb may have removed the folder just now
                folder = nearest_existing(Path(before.folder))
                room, now = free(folder), time.monotonic()
                is_full = has_filled(self._at_first.setdefault(name, room), room)
                left = room.bytes if room.inodes else 0
                if left <= before.free_bytes or now - self._fullest_at[name] > REMEMBERED_SECONDS:
                    self._disks[name] = Disk(before.folder, left, is_full, folder.stat().st_dev)
                    self._fullest_at[name] = now
        return dict(self._disks)


def left_of_the_quota(mount_point: str, filesystem: str | None) -> Room:
    """Return what this user may still write there. A project's quota shows in `free` instead."""
    command = (['lfs', 'quota', '-q', '-u', str(os.getuid())] if filesystem == 'lustre' else
               ['quota', '--user', '--group', '--no-wrap', '--raw-grace', '--filesystem-list'])
    return parse_quota(host.output_of(*command, mount_point, must_succeed=False) or '')


def parse_quota(text: str) -> Room:
    rows = _QUOTA_ROW.findall(text)
    return Room(min((_left_of(*row[:4]) for row in rows), default=math.inf) * 1024,
                min((_left_of(*row[4:]) for row in rows), default=math.inf))


def _left_of(used: str, soft: str, hard: str, grace: str) -> float:
    """Return what one quota has left. Over the soft limit, writes fail once the grace period has ended.

    `quota` gives that end as a Unix time, and `lfs quota` the time left, as in 6d23h. An install may take a day.
    """
    has_time = int(grace) > time.time() + DAY_SECONDS if grace.isdecimal() else re.match(r'\d+[wd]', grace)
    is_stopped = 0 < int(soft) < int(used) and grace not in ('0', '-') and not has_time
    return 0 if is_stopped else max(0, (int(hard) or int(soft) or math.inf) - int(used))


def taken_by(folder: Path) -> Room:
    """Return what a folder takes, with all below it. Links are not followed."""
    blocks = inodes = 0
    for parent, folders, files in os.walk(folder):
        for name in (*folders, *files):
            with suppress(OSError):
                blocks += os.lstat(os.path.join(parent, name)).st_blocks
                inodes += 1
    return Room(blocks * 512, inodes)
