"""Check that this EasyBuild, its Python and the settings are fit for the plugin.

This module is loaded first, so it imports only what any release of EasyBuild has.
"""
from __future__ import annotations

import importlib
import os
import re
import sys
from functools import cache
from typing import Any

import easybuild.easyblocks
from easybuild.framework.easyconfig import CUSTOM
from easybuild.tools.build_log import EasyBuildError, print_warning
from easybuild.tools.version import VERSION as FRAMEWORK_VERSION

from eb_pytorch import exchange, paths, settings
from eb_pytorch.errors import UserError
from eb_pytorch.planning import estimate

OLDEST_EASYBUILD = (5, 2)
EASYBLOCKS_VERSION = getattr(easybuild.easyblocks, 'VERSION', FRAMEWORK_VERSION)


@cache
def start() -> None:
    """Do what must be done as eb starts. eb loads our files for any software, so only a PyTorch can be refused here."""
    if is_pytorch_named():
        check()
    if order := exchange.read_order(os.environ):
        os.environ['MODULEPATH'] = order.module_path  # a site's wrapper of eb may have set its own


def is_pytorch_named() -> bool:
    """Return whether eb's command line names a PyTorch to build. If not, it may be only an installed dependency."""
    return any(re.match(r'PyTorch-\d(?!.*-whl)', os.path.basename(word)) for word in sys.argv[1:])


def check() -> None:
    """Raise for an old EasyBuild or a bad setting."""
    if too_old := _what_is_too_old():
        raise EasyBuildError('easybuild-pytorch needs EasyBuild 5.2 or later, and this has %s. Upgrade EasyBuild, or '
                             'leave out our --include-easyblocks and --hooks.', too_old)
    try:
        estimate.load_site_estimator(settings.load(os.environ).estimator)
    except UserError as error:
        raise EasyBuildError('%s', str(error)) from None


def can_run() -> bool:
    return not _what_is_too_old() and _has_psutil()


def _what_is_too_old() -> str | None:
    versions = {'framework': FRAMEWORK_VERSION, 'easyblocks': EASYBLOCKS_VERSION}
    too_old = (f'{part} {version}' for part, version in versions.items() if _release(version) < OLDEST_EASYBUILD)
    return next(too_old, None)


@cache
def _has_psutil() -> bool:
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
def warn_that_it_is_off() -> None:
    """Warn once that the plugin cannot run. Call it only for PyTorch: eb loads us for any software."""
    why = ('it needs EasyBuild 5.2 or later.' if _what_is_too_old() else
           f'the Python that runs eb has no psutil. Run: {sys.executable} -m pip install psutil')
    print_warning(f'easybuild-pytorch is off, and PyTorch is built as without it: {why}')


def easyconfig_parameters() -> dict[str, list[Any]]:
    """Return our settings as eb's custom parameters. An easyconfig may have them even where the plugin is off."""
    return {setting.parameter: [None, f'{setting.meaning}. ${setting.variable} wins over this.', CUSTOM]
            for setting in settings.TABLE if setting.per_build}


def sets_acl_flags() -> bool:
    """Return whether the stock easyblock builds with ACL where that is a dependency."""
    return _release(EASYBLOCKS_VERSION) >= (5, 3)


def _release(version: object) -> tuple[int, ...]:
    return tuple(int(number) for number in str(version).split('.')[:2])
