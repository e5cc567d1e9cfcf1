"""Stop a test process that does nothing, so that PyTorch's own retry can go on."""
from __future__ import annotations

import math
import signal
from collections.abc import Sequence

from eb_pytorch import units
from eb_pytorch.errors import Say
from eb_pytorch.machine import proctree
from eb_pytorch.machine.proctree import Process
from eb_pytorch.runner.node.watch import IdleTimer, SuiteWatch

# A file is given up after this many whole idle periods. The retries of a case that has hung get a short one,
# and so does a process that has only its exit left.
MOST_PERIODS = 6
# A busy suite has hung when it is silent for this many times as long as all of it takes.
LONGEST_SILENCE = 5
FREES_ITS_CPUS_SECONDS = 30.0
STACK_SECONDS, GRACE_SECONDS = 0.5, 5.0


def short_period(timeout: float) -> float:
    """Return how long the retry of a hung case may be idle: 2 minutes, for the default timeout of 30."""
    return max(timeout / 15, min(timeout / 3, 5.0))


class HangWatch:
    """Counts the hangs of one attempt, and ends each: a stack dump, then SIGINT, then SIGKILL."""

    def __init__(self, watch: SuiteWatch, timeout: float, now: float, say: Say, hung_cases: set[str],
                 usual_seconds: float = math.inf) -> None:
        """`hung_cases` is shared by all attempts of the suite. With its `usual_seconds`, spinning is a hang too."""
        self._usual_seconds, self._spinning = usual_seconds, IdleTimer(math.inf, now)
        self._watch, self._say, self._timeout, self._hung_cases = watch, say, timeout, hung_cases
        self._whole_periods = 0
        self._idle = IdleTimer(timeout, now)
        self._resting = IdleTimer(min(FREES_ITS_CPUS_SECONDS, timeout / 3), now)
        self._silent = IdleTimer(timeout, now)
        self._silence_reported = False
        self._hung: list[Process] = []
        self._hung_since = 0.0
        self._interrupted = False
        self.hangs = 0
        self.given_up = self.frees_its_cpus = False

    def check(self, now: float, test_processes: Sequence[Process], case: str | None, is_exiting: bool = False) -> None:
        """Begin to stop the test process if it has been idle for a whole period. Call after each sample."""
        is_a_retry = bool(test_processes) and (is_exiting or case in self._hung_cases)
        self._idle.window = short_period(self._timeout) if is_a_retry else self._timeout
        self._spinning.window = max(self._idle.window, self._usual_seconds * (1 if is_a_retry else LONGEST_SILENCE))
        watch = self._watch
        self.frees_its_cpus = self._resting.update(now, watch.cpu_seconds or 0.0, watch.log_bytes)
        if self._hung or self.given_up:
            return
        is_idle = self._idle.update(now, watch.cpu_seconds or 0.0, watch.log_bytes)
        if is_idle or self._spinning.update(now, 0.0, watch.log_bytes):
            state = (f'been idle for {units.duration(self._idle.window)}' if is_idle else
                     f'been busy without output for {units.duration(self._spinning.window)}')
            self.hangs += 1
            watch.expect_signals()
            self._whole_periods += not is_a_retry
            self._hung_cases.update(filter(None, [case]))
            self.given_up = self._whole_periods > MOST_PERIODS or not test_processes
            where = f' in {case}' if case else ' after its last case' if is_exiting else ''
            self._say(f'{watch.label} has {state}{where}: '
                      + ('giving it up' if self.given_up else 'stopping its test process'))
            if not self.given_up:
                self._hung, self._hung_since, self._interrupted = _running_the_test(test_processes), now, False
                proctree.send(self._hung, signal.SIGURG)  # our pytest plugin dumps the stack
        elif self._silent.update(now, 0.0, watch.log_bytes) and not watch.idle and not self._silence_reported:
            self._silence_reported = True
            self._say(f'{watch.label} has printed nothing for {units.duration(self._timeout)}, but it is using the '
                      'CPU, so it is left running')

    def go_on_stopping(self, now: float) -> None:
        """Send the next signal when it is due. Call often. SIGINT lets pytest write its report."""
        if not self._hung or now - self._hung_since < STACK_SECONDS:
            return
        if not self._interrupted:
            self._interrupted = True
            proctree.send(self._hung, signal.SIGINT)
        elif now - self._hung_since > STACK_SECONDS + GRACE_SECONDS or not any(map(proctree.alive, self._hung)):
            # Its children too: they may hold ports that the retry needs.
            proctree.send((process for hung in self._hung for process in hung.walk()), signal.SIGKILL)
            self._hung = []
            self._idle.restart(now, self._watch.cpu_seconds or 0.0)
            self._spinning.restart(now, 0.0)


def _running_the_test(test_processes: Sequence[Process]) -> list[Process]:
    """Return the processes in which a test runs. With --subprocess, their parent does the retrying, and must stay."""
    single = [child for process in test_processes for child in process.children
              if '--pytest-single-test' in child.command]
    return single or list(test_processes)
