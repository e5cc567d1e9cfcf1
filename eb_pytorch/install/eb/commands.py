"""See the commands that eb runs, and run one of ours as eb would."""
from __future__ import annotations

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

from easybuild.tools.config import build_option
from easybuild.tools.run import run_shell_cmd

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


def with_the_module(block: Any) -> AbstractContextManager[Any]:
    """Return a context in which the new module is loaded."""
    return nullcontext() if build_option('sanity_check_only') else block.fake_module_environment()


def output_of(command: str) -> str:
    """Return what the command prints, whatever its exit status."""
    return str(run_shell_cmd(command, fail_on_error=False).output)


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
