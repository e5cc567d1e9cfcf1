"""Find what would stop eb before the compile: modules that are missing, and patches that do not apply."""
from __future__ import annotations

import os
import re
import tempfile
from collections import Counter
from typing import Any

from easybuild.framework.easyconfig.easyconfig import process_easyconfig
from easybuild.tools.build_log import EasyBuildError
from easybuild.tools.filetools import create_patch_info, det_patched_files
from easybuild.tools.robot import resolve_dependencies

from eb_pytorch import exchange, units
from eb_pytorch.checks import running
from eb_pytorch.install.eb import read
from eb_pytorch.records import model
from eb_pytorch.records.model import Check

MODULES, PATCHES = 'modules', 'patches'
APPLIES, IS_IN_THE_SOURCE, CONFLICTS, IS_MISSING = 'applies', 'is already in the source', 'conflicts', 'is not found'
LONGEST_SECONDS = 600.0


def find(block: Any) -> list[Check]:
    """Call this last: it moves the build folder, and loads the modules."""
    checks = list[Check]()
    for name, look in ((PATCHES, lambda: _of_patches(block)), (MODULES, lambda: [_of_modules(block)])):
        found = running.answers({name: look}, LONGEST_SECONDS)[name]  # one at a time: eb is not made for threads
        checks[:0] = [found] if isinstance(found, Check) else found
    return checks


def _of_modules(block: Any) -> Check:
    needed = {one['full_mod_name']: one for one in block.cfg.all_dependencies}
    missing = [name for name, exists in zip(needed, block.modules_tool.exist(list(needed))) if not exists]
    lacks = f'{units.plural(len(missing), "module")} missing: {units.some_of(missing, 40)}.'
    if any(needed[name].get('external_module') for name in missing):
        return Check(MODULES, model.WARNING, f'{lacks} --robot cannot install an external module.')
    try:
        if not missing:
            block.toolchain.prepare(True, deps=block.cfg.dependencies(), silent=True)
            return Check(MODULES, model.OK, f'All {len(needed)} modules that it needs are installed.')
        builds = resolve_dependencies(process_easyconfig(block.cfg.path), block.modules_tool,
                                      raise_error_missing_ecs=False)
    except EasyBuildError as error:
        what = f'{lacks} --robot would stop too' if missing else 'Its modules cannot be loaded'
        return Check(MODULES, model.WARNING, f'{what}: {units.headline(" ".join(error.msg.split()), 2000)}')
    return Check(MODULES, model.OK if os.environ[exchange.CHECKS_VARIABLE] == exchange.WITH_ROBOT else model.WARNING,
                 f'{lacks} --robot finds them, and first installs {units.plural(len(builds) - 1, "easyconfig")}.')


def _of_patches(block: Any) -> list[Check]:
    """Apply the patches in their order to a scratch copy of the source, and go on after one that fails."""
    with block.cfg.allow_unresolved_templates():
        patches, later = ([create_patch_info(entry) for entry in block.cfg[name]]
                          for name in ('patches', 'postinstallpatches'))
        sources = [read.downloaded(block, entry) for entry in block.cfg['sources']]
    for patch in (*patches, *later):
        patch['path'] = read.downloaded(block, patch['name'], patch.pop('alt_location', None))
    lost = [_check(patch, IS_MISSING) for patch in later if not patch['path']]
    if not patches:
        return lost or [Check(PATCHES, model.OK, 'There are no patches for the source.')]
    if not (sources and all(sources)):
        return [Check(PATCHES, model.UNKNOWN, "The source is not downloaded yet. 'eb --fetch' gets it."),
                *(_check(patch, IS_MISSING) for patch in patches if not patch['path']), *lost]
    with tempfile.TemporaryDirectory() as block.builddir:
        block.update_config_template_run_step()  # an extract_cmd may name the build folder
        block.fetch_sources()
        block.extract_step()
        outcomes = [_try(block, patch) for patch in patches]
        os.chdir('/')
    counts = Counter(outcome for outcome, _ in outcomes)
    return [Check(PATCHES, model.OK if set(counts) == {APPLIES} else model.WARNING,
                  f'{counts[APPLIES]} of {len(patches)} patches apply.'),
            *(_check(patch, *outcome) for patch, outcome in zip(patches, outcomes)), *lost]


def _check(patch: dict[str, Any], outcome: str, detail: str = '') -> Check:
    return Check(exchange.PATCH, model.OK if outcome == APPLIES else model.WARNING,
                 f'{patch["name"]} {outcome}{detail}.')


def _try(block: Any, patch: dict[str, Any]) -> tuple[str, str]:
    """Apply one patch as eb does. Return how that went, and the rest of the sentence."""
    def complaint(*options: str) -> str:
        try:
            block.patch_step(patches=[{
                **patch, 'path': str(patch['path']), 'opts': ' '.join([patch.get('opts') or '', *options]).strip()}])
        except EasyBuildError as error:
            return str(error.msg)
        return ''

    if not patch['path']:
        return IS_MISSING, ''
    # This is asked first, as a patch that fails is applied in part.
    is_there = 'copy' not in patch and not complaint('--reverse --dry-run --force')
    if not (output := complaint()):
        return APPLIES, ''
    if re.search('previously applied|already exists', output) and is_there:
        return IS_IN_THE_SOURCE, '. Remove it from the easyconfig'
    if "Can't determine patch level" in output:
        files = units.some_of(det_patched_files(str(patch['path']), omit_ab_prefix=True))
        return CONFLICTS, f': the source has no {files or "file that it changes"}'
    return CONFLICTS, f': {units.some_of(_places_in(output), 10) or units.headline(output)}'


def _places_in(output: str) -> list[str]:
    """Return where GNU patch has failed, from its output."""
    places, file = [], ''
    for line in output.splitlines():
        if found := re.search(r'patching file (.+)|^\|\+\+\+ (?:b/)?(\S+)', line):
            file = found[1] or found[2]
        elif found := re.match(r'Hunk #(\d+) FAILED at (\d+)', line):
            places.append(f'hunk {found[1]} at {file}:{found[2]}')
        elif 'previously applied' in line:
            places.append(f'{file} has its first hunk already')
        elif line.startswith('No file to patch'):
            places.append(f'the source has no {file}')
    return places
