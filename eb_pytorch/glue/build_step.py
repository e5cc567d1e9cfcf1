"""The compile: put our launcher into the build's commands, with the cache and the gate behind it."""
from __future__ import annotations

import math
import os
import shutil
import signal
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from easybuild.tools import environment

from eb_pytorch.builder.gate import Gate, install_launcher
from eb_pytorch.builder.tracker import Tracker
from eb_pytorch.compiling import cache, identity, needs, ninja, options
from eb_pytorch.compiling.admission import Admission
from eb_pytorch.compiling.progress import Progress
from eb_pytorch.errors import Guard, UserError
from eb_pytorch.glue import ccache, describe, given
from eb_pytorch.glue.console import Console
from eb_pytorch.machine import host
from eb_pytorch.planning.decisions import Decisions
from eb_pytorch.recording.recorder import Recorder
from eb_pytorch.records import attachments
from eb_pytorch.records.model import Run
from eb_pytorch.settings import Settings

# The path reaches the command through a variable, so it is safe from the shell and from eb's templates.
LAUNCHER_VARIABLE = 'EBPYTORCH_LAUNCHER'
# A CMake list: ours, then the site's own launcher if it has one, however and wherever it has set that.
LAUNCHER_OPTIONS = ''.join(f' {name}="${LAUNCHER_VARIABLE}${{{name}:+;${name}}};--"' for name in (
    'CMAKE_C_COMPILER_LAUNCHER', 'CMAKE_CXX_COMPILER_LAUNCHER', 'CMAKE_CUDA_COMPILER_LAUNCHER')) + ' '
# Both `pip install` commands run Ninja again, and some easyconfigs compile only there.
COMMAND_PREFIXES = ('prebuildopts', 'preinstallopts')
# The exit codes of a build command that was told to end. Its compilers then fail through no fault of their files.
STOPPED = (-signal.SIGTERM, 128 + signal.SIGTERM)


def passes_the_launcher_in_full(block: Any) -> bool:
    """Not so without Ninja, or where PyTorch builds its own NCCL, with make and MAX_JOBS."""
    variables, names = given.texts(block.cfg), block.cfg.dependency_names()
    without_nccl = any(options.is_off(variables.get(name, '')) for name in ('USE_NCCL', 'USE_DISTRIBUTED'))
    own_nccl = 'CUDA' in names and not ('NCCL' in names or 'USE_SYSTEM_NCCL' in variables or without_nccl)
    return ninja.is_the_generator(variables, found='Ninja' in names or bool(shutil.which('ninja'))) and not own_nccl


class BuildStep:
    """Made in the configure step, with the dependencies loaded. It raises if the launcher cannot work here."""

    def __init__(self, block: Any, decisions: Decisions, earlier: Sequence[Run], recorder: Recorder,
                 console: Console, guard: Guard) -> None:
        self._block, self._console, self._guard = block, console, guard
        settings, budget = decisions.settings, decisions.budget
        build_folder, source_folder = Path(block.builddir).resolve(), Path(block.start_dir).resolve()
        opened, for_launcher = None, None
        with guard('set up the compile cache', 'Every file is compiled'):
            if opened := self._open_cache(settings):
                for_launcher = self._for_launcher(opened, build_folder, source_folder)
        self._cache_is_writable = bool(opened and for_launcher and opened.is_writable)
        program = install_launcher(Path(tempfile.mkdtemp(prefix='eb-pytorch-')), budget.bound.amount, for_launcher)
        known = needs.latest_compiles(file for run in earlier for file in attachments.compiled_files(run))
        self._tracker = Tracker(Progress(known), str(opened.folder) if opened else None, recorder, console.say)
        admission = Admission(math.inf if budget.given_max_jobs else budget.usable_memory, needs.Needs(known))
        self._gate = Gate(program, source_folder, admission, self._tracker, recorder.now, guard)
        environment.setvar(LAUNCHER_VARIABLE, str(program), verbose=False)

    def join_the_commands(self) -> None:
        """Call after the stock configure step, which has put custom_opts there."""
        for name in COMMAND_PREFIXES:
            self._block.cfg[name] = self._block.cfg.get_ref(name).replace(LAUNCHER_OPTIONS, ' ') + LAUNCHER_OPTIONS

    @contextmanager
    def building(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:  # in EasyBuild 5.2, a failed command is no Exception
            with self._guard('find out why the compile failed', "eb's log has the output"):
                if isinstance(error, (SystemExit, KeyboardInterrupt)) or getattr(error, 'exit_code', 0) in STOPPED:
                    self._tracker.interrupted()
                elif failure := ninja.first_failure(getattr(error, 'output', None) or ''):
                    self._tracker.failed(failure)
            raise
        finally:
            with self._guard('show the compile', 'Its progress may be missing'):
                self._tracker.sum_up()

    @property
    def has_added_to_the_cache(self) -> bool:
        return self._cache_is_writable and self._tracker.compiled > 0

    def close(self) -> None:
        self._gate.close()

    def _open_cache(self, settings: Settings) -> cache.Cache | None:
        block, console = self._block, self._console
        if settings.ccache == 'off' or given.value(block, 'CCACHE_DISABLE'):
            return None
        program = ccache.find(block)
        if not program:
            console.say('ccache was not found, so a second try would compile every file again, which takes hours '
                        f'instead of minutes. {ccache.HOW_TO_GET_IT}.')
            return None
        of_the_site = given.value(block, 'CCACHE_DIR')
        folder = settings.ccache if isinstance(settings.ccache, Path) else of_the_site and Path(of_the_site).absolute()
        try:
            opened = cache.open_cache(program, folder or None, settings.store / 'ccache')
        except UserError as problem:
            console.warn(f'The compile is not cached: {problem}. Set EB_PYTORCH_CCACHE to another folder.')
            return None
        if opened.is_writable:
            console.say(f'the compile is cached in {opened.folder}, up to {opened.limit}B')
        else:
            console.warn(f'The compile cache in {opened.folder} is full or cannot be written, so it is only read. '
                         'Set EB_PYTORCH_CCACHE to another folder.')
        return opened

    def _for_launcher(self, opened: cache.Cache, build_folder: Path, source_folder: Path) -> dict[str, Any]:
        searched = [Path(folder) for name in ('CPATH', 'CPLUS_INCLUDE_PATH', 'C_INCLUDE_PATH')
                    for folder in os.environ.get(name, '').split(os.pathsep) if os.path.isabs(folder)]
        dependencies = sorted(f'{name}/{version}' for name, version in describe.dependencies(self._block).items()
                              if name != cache.NAME)
        return {'program': opened.program.path, 'base': str(build_folder),
                'variables': opened.variables(build_folder, [source_folder, *searched]),
                'salt': identity.digest(' '.join([host.cpu_type(), describe.toolchain(self._block), *dependencies]))}
