"""Put our shim, a copy of the output and the proof of ACL into the easyconfig's test command, while it runs."""
from __future__ import annotations

import re
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any, Callable

from easybuild.tools import environment

from eb_pytorch.paths import SHIM
from eb_pytorch.runner.session import OUTPUT

# Paths reach the command through variables, so they are safe from the shell and from eb's templates.
FOLDER_VARIABLE, PROOF_VARIABLE = 'EBPYTORCH_RUN_FOLDER', 'EBPYTORCH_ACL_PROOF'
PROOF_OUTPUT = 'acl-proof.txt'
_RUNNER = re.compile(r'(?<!\S)(?:%\(python\)s|python3?)(?: +-[uBbs]+)*(?= +(?:\S*/)?run_test\.py(?:\s|$))')


def why_no_shim(block: Any) -> str | None:
    command = block.cfg.get_ref('runtest')
    if not isinstance(command, str) or len(_RUNNER.findall(command)) != 1 or command.count('run_test.py') != 1:
        return "runtest is not one call of 'python run_test.py'"
    return None


@contextmanager
def rewritten(block: Any, folder: Path | None, with_shim: bool, proof_command: str | None) -> Iterator[None]:
    cfg = block.cfg
    before = {name: cfg.get_ref(name) for name in ('pretestopts', 'runtest')}
    prefix = ''
    if folder:
        environment.setvar(FOLDER_VARIABLE, str(folder), verbose=False)
        if proof_command:
            environment.setvar(PROOF_VARIABLE, proof_command, verbose=False)
            prefix = f'{{ eval "${PROOF_VARIABLE}" > "${FOLDER_VARIABLE}/{PROOF_OUTPUT}" 2>&1 || exit 1; }} && '
        # eb shows nothing until the command has ended. tee goes on if the copy cannot be written.
        prefix += f'exec > >(exec tee -a "${FOLDER_VARIABLE}/{OUTPUT}" 2>/dev/null) 2>&1 && '
        if with_shim:
            cfg['runtest'] = _RUNNER.sub(rf'\g<0> "${FOLDER_VARIABLE}/{SHIM}"', before['runtest'])
    cfg['pretestopts'] = prefix + before['pretestopts']
    try:
        yield
    finally:
        for name, value in before.items():
            cfg[name] = value


@contextmanager
def on_stop_signals(action: Callable[[], None]) -> Iterator[None]:
    """eb's own handler raises, and eb then waits for the test command, which nothing has told to end."""
    def handle(number: int, frame: FrameType | None) -> None:
        action()
        previous[number](number, frame)

    may_set_handlers = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGTERM, signal.SIGINT, signal.SIGQUIT) if may_set_handlers else ()
    previous: dict[int, Any] = {n: signal.getsignal(n) for n in numbers if callable(signal.getsignal(n))}
    for number in previous:
        signal.signal(number, handle)
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
