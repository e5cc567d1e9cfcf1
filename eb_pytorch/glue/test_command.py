"""Put our shim, a copy of the output and the proof of ACL into the easyconfig's test command, while it runs."""
from __future__ import annotations

import os
import re
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any, Callable, NamedTuple

from eb_pytorch.glue.variables import PATHS_PREFIX
from eb_pytorch.paths import SHIM

FOLDER_VARIABLE, PROOF_VARIABLE = f'{PATHS_PREFIX}RUN_FOLDER', f'{PATHS_PREFIX}ACL_PROOF'
_RUNNER = re.compile(r'(?<!\S)(?:%\(python\)s|python3?)(?: +-[uBbs]+)*(?= +(?:\S*/)?run_test\.py(?:\s|$))')


class Files(NamedTuple):
    """The shim, and what the test command writes for us.

    They are in the build folder: tmp may have room for eb's log only, and a cleaner may empty it.
    """
    folder: Path

    @property
    def output(self) -> Path:
        """A copy of what the command prints."""
        return self.folder / 'output.log'

    @property
    def proof(self) -> Path:
        return self.folder / 'acl-proof.txt'


def why_no_shim(block: Any) -> str | None:
    command = block.cfg.get_ref('runtest')
    if not isinstance(command, str) or len(_RUNNER.findall(command)) != 1 or command.count('run_test.py') != 1:
        return "runtest is not one call of 'python run_test.py'"
    return None


def keeps_going(block: Any) -> bool:
    command = ' '.join(str(block.cfg.get_ref(name)) for name in ('runtest', 'testopts'))
    return bool({'--continue-through-error', '--keep-going'} & set(command.split()))


@contextmanager
def rewritten(block: Any, files: Files, with_shim: bool, proof_command: str | None) -> Iterator[None]:
    cfg = block.cfg
    before = {name: cfg.get_ref(name) for name in ('pretestopts', 'runtest')}
    os.environ[FOLDER_VARIABLE] = str(files.folder)
    prefix = ''
    if proof_command:
        os.environ[PROOF_VARIABLE] = proof_command
        prefix = f'{{ eval "${PROOF_VARIABLE}" > "${FOLDER_VARIABLE}/{files.proof.name}" 2>&1 || exit 1; }} && '
    # eb shows nothing until the command has ended. tee goes on if the copy cannot be written.
    prefix += f'exec > >(exec tee -a "${FOLDER_VARIABLE}/{files.output.name}" 2>/dev/null) 2>&1 && '
    cfg['pretestopts'] = prefix + before['pretestopts']
    if with_shim:
        cfg['runtest'] = _RUNNER.sub(rf'\g<0> "${FOLDER_VARIABLE}/{SHIM}"', before['runtest'])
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
