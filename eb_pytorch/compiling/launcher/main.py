"""The launcher of compilers and linkers: wait for the gate, run one command, and tell the gate how it went.

usage: eb-pytorch-launcher [THE SITE'S OWN LAUNCHER] -- COMPILER ARGUMENTS

It starts thousands of times, in `python -IS` and from the copy that launcher_copy.py makes. So it imports only the
modules that are copied with it, and next to nothing else. The gate reads the command from /proc.

It exits with 0, with COMMAND_FAILED, or else the shell script around it runs the command without it.

    launcher: HELLO                                          gate: GO
    launcher: {status, killed, cached, ...}, marshalled      gate: DONE, or GO when it is time for another try

A number after GO is the most threads that nvcc may use.
"""
from __future__ import annotations

import _socket
import marshal
import os
import sys

from eb_pytorch.compiling.launcher import cached_compile, process

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

HERE = os.path.dirname(os.path.abspath(__file__))
SETTINGS = 'settings'
# This file exists once a command has run that the gate did not see.
UNSEEN = 'unseen'
HELLO, GO, DONE = b'hello', b'go', b'done'
MOST_OUTPUT_SENT = 32_000
COMMAND_FAILED, NOT_FOR_US = 113, 114
# A build may put these in front of its compiler by itself.
OTHER_LAUNCHERS = ('ccache', 'sccache', 'distcc')


class Gate:
    """The connection to eb. Without it, a command takes one of `bound` locks instead."""

    def __init__(self, address: str, bound: int) -> None:
        self._address, self._bound = address, bound
        self._socket: _socket.socket | None = None
        self._locks: list[int] = []
        self._was_killed = False
        self.most_threads = 0

    def wait_for_turn(self) -> None:
        self._socket = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
        if self._socket.connect_ex(f'\0{self._address}') or not self._ask(HELLO):
            self._socket = None
            self._take_locks(1)

    def wants_another_try(self, outcome: dict[str, Any]) -> bool:
        if answer := self._ask(marshal.dumps(outcome)):
            return answer != DONE
        note_unseen()
        again = bool(outcome['killed']) and not self._was_killed
        if again:
            self._was_killed = True
            self._take_locks(self._bound)
        return again

    def _ask(self, message: bytes) -> bytes:
        try:
            answer = self._socket.recv(16) if self._socket and self._socket.send(message) else b''
        except OSError:
            return b''
        if answer.startswith(GO):
            self.most_threads = int(answer[len(GO):] or 0)
        return answer

    def _take_locks(self, count: int) -> None:
        """Wait for `count` locks. Only the first in line collects any, so two that each want all cannot deadlock."""
        import fcntl
        import time
        while self._locks:
            os.close(self._locks.pop())
        line, *free = (os.open(f'{HERE}/lock-{number}', os.O_RDWR | os.O_CREAT) for number in range(self._bound + 1))
        fcntl.flock(line, fcntl.LOCK_EX)
        while len(self._locks) < count:
            lock = free.pop(0)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self._locks.append(lock)
            except BlockingIOError:
                free.append(lock)
                time.sleep(0.1 / self._bound)
        os.close(line)


def note_unseen() -> None:
    os.close(os.open(f'{HERE}/{UNSEEN}', os.O_WRONLY | os.O_CREAT))


def run_once(own_launcher: list[str], compile_: cached_compile.Compile, command: list[str],
             cache: dict[str, Any] | None) -> process.Result:
    """Run the command, through the cache if it can be. Whatever goes wrong there, the plain one has the last word."""
    if cache and own_launcher and os.path.basename(own_launcher[0]) == 'ccache':
        own_launcher = own_launcher[1:]
    if cache and '-c' in command and len(own_launcher) <= 1:  # ccache can call only a launcher without arguments
        try:
            result = compile_.through_ccache(own_launcher, cache)
            if result.status == 0 or result.killed:
                return result
        except process.Failed as error:
            if error.result.killed:
                return error.result
        except cached_compile.Uncacheable:
            pass
        except Exception as error:
            print(f'eb-pytorch: compiling without the cache ({error!r})', file=sys.stderr)
    return process.run([*own_launcher, *command], dict(os.environ))


