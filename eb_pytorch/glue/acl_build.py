"""Decide on the Arm Compute Library for one build, hand it to the compile, and prove that it got in."""
from __future__ import annotations

import json
import mmap
import os
import re
import shlex
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from easybuild.tools import environment, systemtools

from eb_pytorch import paths
from eb_pytorch.compiling import acl, options
from eb_pytorch.errors import UserError
from eb_pytorch.glue import given, stock
from eb_pytorch.glue.console import Console
from eb_pytorch.torchtests import acl_failures

ROOT_VARIABLE, MODULE_VARIABLE = 'ACL_ROOT_DIR', 'EBROOTARMCOMPUTELIBRARY'
added_to: set[str] = set()
"""The text of each easyconfig to which our hooks have added ACL."""


def given_options(easyconfig: Any) -> dict[str, str]:
    """What the build would see of the user's own switches."""
    return {name: value for name, value in given.texts(easyconfig).items() if name in (*acl.FLAGS, ROOT_VARIABLE)}


class AclBuild:
    """Whether one build gets ACL, and its flags. Making one refuses what is known to fail before modules are loaded."""

    def __init__(self, block: Any, setting: str) -> None:
        self._block = block
        self._given = switches = given_options(block.cfg)
        dependency = next((dep for dep in block.cfg.dependencies()
                           if acl.NAME in (dep['name'], str(dep['full_mod_name']).split('/')[0])), None)
        architecture = systemtools.get_cpu_architecture()
        obstacle = acl.obstacle(setting, architecture, switches)
        switched_on = 'USE_MKLDNN_ACL' in switches and not options.is_off(switches['USE_MKLDNN_ACL'])
        insisted = setting == 'on' or switched_on
        is_their_dependency = dependency and block.cfg.rawtxt not in added_to
        self._stock_has_it = bool((is_their_dependency and (switched_on or stock.sets_acl_flags()))
                                  or (switched_on and ROOT_VARIABLE in switches))
        self.wanted = not obstacle and bool(dependency or insisted)
        self.version: str | None = dependency and dependency['version']
        self._switched_off = setting == 'off'
        self._warning = self._note = None
        if self.wanted and not dependency and ROOT_VARIABLE not in switches:
            raise UserError(f'ACL is asked for, but {acl.NAME} is not a dependency, or is filtered out. Pass '
                            '--hooks=$(eb-pytorch path hooks) to have it added, or set ACL_ROOT_DIR to your own ACL.')
        if self.wanted and self.version:
            self._warning = acl.check_version(block.version, self.version)
        elif obstacle and (dependency or insisted):
            text = f'PyTorch is built without {acl.NAME}: {obstacle}'
            self._warning, self._note = (text, None) if architecture != acl.AARCH64 else (None, text)

    def tell(self, console: Console) -> None:
        if self._warning:
            console.warn(self._warning)
        if self._note:
            console.say(self._note)
        if self.wanted:
            console.say('ACL changes some numerical results. To build without it, set EB_PYTORCH_ACL=off.')

    def skip_known_failures(self, console: Console) -> list[str]:
        """Only where ACL is our doing. Where stock would have it too, stock would fail them."""
        block, skipped = self._block, []
        excluded = tuple(' '.join(given.excluded_tests(block)).split())
        for known in acl_failures.of_release(block.version) if self.wanted and not block.dry_run else ():
            if known.suite.startswith(excluded):
                continue
            if self._stock_has_it:
                console.warn(f'These tests are known to fail under ACL, and may fail the install: {known}. Set '
                             "EB_PYTORCH_ACL=off, or add this to the easyconfig: excluded_tests.setdefault('', [])"
                             f'.append({known.suite!r})')
            elif acl_failures.skip(known, Path(block.start_dir, 'test')):
                console.say(f'skipped, as stock does without ACL, because they are known to fail under it: {known}')
                skipped.append(str(known))
        return skipped

    @property
    def fact(self) -> str:
        return (self.version or 'on') if self.wanted else 'off'

    @contextmanager
    def configuring(self, console: Console) -> Iterator[None]:
        """The stock easyblock sets the flags on any architecture, or never (5.2). So it does not get to see ACL."""
        cfg, module_root = self._block.cfg, os.environ.pop(MODULE_VARIABLE, None)
        try:
            if self.wanted:
                if not self._block.dry_run:
                    self._set_root(module_root, console)
                others = [word for word in options.words(cfg.get_ref('custom_opts'))
                          if not word.startswith(f'{ROOT_VARIABLE}=')]
                cfg['custom_opts'] = options.merge(others, [f'{flag}=ON' for flag in acl.FLAGS])
            elif module_root:
                environment.unset_env_vars([ROOT_VARIABLE], verbose=False)  # ACL's module sets it
            if self._switched_off and 'USE_MKLDNN_ACL' in self._given:
                cfg['custom_opts'] = options.merge(cfg.get_ref('custom_opts'), ['USE_MKLDNN_ACL=OFF'])
            yield
        finally:
            if module_root:
                os.environ[MODULE_VARIABLE] = module_root

    def _set_root(self, module_root: str | None, console: Console) -> None:
        block = self._block
        written = options.by_name(block.cfg['custom_opts']).get(ROOT_VARIABLE)
        chosen = (os.path.expandvars(''.join(shlex.split(written))) if written
                  else module_root or os.environ.get(ROOT_VARIABLE) or self._given.get(ROOT_VARIABLE))
        if not chosen:
            raise UserError(f'The {acl.NAME} module does not tell where it is installed. Set ACL_ROOT_DIR.')
        root = Path(chosen)
        built_as = _version_in(acl.library_folder(root) / 'libarm_compute.so')
        if built_as and built_as != self.version:
            self.version = built_as
            if warning := acl.check_version(block.version, built_as):
                console.warn(warning)
        console.say(f'building with {acl.NAME} {self.version or "of an unknown version"} from {root}')
        if acl.needs_source_layout(block.version):
            layout = Path(block.builddir, paths.OWN_FOLDER, 'acl')  # the same in each run, for the cache and a resume
            shutil.rmtree(layout, ignore_errors=True)
            acl.link_source_layout(root, layout)
            root = layout
        environment.setvar(ROOT_VARIABLE, str(root))

    def proof_command(self, with_operation: bool) -> str:
        return shlex.join([self._block.python_cmd or 'python', '-s', str(paths.TORCH_SIDE / 'eb_pytorch_acl_proof.py'),
                           *(['--operation'] if with_operation else [])])


