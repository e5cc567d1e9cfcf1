"""Give a build the library that makes PyTorch fast on its CPU: add it, check it, and prove that torch has it."""
from __future__ import annotations

import mmap
import os
import re
import shlex
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Callable, NamedTuple

from eb_pytorch.checks import first_use
from eb_pytorch.compiling import libraries, options
from eb_pytorch.compiling.libraries import ACL, MKL, Library
from eb_pytorch.errors import UserError
from eb_pytorch.install.values import FastLibrary, Outputs, Request, Settled
from eb_pytorch.records.model import Facts
from eb_pytorch.settings import Settings

# See docs/figures.rst.
MKL_ADVICE = ('Without MKL, small matrix products and FFTs can be several times slower on x86-64 CPUs than in the '
              "official wheel. EB_PYTORCH_MKL=on builds with Intel's proprietary MKL, and EB_PYTORCH_MKL=off silences "
              'this advice.')


class Parsed(NamedTuple):
    """What the hooks know of an easyconfig and of one library, while eb parses the easyconfig."""
    version: str
    toolchain: str
    architecture: str
    variables: Mapping[str, str] = {}
    is_a_dependency: bool = False
    its_version: str | None = None
    is_submitting: bool = False
    """Whether eb will only submit a job, whose node is not known. That job's eb parses the easyconfig again."""


class Addition(NamedTuple):
    """The version of a library that the hooks add to the dependencies, and what they say of it. Either may be None."""
    version: str | None = None
    note: str | None = None


def setting_of(library: Library, settings: Settings) -> str:
    return settings.acl if library is ACL else 'on' if settings.mkl else 'off'


def to_add(library: Library, parsed: Parsed, setting: str, available: Iterable[str],
           is_filtered: Callable[[str], bool]) -> Addition:
    """Return what the hooks are to add, of the `available` versions. Those are only read if they matter."""
    pytorch, name, is_its_cpu = parsed.version, library.module, parsed.architecture == library.architecture
    not_added = f'{name} is not added to PyTorch {pytorch}'
    may_move = parsed.is_submitting and library.not_asked == 'auto'
    if obstacle := libraries.obstacle(library, setting, library.architecture if may_move else parsed.architecture,
                                      parsed.variables):
        is_expected = setting == 'on' or (is_its_cpu and library.not_asked == 'auto')
        return Addition(note=f'{not_added}: {obstacle}' if is_expected else None)
    if parsed.is_a_dependency or library.is_part_of(parsed.toolchain):
        if is_its_cpu and parsed.its_version and not is_filtered(parsed.its_version):
            libraries.check_version(library, pytorch, parsed.its_version)  # before --robot spends hours on the others
        return Addition()
    version = libraries.choose(library, pytorch, available)
    if not is_its_cpu and setting == 'auto':
        return Addition(note=version and (
            f'If the job runs on {library.architecture.lower()}, it needs {name} {version}. To have --robot submit '
            f'that too, set {library.setting}=on. To build without it, set {library.setting}=off.'))
    if is_filtered(version or '0'):
        return Addition(note=f'{not_added}: it is in --filter-deps')
    if version:
        when = f'if the job does not run on {library.architecture.lower()}' if may_move else 'to build without it'
        return Addition(version, f'{name} {version} is added to the dependencies of PyTorch {pytorch}. '
                                 f'Set {library.setting}=off {when}.')
    if parsed.variables.get(library.root_variable):
        return Addition()
    fit = library.fit_for(pytorch)
    problem = (f'PyTorch {pytorch} needs {name} {fit}, and no easyconfig of that for {parsed.toolchain} is in the '
               'robot path' if fit else f'It is not known which {name} PyTorch {pytorch} can use')
    if setting == 'on':
        raise UserError(f'{library.setting}=on cannot be met. {problem}. Add '
                        f'{"one" if fit else "the dependency yourself"}, or set {library.setting}={library.not_asked}.')
    return Addition(note=f'{problem}, so it is built without {library.short}.')


def lacking_licence(library: Library, version: str, accepted: Iterable[str],
                    needs_none: Callable[[], bool]) -> str | None:
    """Return why eb would refuse to install the library. `accepted` are the patterns of --accept-eula-for."""
    if not library.licence or any(_accepts(pattern, library.licence) for pattern in accepted) or needs_none():
        return None
    return (f'{library.setting}=on needs {library.module} {version}, which is not installed. eb installs it only if '
            f'you accept its licence: read that, and pass --accept-eula-for={library.licence} with --robot. Or set '
            f'{library.setting}=off.')


def _accepts(pattern: str, licence: str) -> bool:
    with suppress(re.error):  # such as '*'
        return bool(re.match(pattern, licence))
    return False


def choose(request: Request, settings: Settings) -> FastLibrary:
    """Return the library that this build gets, if any. Raise UserError for what is known to fail."""
    acl = _choose(ACL, request, settings.acl)
    if request.architecture != MKL.architecture:
        return acl
    if settings.mkl:
        return _choose(MKL, request, 'on')
    # An easyconfig's own imkl is left to the stock easyblock.
    would_gain = MKL.fit_for(request.version) and MKL.module not in request.libraries
    is_chosen = MKL.is_part_of(request.toolchain) or request.variables.get('BLAS')
    return acl._replace(note=MKL_ADVICE) if settings.mkl is None and would_gain and not is_chosen else acl