def in_own_tmp(work: Callable[[], process.Result]) -> process.Result:
    """Run `work` with a TMPDIR of its own. A compiler that is killed leaves its files, and nvcc's take gigabytes."""
    usual = os.environ.get('TMPDIR', '/tmp')
    own = f'{usual}/cc-{os.getpid()}'
    try:
        os.mkdir(own, 0o700)
    except OSError:
        return work()
    os.environ['TMPDIR'] = own
    try:
        result = work()
    finally:
        os.environ['TMPDIR'] = usual
    try:
        os.rmdir(own)
    except FileNotFoundError:  # a cleaner has taken it
        return work() if result.status else result
    except OSError:
        __import__('shutil').rmtree(own, ignore_errors=True)
    return result


def tools_of(compile_: cached_compile.Compile) -> str | None:
    try:
        return compile_.tools()
    except Exception:
        return None


def cpu_seconds_of_children() -> float:
    return sum(os.times()[2:4])


def narrowed(command: list[str], threads: int) -> list[str]:
    """Return nvcc's command with that many threads, and set them in its variables too."""
    from eb_pytorch.compiling.launcher import nvcc
    for name in filter(os.environ.get, nvcc.FLAG_VARIABLES):
        os.environ[name] = ' '.join(nvcc.with_threads(nvcc.words_of(os.environ[name]), threads))
    return nvcc.with_threads(command, threads)


def attempt(own_launcher: list[str], command: list[str],
            settings: dict[str, Any]) -> tuple[process.Result, dict[str, Any]]:
    """Run the command once. Return its result, and what the gate is told of it."""
    compile_, cpu_before = cached_compile.Compile(command, settings['base']), cpu_seconds_of_children()
    result = in_own_tmp(lambda: run_once(own_launcher, compile_, command, settings['cache']))
    output = result.output if result.status else b''
    if len(output) > MOST_OUTPUT_SENT:  # the first error may follow pages of warnings
        lines = output.splitlines(keepends=True)
        output = b''.join([*(line for line in lines if b'rror' in line), *lines])[:MOST_OUTPUT_SENT]
    return result, {**vars(result), 'output': output, 'tools': None if result.status else tools_of(compile_),
                    'cpu_seconds': cpu_seconds_of_children() - cpu_before}


def launch(own_launcher: list[str], command: list[str], settings: dict[str, Any]) -> int:
    gate = Gate(settings['address'], settings['bound'])
    gate.wait_for_turn()
    while True:
        if gate.most_threads:
            command = narrowed(command, gate.most_threads)
        result, outcome = attempt(own_launcher, command, settings)
        if not gate.wants_another_try(outcome):
            sys.stderr.buffer.write(result.output)
            return result.status


def stocks_launcher(command: list[str], settings: dict[str, Any]) -> list[str]:
    """Return the launcher that PyTorch's CMake would have chosen without ours: any ccache in PATH."""
    is_off = os.environ.get('USE_CCACHE', '').upper() in ('0', 'OFF', 'NO', 'FALSE', 'N')
    if not settings['leaves_ccache_to_stock'] or is_off or '-c' not in command:
        return []
    return [path for folder in os.get_exec_path() if os.access(path := f'{folder}/ccache', os.X_OK)][:1]


def main() -> None:
    cut = sys.argv.index('--')
    own_launcher, command = sys.argv[1:cut], sys.argv[cut + 1:]
    if not own_launcher and os.path.basename(command[0]) in OTHER_LAUNCHERS:
        own_launcher, command = command[:1], command[1:]
    is_a_check_of_cmake = '/CMakeFiles/CMakeScratch' in os.getcwd() or '/CMakeFiles/CMakeTmp' in os.getcwd()
    if is_a_check_of_cmake or not ('-c' in command or '-o' in command):
        sys.exit(NOT_FOR_US)
    try:
        with open(f'{HERE}/{SETTINGS}', 'rb') as file:
            settings = marshal.load(file)
        status = launch(own_launcher or stocks_launcher(command, settings), command, settings)
    except Exception as error:
        sys.exit(f'eb-pytorch: the launcher failed, and steps aside ({error!r})')
    sys.exit(COMMAND_FAILED if status else 0)
