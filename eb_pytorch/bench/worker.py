"""A process that times workloads with one torch, and is stopped between its turns."""
from __future__ import annotations

import json
import os
import re
import select
import signal
import subprocess
import time
from contextlib import suppress
from typing import Any

from eb_pytorch import units
from eb_pytorch.bench.torches import Torch
from eb_pytorch.errors import UserError
from eb_pytorch.torch_side import eb_pytorch_workloads as program

# torch.set_num_threads() does not reach every BLAS.
THREAD_VARIABLES = ('OMP_NUM_THREADS', 'MKL_NUM_THREADS', 'OPENBLAS_NUM_THREADS', 'BLIS_NUM_THREADS')
_ANSWER = re.compile(rb'\n%s(.*)\n' % program.MARK.encode())


class Broken(UserError):
    """A torch has crashed, or has given no answer."""

    def __init__(self, torch: Torch, what: str) -> None:
        super().__init__(f'{torch.subject} {what}.')
        self.torch = torch


class OutOfTime(Broken):
    """The deadline has come while a torch was asked, which need not be the fault of that torch."""


class Worker:
    """Idle threads spin for a while, and would slow the other torch. So the process runs only while it is asked."""

    def __init__(self, torch: Torch, threads: int, may_use_a_gpu: bool, deadline: float, hang_seconds: float) -> None:
        self._torch, self._deadline, self._hang_seconds = torch, deadline, hang_seconds
        self.cpu_seconds = 0.0
        self._process: Any = subprocess.Popen(
            [*torch.python, '-B', program.__file__, str(threads), *(['--gpu'] if may_use_a_gpu else [])],
            env={**torch.environment, **dict.fromkeys(THREAD_VARIABLES, str(threads))}, cwd='/', bufsize=0,
            stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, preexec_fn=_set_apart)

    def introduction(self) -> tuple[dict[str, str], list[str]]:
        """Wait for the import of torch. Return its features, and the workloads that it can be asked for."""
        answer = self._answer('be imported')
        return answer['features'], answer['names']

    def time(self, workload: str) -> float | str:
        """Return the seconds of one call of the workload, or torch's error."""
        self._signal(signal.SIGCONT)
        with suppress(BrokenPipeError):  # the answer tells how it has ended
            self._process.stdin.write(f'{workload}\n'.encode())
        asked_at = time.monotonic()
        try:
            answer = self._answer(f'run the workload "{workload}"')
        except OutOfTime:
            if (waited := time.monotonic() - asked_at) < self._hang_seconds:
                raise
            raise Broken(self._torch, f'has not ended the workload "{workload}" in {units.duration(waited)}') from None
        return float(answer['seconds']) if 'seconds' in answer else units.headline(answer['error'])

    def close(self) -> None:
        self._signal(signal.SIGKILL)
        self._process.stdin.close()
        self._process.stdout.close()
        with suppress(subprocess.TimeoutExpired):  # a process that waits for a dead file server or GPU cannot end
            self._process.wait(2)

    def _answer(self, task: str) -> Any:
        printed, ready = b'', select.poll()
        ready.register(self._process.stdout)
        while not (found := _ANSWER.search(printed)):
            left = self._deadline - time.monotonic()
            if left <= 0 or not ready.poll(1000 * left):
                raise OutOfTime(self._torch, f'took too long to {task}')
            if not (more := self._process.stdout.read(2**16)):
                raise Broken(self._torch, f'cannot {task} ({self._last_words(printed)})')
            printed = printed[-2**16:] + more
        self._signal(signal.SIGSTOP)
        answer = json.loads(found[1])
        self.cpu_seconds = answer['cpu_seconds']
        return answer

    def _last_words(self, printed: bytes) -> str:
        self.close()
        if (self._process.returncode or 0) < 0 and self._process.returncode != -signal.SIGKILL:
            return str(signal.strsignal(-self._process.returncode))
        return units.last_error(printed.decode(errors='replace')) or 'it ended without a word'

    def _signal(self, number: int) -> None:
        if self._process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, number)


def _set_apart() -> None:
    # Not a new session: if we are killed, the kernel wakes and hangs up a stopped group of our own session.
    os.setpgrp()
    # The command may be a wrapper script. Its Python, which does the same, then ends with it.
    program.end_with_the_parent()
