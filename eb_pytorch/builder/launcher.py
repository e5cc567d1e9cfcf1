"""CMake's compiler launcher: wait for the gate, run one compile through ccache, and tell the gate how it went.

usage: launcher.py [THE SITE'S OWN LAUNCHER] -- COMPILER ARGUMENTS

It starts thousands of times, as `python -IS` from a copy in the gate's folder. So it imports nothing of this package,
and next to nothing else. The gate imports it for the protocol: marshalled dicts, since both sides are one Python.

    launcher: {source, output, folder}         gate: GO
    launcher: {status, killed, cached, ...}    gate: DONE, or GO when it is time for another try
"""
from __future__ import annotations

import _socket
import marshal
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

HERE = os.path.dirname(os.path.abspath(__file__))
SOCKET, SETTINGS = 'socket', 'settings'
GO, DONE = b'go', b'done'
SIGKILL, SIGPIPE, SIGXFSZ = 9, 13, 25
# How gcc, clang, nvcc and a shell say that a program below them got SIGKILL.
KILLED = (b'Killed signal terminated program', b'Killed (program', b'command: Killed', b'due to signal 9', b' Killed  ')
# What a site may tell ccache to overlook. The rest, such as system_headers, can give a false hit.
HARMLESS_SLOPPINESS = ('pch_defines', 'time_macros')
# Sources are always newly unpacked or generated, and the language of a warning does not matter.
OUR_SLOPPINESS = ('include_file_ctime', 'include_file_mtime', 'locale')
MOST_OUTPUT_SENT = 32_000


class Gate:
    """The connection to eb. Without it, a compile takes one of `bound` locks instead."""

    def __init__(self, bound: int) -> None:
        self._bound = bound
        self._socket: _socket.socket | None = None
        self._locks: list[int] = []
        self._was_killed = False

    def wait_for_turn(self, request: dict[str, Any]) -> None:
        folder = os.open(HERE, os.O_PATH)
        self._socket = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
        if self._socket.connect_ex(f'/proc/self/fd/{folder}/{SOCKET}') or not self._ask(request):
            self._socket = None
            self._take_locks(1)

    def wants_another_try(self, outcome: dict[str, Any]) -> bool:
        answer = self._ask(outcome)
        again = answer == GO if answer else outcome['killed'] and not self._was_killed
        if again and not answer:
            self._was_killed = True
            self._take_locks(self._bound)
        return bool(again)

    def _ask(self, message: dict[str, Any]) -> bytes:
        try:
            return self._socket.recv(16) if self._socket and self._socket.send(marshal.dumps(message)) else b''
        except OSError:
            return b''

    def _take_locks(self, count: int) -> None:
        """Only the first in line collects locks, so two that each want all cannot block one another."""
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


def become(command: list[str], environment: dict[str, str]) -> None:
    import _signal  # type: ignore[import-not-found]
    for ignored_by_python in (SIGPIPE, SIGXFSZ):
        _signal.signal(ignored_by_python, _signal.SIG_DFL)
    os.execvpe(command[0], command, environment)


def run(command: list[str], environment: dict[str, str]) -> tuple[dict[str, Any], bytes]:
    """How the command ended, and what it printed."""
    reading, writing = os.pipe()
    if not (pid := os.fork()):
        try:
            os.dup2(writing, 1)
            os.dup2(writing, 2)
            _offer_to_the_oom_killer()
            become(command, environment)
        except OSError as error:
            os.write(2, os.fsencode(f'{command[0]}: {error.strerror}\n'))
        finally:
            os._exit(127)
    os.close(writing)
    with open(reading, 'rb') as pipe:
        output = pipe.read()
    _, wait_status, usage = os.wait4(pid, 0)
    status = 128 + os.WTERMSIG(wait_status) if os.WIFSIGNALED(wait_status) else os.WEXITSTATUS(wait_status)
    killed = status == 128 + SIGKILL or (status != 0 and any(words in output for words in KILLED))
    return {'status': status, 'killed': killed, 'cached': False, 'cpu_seconds': usage.ru_utime + usage.ru_stime,
            'largest_process_bytes': usage.ru_maxrss * 1024}, output


def _offer_to_the_oom_killer() -> None:
    """A compiler can be run again. eb, Ninja and the linker cannot."""
    try:
        with open('/proc/self/oom_score_adj', 'r+b', buffering=0) as file:
            file.write(b'%d' % min(1000, int(file.read()) + 500))
    except OSError:
        return


