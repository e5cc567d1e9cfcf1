"""Decide on the Arm Compute Library for one build, and hand it to the compile."""
from __future__ import annotations

import mmap
import os
import re
import shlex
import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Callable, NamedTuple

from eb_pytorch import paths
from eb_pytorch.checks import first_use
from eb_pytorch.compiling import acl, options
from eb_pytorch.errors import UserError
from eb_pytorch.install.values import Acl, Outputs, Request, Settled
from eb_pytorch.records.model import Facts
from eb_pytorch.torchtests import acl_failures
from eb_pytorch.torchtests.acl_failures import KnownFailure

ROOT_VARIABLE, MODULE_VARIABLE = 'ACL_ROOT_DIR', 'EBROOTARMCOMPUTELIBRARY'


class Parsed(NamedTuple):
    """What the hooks know of an easyconfig while eb parses it."""
    version: str
    toolchain: str
    architecture: str
    variables: Mapping[str, str] = {}
    has_acl: bool = False
    acl_version: str | None = None
    is_submitting: bool = False
    """Whether eb will only submit a job, whose node is not known. That job's eb parses the easyconfig again."""


class Addition(NamedTuple):
    """The version of ACL that the hooks add to the dependencies, and what they say of it. Either may be None."""
    version: str | None = None
    note: str | None = None


def to_add(parsed: Parsed, setting: str, available: Iterable[str], is_filtered: Callable[[str], bool]) -> Addition:
    """Return what the hooks are to add, of the `available` versions. Those are only read if they matter."""
    pytorch, is_arm = parsed.version, parsed.architecture == acl.AARCH64
    not_added = f'{acl.NAME} is not added to PyTorch {pytorch}'
    if obstacle := acl.obstacle(setting, acl.AARCH64 if parsed.is_submitting else parsed.architecture,
                                parsed.variables):
        return Addition(note=f'{not_added}: {obstacle}' if is_arm else None)
    if parsed.has_acl:
        if is_arm and parsed.acl_version and not is_filtered(parsed.acl_version):
            acl.check_version(pytorch, parsed.acl_version)  # before --robot spends hours on the other dependencies
        return Addition()
    version = acl.choose(pytorch, available)
    if not is_arm and setting == 'auto':
        return Addition(note=version and (
            f'If the job runs on aarch64, it needs {acl.NAME} {version}. To have --robot submit that too, '
            'set EB_PYTORCH_ACL=on. To build without it, set EB_PYTORCH_ACL=off.'))
    if is_filtered(version or '0'):
        return Addition(note=f'{not_added}: it is in --filter-deps')
    if version:
        when = 'if the job does not run on aarch64' if parsed.is_submitting else 'to build without it'
        return Addition(version, f'{acl.NAME} {version} is added to the dependencies of PyTorch {pytorch}. '
                                 f'Set EB_PYTORCH_ACL=off {when}.')
    if parsed.variables.get(ROOT_VARIABLE):
        return Addition()
    fit = acl.fit_for(pytorch)
    problem = (f'PyTorch {pytorch} needs {acl.NAME} {fit}, and no easyconfig of that for {parsed.toolchain} is in the '
               'robot path' if fit else f'It is not known which {acl.NAME} PyTorch {pytorch} can use')
    if setting == 'on':
        raise UserError(f'EB_PYTORCH_ACL=on cannot be met. {problem}. Add '
                        f'{"one" if fit else "the dependency yourself"}, or set EB_PYTORCH_ACL=auto.')
    return Addition(note=f'{problem}, so it is built without ACL.')


def choose(request: Request, setting: str) -> Acl:
    """Return whether this build gets ACL. Raise UserError for what is known to fail."""
    variables = request.variables
    obstacle = acl.obstacle(setting, request.architecture, variables)
    switched_on = 'USE_MKLDNN_ACL' in variables and not options.is_off(variables['USE_MKLDNN_ACL'])
    if not (request.has_acl or switched_on or setting == 'on'):
        return Acl()
    if obstacle:
        text = f'PyTorch is built without {acl.NAME}: {obstacle}'
        return Acl(note=text) if request.architecture == acl.AARCH64 else Acl(warning=text)
    if not request.has_acl and ROOT_VARIABLE not in variables:
        raise UserError(f'ACL is asked for, but {acl.NAME} is not a dependency, or is filtered out. Pass '
                        '--hooks=$(eb-pytorch path hooks) to have it added, or set ACL_ROOT_DIR to your own ACL.')
    is_their_dependency = request.has_acl and not request.acl_is_ours
    stock_has_it = ((is_their_dependency and (switched_on or request.stock_sets_acl_flags))
                    or (switched_on and ROOT_VARIABLE in variables))
    return Acl(True, request.acl_version, stock_has_it,
               warning=request.acl_version and acl.check_version(request.version, request.acl_version),
               note='ACL changes some numerical results. To build without it, set EB_PYTORCH_ACL=off.')


