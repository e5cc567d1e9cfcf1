"""What we need of this EasyBuild, its Python and the settings."""
from __future__ import annotations

import importlib
import os
import sys
from functools import cache
from typing import Any

import easybuild.easyblocks
from easybuild.framework.easyconfig import CUSTOM
from easybuild.tools.build_log import EasyBuildError
from easybuild.tools.version import VERSION as FRAMEWORK_VERSION

from eb_pytorch import paths, settings
from eb_pytorch.glue.console import Console, as_easybuild_errors
from eb_pytorch.planning import estimate

OLDEST_EASYBUILD = (5, 2)
EASYBLOCKS_VERSION = getattr(easybuild.easyblocks, 'VERSION', FRAMEWORK_VERSION)


@cache
def check_requirements() -> None:
    """eb loads the easyblock and the hooks as it starts, so this stops it before it builds even a dependency."""
    for part, version in (('framework', FRAMEWORK_VERSION), ('easyblocks', EASYBLOCKS_VERSION)):
        if _release(version) < OLDEST_EASYBUILD:
            raise EasyBuildError('easybuild-pytorch needs EasyBuild 5.2 or later, and this has %s %s. Upgrade '
                                 'EasyBuild, or leave out our --include-easyblocks and --hooks.', part, version)
    with as_easybuild_errors():
        estimate.load_site_estimator(settings.load(os.environ).estimator)
    for warning in settings.misspellings(os.environ):
        Console().warn(warning)


@cache
def has_psutil() -> bool:
    """If the plugin has an environment of its own, as under pipx, the psutil there will do."""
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
    """Only where PyTorch is concerned: eb loads us for any software."""
    Console().warn('easybuild-pytorch is off, and PyTorch is built the stock way: the Python that runs eb has no '
                   f'psutil. Run: {sys.executable} -m pip install psutil')


def sets_acl_flags() -> bool:
    """Whether the stock easyblock builds with ACL where that is a dependency."""
    return _release(EASYBLOCKS_VERSION) >= (5, 3)


def _release(version: object) -> tuple[int, ...]:
    return tuple(int(number) for number in str(version).split('.')[:2])


def easyconfig_parameters() -> dict[str, list[Any]]:
    return {setting.parameter: [None, f'{setting.meaning}. ${setting.variable} wins over this.', CUSTOM]
            for setting in settings.TABLE if setting.per_build}


def settings_for(easyconfig: Any) -> settings.Settings:
    """The hooks file also meets easyconfigs of the stock easyblock, which lack our parameters."""
    return settings.load(os.environ, {name: easyconfig.get_ref(name) for name in easyconfig_parameters()
                                      if name in easyconfig})
