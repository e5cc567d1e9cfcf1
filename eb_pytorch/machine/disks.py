"""Probes of file systems: the room that a folder has, and the room that it takes."""
from __future__ import annotations

import math
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from eb_pytorch.machine import host

# A row of `quota` or `lfs quota`: used, soft limit, hard limit and grace, for KiB and then for files.
_QUOTA_ROW = re.compile(r'(?<!\S)(\d+)\*?\s+(\d+)\s+(\d+)\s+\S+\s+(\d+)\*?\s+(\d+)\s+(\d+)\s+\S+')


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


def left_of_the_quota(mount_point: str, filesystem: str | None) -> Room:
    """Return what this user may still write there. A project's quota shows in `free` instead."""
    command = (['lfs', 'quota', '-q', '-u', str(os.getuid())] if filesystem == 'lustre' else
               ['quota', '--user', '--group', '--no-wrap', '--raw-grace', '--filesystem-list'])
    return parse_quota(host.output_of(*command, mount_point, must_succeed=False) or '')


def parse_quota(text: str) -> Room:
    rows = [list(map(int, row)) for row in _QUOTA_ROW.findall(text)]

    def left(column: int) -> float:
        limits = ((row[column + 2] or row[column + 1], row[column]) for row in rows)
        return min((max(0, limit - used) for limit, used in limits if limit), default=math.inf)

    return Room(left(0) * 1024, left(3))


def taken_by(folder: Path) -> Room:
    """Return what a folder takes, with all below it. Links are not followed."""
    blocks = inodes = 0
    for parent, folders, files in os.walk(folder):
        for name in (*folders, *files):
            with suppress(OSError):
                blocks += os.lstat(os.path.join(parent, name)).st_blocks
                inodes += 1
    return Room(blocks * 512, inodes)