def _choose(library: Library, request: Request, setting: str) -> FastLibrary:
    variables, name = request.variables, library.module
    obstacle = libraries.obstacle(library, setting, request.architecture, variables)
    is_a_dependency = name in request.libraries or library.is_part_of(request.toolchain)
    version = request.libraries.get(name)
    switched_on = library is ACL and not options.is_off(variables.get('USE_MKLDNN_ACL', 'OFF'))
    if not (is_a_dependency or switched_on or (setting == 'on' and not request.keeps_the_installation)):
        return FastLibrary()
    if obstacle:
        text = f'PyTorch is built without {name}: {obstacle}'
        return FastLibrary(note=text) if request.architecture == library.architecture else FastLibrary(warning=text)
    if not is_a_dependency and library.root_variable not in variables:
        raise UserError(f'{library.short} is asked for, but {name} is not a dependency, or is filtered out. Pass '
                        f'--hooks=$(eb-pytorch path hooks) to have it added, or set {library.root_variable} to your '
                        f'own {library.short}.')
    is_their_dependency = is_a_dependency and name not in request.added_libraries
    stock_has_it = ((is_their_dependency and (switched_on or request.stock_sets_acl_flags or library is MKL))
                    or (switched_on and library.root_variable in variables))
    return FastLibrary(library, version, stock_has_it,
                       warning=version and libraries.check_version(library, request.version, version),
                       note=f'{library.short} changes some numerical results. To build without it, set '
                            f'{library.setting}=off.')


def with_flags(custom_opts: Iterable[str], settled: Settled) -> list[str]:
    """Return `custom_opts` with the library switched on. ACL's folder is left out, as that goes in the environment."""
    if library := settled.fast.library:
        others = [word for word in options.words(custom_opts) if not word.startswith(f'{ACL.root_variable}=')]
        return options.merge(others, map('='.join, library.flags.items()))
    is_overruled = settled.decisions.settings.acl == 'off' and 'USE_MKLDNN_ACL' in settled.request.variables
    return options.merge(custom_opts, ['USE_MKLDNN_ACL=OFF'] if is_overruled else [])


def locate(settled: Settled, written: Callable[[str], str | None], environment: Mapping[str, str],
           out: Outputs) -> Settled:
    """Check the library that is installed. Return the decisions with its folder and its real version.

    `written` gives the value of an option in custom_opts, which wins over the module.
    """
    request, chosen = settled.request, settled.fast
    if not (library := chosen.library):
        return settled
    # imkl keeps MKL in a subfolder.
    of_the_module = environment.get(library.module_variable) if library is ACL else None
    folder = (_expanded(written(library.root_variable)) or of_the_module or environment.get(library.root_variable)
              or _expanded(request.variables.get(library.root_variable)))
    if not folder:
        raise UserError(f'The {library.module} module does not say where the library is installed. Set '
                        f'{library.root_variable}.')
    root = Path(folder)
    files = libraries.folder_of_its_files(library, root)
    built_as = _version_of_acl(files / ACL.files[0])
    if built_as and built_as != chosen.version:
        chosen = chosen._replace(version=built_as)
        if warning := libraries.check_version(library, request.version, built_as):
            out.warn(warning)
    out.say(f'building with {library.module} {chosen.version or "of an unknown version"} from {root}')
    return settled._replace(fast=chosen._replace(root=root))


def _expanded(shell_text: str | None) -> str:
    return os.path.expandvars(''.join(shlex.split(shell_text or '')))


def judge_the_installed_torch(library: Library, output: str, is_new: bool, out: Outputs) -> None:
    """Require the proof of a new torch. An earlier install may never have had the library, and keeps its module."""
    if is_new or first_use.proves(library.short, output):
        require_proof(library, output, True, out)
    else:
        out.warn(f'The installed torch shows no sign of {library.short}. To get it, build PyTorch again.')


def require_proof(library: Library, output: str, is_installed: bool, out: Outputs) -> None:
    """Tell and record what the first use of torch has printed. Raise UserError if the library is not in that torch."""
    name, which = library.short, 'the installed torch' if is_installed else 'the torch under test'

    def record(shown: str) -> None:
        out.recorder.add(Facts(acl_proof=shown) if library is ACL else Facts(mkl_proof=shown))

    if not first_use.proves(name, output):
        record('not compiled in')
        if first_use.lacks(name) not in output:
            raise UserError(f'The check for {name} in {which} ended without an answer: {output[-300:].strip()}')
        raise UserError(f'{name} was asked for, but it is not compiled into {which}. Search the log of the build for '
                        f'"{name}" to see why CMake left it out, or set {library.setting}=off.')
    found = re.search(r'exec,cpu,inner_product,([^,]+)', output)
    if not (is_installed and library is ACL):
        out.say(f'{name} is compiled into {which}')
        record('compiled in')
    elif found and 'acl' in found[1]:
        out.say(f'ACL is compiled into {which}, and oneDNN hands it a linear layer')
        record('compiled in and used')
    else:
        out.warn(f'ACL is compiled into {which}, but oneDNN gave a linear layer to {found[1] if found else "nothing"} '
                 'instead. Whether oneDNN uses ACL can depend on the CPU.')
        record('compiled in, not seen in use')


def _version_of_acl(file: Path) -> str | None:
    with suppress(OSError, ValueError), file.open('rb') as opened, \
            mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as content:
        if found := re.search(rb'arm_compute_version=v([1-9][0-9]*(?:\.[0-9]+)+)', content):
            return found[1].decode()
    return None
