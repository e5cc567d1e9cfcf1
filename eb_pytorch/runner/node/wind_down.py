"""Let the test processes exit in order when the tests are stopped, so that a resume can reuse what they have passed."""
from __future__ import annotations

import signal
import time
from collections.abc import Sequence

from eb_pytorch.machine import proctree
from eb_pytorch.machine.proctree import Process
from eb_pytorch.runner.node.journal import Journal
from eb_pytorch.runner.node.watch import SuiteWatch

# A process with torch takes up to 3 s of CPU time to exit, and on a crowded node has only a part of a core.
SHORTEST_PATIENCE, LONGEST_PATIENCE = 10.0, 30.0
# For the runner to log the exit status of a process that has gone.
LOG_SECONDS = 1.0
PYTEST_INTERRUPTED = 2


def patience(seconds_to_the_end: float) -> float:
    """Return how long to wait for the exits. eb needs the other half of what is left of the job."""
    return min(max(seconds_to_the_end / 2, SHORTEST_PATIENCE), LONGEST_PATIENCE)


class WindDown:
    """Interrupts the test process of one attempt. Make it right after a sample of that attempt."""

    def __init__(self, test_processes: Sequence[Process], journal: Journal, watch: SuiteWatch, seconds: float) -> None:
        self._processes, self._journal, self._watch = test_processes, journal, watch
        self._exits_before = len(watch.bad_exits)
        self._passes = list(journal.held) if self._exits_before <= journal.failed_processes else []
        self._give_up = time.monotonic() + seconds
        if self._passes:
            watch.expect_signals()
            proctree.send(test_processes, signal.SIGINT)

    def is_over(self) -> bool:
        """Release the passes if the process exits as an interrupted pytest does. Return whether that is decided."""
        if not any(map(proctree.alive, self._processes)):
            self._give_up = min(self._give_up, time.monotonic() + LOG_SECONDS)
        self._watch.read_logs()
        exits = self._watch.bad_exits[self._exits_before:]
        if exits[:1] == [PYTEST_INTERRUPTED]:
            self._journal.release(self._passes)
        return bool(exits) or not self._passes or time.monotonic() > self._give_up
