"""Find what would stop eb before the compile: modules that are missing, and patches that do not apply."""
from __future__ import annotations

import os
import re
import sys
import tarfile
import tempfile
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from easybuild.framework.easyconfig.easyconfig import process_easyconfig
from easybuild.tools.build_log import EasyBuildError
from easybuild.tools.config import build_option, update_build_option
from easybuild.tools.filetools import create_patch_info, det_patched_files
from easybuild.tools.robot import resolve_dependencies

from eb_pytorch import units
from eb_pytorch.checks import running
from eb_pytorch.exchange import PATCH
from eb_pytorch.install.eb import read
from eb_pytorch.records import model
from eb_pytorch.records.model import Check

MODULES, PATCHES = 'modules', 'patches'
APPLIES, IS_IN_THE_SOURCE, CONFLICTS, IS_MISSING = 'applies', 'is already in the source', 'conflicts', 'is not found'
LONGEST_SECONDS = 600.0


def find(block: Any) -> list[Check]:
    checks = []
    for name, look in ((MODULES, lambda: [_of_modules(block)]), (PATCHES, lambda: _of_patches(block))):
        found = running.answers({name: look}, LONGEST_SECONDS)[name]  # one at a time: eb is not made for threads
        checks += [found] if isinstance(found, Check) else found
    return checks


def _of_modules(block: Any) -> Check:
    needed = list(dict.fromkeys(one['full_mod_name'] for one in block.cfg.all_dependencies))
    missing = [name for name, exists in zip(needed, block.modules_tool.exist(needed)) if not exists]
    if not missing:
        return Check(MODULES, model.OK, f'All {len(needed)} modules that it needs are installed.')
    # The command has added --disable-robot, which also drops the folders that --robot names.
    given = [found[1] for word in sys.argv if (found := re.fullmatch(r'(?:--robot|-r)(?:=(.*))?', word))]
    given += filter(None, [os.environ.get('EASYBUILD_ROBOT')])
    update_build_option('robot_path', [*(os.path.join(block.orig_workdir, folder) for folders in filter(None, given)
                                         for folder in folders.split(os.pathsep)), *(build_option('robot_path') or ())])
    lacks = f'{units.plural(len(missing), "module")} missing: {units.some_of(missing, 40)}.'
    try:
        builds = resolve_dependencies(process_easyconfig(block.cfg.path), block.modules_tool,
                                      raise_error_missing_ecs=False)
    except EasyBuildError as error:
        return Check(MODULES, model.WARNING, f'{lacks} --robot would stop too: {units.headline(error.msg, 2000)}')
    return Check(MODULES, model.OK if given else model.WARNING,
                 f'{lacks} --robot finds them, and first installs {units.plural(len(builds) - 1, "easyconfig")}.')


def _of_patches(block: Any) -> list[Check]:
    """Apply the patches in their order to a scratch copy of the source, and go on after one that fails."""
    with block.cfg.allow_unresolved_templates():
        patches = [create_patch_info(entry) for entry in block.cfg['patches']]
        sources = [read.downloaded(block, entry) for entry in block.cfg['sources']]
    if not patches:
        return [Check(PATCHES, model.OK, 'There are no patches.')]
    for patch in patches:
        patch['path'] = read.downloaded(block, patch['name'], patch.pop('alt_location', None))
    if not (sources and sources[0]):
        return [Check(PATCHES, model.UNKNOWN, "The source is not downloaded yet. 'eb --fetch' gets it."),
                *(_check(patch, IS_MISSING) for patch in patches if not patch['path'])]
    names = {os.path.basename(name) for patch in patches for name in _files_of(patch)}
    with tempfile.TemporaryDirectory() as scratch:
        top, *_ = [_extract(source, names, Path(scratch)) for source in sources
                   if source and (source == sources[0] or tarfile.is_tarfile(source))]
        outcomes = [_try(block, patch, top) for patch in patches]
    counts = Counter(outcome for outcome, _ in outcomes)
    return [Check(PATCHES, model.OK if set(counts) == {APPLIES} else model.WARNING,
                  f'{counts[APPLIES]} of {len(patches)} patches apply.'),
            *(_check(patch, *outcome) for patch, outcome in zip(patches, outcomes))]


def _check(patch: dict[str, Any], outcome: str, detail: str = '') -> Check:
    return Check(PATCH, model.OK if outcome == APPLIES else model.WARNING, f'{patch["name"]} {outcome}{detail}.')


def _files_of(patch: dict[str, Any]) -> Sequence[str]:
    with suppress(EasyBuildError):
        if patch['path'] and 'copy' not in patch:
            return [*det_patched_files(str(patch['path']), omit_ab_prefix=True),
                    *re.findall(r'(?m)^(?:---|rename from) (\S+)', patch['path'].read_text(errors='replace'))]
    return []


def _extract(archive: Path, names: Collection[str], target: Path) -> Path:
    """Extract the folders, and only the files of these names. Return the top folder. The whole source has 80,000."""
    tops = set()
    with tarfile.open(archive, 'r|*') as members:
        for member in members:
            parts = Path(member.name).parts
            if not parts or {'..', '/'} & set(parts):
                continue
            tops.add(parts[0])
            (target / (member.name if member.isdir() else os.path.dirname(member.name))).mkdir(exist_ok=True,
                                                                                               parents=True)
            if parts[-1] in names and member.isfile() and (content := members.extractfile(member)):
                (target / member.name).write_bytes(content.read())
    return target.joinpath(*tops) if len(tops) == 1 else target


def _try(block: Any, patch: dict[str, Any], top: Path) -> tuple[str, str]:
    """Apply one patch as eb does. Return how that went, and the rest of the sentence."""
    def complaint(*options: str) -> str:
        try:
            block.patch_step(beginpath=str(top), patches=[{
                **patch, 'path': str(patch['path']), 'opts': ' '.join([patch.get('opts') or '', *options]).strip()}])
        except EasyBuildError as error:
            return str(error.msg)
        return ''

    if not patch['path']:
        return IS_MISSING, ''
    if not (output := complaint()):
        return APPLIES, ''
    if re.search('previously applied|already exists', output) and not complaint('--reverse --dry-run --force'):
        return IS_IN_THE_SOURCE, '. Remove it from the easyconfig'
    if "Can't determine patch level" in output:
        return CONFLICTS, f': the source has no {units.some_of(det_patched_files(str(patch["path"]), None, True))}'
    return CONFLICTS, f': {units.some_of(places_in(output), 10) or units.headline(output)}'


def places_in(output: str) -> list[str]:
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
