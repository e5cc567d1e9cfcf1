"""See what a build really runs, after every hook of the site has had its say, and name the build by that."""
from __future__ import annotations

import os
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from easybuild.tools.filetools import compute_checksum

from eb_pytorch.compiling import identity
from eb_pytorch.compiling.identity import Command, Fingerprint, Places
from eb_pytorch.glue import describe
from eb_pytorch.glue.build_step import LAUNCHER_OPTIONS
from eb_pytorch.machine import budget, gpus, host
from eb_pytorch.runner.kept import Identity
from eb_pytorch.torchtests.sources import TestSources

WRITTEN_COMMANDS = ('prebuildopts', 'buildcmd', 'buildopts', 'preinstallopts', 'installopts', 'pretestopts', 'runtest',
                    'testopts')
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
    """Make it before the stock configure step adds to the options."""

    def __init__(self, block: Any, acl: str) -> None:
        self._block = block
        self._inputs = {'toolchain': {'toolchain': describe.toolchain(block)},
                        'dependencies': describe.dependencies(block)}
        self._options = {**describe.build_options(block), 'ACL': acl}
        self._gpus = gpus.kinds_in_the_node() or 'none'
        self._format_1_fingerprint = self._as_in_format_1()
        self._files: dict[str, dict[str, str]] = {}
        self._test_sources: TestSources | None = None
        self._before_the_compile: Fingerprint = {}
        self._threads: dict[str, str] = {}
        self._build_commands: list[Command] = []
        self._test_commands: list[Command] = []

    def look_at_the_source(self) -> Identity:
        """Call just before the compile. Sources and patches count by what they left, so a test's patch costs little."""
        block, source = self._block, Path(self._block.start_dir)
        tests = f'{source}/test/'
        self._files['source files'] = {
            **{f'../{name}': one for name, one in identity.of_files(Path(block.builddir), source.__eq__).items()},
            **identity.of_files(source, lambda path: path.suffix == '.py' and str(path).startswith(tests))}
        sources = self._read_the_tests()
        written = ' '.join(str(block.cfg.get_ref(name)) for name in WRITTEN_COMMANDS)
        text, environment = identity.of_commands(
            [Command(identity.without_the_choice_of_suites(written.replace(LAUNCHER_OPTIONS.strip(), '')), os.environ)],
            self._places())
        self._before_the_compile = self._fingerprint({'as written': text}, environment, os.environ)
        return Identity({}, self._before_the_compile, self._format_1_fingerprint, sources.digest_of)

    def look_at_the_tests(self) -> None:
        """Before the stock test step sets its own number of threads."""
        self._read_the_tests()
        self._threads = {**budget.thread_variables(os.environ),
                         'TORCHINDUCTOR_COMPILE_THREADS': os.environ.get('TORCHINDUCTOR_COMPILE_THREADS', '')}

    def noting_the_build(self) -> AbstractContextManager[None]:
        return _noting(self._build_commands)

    def noting_the_tests(self) -> AbstractContextManager[None]:
        return _noting(self._test_commands)

    def whole_identity(self) -> Identity:
        """Call once the test command runs. The trial install before it belongs to the build."""
        *trial_install, test_command = self._test_commands
        build_text, build_environment = identity.of_commands([*self._build_commands, *trial_install], self._places())
        test_text, test_environment = identity.of_commands(
            [test_command._replace(text=identity.without_the_choice_of_suites(test_command.text))], self._places())
        environment = {name: f'{build_environment.get(name)}\n{test_environment.get(name)}'
                       for name in {*build_environment, *test_environment}}
        build = self._fingerprint({'build': build_text, 'test': test_text}, environment, test_command.environment)
        sources = self._test_sources or self._read_the_tests()
        return Identity(build, self._before_the_compile, self._format_1_fingerprint, cache(sources.digest_of))

    def _read_the_tests(self) -> TestSources:
        self._test_sources = TestSources(Path(self._block.start_dir, 'test'), self._test_sources)
        self._files['files of all suites'] = self._test_sources.common()
        return self._test_sources

    def _places(self) -> Places:
        return Places(self._block.builddir, tempfile.gettempdir(), host.job_id(os.environ))

    def _fingerprint(self, commands: Mapping[str, str], environment: Mapping[str, str],
                     with_gpus: Mapping[str, str]) -> Fingerprint:
        return identity.fingerprint({
            **self._inputs, **self._files, 'options': self._options, 'commands': commands, 'environment': environment,
            'threads': self._threads,
            'hardware': {'CPU type': host.cpu_type(), 'GPU': gpus.kinds_in_sight(with_gpus)}})

    def _as_in_format_1(self) -> Fingerprint:
        """How release 0.1.0 named the passes that it kept. Templates stay unresolved."""
        def written(*parameters: str) -> dict[str, str]:
            return {name: str(self._block.cfg.get_ref(name)) for name in parameters}

        switches = {name: value for name, value in os.environ.items()
                    if name.startswith(('USE_', 'BUILD_')) and value.upper() in ('0', '1', 'ON', 'OFF')}
        of_tests = {name: value for name, value in os.environ.items()
                    if name.startswith(('PYTORCH_TEST', 'PYTEST_ADDOPTS'))}
        commands = written('prebuildopts', 'buildcmd', 'buildopts', 'preinstallopts', 'installopts', 'build_type')
        return identity.fingerprint({
            **self._inputs,
            'sources': {source['name']: compute_checksum(source['path'], 'sha256') for source in self._block.src},
            'patches': {patch['name']: compute_checksum(patch['path'], 'sha256') for patch in self._block.patches},
            'options': {**switches, **self._options, **commands},
            'test command': {**of_tests, **written('pretestopts', 'runtest', 'testopts', 'excluded_tests')},
            'hardware': {'CPU type': host.cpu_model(), 'GPU': self._gpus},
        })
