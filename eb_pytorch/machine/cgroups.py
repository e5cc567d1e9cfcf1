"""Find the cgroup folders of this process, from /proc."""
from __future__ import annotations

import re
from pathlib import Path
from typing import NamedTuple

from eb_pytorch.machine.kernel_files import read

ROOT = Path('/')


class Mount(NamedTuple):
    root: str
    point: str
    type: str
    options: list[str]


class Cgroup(NamedTuple):
    version: int
    folders: list[Path]
    """The process's own, then each ancestor that can be seen."""


def mounts(root: Path = ROOT) -> list[Mount]:
    found = []
    for line in (read(root / 'proc/self/mountinfo') or '').split('\n'):
        before, _, after = line.partition(' - ')
        paths, kind = before.split(' ')[3:5], after.split(' ')
        if len(paths) == 2 and len(kind) >= 3:
            mount_root, point = (re.sub(r'\\([0-3][0-7]{2})', lambda code: chr(int(code[1], 8)), p) for p in paths)
            found.append(Mount(mount_root, point, kind[0], kind[2].split(',')))
    return found


def find(controller: str, root: Path = ROOT) -> Cgroup:
    """Return this process's cgroup for a controller. On a hybrid host a controller belongs to v1 if v1 lists it."""
    paths = {}
    for line in (read(root / 'proc/self/cgroup') or '').split('\n'):
        fields = line.split(':', 2)
        if len(fields) == 3:
            paths.update(dict.fromkeys(fields[1].split(','), fields[2]))
    version, path = (1, paths[controller]) if controller in paths else (2, paths.get(''))
    if path is None:
        return Cgroup(version, [])
    views = [_visible_folders(root, mount, path) for mount in mounts(root)
             if (mount.type == 'cgroup2' if version == 2 else mount.type == 'cgroup' and controller in mount.options)]
    return Cgroup(version, max(views, key=len, default=[]))


def _visible_folders(root: Path, mount: Mount, path: str) -> list[Path]:
    own, mounted = ([part for part in text.split('/') if part] for text in (path, mount.root))
    top = root / mount.point.lstrip('/')
    below = own[len(mounted):]
    if own[:len(mounted)] == mounted and '..' not in below:
        return [top.joinpath(*below[:depth]) for depth in range(len(below), -1, -1)]
    # A mount from above our cgroup namespace shows an ancestor, but not the way down from it.
    if set(mounted) == {'..'} and len(mounted) > own.count('..'):
        return [top]
    return []
