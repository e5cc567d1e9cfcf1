"""The build step: put our launcher into the build's commands, open the cache, and look at what is being built."""
from __future__ import annotations

import os
import tempfile
from collections.abc import Mapping, Sequence

from eb_pytorch.compiling import cache
from eb_pytorch.compiling.libraries import ACL
from eb_pytorch.compiling.session import Session
from eb_pytorch.errors import UserError
from eb_pytorch.install import record
from eb_pytorch.install.values import Outputs, Request, Settled
from eb_pytorch.machine import host
from eb_pytorch.records.model import Run
from eb_pytorch.resume import identity, preview, witness
from eb_pytorch.resume.identity import Command, Places

# Paths reach the commands through variables, so they are safe from the shell and from eb's templates.
LAUNCHER_VARIABLE = 'EBPYTORCH_LAUNCHER'
# A CMake list: ours, then the site's own launcher if it has one, however and wherever it has set that.
LAUNCHER_OPTIONS = ' '.join(f'{name}="${LAUNCHER_VARIABLE}${{{name}:+;${name}}};--"' for name in (
    'CMAKE_C_COMPILER_LAUNCHER', 'CMAKE_CXX_COMPILER_LAUNCHER', 'CMAKE_CUDA_COMPILER_LAUNCHER',
    'CMAKE_C_LINKER_LAUNCHER', 'CMAKE_CXX_LINKER_LAUNCHER', 'CMAKE_CUDA_LINKER_LAUNCHER'))
# Both `pip install` commands run Ninja again, and some easyconfigs compile only there.
COMMAND_PREFIXES = ('prebuildopts', 'preinstallopts')


def open_cache(settled: Settled, program: cache.Program | None, earlier: Sequence[Run],
               out: Outputs) -> cache.Cache | None:
    """Return the cache that the compile will use, and tell the user where it is, or why there is none."""
    if not program:
        out.say('ccache was not found, so a second attempt would compile every file again, which takes hours '
                f'instead of minutes. {cache.HOW_TO_GET_IT}.')
        return None
    try:
        opened = cache.open_cache(program, *settled.cache_folders, salt(settled.request))
    except UserError as problem:
        out.warn(f'The compile is not cached: {problem}. Set EB_PYTORCH_CCACHE to another folder.')
        return None
    if opened.is_writable:
        out.say(f'the compile is cached in {opened.folder}, {opened.limit_in_words}')
    else:
        out.warn(f'The compile cache in {opened.folder} is full or cannot be written, so it is only read. '
                 'Set EB_PYTORCH_CCACHE to another folder.')
    if note := cache.about_old_entries(opened.folder, earlier):
        out.warn(note)
    return opened


def salt(request: Request) -> str:
    """Return the part of every cache key that stands for the type of CPU and the modules."""
    modules = sorted(f'{name}/{version}' for name, version in request.dependencies.items() if name != cache.NAME)
    return identity.digest(' '.join([host.cpu_type(), request.toolchain, *modules]))


def start(settled: Settled, program: cache.Program | None, earlier: Sequence[Run], out: Outputs) -> Session:
    """Return the session that accompanies the compiles. `program` is the ccache that was found."""
    request, opened = settled.request, None
    with out.guard('set up the compile cache', 'Every file is compiled'):
        opened = open_cache(settled, program, earlier, out) if settled.wants_a_cache else None
    return Session(request.build_folder.resolve(), request.source_folder.resolve(), settled.decisions.budget, opened,
                   leaves_ccache_to_stock=not program, earlier=earlier, recorder=out.recorder, say=out.say)


def with_the_launcher(commands: Mapping[str, str]) -> dict[str, str]:
    """Return the parameters that go in front of the build's commands, each with the launcher's options at its end."""
    return {name: f'{without_the_launcher(commands[name])} {LAUNCHER_OPTIONS} ' for name in COMMAND_PREFIXES}


def without_the_launcher(command: str) -> str:
    return command.replace(f' {LAUNCHER_OPTIONS} ', ' ')


def declared(request: Request, settled: Settled) -> witness.Description:
    """Return what the easyconfig and the options say of the build."""
    return {'toolchain': {'toolchain': request.toolchain}, 'dependencies': request.dependencies,
            'options': {**record.build_options(settled.request), 'ACL': settled.fast.fact(ACL)}}


def look(request: Request, settled: Settled, environment: Mapping[str, str], user_environment: Mapping[str, str],
         purpose: str, private_folders: Sequence[str], out: Outputs) -> witness.Sighting:
    """Look at the build just before its compile, and say what the test step will reuse."""
    folder, settings = request.build_folder, settled.decisions.settings
    own = [str(folder), *private_folders]
    places = Places(sorted({*map(os.path.realpath, own), *own}, key=len, reverse=True), tempfile.gettempdir(),
                    host.job_id(environment))
    sighting = witness.before_the_compile(
        witness.Subject(request.name, folder, request.source_folder, purpose, places, user_environment,
                        settings.resume_ignores),
        declared(request, settled), Command(request.command_text(*request.commands), environment))
    with out.guard('tell what will be reused', 'The test step says what it reuses'):
        for line in () if request.skips_tests else preview.lines(
                settings.store, request.name, sighting.identity, request.excluded_suites, settings.resume):
            out.say(line)
    return sighting
