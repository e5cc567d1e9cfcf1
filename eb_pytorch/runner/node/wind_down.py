"""Let the test processes exit in order when the tests are stopped, so that a resume can reuse what they have passed."""
from __future__ import annotations

import signal
import time
from collections.abc import Mapping, Sequence

from eb_pytorch.machine import proctree
from eb_pytorch.machine.proctree import Process
from eb_pytorch.runner.node.journal import Journal
from eb_pytorch.runner.node.link import POLL_SECONDS

# A process with torch takes up to 3 s of CPU time to exit, and on a crowded node has only a part of a core.
SHORTEST_PATIENCE, LONGEST_PATIENCE = 10.0, 30.0


def patience(seconds_to_the_end: float) -> float:
    """Return how long to wait for the exits. eb needs the other half of what is left of the job."""
    return min(max(seconds_to_the_end / 2, SHORTEST_PATIENCE), LONGEST_PATIENCE)


def interrupt_and_wait(test_processes: Mapping[Journal, Sequence[Process]], seconds_to_the_end: float) -> None:
    give_up = time.monotonic() + patience(seconds_to_the_end)
    exits = {journal: journal.exits for journal, processes in test_processes.items() if journal.held and processes}
    for journal in exits:
        proctree.send(test_processes[journal], signal.SIGINT)
    while exits and time.monotonic() < give_up:
        time.sleep(POLL_SECONDS)
        for journal in exits:
            journal.read()
        exits = {journal: before for journal, before in exits.items() if journal.exits == before}
