"""Make eb test the module that is installed, in place of a torch that it has built."""
from __future__ import annotations

import os
import shlex
from typing import Any

from easybuild.tools import environment
from easybuild.tools.config import build_option, build_path

from eb_pytorch.exchange import Answer, Order
from eb_pytorch.install.acl import MODULE_VARIABLE
from eb_pytorch.install.eb import dependencies
from eb_pytorch.machine import nvidia
from eb_pytorch.torchtests import rules

# The stock configure step wants one for a CUDA build. Here it only decides what the tests' extensions are built for.
ANY_CAPABILITY = '8.0'


def described(block: Any, answer: Answer) -> Answer:
    """Return the answer with what the command must know in order to have the module tested."""
    is_installed = block.modules_tool.exist([block.full_mod_name], skip_avail=True)[0]
    loaded = is_installed and dependencies.environment_with(block.modules_tool, block.full_mod_name)
    return answer._replace(module=block.full_mod_name, is_installed=is_installed, build_path=build_path(),
                           has_acl=MODULE_VARIABLE in (loaded or {}), module_path=os.environ.get('MODULEPATH', ''),
                           job_cores=build_option('job_cores'))


def prepare(block: Any, order: Order) -> list[str]:
    """Change the easyconfig so that it does what is ordered. Return the suites that cannot run without a build."""
    cfg = block.cfg
    not_run = [] if order.compiles else [suite for suite in order.suites if rules.needs_the_build_folder(suite)]
    if suites := [suite for suite in order.suites if suite not in not_run]:
        cfg['testopts'] = f'{cfg.get_ref("testopts")} -i {shlex.join(suites).replace("%", "%%")}'
    if order.cases:
        cfg['max_failed_tests'] = 0
    if order.compiles:
        return []
    block.testinstall = False
    cfg['skipsteps'] = [*cfg.get_ref('skipsteps'), 'build']
    # The runner refuses to exclude a suite that it cannot find.
    cfg['excluded_tests'] = {architecture: [name for name in names if not rules.needs_the_build_folder(name)]
                             for architecture, names in cfg.get_ref('excluded_tests').items()}
    if 'CUDA' in cfg.dependency_names() and not cfg['cuda_compute_capabilities']:
        cfg['cuda_compute_capabilities'] = sorted(set(nvidia.compute_capabilities(()))) or [ANY_CAPABILITY]
    wants_programs = '--cpp' in f'{cfg.get_ref("runtest")} {cfg.get_ref("testopts")}'.split()
    return [*not_run, *[f'{rules.PROGRAMS}*'] * wants_programs]


def load(block: Any) -> None:
    """Load the module, for the rest of the run. Python is kept from writing to it."""
    block.modules_tool.load([block.short_mod_name])
    environment.setvar('PYTHONDONTWRITEBYTECODE', '1')
