"""Find a ccache for a build: in PATH, as a module, or as an easyconfig for the hooks to add."""
from __future__ import annotations

import os
import shutil
from typing import Any

from easybuild.tools import LooseVersion
from easybuild.tools.build_log import EasyBuildError
from easybuild.tools.config import build_option
from easybuild.tools.modules import modules_tool

from eb_pytorch.compiling import cache
from eb_pytorch.compiling.cache import NAME, Program
from eb_pytorch.errors import UserError
from eb_pytorch.install.eb import dependencies


def add_build_dependency(ec: Any) -> str | None:
    """Add ccache to the build dependencies, for EB_PYTORCH_CCACHE=on. Return its version, if one was added."""
    if dependencies.written(ec, NAME):
        return None
    usable = [found for found in dependencies.easyconfigs_of(ec, NAME, with_system=True)
              if LooseVersion(found.version) >= LooseVersion('{}.{}'.format(*cache.OLDEST))
              and not dependencies.is_filtered(ec, NAME, found.version)]
    installed = set(modules_tool().available(f'{NAME}/'))
    chosen = max(usable, default=None, key=lambda found: (
        found.module in installed, not found.is_system, LooseVersion(found.version)))
    eb_would_get_it = build_option('robot') or build_option('dry_run')
    if chosen and (chosen.module in installed or eb_would_get_it or not cache.in_path()):
        ec['builddependencies'] = [*ec.get_ref('builddependencies'),
                                   dependencies.entry(NAME, chosen.version, chosen.is_system)]
        return chosen.version
    if not installed and not cache.in_path():
        raise UserError('EB_PYTORCH_CCACHE asks for a cache, but ccache is not installed, and no easyconfig of it for '
                        'this toolchain is in the robot path (or it is in --filter-deps). Add one, put ccache in PATH, '
                        'or set EB_PYTORCH_CCACHE=auto.')
    return None


def require(block: Any) -> None:
    """Raise if no ccache is to be had. This runs before anything is fetched."""
    if not (NAME in block.cfg.dependency_names() or cache.in_path() or block.modules_tool.available(f'{NAME}/')):
        raise EasyBuildError('EB_PYTORCH_CCACHE asks for a cache, but there is no ccache. %s.', cache.HOW_TO_GET_IT)


def find(block: Any) -> Program | None:
    """Return the ccache in PATH, else that of the most fitting module. The dependencies must be loaded."""
    if program := cache.in_path():
        return program
    ours = f'GCCcore-{os.environ.get("EBVERSIONGCCCORE")}'
    modules = sorted(block.modules_tool.available(f'{NAME}/'), reverse=True,
                     key=lambda module: (module.endswith(ours), 'GCC' not in module, LooseVersion(module)))
    return next(filter(None, (_from_module(block.modules_tool, module) for module in modules)), None)


def _from_module(tool: Any, module: str) -> Program | None:
    """Return the ccache of a module. That does not stay loaded: it and its dependencies have no part in the build."""
    loaded = dependencies.environment_with(tool, module)
    if not loaded:
        return None
    path, libraries = shutil.which(NAME, path=loaded.get('PATH')), loaded.get('LD_LIBRARY_PATH')
    # The compiler inherits this, so the build's own libraries stay in front.
    search = os.pathsep.join(filter(None, (os.environ.get('LD_LIBRARY_PATH'), libraries)))
    candidates = (Program(path or NAME, variables) for variables in ({}, {'LD_LIBRARY_PATH': search}))
    return next((program for program in candidates if program.works()), None)
