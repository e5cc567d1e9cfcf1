"""See what a build really runs, after every hook of the site has had its say, and name the build by that."""
from __future__ import annotations

import os
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from easybuild.tools.filetools import compute_checksum

from eb_pytorch.compiling import identity
from eb_pytorch.compiling.identity import Command, Fingerprint
from eb_pytorch.glue import describe
from eb_pytorch.glue.build_step import LAUNCHER_OPTIONS
from eb_pytorch.machine import budget, host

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
        self._inputs = {
            'sources': {source['name']: compute_checksum(source['path'], 'sha256') for source in block.src},
            'patches': {patch['name']: compute_checksum(patch['path'], 'sha256') for patch in block.patches},
            'toolchain': {'toolchain': describe.toolchain(block)},
            'dependencies': describe.dependencies(block),
        }
        self._options = {**describe.build_options(block), 'ACL': acl}
        self._gpus = host.gpus() or 'none'
        self.format_1_fingerprint = self._as_in_format_1()
        self._files: dict[str, dict[str, str]] = {}
        self._threads: dict[str, str] = {}
        self._build_commands: list[Command] = []
        self._test_commands: list[Command] = []

    def look_at_the_source(self) -> None:
        self._files['source files'] = identity.of_files(Path(self._block.start_dir))

    def look_at_the_tests(self) -> None:
        """Before the stock test step sets its own number of threads."""
        self._files['test files'] = identity.of_files(Path(self._block.start_dir, 'test'), '.py')
        self._threads = {**budget.thread_variables(os.environ),
                         'TORCHINDUCTOR_COMPILE_THREADS': os.environ.get('TORCHINDUCTOR_COMPILE_THREADS', '')}

    def noting_the_build(self) -> Any:
        return _noting(self._build_commands)

    def noting_the_tests(self) -> Any:
        return _noting(self._test_commands)

    def fingerprint(self) -> Fingerprint:
        """Call once the test command runs. The trial install before it belongs to the build."""
        places = identity.Places(self._block.builddir, tempfile.gettempdir(), host.job_id(os.environ))
        *trial_install, test_command = self._test_commands
        build_text, build_environment = identity.of_commands([*self._build_commands, *trial_install], places)
        test_text, test_environment = identity.of_commands(
            [test_command._replace(text=identity.without_the_choice_of_suites(test_command.text))], places)
        return identity.fingerprint({
            **self._inputs, **self._files, 'options': self._options,
            'commands': {'build': build_text, 'test': test_text},
            'environment': {name: f'{build_environment.get(name)}\n{test_environment.get(name)}'
                            for name in {*build_environment, *test_environment}},
            'threads': self._threads,
            'hardware': {'CPU type': host.cpu_type(), 'GPU': host.visible_gpus(test_command.environment)},
        })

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
            **self._inputs, 'options': {**switches, **self._options, **commands},
            'test command': {**of_tests, **written('pretestopts', 'runtest', 'testopts', 'excluded_tests')},
            'hardware': {'CPU type': host.cpu_model(), 'GPU': self._gpus},
        })
