"""Accompany the install of software that depends on PyTorch, whatever its easyblock. No fault of ours may fail it."""
from __future__ import annotations

import os
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, Callable

from eb_pytorch import exchange
from eb_pytorch.compiling import traces
from eb_pytorch.compiling.session import Session
from eb_pytorch.errors import Say, UserError
from eb_pytorch.install import compilation, downstream_plan, record
from eb_pytorch.install.eb import ccache, commands, console, dependencies, read
from eb_pytorch.install.values import PYTORCH_VARIABLE
from eb_pytorch.machine.budget import Budget
from eb_pytorch.planning import estimate
from eb_pytorch.records import model, store
from eb_pytorch.records.recorder import status_after

# CMake takes its launchers as it configures, and a Python package may be installed once more for its tests.
COMPILING_STEPS = ('configure', 'build', 'test', 'install', 'extensions')
INSTALLING_STEPS = ('install', 'extensions', 'postproc')
AS_WITHOUT_US = 'It is built as without the plugin'


def accompany(block: Any) -> None:
    """Have the easyblock run its steps through us. Whether it depends on PyTorch shows when its modules are loaded."""
    if exchange.ANSWER_VARIABLE in os.environ:
        _answer_the_command(block)
    if not (block.dry_run or os.environ.get('EB_PYTORCH_DOWNSTREAM', '').strip().lower() == 'off'
            or 'run_step' in vars(block)):  # the hooks file and the entry points may both be in use
        own = Downstream(block)
        block.run_all_steps = partial(own.whole_run, block.run_all_steps)
        block.run_step = partial(own.any_step, block.run_step)


class Downstream:
    """One install. Its record and its lines are held back until it compiles a file."""

    def __init__(self, block: Any) -> None:
        self._block, self._held_lines = block, list[tuple[Say, str]]()
        self._loud = console.outputs(block.log)
        self._loud.recorder.hold()
        self._out = self._loud._replace(say=partial(self._tell, self._loud.say),
                                        warn=partial(self._tell, self._loud.warn))
        self._was_loaded_before = PYTORCH_VARIABLE in os.environ
        self._is_settled = self._has_compiled = False
        self._lock, self._began = threading.Lock(), time.time()
        self._budget: Budget | None = None
        self._session: Session | None = None
        self._with_traces: set[Path] = set()

    def whole_run(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Close the record however the run ends. No hook of eb fires on SIGTERM."""
        stop, recorder = self._block.cfg['stop'], self._out.recorder
        status, reason = model.SUCCESS, f'{model.STOPPED_AFTER} {stop}' if stop else None
        try:
            return stock(*args, **kwargs)
        except BaseException as error:
            status, reason = status_after(error), record.reason_for(error)
            raise
        finally:
            with self._out.guard('end its watch of the compile'):
                if self._session:
                    self._session.sum_up()
                    self._session.close()
            recorder.end(status, reason)

    def any_step(self, stock: Callable[..., Any], name: str, *args: Any) -> None:
        if name in COMPILING_STEPS and not self._is_settled:
            self._is_settled = True
            with self._out.guard('accompany this install', AS_WITHOUT_US):
                self._settle()
        is_ours = self._budget and name in COMPILING_STEPS
        with commands.as_a_step(self._out.recorder.step(name)), self._around_commands() if is_ours else nullcontext():
            stock(name, *args)
        if self._session and name in INSTALLING_STEPS:
            with self._out.guard('look for its own paths in the installed files', 'Some may name a temporary folder'):
                self._remove_traces(self._session)

    def _remove_traces(self, session: Session) -> None:
        paths = [bytes(session.python_path) + b':', bytes(session.python_path), bytes(session.launcher_as_one_word),
                 bytes(session.launcher)]
        for file in sorted(set(traces.remove(Path(self._block.installdir), paths, self._began)) - self._with_traces):
            self._with_traces.add(file)
            self._loud.warn(f'{file} names a temporary folder of eb-pytorch. If that does harm, install it again with '
                            'EB_PYTORCH_DOWNSTREAM=off.')

    def _settle(self) -> None:
        block, environment = self._block, read.environment()
        is_named = dependencies.PYTORCH in block.cfg.dependency_names()
        if PYTORCH_VARIABLE not in environment or (self._was_loaded_before and not is_named):
            return
        try:
            settings = read.settings(block.cfg, block.orig_workdir)
            software = read.software(block)
            planned = downstream_plan.compilation_of(software, settings, Path(tempfile.mkdtemp(prefix='eb-pytorch-')),
                                                     environment)
        except UserError as error:
            self._loud.warn(f'{error} {AS_WITHOUT_US}.')
            return
        decided, facts = planned.budget, downstream_plan.facts_of(software, planned.budget, environment)
        # There, the files of CMake are installed too, and they name its launcher.
        if not block.build_in_installdir:
            earlier = store.Store(settings.store, self._out.log).recent(software.name, estimate.RUNS_TO_READ,
                                                                        store.has_compiled, model.DOWNSTREAM)
            self._session = compilation.start(planned, partial(ccache.find, block), earlier, facts, self._out)
        if self._session:
            self._out.say(downstream_plan.announcement(decided))
            self._session.at_the_first_file(partial(self._begin_the_record, settings.store, software.name, facts))
        self._budget = decided._replace(one_by_one=bool(self._session))

    @contextmanager
    def _around_commands(self) -> Iterator[None]:
        with ExitStack() as stack:
            with self._out.guard('set the variables of the build', AS_WITHOUT_US):
                stack.enter_context(commands.with_variables(self._variables_for))
                if self._session:
                    stack.enter_context(self._session.accompanying(is_the_build=False))
            yield

    def _variables_for(self, command: str, environment: Mapping[str, str]) -> dict[str, str]:
        with self._out.guard('set the variables of the build', AS_WITHOUT_US):
            if self._session:
                self._session.before_a_command()
            if self._budget:
                return downstream_plan.variables_for(command, self._budget, self._session, Path(self._block.builddir),
                                                     environment)
        return {}

    def _begin_the_record(self, folder: Path, name: str, facts: model.Facts) -> None:
        record.begin(folder, name, self._loud, kind=model.DOWNSTREAM, facts=facts)
        with self._lock:
            self._has_compiled = True
            for tell, line in self._held_lines:
                tell(line)

    def _tell(self, tell: Say, line: str) -> None:
        with self._lock:
            if self._has_compiled:
                tell(line)
            else:
                self._held_lines.append((tell, line))


def _answer_the_command(block: Any) -> None:
    """Tell eb-pytorch about this software, and end eb before it fetches anything."""
    with console.as_easybuild_errors():
        if dependencies.include_pytorch(block):
            found = downstream_plan.answer_about(read.software(block), read.settings(block.cfg), ccache.find(block),
                                                 read.environment())
            exchange.write(found, Path(os.environ[exchange.ANSWER_VARIABLE]))
    console.leave_no_trace()