def _version_in(library: Path) -> str | None:
    with suppress(OSError, ValueError), library.open('rb') as file, \
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        if found := re.search(rb'arm_compute_version=v([1-9][0-9]*(?:\.[0-9]+)+)', content):
            return found[1].decode()
    return None


def judge_proof(output: str, which: str, console: Console) -> str:
    """What the proof showed, for the record. Raises if ACL is not in the torch."""
    lines = re.findall(r'(?m)^ACL-PROOF: (\{.*\})$', output)
    if not lines:
        raise UserError(f'The check for ACL in {which} ended without an answer: {output[-300:].strip()}')
    proof = json.loads(lines[-1])
    if not proof['compiled_in']:
        detail = f' ({proof["error"]})' if proof['error'] else ''
        raise UserError(f'ACL was asked for, but it is not compiled into {which}{detail}. Search the log of the build '
                        'for "ACL" to see why CMake left it out, or set EB_PYTORCH_ACL=off.')
    if proof['implementation'] is None and not proof['error']:
        console.say(f'ACL is compiled into {which}')
        return 'compiled in'
    if 'acl' in (proof['implementation'] or ''):
        console.say(f'ACL is compiled into {which}, and oneDNN hands it a linear layer')
        return 'compiled in and used'
    went = f'oneDNN gave a linear layer to {proof["implementation"]}' if proof['implementation'] else proof['error']
    console.warn(f'ACL is compiled into {which}, but was not seen at work, which can depend on the CPU: {went}')
    return 'compiled in, not seen in use'
