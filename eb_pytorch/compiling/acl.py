"""Which Arm Compute Library a PyTorch can use, and whether a build should use it."""
from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from eb_pytorch.compiling import options
from eb_pytorch.errors import UserError

NAME = 'ArmComputeLibrary'
AARCH64 = 'AArch64'  # as EasyBuild spells it
FLAGS = ('USE_MKLDNN', 'USE_MKLDNN_ACL')


class AclVersions(NamedTuple):
    oldest: str
    newest: str | None
    preferred: str
    needs_source_layout: bool = False
    trusted: tuple[str, str] = ('0', '25.04')
    """The versions for which "or later" is trusted. Upstream is retiring ACL, whose numbers go on from 52."""

    def is_known(self, version: str) -> bool:
        return _key(self.trusted[0]) <= _key(version)[:2] <= _key(self.trusted[1])

    def allows(self, version: str) -> bool:
        return _key(self.oldest) <= _key(version) and (not self.newest or _key(version)[:2] <= _key(self.newest))

    def __str__(self) -> str:
        return f'{self.oldest} to {self.newest}' if self.newest else f'{self.oldest} or later'


# oneDNN's own version check never fires, so a wrong version would fail deep in the compile.
FITS = {
    (2, 1): AclVersions('22.08', None, '23.05.1', needs_source_layout=True),
    (2, 3): AclVersions('23.02.1', '23.08', '23.08', needs_source_layout=True),
    (2, 6): AclVersions('24.04', None, '24.04'),
    (2, 7): AclVersions('24.11.1', None, '25.02'),
    (2, 9): AclVersions('24.11.1', None, '25.02'),
    (2, 13): AclVersions('24.11.1', None, '53.2.0', trusted=('53.2', '53.2')),  # as in upstream's easyconfig
}


def _key(version: str) -> tuple[int, ...]:
    """Return a version's numbers, so that 23.08.1 can be taken as a 23.08. A name such as "main" has none."""
    match = re.match(r'v?(\d+(?:\.\d+)*)', version)
    return tuple(map(int, match[1].split('.'))) if match else ()


def fit_for(pytorch: str) -> AclVersions | None:
    return next((fit for release, fit in FITS.items() if release == _key(pytorch)[:2]), None)


def needs_source_layout(pytorch: str) -> bool:
    fit = fit_for(pytorch)
    return fit.needs_source_layout if fit else _key(pytorch) < (2, 6)


def choose(pytorch: str, available: Iterable[str]) -> str | None:
    """Return the preferred version, else the oldest that is known to fit."""
    fit = fit_for(pytorch)
    fitting = sorted((version for version in available if fit and fit.allows(version) and fit.is_known(version)),
                     key=_key)
    return fit.preferred if fit and fit.preferred in fitting else next(iter(fitting), None)


def check_version(pytorch: str, version: str) -> str | None:
    """Refuse a version that cannot work. Returns a warning if the table does not tell."""
    fit = fit_for(pytorch)
    if fit and _key(version) and not fit.allows(version):
        raise UserError(f'PyTorch {pytorch} cannot use {NAME} {version}: it needs {fit}. '
                        f'Depend on {fit.preferred}, or set EB_PYTORCH_ACL=off.')
    if not fit or not fit.is_known(version):
        return (f'It is not known whether PyTorch {pytorch} can use {NAME} {version}. If the compile fails in oneDNN, '
                + (f'depend on {fit.preferred}.' if fit else 'try another version, or set EB_PYTORCH_ACL=off.'))
    return None


def obstacle(setting: str, architecture: str, given: Mapping[str, str]) -> str | None:
    """Return why this build gets no ACL whatever its dependencies, or None. Under `on`, raise UserError instead."""
    if setting == 'off':
        return 'EB_PYTORCH_ACL is off'
    switched_off = [f'{flag}={given[flag]}' for flag in FLAGS if options.is_off(given.get(flag, ''))]
    if switched_off and setting == 'on':
        raise UserError(f'EB_PYTORCH_ACL=on conflicts with {switched_off[0]}, which leaves ACL out. '
                        'Remove that option, or set EB_PYTORCH_ACL=auto.')
    if architecture != AARCH64:
        if setting == 'on':
            raise UserError(f'EB_PYTORCH_ACL=on needs aarch64, and this machine is {architecture}. '
                            'Build on an Arm node, or set EB_PYTORCH_ACL=auto.')
        return f'this machine is {architecture}, not aarch64'
    return f'you set {switched_off[0]}' if switched_off else None


def library_folder(root: Path) -> Path:
    """Return the folder with the libraries of a complete installation."""
    libraries = ('libarm_compute.so', 'libarm_compute_graph.so')
    folder = max((root / name for name in ('lib', 'lib64', 'build')),
                 key=lambda candidate: sum((candidate / name).is_file() for name in libraries))
    missing = [folder / name for name in libraries if not (folder / name).is_file()]
    if not any((root / top / 'arm_compute/graph.h').is_file() for top in ('include', '.')):
        missing.insert(0, root / 'include/arm_compute/graph.h')
    if missing:
        raise UserError(f'The {NAME} in {root} is incomplete: it lacks '
                        f'{", ".join(str(path.relative_to(root)) for path in missing)}. '
                        'Install it again with eb --rebuild, or set EB_PYTORCH_ACL=off.')
    return folder


def link_source_layout(root: Path, target: Path) -> None:
    """Make `target` look like ACL's source tree after a build, as the oneDNN of PyTorch 2.1 and 2.3 expects."""
    target.mkdir(parents=True)
    for name in ('arm_compute', 'support', 'src', 'utils'):
        found = [top / name for top in (root / 'include', root) if (top / name).is_dir()]
        if found:
            (target / name).symlink_to(found[0])
    (target / 'include').symlink_to(root / 'include')
    (target / 'build').symlink_to(library_folder(root))
