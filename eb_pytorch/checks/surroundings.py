"""Checks of what the tests need from the node besides room: sockets, programs in their folders, and open files."""
from __future__ import annotations

import os
import resource
from collections.abc import Mapping
from pathlib import Path

from eb_pytorch.machine import disks, sockets
from eb_pytorch.records import model
from eb_pytorch.records.model import Check

SOCKETS, PROGRAMS, OPEN_FILES = 'sockets', 'noexec', 'open files'
# The usual limit, under which the stock easyconfigs are tested.
FEWEST_OPEN_FILES = 1024


def of_sockets(temporary_folder: Path) -> Check:
    if (length := len(os.fsencode(temporary_folder))) > (most := min(sockets.LONGEST_TMPDIRS)):
        return Check(SOCKETS, model.WARNING, (
            f'TMPDIR is too long for a socket: {temporary_folder} has {length} characters, and '
            f'{most} is the most. Tests with worker processes would fail or hang. Give eb a shorter --tmpdir.'))
    return Check(SOCKETS, model.OK, 'TMPDIR is short enough for a socket.')


def of_programs(folders: Mapping[str, Path]) -> Check:
    for name in (disks.TEMPORARY, disks.BUILD):
        if os.statvfs(disks.nearest_existing(folders[name])).f_flag & os.ST_NOEXEC:
            return Check(PROGRAMS, model.WARNING, f'{folders[name]} ({name}) is mounted noexec, so what is compiled '
                                                  f'there cannot be run. Remount it, or {disks.REMEDIES[name]}.')
    return Check(PROGRAMS, model.OK, 'Programs can run from TMPDIR and the build folder.')


def of_open_files() -> Check:
    if 0 <= (limit := resource.getrlimit(resource.RLIMIT_NOFILE)[0]) < FEWEST_OPEN_FILES:
        return Check(OPEN_FILES, model.WARNING, f'A process may open only {limit} files, and tests with worker '
                                                f"processes need more. Run 'ulimit -n {FEWEST_OPEN_FILES}' before eb.")
    return Check(OPEN_FILES, model.OK, 'The limit on open files is high enough.')
