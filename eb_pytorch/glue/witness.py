"""See what a build really runs, after every hook of the site has had its say, and name the build by that."""
from __future__ import annotations

import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from pathlib import Path
from typing import Any, Callable

from eb_pytorch.compiling.inputs import Inputs
from eb_pytorch.compiling.launcher import compiler_identity
from eb_pytorch.glue import describe
from eb_pytorch.glue.build_step import LAUNCHER_OPTIONS
from eb_pytorch.machine import budget, gpus, host
from eb_pytorch.resume import contents, identity
from eb_pytorch.resume.identity import Command, Fingerprint, Places
from eb_pytorch.resume.kept import Identity
from eb_pytorch.resume.sources import TestSources

WRITTEN_COMMANDS = ('prebuildopts', 'buildcmd', 'buildopts', 'preinstallopts', 'installopts', 'pretestopts', 'runtest',
                    'testopts')
COMPILERS = {'CC': 'gcc', 'CXX': 'g++'}
_listening: list[list[Command]] = []


def _note_command(event: str, details: tuple[Any, ...]) -> None:
    # Our own threads start commands too.
    if event == 'subprocess.Popen' and _listening and threading.current_thread() is threading.main_thread():
        _, arguments, _, environment = details
        text = ' '.join(map(str, arguments[1:])).replace(LAUNCHER_OPTIONS.strip(), '')
        _listening[-1].append(Command(text, dict(os.environ if environment is None else environment)))


@cache
def _install_the_hook() -> None:
    """Python's audit hook is the one place that comes after a site's pre_run_shell_cmd_hook. It cannot be removed."""
    sys.addaudithook(_note_command)


@contextmanager
def _noting(commands: list[Command]) -> Iterator[None]:
    _install_the_hook()
    _listening.append(commands)
    try:
        yield
    finally:
        _listening.pop()


class Witness:
    """Knows a build by its files, its commands, its compilers, the software below it and the hardware.

    Make it before the stock configure step adds to the options. `inputs` gives what has gone into the compile.
    """

    def __init__(self, block: Any, acl: str, inputs: Callable[[], Inputs | None],
                 user_environment: Mapping[str, str]) -> None:
        self._block, self._inputs, self._user_environment = block, inputs, user_environment
        self._known: dict[str, Mapping[str, str]] = {
            identity.FORMAT_TOPIC: identity.FORMAT, 'toolchain': {'toolchain': describe.toolchain(block)},
            'dependencies': describe.dependencies(block), 'options': {**describe.build_options(block), 'ACL': acl}}
        self._source: contents.Source | None = None
        self._test_sources: TestSources | None = None
        self._before_the_compile: Fingerprint = {}
        self._build_commands: list[Command] = []
        self._test_commands: list[Command] = []

    def look_at_the_source(self) -> Identity:
        """Call just before the compile. Sources and patches count by what they left, so a test's patch costs little."""
        block, source = self._block, Path(self._block.start_dir).resolve()
        tests = f'{source}/test/'
        self._source = contents.Source(Path(block.builddir).resolve(), source, self._places(),
                                       left_out=lambda path: path.suffix == '.py' and str(path).startswith(tests))
        self._known['source files'] = self._source.before_the_build()
        self._known.update(self._software(os.environ))
        sources = self._read_the_tests()
        written = ' '.join(str(block.cfg.get_ref(name)) for name in WRITTEN_COMMANDS)
        text, environment = identity.of_commands(
            [Command(identity.without_the_choice_of_suites(written.replace(LAUNCHER_OPTIONS.strip(), '')), os.environ)],
            self._places())
        self._before_the_compile = identity.fingerprint({
            **self._known, 'commands': {'as written': text}, 'environment': environment,
            'hardware': _hardware(os.environ)})
        return Identity({}, self._before_the_compile, sources.digest_of)

    def look_at_the_tests(self) -> None:
        """Call before the stock test step sets its own number of threads."""
        self._known['threads'] = {**budget.thread_variables(os.environ),
                                  'TORCHINDUCTOR_COMPILE_THREADS': os.environ.get('TORCHINDUCTOR_COMPILE_THREADS', '')}

    def noting_the_build(self) -> AbstractContextManager[None]:
        return _noting(self._build_commands)

    def noting_the_tests(self) -> AbstractContextManager[None]:
        return _noting(self._test_commands)

    def whole_identity(self) -> Identity:
        """Call once the test command runs. The trial install before it belongs to the build."""
        inputs, places = self._inputs(), self._places()
        if not (inputs and self._source):
            raise LookupError('not all that went into the compile was seen')
        *trial_install, test_command = self._test_commands
        build_text, build_environment = identity.of_commands([*self._build_commands, *trial_install], places)
        test_text, test_environment = identity.of_commands(
            [test_command._replace(text=identity.without_the_choice_of_suites(test_command.text))], places)
        sources = self._read_the_tests()
        seen_now = {
            'source files': self._source.after_the_build(), **self._software(test_command.environment),
            'files that the compile read': self._source.others_read(inputs.files),
            'commands': {'build': build_text, 'test': test_text,
                         'of the compile': '\n'.join(sorted(map(places.removed_from, inputs.commands)))},
            'environment': {name: f'{build_environment.get(name)}\n{test_environment.get(name)}'
                            for name in {*build_environment, *test_environment}},
            'hardware': _hardware(test_command.environment)}
        seen_now['compilers']['of the compile'] = ' '.join(sorted(inputs.tools))
        return Identity(identity.fingerprint(identity.joined(self._known, seen_now)), self._before_the_compile,
                        cache(sources.digest_of))

    def _read_the_tests(self) -> TestSources:
        self._test_sources = TestSources(Path(self._block.start_dir, 'test'), self._test_sources)
        self._known['files of all suites'] = self._test_sources.common()
        return self._test_sources

    def _software(self, environment: Mapping[str, str]) -> dict[str, dict[str, str]]:
        """Return the digests of what the modules provide, and of the compilers that the tests would call."""
        places = self._places()
        folders = identity.folders_of_modules(environment, self._user_environment, places)
        compilers = filter(shutil.which, (os.environ.get(name, default) for name, default in COMPILERS.items()))
        return {'installed dependencies': {name: contents.of_installation(folder) for name, folder in folders.items()},
                'compilers': {os.path.basename(name): compiler_identity.digest([name]) for name in compilers}}

    def _places(self) -> Places:
        folder = self._block.builddir
        return Places(sorted({os.path.realpath(folder), folder}, key=len, reverse=True), tempfile.gettempdir(),
                      host.job_id(os.environ))


def _hardware(environment: Mapping[str, str]) -> dict[str, str]:
    return {'CPU type': host.cpu_type(), 'GPU': gpus.kinds_in_sight(environment), 'GPU driver': gpus.driver()}
