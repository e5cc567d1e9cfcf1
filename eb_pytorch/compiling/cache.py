"""Set ccache up so that it hits under eb, and never falsely. The launcher adds what only the command can tell."""
from __future__ import annotations

import os
import re
import shutil
import stat
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from eb_pytorch import units
from eb_pytorch.errors import UserError
from eb_pytorch.machine import host
from eb_pytorch.machine.disks import Room
from eb_pytorch.paths import OWN_FOLDER
from eb_pytorch.records.model import Run

NAME = 'ccache'
OLDEST = (4, 4)  # the first that tells of each compile whether it was a hit
HOW_TO_GET_IT = ('Put ccache {}.{} or later in PATH, install it as a module, or set EB_PYTORCH_CCACHE=on and pass '
                 '--robot and --hooks=$(eb-pytorch path hooks)').format(*OLDEST)
# Its keys left out part of what went into a file, so none of its entries is used.
UNSAFE_RELEASE = '0.1.0'
LARGEST_SIZE = 10 * units.GIB
# The install may need the same disk.
SHARE_OF_FREE_SPACE = 0.25
# A site's ccache.conf may trade safety for hits, and a variable wins over it. Direct mode checks only the headers that
# a file read last time, so it misses a new one that hides one of them, or that turns a __has_include.
SAFE = {'CCACHE_IGNOREOPTIONS': '', 'CCACHE_IGNOREHEADERS': '', 'CCACHE_COMPILER': '', 'CCACHE_NOHARDLINK': '1',
        'CCACHE_NODEPEND': '1', 'CCACHE_NODIRECT': '1', 'CCACHE_NOREADONLY_DIRECT': '1', 'CCACHE_NOHASHDIR': '1'}
# These would contradict SAFE. CCACHE_DISABLE is set for the tests, and some easyconfigs compile in the test step.
UNSET = ['CCACHE_DISABLE', *(name.replace('_NO', '_', 1) for name in SAFE if name.startswith('CCACHE_NO'))]


class Program(NamedTuple):
    """A ccache that can be started."""
    path: str
    variables: Mapping[str, str]
    """The variables that it needs in order to start."""

    def works(self) -> bool:
        """Return whether it starts and is new enough. A damaged configuration gets a message of its own."""
        version = re.search(r'version (\d+)\.(\d+)', self.output_of('--version', CCACHE_CONFIGPATH=os.devnull) or '')
        return version is not None and tuple(map(int, version.groups())) >= OLDEST

    def output_of(self, *arguments: str, **variables: str) -> str | None:
        return host.output_of(self.path, *arguments, environment={**os.environ, **self.variables, **variables})


class Cache(NamedTuple):
    """The folder in which ccache keeps this build's files."""
    program: Program
    folder: Path
    limit: str
    is_writable: bool
    salt: str
    """It is part of every key."""
    umask: str | None = None
    """The one that lets all who may write to the folder also write to its entries."""

    def size(self) -> Room:
        shown = self.program.output_of('--print-stats', CCACHE_DIR=str(self.folder)) or ''
        stats = dict(re.findall(r'(?m)^(\w+)\t(\d+)$', shown))
        return Room(int(stats.get('cache_size_kibibyte', 0)) * 1024, int(stats.get('files_in_cache', 0)))

    def for_launcher(self, build_folder: Path) -> dict[str, Any]:
        """Return what the launcher needs in order to use this cache."""
        variables = {
            **self.program.variables, **SAFE, 'CCACHE_DIR': str(self.folder), 'CCACHE_MAXSIZE': self.limit,
            # Paths below it become relative, so the build folder may be another next time.
            'CCACHE_BASEDIR': str(build_folder), 'CCACHE_TEMPDIR': str(build_folder / OWN_FOLDER / 'ccache'),
            **({'CCACHE_UMASK': self.umask} if self.umask else {}),
            **({} if self.is_writable else {'CCACHE_READONLY': '1', 'CCACHE_NOSTATS': '1'})}
        return {'program': self.program.path, 'salt': self.salt, 'variables': variables, 'unset': UNSET}


def in_path() -> Program | None:
    program = Program(shutil.which(NAME) or NAME, {})
    return program if program.works() else None


def folder_of(program: Program | None, given: Path | None, default: Path) -> Path:
    """Return the `given` folder, else that of the site's ccache.conf, else `default`."""
    return given or Path(_configured(program).get('cache_dir', default) if program else default)


def open_cache(program: Program, given: Path | None, default: Path, salt: str = '') -> Cache:
    """Return the cache in the folder that `folder_of` chooses."""
    folder = folder_of(program, given, default)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if folder == default:
            _share_as_the_store_is(folder)
        free = shutil.disk_usage(folder).free
    except OSError as error:
        raise UserError(f'{folder} cannot be made ({error.strerror})') from None
    ours = max(1, int(min(LARGEST_SIZE, SHARE_OF_FREE_SPACE * free) / units.MIB))
    configured, mode = _configured(program, CCACHE_DIR=str(folder)), folder.stat().st_mode
    limit = configured.get('max_size', f'{ours}Mi').replace(' ', '').removesuffix('B')
    is_shared = mode & stat.S_IWGRP and 'umask' not in configured
    return Cache(program, folder, limit, _is_writable(folder), salt, f'{~mode & 0o777:03o}' if is_shared else None)


def _share_as_the_store_is(folder: Path) -> None:
    """If a group may write to the store, let it write to the cache in it too. Only the cache's owner can do that."""
    store, own = folder.parent.stat(), folder.stat()
    wanted = store.st_mode & 0o777 | stat.S_ISGID
    if store.st_mode & stat.S_IWGRP and (stat.S_IMODE(own.st_mode), own.st_gid) != (wanted, store.st_gid):
        for parent, _, _ in os.walk(folder, topdown=False):  # ccache replaces its files, and never rewrites one
            with suppress(PermissionError):
                os.chown(parent, -1, store.st_gid)
            with suppress(PermissionError):
                os.chmod(parent, wanted)


def about_old_entries(folder: Path, earlier: Sequence[Run]) -> str | None:
    """Return what to tell the user if, of the `earlier` runs, only those of the unsafe release filled this cache."""
    releases = {run.facts.plugin for run in earlier if run.compile and run.compile.cache == str(folder)}
    if releases != {UNSAFE_RELEASE}:
        return None
    return (f'What easybuild-pytorch {UNSAFE_RELEASE} put in the cache may be stale. It is set aside, and those files '
            'are compiled again. An install that took files from that cache after a source, a header or a flag had '
            'changed may have old code in it: rebuild it.')


def _configured(program: Program, **variables: str) -> dict[str, str]:
    """Return the settings of ccache that are not at their defaults."""
    shown = program.output_of('--show-config', **variables)
    if shown is None:
        raise UserError(f"'{program.path} --show-config' fails, so a ccache.conf or a CCACHE_ variable is damaged")
    return {name: value for origin, name, value in re.findall(r'(?m)^\((.*?)\) (\w+) = (.+)$', shown)
            if origin != 'default'}


def _is_writable(folder: Path) -> bool:
    try:
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            return bool(file.write(b'.'))
    except OSError:
        return False
