"""EB_PYTORCH_REQUEUE: stop just before the job's limit, and have Slurm run the same job again."""
from __future__ import annotations

import atexit
import signal
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Callable

from eb_pytorch import units
from eb_pytorch.errors import Guard
from eb_pytorch.glue.console import Console, OutOfTime
from eb_pytorch.machine import slurm
from eb_pytorch.machine.deadline import Deadline
from eb_pytorch.machine.proctree import Command

LOOK_SECONDS = 1.0


class Requeue:
    """With no times left, or no progress, the job ends as it would without the setting."""

    def __init__(self, most: int, environ: Mapping[str, str], deadline: Deadline, has_progressed: Callable[[], bool],
                 console: Console, guard: Guard) -> None:
        self._most, self._restarts, self._job = most, slurm.restarts(environ), slurm.job(environ)
        self._deadline, self._has_progressed, self._console, self._guard = deadline, has_progressed, console, guard

    def check(self) -> None:
        """At the start, so that the user need not wait for the limit to learn that it cannot work."""
        if self._most and not (self._job and slurm.allow_requeue(self._job)):
            self._most = 0
            self._console.warn('EB_PYTORCH_REQUEUE has no effect here: it needs a Slurm job from sbatch or eb --job '
                               'that may be requeued.')
        elif self._most:
            self._console.say(f'this is job {self._restarts + 1} of at most {self._most + 1}: near the end of '
                              f'{self._deadline.origin}, eb stops and queues Slurm job {self._job} again')

    def at_the_limit(self) -> str | None:
        """Queues the job again if it should be, once eb has ended. Returns a sentence that says so."""
        if not self._most or self._obstacle():
            return None
        atexit.register(self._requeue)
        return f'Slurm job {self._job} is queued again, and will go on from here.'

    def why_not(self) -> str:
        return f'The job is not queued again: {self._obstacle()}. ' if self._most else ''

    @contextmanager
    def watching(self, step: str) -> Iterator[None]:
        """Around a step whose commands can be ended at any moment. The test step has its own watch."""
        if not self._most:
            yield
            return
        command, is_over, has_stopped = Command(), threading.Event(), threading.Event()

        def watch() -> None:
            with self._guard('watch the time limit', 'The job may not be queued again'):
                while not is_over.wait(LOOK_SECONDS) and not self._deadline.reached():
                    pass
                if not is_over.is_set() and self._obstacle():
                    self._console.warn(f'{self.why_not()}The {step} step goes on until the job ends.')
                elif not is_over.is_set():
                    has_stopped.set()
                    command.end()
                    while not is_over.wait(LOOK_SECONDS):
                        command.end()

        thread = threading.Thread(target=watch, name='eb-pytorch time limit', daemon=True)
        thread.start()
        try:
            yield
        finally:
            is_over.set()
            thread.join()
            if has_stopped.is_set():
                raise OutOfTime('The %s step was stopped just before the end of %s. %s', step, self._deadline.origin,
                                self.at_the_limit())

    def _obstacle(self) -> str | None:
        if self._restarts >= self._most:
            return f'it has been {units.plural(self._restarts, "time")} already, all that EB_PYTORCH_REQUEUE allows'
        return None if self._has_progressed() else 'it has added nothing to the compile cache or the kept test results'

    def _requeue(self) -> None:
        """By now eb has removed its lock and written its log."""
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if not slurm.requeue(self._job or ''):
            self._console.warn(f"'scontrol requeue {self._job}' failed. Submit the job again with EB_PYTORCH_RESUME=1.")
