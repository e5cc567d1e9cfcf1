"""Set ccache up so that it hits under eb, and never falsely. The launcher adds what only the command can tell."""
from __future__ import annotations

import math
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
from eb_pytorch.records.model import Run

NAME = 'ccache'
OLDEST = (4, 4)  # the first that tells of each compile whether it was a hit
HOW_TO_GET_IT = ('Put ccache {}.{} or later in PATH, install it as a module, or set EB_PYTORCH_CCACHE=on and pass '
                 '--robot and --hooks=$(eb-pytorch path hooks)').format(*OLDEST)
# Each entry of ours has it in its header, from ccache 4.5 on. That lets `clean` tell them from a site's own.
NAMESPACE = 'easybuild-pytorch'
# The releases whose keys were others, so that none of their entries is used.
EARLIER_RELEASES = re.compile(r'0\.[1-3]\..*')
LARGEST_SIZE = 10 * units.GIB
# The install may need the same disk.
SHARE_OF_FREE_SPACE = 0.25
# A site's ccache.conf may trade safety for hits, and a variable wins over it. Direct mode checks only the headers that
# a file read last time, so it misses a new one that hides one of them, or that turns a __has_include.
SAFE = {'CCACHE_IGNOREOPTIONS': '', 'CCACHE_IGNOREHEADERS': '', 'CCACHE_COMPILER': '', 'CCACHE_PATH': '',
        'CCACHE_NOHARDLINK': '1', 'CCACHE_NODEPEND': '1', 'CCACHE_NODIRECT': '1', 'CCACHE_NOREADONLY_DIRECT': '1',
        'CCACHE_NOHASHDIR': '1'}
# These would contradict SAFE. CCACHE_DISABLE is set for the tests, and some easyconfigs compile in the test step.
UNSET = ['CCACHE_DISABLE', 'CCACHE_NOHASHDIR',
         *(name.replace('_NO', '_', 1) for name in SAFE if name.startswith('CCACHE_NO'))]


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

    def size_of(self, folder: Path) -> Room:
        stats = dict(re.findall(r'(?m)^(\w+)\t(\d+)$', self.output_of('--print-stats', CCACHE_DIR=str(folder)) or ''))
        return Room(int(stats.get('cache_size_kibibyte', 0)) * 1024, int(stats.get('files_in_cache', 0)))

    def settings(self, only_in: Path | None = None) -> dict[str, str]:
        """Return the settings of ccache that are not at their defaults: the user's, or those `only_in` one file."""
        environment = {**os.environ, **self.variables}
        if only_in:
            environment = {name: value for name, value in environment.items() if not name.startswith('CCACHE_')}
            environment['CCACHE_CONFIGPATH'] = str(only_in)
        if (shown := host.output_of(self.path, '--show-config', environment=environment)) is None:
            raise UserError(f"'{self.path} --show-config' fails, so a ccache.conf or a CCACHE_ variable is damaged")
        lines = re.findall(r'(?m)^\((.*?)\) (\w+) = (.+)$', shown)
        return {name: _size_as_written(origin) if name == 'max_size' else value
                for origin, name, value in lines if origin != 'default'}


class Cache(NamedTuple):
    """The folder in which ccache keeps this build's files."""
    program: Program
    folder: Path
    limit: str
    most_files: str
    is_writable: bool
    salt: str
    """It is part of every key."""
    umask: str | None = None
    """The one that lets all who may write to the folder also write to its entries."""
    configuration: str = ''
    """A ccache.conf with the user's settings and the folder's own. It may hold the password of a remote storage."""

    @property
    def limit_in_words(self) -> str:
        return f'up to {units.size(limit)}' if (limit := _bytes_in(self.limit)) else 'with no size limit'

    def size(self) -> Room:
        return self.program.size_of(self.folder)

    def for_launcher(self, base: Path | None, own_folder: Path) -> dict[str, Any]:
        """Return what the launcher needs in order to use this cache.

        Paths below `base` become relative, so that it may be another folder next time.
        """
        variables = {
            **self.program.variables, **SAFE, 'CCACHE_DIR': str(self.folder), 'CCACHE_MAXSIZE': self.limit,
            'CCACHE_MAXFILES': self.most_files, 'CCACHE_NAMESPACE': NAMESPACE,
            'CCACHE_BASEDIR': str(base or ''), 'CCACHE_TEMPDIR': str(own_folder / 'ccache'),
            **({'CCACHE_UMASK': self.umask} if self.umask else {}),
            **({} if self.is_writable else {'CCACHE_READONLY': '1', 'CCACHE_NOSTATS': '1'})}
        if not base:
            variables['CCACHE_HASHDIR'] = variables.pop('CCACHE_NOHASHDIR')
        return {'program': self.program.path, 'salt': self.salt, 'variables': variables, 'unset': UNSET,
                'configuration': self.configuration}


