"""Set ccache up so that it hits under eb, and never falsely. The launcher adds what only the command can tell."""
from __future__ import annotations

import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from eb_pytorch import units
from eb_pytorch.compiling import identity
from eb_pytorch.errors import UserError
from eb_pytorch.machine import host

NAME = 'ccache'
OLDEST = (4, 4)  # the first that tells of each compile whether it was a hit
LARGEST_SIZE = 10 * units.GIB
# The install may need the same disk.
SHARE_OF_FREE_SPACE = 0.25
HEADER_SUFFIXES = ('.h', '.hh', '.hpp', '.hxx', '.cuh', '.inc', '.inl', '.tcc', '.def')
# A site's ccache.conf may trade safety for hits, and a variable wins over it.
SAFE = {'CCACHE_IGNOREOPTIONS': '', 'CCACHE_IGNOREHEADERS': '', 'CCACHE_NOHARDLINK': '1', 'CCACHE_NODEPEND': '1',
        'CCACHE_NOHASHDIR': '1'}


class Program(NamedTuple):
    path: str
    variables: Mapping[str, str]
    """What it needs in order to start."""

    def works(self) -> bool:
        """Apart from its configuration, which gets a message of its own."""
        version = re.search(r'version (\d+)\.(\d+)', self.output_of('--version', CCACHE_CONFIGPATH=os.devnull) or '')
        return version is not None and tuple(map(int, version.groups())) >= OLDEST

    def output_of(self, *arguments: str, **variables: str) -> str | None:
        return host.output_of(self.path, *arguments, environment={**os.environ, **self.variables, **variables})


class Cache(NamedTuple):
    program: Program
    folder: Path
    limit: str
    is_writable: bool

    def variables(self, build_folder: Path, header_folders: Iterable[Path]) -> dict[str, str]:
        return {
            **self.program.variables, **SAFE, 'CCACHE_DIR': str(self.folder), 'CCACHE_MAXSIZE': self.limit,
            # Paths below it become relative, so the build folder may be another next time.
            'CCACHE_BASEDIR': str(build_folder), 'CCACHE_TEMPDIR': str(build_folder / '.ccache-tmp'),
            # ccache checks the headers that a file included last time, and misses a new one that now hides one of
            # them. A change in this variable, which C and C++ ignore, makes it ask the preprocessor instead.
            'OBJC_INCLUDE_PATH': f'/{identity.digest(str(_header_names(header_folders)))}',
            **({} if self.is_writable else {'CCACHE_READONLY': '1', 'CCACHE_NOSTATS': '1'}),
        }


def in_path() -> Program | None:
    program = Program(shutil.which(NAME) or NAME, {})
    return program if program.works() else None


def open_cache(program: Program, given: Path | None, default: Path) -> Cache:
    """The folder is the given one, else that of the site's ccache.conf, else `default`. A site's size limit holds."""
    folder = given or Path(_configured(program).get('cache_dir', default))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        free = shutil.disk_usage(folder).free
    except OSError as error:
        raise UserError(f'{folder} cannot be made ({error.strerror})') from None
    ours = max(1, int(min(LARGEST_SIZE, SHARE_OF_FREE_SPACE * free) / units.MIB))
    limit = _configured(program, CCACHE_DIR=str(folder)).get('max_size', f'{ours}Mi')
    return Cache(program, folder, limit.replace(' ', '').removesuffix('B'), _is_writable(folder))


def _configured(program: Program, **variables: str) -> dict[str, str]:
    """The settings of ccache that someone has made."""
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


def _header_names(folders: Iterable[Path]) -> list[str]:
    return sorted(os.path.join(str(number), below[len(str(top)) + 1:], name) for number, top in enumerate(folders)
                  for below, _, names in os.walk(top) for name in names if name.endswith(HEADER_SUFFIXES))
