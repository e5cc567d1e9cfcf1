"""Stop just before the job's time limit, and with EB_PYTORCH_REQUEUE have Slurm run the same job again."""
from __future__ import annotations

import atexit
import math
import signal
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Callable

from eb_pytorch import units
from eb_pytorch.errors import UserError
from eb_pytorch.install.values import Outputs
from eb_pytorch.machine import slurm
from eb_pytorch.machine.deadline import Deadline
from eb_pytorch.machine.polling import Poller
from eb_pytorch.machine.proctree import Command
from eb_pytorch.records import model
from eb_pytorch.records.model import Facts
from eb_pytorch.resume import requeue
from eb_pytorch.resume.kept import KeptResults
from eb_pytorch.resume.requeue import Reached
from eb_pytorch.settings import Settings

LOOK_SECONDS = 1.0


class OutOfTime(UserError):
    """We have stopped a step because the job is about to end."""
    run_status = model.INTERRUPTED


class TimeLimit:
    """The job's deadline, and what follows when it is reached. Without a requeue, the compile goes on to the end."""

    def __init__(self, settings: Settings, environ: Mapping[str, str], job_before: Reached,
                 files_in_the_cache: Callable[[], int], out: Outputs) -> None:
        self.deadline = Deadline(settings.time_limit, environ, out.warn, bool(settings.requeue))
        self._job, self._restarts, self._most = slurm.job(environ) or '', slurm.restarts(environ), settings.requeue
        self._job_before, self._files_in_the_cache, self._out = job_before, files_in_the_cache, out
        with out.guard('prepare to queue the job again', 'It may not be'):
            self._check()

    def announce(self, last_install_seconds: float | None) -> None:
        """Record the deadline, and warn if the last install would not have met it."""
        if math.isinf(left := max(0.0, self.deadline.seconds_left())):
            return
        self._out.recorder.add(Facts(deadline=self._out.recorder.now() + left))
        if last_install_seconds and last_install_seconds > left and not self._most:
            self._out.warn(f'The last install of this easyconfig took {units.duration(last_install_seconds)}, and '
                           f'{units.duration(left)} is left of {self.deadline.origin}. '
                           "'eb-pytorch advise' suggests a time limit.")

    def requeue(self, kept: KeptResults | None, otherwise: str = '') -> str:
        """Have the job queued again once eb has ended, if that helps. Return what to tell the user."""
        if not self._most:
            return otherwise
        reached = self._reached(kept)
        if why_not := self._why_not(reached):
            return why_not + otherwise
        self._out.recorder.add(Facts(left_suites=reached.suites, left_cases=reached.cases, left_files=reached.files))
        atexit.register(self._tell_slurm)
        return f'Slurm job {self._job} is queued again, and will continue from here.'

    @contextmanager
    def watching(self, step: str, kept: KeptResults | None = None) -> Iterator[None]:
        """Go around a step whose commands can be ended at any moment. The test step has a watch of its own."""
        if not self._most:
            yield
            return
        command, is_stopping = Command(), None

        def look() -> None:
            nonlocal is_stopping
            with self._out.guard('watch the time limit', 'The job may not be queued again'):
                if is_stopping is None and self.deadline.reached():
                    why_not = self._why_not(self._reached(kept))
                    is_stopping = not why_not
                    if why_not:
                        self._out.warn(f'{why_not}The {step} step continues until the job ends.')
                if is_stopping:
                    command.end()

        poller = Poller(look, LOOK_SECONDS, 'watch the time limit')
        try:
            yield
        finally:
            poller.stop()
            if is_stopping:
                raise OutOfTime(f'The {step} step was stopped just before the end of {self.deadline.origin}. '
                                f'{self.requeue(kept)}')

    def _check(self) -> None:
        """Say early whether a requeue can work, so that the user need not wait for the limit to learn it."""
        if self._most and not (self._job and slurm.allow_requeue(self._job)):
            self._most = 0
            self._out.warn('EB_PYTORCH_REQUEUE has no effect here: it needs a Slurm job from sbatch or eb --job that '
                           'may be requeued.')
        elif self._most:
            self._out.say(f'this is start {self._restarts + 1} of at most {self._most + 1}: near the end of '
                          f'{self.deadline.origin}, eb stops and queues Slurm job {self._job} again')

    def _reached(self, kept: KeptResults | None) -> Reached:
        suites = cases = 0
        with self._out.guard('count the saved test results', 'The job may not be queued again'):
            suites, cases = kept.counts() if kept else (0, 0)
        return Reached(suites, cases, self._files_in_the_cache())

    def _why_not(self, reached: Reached) -> str | None:
        obstacle = requeue.obstacle(self._most, self._restarts, self._job_before, reached)
        return obstacle and f'The job is not queued again: {obstacle}. '

    def _tell_slurm(self) -> None:
        """Queue the job again. By now eb has removed its lock and written its log."""
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if not slurm.requeue(self._job):
            self._out.warn(f"'scontrol requeue {self._job}' failed. Submit the job again with EB_PYTORCH_RESUME=1.")
