"""The build step: put our launcher into the build's commands, and look at what is being built."""
from __future__ import annotations

import os
import tempfile
from collections.abc import Mapping, Sequence

from eb_pytorch.compiling.libraries import ACL
from eb_pytorch.compiling.setuptools_side.eb_pytorch_setuptools import LAUNCHER
from eb_pytorch.install import record
from eb_pytorch.install.values import Outputs, Request, Settled
from eb_pytorch.machine import host
from eb_pytorch.resume import preview, witness
from eb_pytorch.resume.identity import Command, Places

# Paths reach the commands through variables, so they are safe from the shell and from eb's templates.
LAUNCHER_VARIABLE = LAUNCHER
CMAKE_LAUNCHERS = [f'CMAKE_{language}_{tool}_LAUNCHER' for tool in ('COMPILER', 'LINKER')
                   for language in ('C', 'CXX', 'CUDA')]
# A CMake list: ours, then the site's own launcher if it has one, however and wherever it has set that.
LAUNCHER_OPTIONS = ' '.join(f'{name}="${LAUNCHER_VARIABLE}${{{name}:+;${name}}};--"' for name in CMAKE_LAUNCHERS)
# Both `pip install` commands run Ninja again, and some easyconfigs compile only there.
COMMAND_PREFIXES = ('prebuildopts', 'preinstallopts')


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
