"""Look up dependencies before eb has loaded them."""
from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterator
from typing import Any, NamedTuple

from easybuild.framework.easyconfig.constants import EASYCONFIG_CONSTANTS
from easybuild.framework.easyconfig.easyconfig import get_toolchain_hierarchy, process_easyconfig, robot_find_easyconfig
from easybuild.tools import environment
from easybuild.tools.build_log import EasyBuildError
from easybuild.tools.module_naming_scheme.utilities import det_full_ec_version
from easybuild.tools.modules import modules_tool
from easybuild.tools.robot import search_easyconfigs

from eb_pytorch.install.values import PYTORCH_VARIABLE

PYTORCH = 'PyTorch'


class Available(NamedTuple):
    """An easyconfig in the robot path."""
    name: str
    version: str
    toolchain_suffix: str

    @property
    def is_system(self) -> bool:
        return not self.toolchain_suffix

    @property
    def module(self) -> str:
        return f'{self.name}/{self.version}{self.toolchain_suffix}'


def entry(name: str, version: str, is_system: bool) -> tuple[object, ...]:
    """Return a dependency as an easyconfig writes it."""
    return (name, version, *(('', EASYCONFIG_CONSTANTS['SYSTEM'][0]) if is_system else ()))


def written(ec: Any, name: str) -> Any:
    """Return the dependency of this name, still as the easyconfig wrote it, or None."""
    for kind in ('dependencies', 'hiddendependencies', 'builddependencies'):
        for dependency in ec.get_ref(kind):
            its_name = dependency.get('name') if isinstance(dependency, dict) else dependency[0]
            if isinstance(its_name, str) and its_name.split('/')[0] == name:
                return dependency
    return None


def is_filtered(ec: Any, name: str, version: str) -> bool:
    return bool(ec.dep_is_filtered({'name': name, 'version': version}, ec.parse_filter_deps()))


def needs_no_licence(name: str, version: str) -> bool:
    """Return whether software of the system toolchain has a module, hidden or not, or accepts its licence itself."""
    parsed = process_easyconfig(robot_find_easyconfig(name, version), validate=False)[0]
    module = parsed['full_mod_name']
    return parsed['ec']['accept_eula'] or any(modules_tool().exist([module, '/.'.join(module.rsplit('/', 1))]))


def versions_of(ec: Any, name: str, is_system: bool) -> Iterator[str]:
    """Yield the versions that `ec` could depend on. The robot path is searched when the first is asked for."""
    for found in easyconfigs_of(ec, name, is_system):
        if found.is_system == is_system:
            yield found.version


def easyconfigs_of(ec: Any, name: str, with_system: bool = False) -> list[Available]:
    """Return the easyconfigs of this name that the toolchain of `ec` can depend on."""
    try:
        toolchains = get_toolchain_hierarchy(ec.get_ref('toolchain'))
    except EasyBuildError:  # the toolchain's own easyconfig is not in the robot path
        toolchains = [ec.get_ref('toolchain')]
    suffixes = [re.escape('-{name}-{version}'.format(**toolchain)) for toolchain in toolchains] + [''] * with_system
    pattern = re.compile(rf'^{name}-([0-9][0-9.]*)({"|".join(suffixes)})\.eb$')
    paths = search_easyconfigs(pattern.pattern, terse=True, consider_extra_paths=False, print_result=False)
    return [Available(name, *found.groups()) for path in paths if (found := pattern.match(os.path.basename(path)))]


def environment_with(tool: Any, module: str) -> dict[str, str] | None:
    """Return the environment as it would be with a module loaded, or None if that cannot be loaded."""
    before = dict(os.environ)
    try:
        tool.load([module])
        return dict(os.environ)
    except EasyBuildError:
        return None
    finally:
        environment.restore_env(before)


def include_pytorch(block: Any) -> bool:
    """Return whether PyTorch is among the dependencies, or theirs. One with no easyconfig is loaded to see."""
    waiting, seen, tool = list(block.cfg.dependencies()), set(), block.modules_tool
    while waiting and not any(one['name'] == PYTORCH for one in waiting):
        if (one := waiting.pop(0))['full_mod_name'] in seen:
            continue
        seen.add(module := one['full_mod_name'])
        if path := not one['external_module'] and robot_find_easyconfig(one['name'], det_full_ec_version(one)):
            waiting += process_easyconfig(path, validate=False)[0]['ec'].dependencies(runtime_only=True)
        elif tool.exist([module], skip_avail=True)[0] and PYTORCH_VARIABLE in (environment_with(tool, module) or ()):
            return True
    return bool(waiting)


def nvcc_of(block: Any) -> str | None:
    """Return the nvcc that the build will use, if it is installed already."""
    module = next((one['full_mod_name'] for one in block.cfg.dependencies() if one['name'] == 'CUDA'), None)
    loaded = module and block.modules_tool.exist([module], skip_avail=True)[0] and environment_with(
        block.modules_tool, module)
    return shutil.which('nvcc', path=loaded.get('PATH')) if loaded else None
