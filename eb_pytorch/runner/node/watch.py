"""Watch the processes and the log of one running suite."""
from __future__ import annotations

import os
import re
import signal
from collections.abc import Sequence
from contextlib import suppress

from eb_pytorch.errors import Say
from eb_pytorch.machine import proctree
from eb_pytorch.machine.proctree import Process
from eb_pytorch.runner.node.tail import Tail

IDLE_SHARE = 0.02
SHOWN_AS_IDLE_SECONDS = 10.0
# A gap this long between samples means that the batch system had suspended the whole job.
SUSPENDED_SECONDS = 120.0
# PyTorch's runner prints this for each test process that a signal has ended.
SIGNALLED = re.compile(rb'Got exit code -([1-9]\d{0,2})')


class IdleTimer:
    """How long the log has not grown while the processes used under 2% of a core, up to a `window`."""

    def __init__(self, window: float, now: float) -> None:
        self.window, self._since, self._cpu, self._log_bytes = window, now, 0.0, 0
        self._last_update = now

    def update(self, now: float, cpu_seconds: float, log_bytes: int) -> bool:
        """Take a sample, and return whether the process has been idle for the whole window."""
        was_suspended, self._last_update = now - self._last_update > SUSPENDED_SECONDS, now
        busy = cpu_seconds - self._cpu > IDLE_SHARE * max(self.window, now - self._since)
        if was_suspended or busy or log_bytes != self._log_bytes:
            self._since, self._cpu, self._log_bytes = now, cpu_seconds, log_bytes
        return now - self._since >= self.window

    def restart(self, now: float, cpu_seconds: float) -> None:
        self._since, self._cpu = now, cpu_seconds


class SuiteWatch:
    """Keeps what the samples have shown of one attempt, and says so when its test process crashes."""

    def __init__(self, label: str, now: float, say: Say) -> None:
        self.label, self._say = label, say
        self.cpu_seconds: float | None = None
        self.memory_bytes = self.peak_memory_bytes = 0
        self._signals_told: set[int] = set()
        self.idle = self._expects_signals = False
        self._idle_timer = IdleTimer(SHOWN_AS_IDLE_SECONDS, now)
        self._logs: dict[int, Tail] = {}

    @property
    def log_bytes(self) -> int:
        return sum(log.bytes_read for log in self._logs.values())

    def observe(self, now: float, test_processes: Sequence[Process], cpu_seconds: float, memory_bytes: int) -> None:
        self.cpu_seconds = max(cpu_seconds, self.cpu_seconds or 0.0)
        self.memory_bytes, self.peak_memory_bytes = memory_bytes, max(memory_bytes, self.peak_memory_bytes)
        for path in filter(None, map(proctree.output_file, test_processes)):
            self.follow(path)
        self._read_logs()
        self.idle = self._idle_timer.update(now, self.cpu_seconds, self.log_bytes)

    def expect_signals(self) -> None:
        """Note that we are about to send signals, so that they do not count as a crash."""
        self._expects_signals = True

    def follow(self, path: str) -> None:
        """Read this log too. With --pipe-logs a suite prints to a file that the runner shows only at the end."""
        with suppress(OSError):
            inode = os.stat(path).st_ino
            if inode not in self._logs:
                self._logs[inode] = Tail(path)

    def close(self) -> None:
        with suppress(OSError):
            self._read_logs()  # a crash since the last sample
        for log in self._logs.values():
            log.close()

    def _read_logs(self) -> None:
        for log in self._logs.values():
            for chunk in log.chunks():
                for code in map(int, SIGNALLED.findall(chunk)):
                    if code < signal.SIGRTMIN and code not in self._signals_told and not self._expects_signals:
                        self._signals_told.add(code)
                        name = signal.strsignal(code)
                        self._say(f'{self.label} crashed: its test process got signal {code} ({name})')
