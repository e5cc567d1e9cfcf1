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

from eb_pytorch import paths
from eb_pytorch.compiling import cache, launcher_copy, needs, ninja, options
from eb_pytorch.compiling.admission import Admission
from eb_pytorch.compiling.disks import Disks
from eb_pytorch.compiling.gate import Gate
from eb_pytorch.compiling.inputs import Inputs
from eb_pytorch.compiling.launcher_copy import LauncherSettings
from eb_pytorch.compiling.progress import Progress
from eb_pytorch.compiling.tracker import Tracker
from eb_pytorch.errors import Guard, UserError
from eb_pytorch.glue import ccache, describe, given
from eb_pytorch.glue.console import Console
from eb_pytorch.glue.variables import PATHS_PREFIX
from eb_pytorch.machine import host
from eb_pytorch.planning.decisions import Decisions
from eb_pytorch.records import attachments
from eb_pytorch.records.model import Run
from eb_pytorch.records.recorder import Recorder
from eb_pytorch.resume import identity
from eb_pytorch.settings import Settings

LAUNCHER_VARIABLE = f'{PATHS_PREFIX}LAUNCHER'
# A CMake list: ours, then the site's own launcher if it has one, however and wherever it has set that.
LAUNCHER_OPTIONS = ''.join(f' {name}="${LAUNCHER_VARIABLE}${{{name}:+;${name}}};--"' for name in (
    'CMAKE_C_COMPILER_LAUNCHER', 'CMAKE_CXX_COMPILER_LAUNCHER', 'CMAKE_CUDA_COMPILER_LAUNCHER',
    'CMAKE_C_LINKER_LAUNCHER', 'CMAKE_CXX_LINKER_LAUNCHER', 'CMAKE_CUDA_LINKER_LAUNCHER')) + ' '
# Both `pip install` commands run Ninja again, and some easyconfigs compile only there.
COMMAND_PREFIXES = ('prebuildopts', 'preinstallopts')
# The exit codes of a build command that was told to end. Its compilers then fail through no fault of their files.
STOPPED = (-signal.SIGTERM, 128 + signal.SIGTERM)


def passes_the_launcher_in_full(block: Any) -> bool:
    """Return whether all compiles do. Not so without Ninja, for HIP files, or where PyTorch builds its own NCCL."""
    if describe.is_for_rocm(block):
        return False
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
        build_folder = Path(block.builddir).resolve()
        self._launcher_folder = build_folder / paths.OWN_FOLDER / 'launcher'
        program = opened = None
        with guard('set up the compile cache', 'Every file is compiled'):
            program = self._find_ccache(settings)
            opened = program and self._open_cache(program, settings, earlier)
        self._cache_is_writable = bool(opened and opened.is_writable)
        known = needs.latest_compiles(file for run in earlier for file in attachments.compiled_files(run))
        known_links = needs.latest_compiles(link for run in earlier for link in attachments.links(run))
        self._tracker = Tracker(Progress(known), str(opened.folder) if opened else None,
                                Disks(str(build_folder), tempfile.gettempdir()), recorder, console.say)
        admission = Admission(math.inf if budget.given_max_jobs else budget.usable_memory,
                              needs.Needs({**known, **known_links}))
        self._gate = Gate(Path(block.start_dir).resolve(), admission, self._tracker, recorder.now, guard,
                          before_the_next=self._restore_the_launcher)
        self._settings = LauncherSettings(self._gate.address, budget.bound.amount, str(build_folder),
                                          cache=opened.for_launcher(build_folder, self._salt()) if opened else None,
                                          leaves_ccache_to_stock=not program)
        try:
            self._install_the_launcher()
        except BaseException:
            self.close()
            raise

    def join_the_commands(self) -> None:
        """Call after the stock configure step, which has put custom_opts there."""
        for name in COMMAND_PREFIXES:
            self._block.cfg[name] = self._block.cfg.get_ref(name).replace(LAUNCHER_OPTIONS, ' ') + LAUNCHER_OPTIONS

    @contextmanager
    def building(self) -> Iterator[None]:
        try:
            with self.accompanying():
                yield
        finally:
            with self._guard('show the compile', 'Its progress may be missing'):
                self._tracker.sum_up()

    @contextmanager
    def accompanying(self) -> Iterator[None]:
        """Go around a command that builds, and name the cause if it fails. `pip install` is one too."""
        self._restore_the_launcher()
        try:
            yield
        except BaseException as error:  # in EasyBuild 5.2, a failed command is no Exception
            with self._guard('find out why the compile failed', "eb's log has the output"):
                if isinstance(error, (SystemExit, KeyboardInterrupt)) or getattr(error, 'exit_code', 0) in STOPPED:
                    self._tracker.interrupted()
                else:
                    self._tracker.build_failed(getattr(error, 'output', None), str(error))
                self._tracker.tell_the_failure()
            raise

    @property
    def has_added_to_the_cache(self) -> bool:
        return self._cache_is_writable and self._tracker.compiled > 0

    def inputs(self) -> Inputs | None:
        """Return what went into the compiles and links so far, unless some of that is not known."""
        is_known = self._gate.inputs.is_whole and not launcher_copy.has_run_unseen(self._launcher_folder)
        return self._gate.inputs if is_known else None

    def close(self) -> None:
        self._gate.close()

    def _install_the_launcher(self) -> None:
        os.environ[LAUNCHER_VARIABLE] = str(launcher_copy.install(self._launcher_folder, self._settings))

    def _restore_the_launcher(self) -> None:
        """eb empties the build folder for each value of an option that is a list. A cleaner may take from it too."""
        with self._guard('restore its launcher', 'The compile may fail'):
            if not launcher_copy.is_whole(self._launcher_folder):
                self._install_the_launcher()

    def _find_ccache(self, settings: Settings) -> cache.Program | None:
        if settings.ccache == 'off' or given.value(self._block, 'CCACHE_DISABLE'):
            return None
        if not (program := ccache.find(self._block)):
            self._console.say('ccache was not found, so a second try would compile every file again, which takes hours '
                              f'instead of minutes. {ccache.HOW_TO_GET_IT}.')
        return program

    def _open_cache(self, program: cache.Program, settings: Settings, earlier: Sequence[Run]) -> cache.Cache | None:
        console, of_the_site = self._console, given.value(self._block, 'CCACHE_DIR')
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
        if note := cache.about_old_entries(opened.folder, earlier):
            console.warn(note)
        return opened

    def _salt(self) -> str:
        dependencies = sorted(f'{name}/{version}' for name, version in describe.dependencies(self._block).items()
                              if name != cache.NAME)
        return identity.digest(' '.join([host.cpu_type(), describe.toolchain(self._block), *dependencies]))
