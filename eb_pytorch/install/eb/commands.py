"""See the commands that eb runs, add to their environment, and run one of ours as eb would."""
from __future__ import annotations

import os
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from types import SimpleNamespace
from typing import Any, Callable

from easybuild.framework.easyblock import StopException
from easybuild.tools import run
from easybuild.tools.config import build_option

from eb_pytorch.resume.identity import Command

_lists: list[list[Command]] = []


@contextmanager
def noted_in(commands: list[Command]) -> Iterator[None]:
    """Add each command that eb starts to the list, as it is after a site's hooks have had their say."""
    _install_the_audit_hook()
    _lists.append(commands)
    try:
        yield
    finally:
        _lists.pop()


@contextmanager
def as_a_step(recording: AbstractContextManager[None]) -> Iterator[None]:
    """Run a step of eb in the context that records it. eb's --stop ends a step with an exception, but it went well."""
    stop = None
    with recording:
        try:
            yield
        except StopException as requested:
            stop = requested
    if stop:
        raise stop


@contextmanager
def with_variables(variables_for: Callable[[str, Mapping[str, str]], Mapping[str, str]]) -> Iterator[None]:
    """Give each command that eb runs some more variables, which eb itself never sees.

    eb resets its environment for each extension, and writes all that it has seen to the devel module. Its hooks around
    a command cannot change the variables, only the text. So this stands in for the subprocess module that it uses.
    """
    def start(command: Any, *args: Any, **options: Any) -> Any:
        if options.get('shell'):  # the modules tool is started without one
            environment = options.get('env') or os.environ
            options['env'] = {**environment, **variables_for(str(command), environment)}
        return subprocess.Popen(command, *args, **options)

    before, run.subprocess = run.subprocess, SimpleNamespace(**{**vars(subprocess), 'Popen': start})
    try:
        yield
    finally:
        run.subprocess = before


def with_the_module(block: Any) -> AbstractContextManager[Any]:
    """Return a context in which the new module is loaded."""
    return nullcontext() if build_option('sanity_check_only') else block.fake_module_environment()


def output_of(command: str) -> str:
    """Return what the command prints, whatever its exit status."""
    return str(run.run_shell_cmd(command, fail_on_error=False).output)


@cache
def _install_the_audit_hook() -> None:
    """Install Python's audit hook, once: it cannot be removed. Nothing else comes after a pre_run_shell_cmd_hook."""
    sys.addaudithook(_note)


def _note(event: str, details: tuple[Any, ...]) -> None:
    # Our own threads start commands too.
    if event == 'subprocess.Popen' and _lists and threading.current_thread() is threading.main_thread():
        _, arguments, _, environment = details
        _lists[-1].append(Command(' '.join(map(str, arguments[1:])),
                                  dict(os.environ if environment is None else environment)))
