"""Make eb follow the order of `eb-pytorch test`: run the test step, on the installed module unless it is to compile."""
from __future__ import annotations

import os
import shlex
from pathlib import Path
from typing import Any, Callable

from easybuild.tools import environment
from easybuild.tools.build_log import EasyBuildError
from easybuild.tools.config import build_option, build_path, install_path, log_path
from easybuild.tools.filetools import det_patched_files
from easybuild.tools.modules import get_software_root

from eb_pytorch import units
from eb_pytorch.compiling.libraries import ACL
from eb_pytorch.errors import UserError
from eb_pytorch.exchange import Answer, Order
from eb_pytorch.install.eb import dependencies
from eb_pytorch.install.module_under_test import Module, Patch
from eb_pytorch.machine import nvidia
from eb_pytorch.torchtests import rules

# The stock configure step wants one for a CUDA build. Here it only decides what the tests' extensions are built for.
ANY_CAPABILITY = '8.0'


def described(block: Any, answer: Answer) -> Answer:
    """Return the answer with what the command must know in order to have the module tested."""
    is_installed = block.modules_tool.exist([block.full_mod_name], skip_avail=True)[0]
    loaded = is_installed and dependencies.environment_with(block.modules_tool, block.full_mod_name)
    return answer._replace(module=block.full_mod_name, is_installed=is_installed, build_path=build_path(),
                           has_acl=ACL.module_variable in (loaded or {}), module_path=os.environ.get('MODULEPATH', ''),
                           job_cores=build_option('job_cores'))


def require_private_folders(block: Any, order: Order) -> None:
    """Raise UserError if eb would work in the real installation, whose module file its next step removes."""
    if block.dry_run:
        raise UserError('A dry run tests nothing. Leave out -x and --extended-dry-run.')
    for folder in (block.installdir, install_path('mod')):
        if not Path(folder).resolve().is_relative_to(Path(order.folder).resolve()):
            raise UserError(f'eb would write to {folder}, although eb-pytorch test has given it a temporary folder. If '
                            'eb is a wrapper script, have it put its own options before those that it is given.')


def follow(block: Any, order: Order) -> None:
    """Change the easyconfig so that the test step runs, and excludes nothing that is asked for. It may be repeated."""
    cfg = block.cfg
    skipped = [step for step in cfg.get_ref('skipsteps') if step not in ('test', 'build')]
    cfg['skipsteps'] = skipped if order.compiles else [*skipped, 'build']
    if order.suites:
        cfg['excluded_tests'] = {}
    if order.cases:
        cfg['max_failed_tests'] = 0
    if not order.compiles:
        block.testinstall = False
        # The runner refuses to exclude a suite that it cannot find.
        cfg['excluded_tests'] = {architecture: [name for name in names if not rules.needs_the_build_folder(name)]
                                 for architecture, names in cfg.get_ref('excluded_tests').items()}
        if 'CUDA' in cfg.dependency_names() and not cfg['cuda_compute_capabilities']:
            cfg['cuda_compute_capabilities'] = sorted(set(nvidia.compute_capabilities(()))) or [ANY_CAPABILITY]


def choose_the_suites(block: Any, order: Order) -> list[str]:
    """Add the suites of the order to the test command. Return those of its own that cannot run without a build."""
    cfg = block.cfg
    if order.suites:
        cfg['testopts'] = f'{cfg.get_ref("testopts")} -i {shlex.join(order.suites).replace("%", "%%")}'
    wants_programs = '--cpp' in f'{cfg.get_ref("runtest")} {cfg.get_ref("testopts")}'.split()
    return [f'{rules.PROGRAMS}*'] if wants_programs and not order.compiles else []


def judge_even_without_reports(test_step: Callable[[], Any], reports: Path) -> None:
    """Run the stock test step. Where the suites have left only logs, it crashes while it words its error."""
    try:
        test_step()
    except TypeError:
        if not reports.is_dir():
            raise
        raise EasyBuildError('No suite has reported a test result.') from None


def load(block: Any) -> Module:
    """Load the module, for the rest of the run. Python is kept from writing to it."""
    try:
        block.modules_tool.load([block.short_mod_name])
    except EasyBuildError as error:
        raise UserError(f"The module {block.full_mod_name} cannot be loaded. Try 'module load' on it, and mend what "
                        f'that shows. The error was: {units.headline(" ".join(error.msg.split()), 500)}') from None
    environment.setvar('PYTHONDONTWRITEBYTECODE', '1')
    if not (root := get_software_root(block.name)):
        raise UserError(f'The module {block.full_mod_name} does not set EBROOTPYTORCH. Only a module that EasyBuild '
                        'has written can be tested.')
    return Module(block.full_mod_name, Path(root), Path(root, log_path(ec=block.cfg)))


def patches(block: Any) -> list[Patch]:
    """Return the easyconfig's patches. One that is a plain file to copy changes the place that it is copied to."""
    def changes(patch: dict[str, Any]) -> list[str]:
        file, folder = patch['path'], patch.get('copy') or patch.get('sourcepath', '')
        names = [os.path.basename(file)] if 'copy' in patch else det_patched_files(file, omit_ab_prefix=True)
        return [os.path.normpath(os.path.join(folder, name)) for name in names]

    return [Patch(Path(patch['path']), changes(patch)) for patch in block.patches]
