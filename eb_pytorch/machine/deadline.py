"""When the job ends, and when to stop so that it ends cleanly."""
from __future__ import annotations

import math
import time
from collections.abc import Mapping

import psutil

from eb_pytorch.errors import Say
from eb_pytorch.machine import slurm

# squeue rounds, so only this much more time is an extension.
SLURM_SLACK_SECONDS = 10


class Deadline:
    """The moment at which to stop. A limit that this process has outlived is none: nobody enforces it."""

    def __init__(self, time_limit: float | None, environ: Mapping[str, str], warn: Say,
                 will_requeue: bool = False) -> None:
        """Find the job's end. `time_limit` counts from the start of this process. Without it, Slurm is asked."""
        self._warn = warn
        self._job = None if time_limit else slurm.job(environ)
        self.origin = 'EB_PYTORCH_TIME_LIMIT' if time_limit else "the Slurm job's time limit"
        left = time_limit - (time.time() - psutil.Process().create_time()) if time_limit else self._ask_slurm()
        if left is None and self._job and environ.get('SLURM_JOB_END_TIME', '').isdecimal():
            left = int(environ['SLURM_JOB_END_TIME']) - time.time()
        self._end = math.inf if left is None else time.monotonic() + left
        # Time to stop the suites and for eb to write its log.
        self._margin = min(180.0, max(15.0 if will_requeue else 3.0, 0.05 * (time_limit or left or 0)))
        self._drop_if_outlived()

    def seconds_left(self) -> float:
        """Return the time until we stop, which is infinite without a limit."""
        return self.seconds_to_the_end() - self._margin

    def seconds_to_the_end(self) -> float:
        """Return the time until the limit itself."""
        return self._end - time.monotonic()

    def reached(self) -> bool:
        if self.seconds_left() > 0:
            return False
        left = self._ask_slurm()  # an admin may have given the job more time
        if left is not None:
            self._end = time.monotonic() + left
        self._drop_if_outlived()
        return self.seconds_left() <= SLURM_SLACK_SECONDS

    def _drop_if_outlived(self) -> None:
        if self._job and self._end <= time.monotonic():
            self._end = math.inf
            self._warn(f'The time limit of Slurm job {self._job} is over, but eb still runs, as it can in a shell '
                       'that has outlived its job. That limit is ignored; EB_PYTORCH_TIME_LIMIT sets another.')

    def _ask_slurm(self) -> float | None:
        return slurm.seconds_left(self._job) if self._job else None