def through_ccache(own_launcher: list[str], command: list[str], cache: dict[str, Any]) -> tuple[dict[str, Any], bytes]:
    # ccache takes the path in -ccbin=PATH for a flag, and under --rpath that is new in every run.
    command = [part for word in command for part in (word.split('=', 1) if word.startswith('-ccbin=') else [word])]
    statistics = f'{HERE}/statistics-{os.getpid()}'
    given = os.environ.get('CCACHE_SLOPPINESS', '').replace(',', ' ').split()
    # ccache would overlook a macro that this file does not use.
    macros = [word.replace(cache['base'], '') for word in command if word.startswith(('-D', '-U'))]
    environment = {
        **os.environ, **cache['variables'], 'CCACHE_STATSLOG': statistics,
        'CCACHE_COMPILERCHECK': ' '.join(['string:', cache['salt'], identity(own_launcher, command), *macros]),
        'CCACHE_SLOPPINESS': ','.join([*OUR_SLOPPINESS, *(word for word in given if word in HARMLESS_SLOPPINESS)]),
    }
    environment.pop('CCACHE_DISABLE', None)  # it is set for the tests, and some easyconfigs compile in the test step
    if own_launcher:
        environment['CCACHE_PREFIX'] = own_launcher[0]
    outcome, output = run([cache['program'], *command], environment)
    if os.path.exists(statistics):
        with open(statistics, 'rb') as file:
            outcome['cached'] = not {b'direct_cache_hit', b'preprocessed_cache_hit'}.isdisjoint(file.read().split())
        os.unlink(statistics)
    return outcome, output


def identity(own_launcher: list[str], command: list[str]) -> str:
    """Of the programs that make this object file. It is worked out once for each, and kept in a file."""
    programs = [*own_launcher, command[0]]
    if os.path.basename(command[0]) == 'nvcc':
        programs.append(value_of('-ccbin', command) or 'g++')
    memo = f'{HERE}/identity-' + ' '.join(programs).replace('/', '_')[-200:]
    if not os.path.exists(memo):
        sys.path.insert(0, HERE)
        with open(f'{memo}.{os.getpid()}', 'w') as draft:
            draft.write(__import__('compiler_identity').digest(own_launcher, programs[len(own_launcher):]))
        os.rename(draft.name, memo)
    with open(memo) as file:
        return file.read()


def value_of(flag: str, command: list[str]) -> str | None:
    return command[command.index(flag) + 1] if flag in command[:-1] else None


def compile_once(own_launcher: list[str], command: list[str],
                 cache: dict[str, Any] | None) -> tuple[dict[str, Any], bytes]:
    """Whatever goes wrong with the cache, the plain command has the last word."""
    if own_launcher and os.path.basename(own_launcher[0]) == 'ccache' and cache:
        own_launcher = own_launcher[1:]
    if cache and len(own_launcher) <= 1:  # ccache can call another launcher, but only one without arguments
        try:
            outcome, output = through_ccache(own_launcher, command, cache)
            if outcome['status'] == 0 or outcome['killed']:
                return outcome, output
        except Exception as error:
            print(f'eb-pytorch: compiling without the cache ({error!r})', file=sys.stderr)
    return run([*own_launcher, *command], dict(os.environ))


def launch(own_launcher: list[str], command: list[str]) -> int:
    with open(f'{HERE}/{SETTINGS}', 'rb') as file:
        settings = marshal.load(file)
    gate = Gate(settings['bound'])
    gate.wait_for_turn({'source': value_of('-c', command) or command[-1], 'output': value_of('-o', command) or '',
                        'folder': os.getcwd()})
    while True:
        outcome, output = compile_once(own_launcher, command, settings['cache'])
        outcome['output'] = output[:MOST_OUTPUT_SENT] if outcome['status'] else b''
        if not gate.wants_another_try(outcome):
            sys.stderr.buffer.write(output)
            return int(outcome['status'])


def main() -> None:
    cut = sys.argv.index('--')
    own_launcher, command = sys.argv[1:cut], sys.argv[cut + 1:]
    is_a_check_of_cmake = '/CMakeFiles/CMakeScratch' in os.getcwd() or '/CMakeFiles/CMakeTmp' in os.getcwd()
    if not is_a_check_of_cmake and '-c' in command:
        try:
            sys.exit(launch(own_launcher, command))
        except Exception as error:
            print(f'eb-pytorch: the launcher failed, and steps aside ({error!r})', file=sys.stderr, flush=True)
    become([*own_launcher, *command], dict(os.environ))


if __name__ == '__main__':
    main()
