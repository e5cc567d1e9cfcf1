"""The library that makes PyTorch fast on each kind of CPU: which versions fit, and whether a build can use it."""
from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from eb_pytorch.compiling import options
from eb_pytorch.errors import UserError

AARCH64, X86_64 = 'AArch64', 'x86_64'  # as EasyBuild spells them


class Versions(NamedTuple):
    """The versions of a library for one release of PyTorch."""
    preferred: str
    trusted: tuple[str, str]
    """The oldest and the newest release that are known to work."""
    oldest: str | None = None
    newest: str | None = None
    """Versions beyond these two are known to fail the compile."""

    def allows(self, version: str) -> bool:
        return _key(self.oldest or '') <= _key(version) and (not self.newest or _key(version)[:2] <= _key(self.newest))

    def is_trusted(self, version: str) -> bool:
        return self.allows(version) and _key(self.trusted[0]) <= _key(version)[:2] <= _key(self.trusted[1])

    def __str__(self) -> str:
        oldest, newest = (self.oldest, self.newest) if self.oldest else self.trusted
        return oldest if oldest == newest else f'{oldest} to {newest}' if newest else f'{oldest} or later'


class Library(NamedTuple):
    """All that differs between the libraries."""
    short: str
    """Its name in messages, and in its setting."""
    module: str
    architecture: str
    fits: Mapping[tuple[int, int], Versions]
    flags: Mapping[str, str]
    """The options that make the build use it."""
    root_variable: str
    header: str
    files: Sequence[str]
    not_asked: str
    """The value of its setting that does not insist on it."""
    licence: str | None = None
    """The name that eb's --accept-eula-for needs in order to install it."""
    toolchains: str = ''
    """A pattern for the names of the toolchains that include it."""

    @property
    def setting(self) -> str:
        return f'EB_PYTORCH_{self.short}'

    @property
    def module_variable(self) -> str:
        return f'EBROOT{self.module.upper()}'

    def is_part_of(self, toolchain: str) -> bool:
        return bool(re.fullmatch(self.toolchains, toolchain.partition('/')[0]))

    def fit_for(self, pytorch: str) -> Versions | None:
        return next((fit for release, fit in self.fits.items() if release == _key(pytorch)[:2]), None)


# Upstream is retiring ACL, whose numbers go on from 52.
_UP_TO_25 = ('0', '25.04')
# oneDNN's own version check never fires, so a wrong version would fail deep in the compile.
ACL = Library(
    'ACL', 'ArmComputeLibrary', AARCH64,
    fits={(2, 1): Versions('23.05.1', _UP_TO_25, '22.08'), (2, 3): Versions('23.08', _UP_TO_25, '23.02.1', '23.08'),
          (2, 6): Versions('24.04', _UP_TO_25, '24.04'), (2, 7): Versions('25.02', _UP_TO_25, '24.11.1'),
          (2, 9): Versions('25.02', _UP_TO_25, '24.11.1'),
          (2, 13): Versions('53.2.0', ('53.2', '53.2'), '24.11.1')},  # as in upstream's easyconfig
    flags={'USE_MKLDNN': 'ON', 'USE_MKLDNN_ACL': 'ON'}, root_variable='ACL_ROOT_DIR', header='arm_compute/graph.h',
    files=('libarm_compute.so', 'libarm_compute_graph.so'), not_asked='auto')
# With MKL 2024, some FFTs of an older PyTorch raise an error unless it is patched (PyTorch issue 154477).
_BEFORE_2024 = Versions('2023.2.0', ('2022.1', '2023.2'))
MKL = Library(
    'MKL', 'imkl', X86_64,
    fits={(2, 1): _BEFORE_2024, (2, 3): _BEFORE_2024, (2, 6): _BEFORE_2024, (2, 7): _BEFORE_2024,
          (2, 9): Versions('2024.2.0', ('2024.2', '2024.2'))},
    flags={'BLAS': 'MKL'}, root_variable='MKLROOT', header='mkl.h',
    files=('libmkl_core.so', 'libmkl_intel_lp64.so', 'libmkl_gnu_thread.so'), not_asked='off', licence='Intel-oneAPI',
    toolchains=r'intel(cuda|-para)?|\w+mklc?')
ALL = (ACL, MKL)


def _key(version: str) -> tuple[int, ...]:
    """Return a version's numbers, so that 23.08.1 can be taken as a 23.08. A name such as "main" has none."""
    match = re.match(r'v?(\d+(?:\.\d+)*)', version)
    return tuple(map(int, match[1].split('.'))) if match else ()


def is_before(version: str, release: tuple[int, int]) -> bool:
    return _key(version) < release


def choose(library: Library, pytorch: str, available: Iterable[str]) -> str | None:
    """Return the preferred version, else the oldest that is known to fit."""
    fit = library.fit_for(pytorch)
    fitting = sorted((version for version in available if fit and fit.is_trusted(version)), key=_key)
    return fit.preferred if fit and fit.preferred in fitting else next(iter(fitting), None)


def check_version(library: Library, pytorch: str, version: str) -> str | None:
    """Refuse a version that cannot work. Return a warning if the table does not tell."""
    fit = library.fit_for(pytorch)
    if fit and _key(version) and not fit.allows(version):
        raise UserError(f'PyTorch {pytorch} cannot use {library.module} {version}: it needs {fit}. '
                        f'Depend on {fit.preferred}, or set {library.setting}=off.')
    if not fit or not fit.is_trusted(version):
        return (f'It is not known whether PyTorch {pytorch} can use {library.module} {version}. If the compile or its '
                'tests fail, '
                + (f'depend on {fit.preferred}.' if fit else f'try another version, or set {library.setting}=off.'))
    return None


def obstacle(library: Library, setting: str, architecture: str, given: Mapping[str, str]) -> str | None:
    """Return why this build does not get the library whatever its dependencies, or None.

    Under `on`, raise UserError instead. But a library that has no `auto` may be `on` for all of a site's machines.
    """
    if setting == 'off':
        return f'{library.setting} is off'
    is_elsewhere = architecture != library.architecture
    against = [f'{flag}={given[flag]}' for flag, value in library.flags.items() if given.get(flag) and (
        options.is_off(given[flag]) if value == 'ON' else given[flag].strip('\'";') != value)]
    if setting == 'on' and not (is_elsewhere and library.not_asked == 'off'):
        if against:
            raise UserError(f'{library.setting}=on conflicts with {against[0]}, which leaves {library.short} out. '
                            f'Remove that option, or set {library.setting}={library.not_asked}.')
        if is_elsewhere:
            raise UserError(f'{library.setting}=on needs {library.architecture.lower()}, and this machine is '
                            f'{architecture}. Build on such a node, or set {library.setting}={library.not_asked}.')
    if is_elsewhere:
        return f'this machine is {architecture}, not {library.architecture.lower()}'
    return f'you set {against[0]}' if against else None


def folder_of_its_files(library: Library, root: Path) -> Path:
    """Return the folder with the libraries of a complete installation, or raise UserError."""
    folder = max((root / name for name in ('lib', 'lib64', 'lib/intel64', 'build')),
                 key=lambda candidate: sum((candidate / name).is_file() for name in library.files))
    missing = [folder / name for name in library.files if not (folder / name).is_file()]
    if not any((root / top / library.header).is_file() for top in ('include', '.')):
        missing.insert(0, root / 'include' / library.header)
    if missing:
        raise UserError(f'The {library.module} in {root} is incomplete: it lacks '
                        f'{", ".join(str(path.relative_to(root)) for path in missing)}. '
                        f'Install it again with eb --rebuild, or set {library.setting}=off.')
    return folder
