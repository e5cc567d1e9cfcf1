"""Check that this EasyBuild, its Python and the settings are fit for the plugin.

This module is loaded first, so it imports only what any release of EasyBuild has.
"""
from __future__ import annotations

import importlib
import os
import sys
from functools import cache
from typing import Any

import easybuild.easyblocks
from easybuild.framework.easyconfig import CUSTOM
from easybuild.tools.build_log import EasyBuildError, print_warning
from easybuild.tools.version import VERSION as FRAMEWORK_VERSION

from eb_pytorch import paths, settings
from eb_pytorch.errors import UserError
from eb_pytorch.planning import estimate

OLDEST_EASYBUILD = (5, 2)
EASYBLOCKS_VERSION = getattr(easybuild.easyblocks, 'VERSION', FRAMEWORK_VERSION)


@cache
def check() -> None:
    """Raise for an old EasyBuild or a bad setting. eb loads us as it starts, so not even a dependency is built."""
    for part, version in (('framework', FRAMEWORK_VERSION), ('easyblocks', EASYBLOCKS_VERSION)):
        if _release(version) < OLDEST_EASYBUILD:
            raise EasyBuildError('easybuild-pytorch needs EasyBuild 5.2 or later, and this has %s %s. Upgrade '
                                 'EasyBuild, or leave out our --include-easyblocks and --hooks.', part, version)
    try:
        estimate.load_site_estimator(settings.load(os.environ).estimator)
    except UserError as error:
        raise EasyBuildError('%s', str(error)) from None


@cache
def has_psutil() -> bool:
    """Return whether psutil can be imported. If the plugin has an environment of its own (pipx), that one will do."""
    sys.path.append(str(paths.PACKAGE.parent))
    try:
        importlib.import_module('psutil')
    except ImportError:
        return False
    finally:
        del sys.path[-1]
    return True


@cache
def warn_of_psutil() -> None:
    """Warn once that psutil is missing. Call it only for PyTorch: eb loads us for any software."""
    print_warning('easybuild-pytorch is off, and PyTorch is built the stock way: the Python that runs eb has no '
                  f'psutil. Run: {sys.executable} -m pip install psutil')


def easyconfig_parameters() -> dict[str, list[Any]]:
    """Return our settings as eb's custom parameters. An easyconfig may have them even where the plugin is off."""
    return {setting.parameter: [None, f'{setting.meaning}. ${setting.variable} wins over this.', CUSTOM]
            for setting in settings.TABLE if setting.per_build}


def sets_acl_flags() -> bool:
    """Return whether the stock easyblock builds with ACL where that is a dependency."""
    return _release(EASYBLOCKS_VERSION) >= (5, 3)


def _release(version: object) -> tuple[int, ...]:
    return tuple(int(number) for number in str(version).split('.')[:2])
