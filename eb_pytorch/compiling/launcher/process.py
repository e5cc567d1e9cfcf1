"""Start a command, and tell how it ended. It is part of the launcher."""
from __future__ import annotations

import os

SIGKILL, SIGPIPE, SIGXFSZ = 9, 13, 25
# How gcc, clang, nvcc and the shells say that a program below them got SIGKILL. With --threads, nvcc gives only the
# shell's one word, and exits with 255.
KILLED = (b'Killed signal terminated program', b'Killed (program', b'command: Killed', b'due to signal 9', b' Killed  ',
          b'terminated with signal 9', b'\nKilled\n')
# A compiler whose allocation fails is treated as a killed one: alone, it may have enough.
OUT_OF_MEMORY = (b'virtual memory exhausted', b': out of memory allocating', b'LLVM ERROR: out of memory')


class Result:
    """How a command ended, and what it printed."""

    def __init__(self, status: int, output: bytes, largest_process_bytes: int) -> None:
        self.status, self.output, self.largest_process_bytes = status, output, largest_process_bytes
        self.killed = status == 128 + SIGKILL or (status != 0 and any(words in b'\n' + output
                                                                      for words in (*KILLED, *OUT_OF_MEMORY)))
        self.cached = False
        self.key: str | None = None


class Failed(Exception):
    """A command whose output was needed has failed."""

    def __init__(self, result: Result) -> None:
        super().__init__(result.status)
        self.result = result


def become(command: list[str], environment: dict[str, str]) -> None:
    """Replace this process by the command."""
    import _signal  # type: ignore[import-not-found]
    for ignored_by_python in (SIGPIPE, SIGXFSZ):
        _signal.signal(ignored_by_python, _signal.SIG_DFL)
    os.execvpe(command[0], command, environment)


def run(command: list[str], environment: dict[str, str]) -> Result:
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
    return Result(status, output, usage.ru_maxrss * 1024)


def output_of(command: list[str], environment: dict[str, str]) -> bytes:
    """Return what the command prints. Raise Failed if it fails."""
    if (result := run(command, environment)).status:
        raise Failed(result)
    return result.output


def _offer_to_the_oom_killer() -> None:
    """Make the kernel take this process first. A compiler or a linker can be run again; eb and Ninja cannot."""
    try:
        with open('/proc/self/oom_score_adj', 'r+b', buffering=0) as file:
            file.write(b'%d' % min(1000, int(file.read()) + 500))
    except OSError:
        return