def in_path() -> Program | None:
    program = Program(shutil.which(NAME) or NAME, {})
    return program if program.works() else None


def folder_of(program: Program | None, given: Path | None, default: Path) -> Path:
    """Return the `given` folder, else that of the site's ccache.conf, else `default`."""
    return given or Path(program.settings().get('cache_dir', default) if program else default)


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
    # Once we set CCACHE_DIR, ccache reads that folder's ccache.conf in place of the user's. We give it both.
    of_the_user, own = program.settings(), program.settings(only_in=folder / 'ccache.conf')
    if 'cache_dir' in of_the_user and Path(of_the_user['cache_dir']).resolve() == folder.resolve():
        own.update(of_the_user)
    both, mode = {**of_the_user, **own}, folder.stat().st_mode
    limit = own.get('max_size') or _limit(of_the_user.get('max_size'), program.size_of(folder).bytes, free)
    is_shared = mode & stat.S_IWGRP and 'umask' not in both
    return Cache(program, folder, limit, own.get('max_files', '0'), _is_writable(folder), salt,
                 umask=f'{~mode & 0o777:03o}' if is_shared else None,
                 configuration=''.join(f'{name} = {value}\n' for name, value in both.items()))


def _limit(of_the_user: str | None, held: float, free: float) -> str:
    """Return the limit of a cache that has none of its own. It is never below what the cache holds."""
    def is_within(limit: float) -> bool:
        return held <= limit * 1.1  # ccache lets a cache grow a little beyond its limit

    if of_the_user and is_within(_bytes_in(of_the_user) or math.inf):
        return of_the_user
    with_room = held + min(LARGEST_SIZE, SHARE_OF_FREE_SPACE * free)
    # Whoever has let a cache grow beyond our own limit means to keep what is in it.
    limit = min(with_room, max(held, LARGEST_SIZE)) if is_within(LARGEST_SIZE) else with_room
    return f'{math.ceil(limit / units.MIB) or 1}Mi'


def _size_as_written(origin: str) -> str:
    """Return max_size as the user wrote it. ccache shows it rounded, and a cache would be cut to that."""
    if origin == 'environment':
        return os.environ['CCACHE_MAXSIZE']
    return str(re.findall(r'(?m)^\s*max_size\s*=(.*)', Path(origin).read_text(errors='replace'))[-1].strip())


def _bytes_in(size: str) -> float:
    """Return the bytes in a size as ccache reads it, such as `100G`, `5.0 GiB`, or `20` for gigabytes."""
    number, prefix, is_binary = re.findall(r'([\d.]+) *([kKMGT]?)(i?)', size)[0]
    return float(float(number) * (1024 if is_binary else 1000) ** ' KMGT'.index(prefix.upper() or 'G'))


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
    """Return what to tell the user if, of the `earlier` runs, only those of earlier releases filled this cache."""
    releases = sorted({run.facts.plugin or '' for run in earlier if run.compile and run.compile.cache == str(folder)})
    if not (releases and all(map(EARLIER_RELEASES.fullmatch, releases))):
        return None
    return (f'The files that easybuild-pytorch {" and ".join(releases)} put in the compile cache are not used by this '
            'release, so they are compiled again. CHANGELOG.rst says why, and which installs should be rebuilt.')


def _is_writable(folder: Path) -> bool:
    try:
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            return bool(file.write(b'.'))
    except OSError:
        return False