def with_flags(custom_opts: Iterable[str], settled: Settled) -> list[str]:
    """Return `custom_opts` with ACL switched on or off. Its folder is left out, as that goes in the environment."""
    if settled.acl.wanted:
        others = [word for word in options.words(custom_opts) if not word.startswith(f'{ROOT_VARIABLE}=')]
        return options.merge(others, [f'{flag}=ON' for flag in acl.FLAGS])
    is_overruled = settled.decisions.settings.acl == 'off' and 'USE_MKLDNN_ACL' in settled.request.variables
    return options.merge(custom_opts, ['USE_MKLDNN_ACL=OFF'] * is_overruled)


def locate(settled: Settled, written_root: str | None, environment: Mapping[str, str], out: Outputs) -> Settled:
    """Check the ACL that is installed. Return the decisions with its folder and its real version.

    `written_root` is the value of ACL_ROOT_DIR in custom_opts, which wins over the module.
    """
    request, chosen = settled.request, settled.acl
    folder = (os.path.expandvars(''.join(shlex.split(written_root))) if written_root else
              environment.get(MODULE_VARIABLE) or environment.get(ROOT_VARIABLE)
              or request.variables.get(ROOT_VARIABLE))
    if not folder:
        raise UserError(f'The {acl.NAME} module does not say where the library is installed. Set ACL_ROOT_DIR.')
    root = Path(folder)
    built_as = _version_in(acl.library_folder(root) / 'libarm_compute.so')
    if built_as and built_as != chosen.version:
        chosen = chosen._replace(version=built_as)
        if warning := acl.check_version(request.version, built_as):
            out.warn(warning)
    out.say(f'building with {acl.NAME} {chosen.version or "of an unknown version"} from {root}')
    return settled._replace(acl=chosen._replace(root=root))


def folder_for_the_build(settled: Settled) -> Path | None:
    """Return the folder for ACL_ROOT_DIR. For an old PyTorch, make one of links that looks like ACL's source."""
    request, root = settled.request, settled.acl.root
    if not (root and acl.needs_source_layout(request.version)):
        return root
    layout = request.build_folder / paths.OWN_FOLDER / 'acl'  # the same in each run, for the cache and a resume
    shutil.rmtree(layout, ignore_errors=True)
    acl.link_source_layout(root, layout)
    return layout


def require_proof(output: str, is_installed: bool, out: Outputs) -> None:
    """Tell and record what the output of the first use of torch shows. Raise UserError if ACL is not in that torch."""
    which = 'the installed torch' if is_installed else 'the torch under test'
    if not first_use.proves_acl(output):
        out.recorder.add(Facts(acl_proof='not compiled in'))
        if first_use.LACKS_ACL not in output:
            raise UserError(f'The check for ACL in {which} ended without an answer: {output[-300:].strip()}')
        raise UserError(f'ACL was asked for, but it is not compiled into {which}. Search the log of the build for '
                        '"ACL" to see why CMake left it out, or set EB_PYTORCH_ACL=off.')
    found = re.search(r'exec,cpu,inner_product,([^,]+)', output)
    if not is_installed:
        out.say(f'ACL is compiled into {which}')
        shown = 'compiled in'
    elif found and 'acl' in found[1]:
        out.say(f'ACL is compiled into {which}, and oneDNN hands it a linear layer')
        shown = 'compiled in and used'
    else:
        out.warn(f'ACL is compiled into {which}, but oneDNN gave a linear layer to {found[1] if found else "nothing"} '
                 'instead. Whether oneDNN uses ACL can depend on the CPU.')
        shown = 'compiled in, not seen in use'
    out.recorder.add(Facts(acl_proof=shown))


def failures_to_skip(settled: Settled) -> list[KnownFailure]:
    """Return the tests that are known to fail under an ACL which stock would not have had."""
    return [] if settled.acl.stock_has_it else _known_failures(settled)


def tell_of_known_failures(settled: Settled, out: Outputs) -> None:
    """Name the tests that are known to fail under ACL. Where stock would fail them too, they are not skipped."""
    skipped = failures_to_skip(settled)
    out.recorder.add(Facts(known_skips=list(map(str, skipped)) or None))
    for known in _known_failures(settled):
        if known in skipped:
            out.say(f'these tests are known to fail with ACL, so they are skipped, as they are without ACL: {known}')
        else:
            out.warn(f'These tests are known to fail under ACL, and may fail the install: {known}. Set '
                     f'EB_PYTORCH_ACL=off, or put this line in the file that EB_PYTORCH_SKIP names: {known.pattern}')


def _known_failures(settled: Settled) -> list[KnownFailure]:
    request = settled.request
    return [known for known in acl_failures.of_release(request.version)
            if settled.acl.wanted and not known.suite.startswith(request.excluded_suites)]


def _version_in(library: Path) -> str | None:
    with suppress(OSError, ValueError), library.open('rb') as file, \
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        if found := re.search(rb'arm_compute_version=v([1-9][0-9]*(?:\.[0-9]+)+)', content):
            return found[1].decode()
    return None
