"""Load the stock easyblock, once it is known that this EasyBuild and these settings can work."""
from __future__ import annotations

import importlib.util
import os
import sys
import tempfile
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


@cache
def check_requirements() -> None:
    """eb loads the easyblock and the hooks as it starts, so this stops it before it builds even a dependency."""
    easyblocks_version = getattr(easybuild.easyblocks, 'VERSION', FRAMEWORK_VERSION)
    for part, version in (('framework', FRAMEWORK_VERSION), ('easyblocks', easyblocks_version)):
        if tuple(int(number) for number in str(version).split('.')[:2]) < OLDEST_EASYBUILD:
            raise EasyBuildError('easybuild-pytorch needs EasyBuild 5.2 or later, and this has %s %s. Upgrade '
                                 'EasyBuild, or leave out our --include-easyblocks and --hooks.', part, version)
    _import_psutil()
    with as_easybuild_errors():
        estimate.load_site_estimator(settings.load(os.environ).estimator)
    for warning in settings.misspellings(os.environ):
        Console().warn(warning)


def _import_psutil() -> None:
    """If the plugin has an environment of its own, as under pipx, the psutil there will do."""
    sys.path.append(str(paths.PACKAGE.parent))
    try:
        importlib.import_module('psutil')
    except ImportError:
        raise EasyBuildError('easybuild-pytorch needs psutil in the Python that runs eb. '
                             'Run: %s -m pip install psutil', sys.executable) from None
    finally:
        del sys.path[-1]


def load_easyblock() -> Any:
    """eb copies each easyblock to reprod/ under its file name. Under the same name as ours, one would be lost."""
    check_requirements()
    stock: Any = importlib.util.find_spec('easybuild.easyblocks.p.pytorch')
    link = os.path.join(tempfile.mkdtemp(prefix='stock-easyblock-'), 'pytorch_stock.py')
    os.symlink(stock.origin, link)
    spec: Any = importlib.util.spec_from_file_location('easybuild.easyblocks.pytorch_stock', link)
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.EB_PyTorch


def easyconfig_parameters() -> dict[str, list[Any]]:
    return {setting.parameter: [None, f'{setting.meaning}. ${setting.variable} wins over this.', CUSTOM]
            for setting in settings.TABLE if setting.per_build}


def settings_for(easyconfig: Any) -> settings.Settings:
    """The hooks file also meets easyconfigs of the stock easyblock, which lack our parameters."""
    return settings.load(os.environ, {name: easyconfig.get_ref(name) for name in easyconfig_parameters()
                                      if name in easyconfig})
