"""Watch how much room the build has to write in. A compiler that fills a disk removes its files as it fails."""
from __future__ import annotations

import math
import os
from contextlib import suppress

from eb_pytorch.compiling.failure import Disk

REMEMBERED_SECONDS = 60


class Disks:
    """The build folder and TMPDIR, each with the least room that it had in the last minute."""

    def __init__(self, build_folder: str, temporary_folder: str) -> None:
        self.by_name = {
            'the build folder': Disk(build_folder, math.inf, 'Make room there, or give eb another --buildpath.'),
            'TMPDIR': Disk(temporary_folder, math.inf, 'Make room there, or give eb another --tmpdir.')}
        self._lowest_at = dict.fromkeys(self.by_name, 0.0)

    def look(self, now: float) -> None:
        for name, disk in self.by_name.items():
            with suppress(OSError):
                status = os.statvfs(disk.folder)
                free = 0 if status.f_files and not status.f_favail else status.f_bavail * status.f_frsize
                is_forgotten = now - self._lowest_at[name] > REMEMBERED_SECONDS
                if status.f_blocks and (free <= disk.least_free_bytes or is_forgotten):
                    self.by_name[name], self._lowest_at[name] = disk._replace(least_free_bytes=free), now
