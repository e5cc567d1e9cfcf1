"""What the dispatcher hears (events) and says (orders). Attempts are known by their number."""
from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Union

from eb_pytorch.planning.jobs import Job
from eb_pytorch.records.model import Part


class Usage(NamedTuple):
    """What a running attempt has used so far."""
    memory_bytes: int = 0
    peak_memory_bytes: int = 0
    cpu_seconds: float | None = None
    is_idle: bool = False
    hangs: int = 0
    is_given_up: bool = False


class Outcome(NamedTuple):
    """How an attempt has ended, and what it took."""
    wall_seconds: float
    failure: str | None = None
    """Why the attempt failed, in the words of PyTorch's runner."""
    ran_to_its_end: bool = True
    cpu_seconds: float | None = None
    peak_memory_bytes: int = 0
    hangs: int = 0
    retries: int = 0
    was_signalled: bool = False
    oom_killer_struck: bool = False
    lacked_resources: bool = False
    """It could not get a process, a thread or a file descriptor."""
    serial_cases: int | None = None
    """How many the whole file has. None if pytest never got as far as collecting."""
    failed: frozenset[str] = frozenset()
    short_of_memory: frozenset[str] = frozenset()
    """The cases that were skipped, or failed, for lack of memory."""
    settled: Mapping[str, str] | None = None
    """The outcome of each other case. None unless every case was reached, and the failed ones are all that failed."""

    @property
    def cases_with_a_result(self) -> frozenset[str]:
        return self.failed.union(self.short_of_memory, self.settled or ())


class Started(NamedTuple):
    number: int


class Refused(NamedTuple):
    """The system would not start it. Nothing of it has run."""
    number: int
    reason: str


class Sampled(NamedTuple):
    usage: Mapping[int, Usage]


class Ended(NamedTuple):
    number: int
    outcome: Outcome


class Attempt(NamedTuple):
    """One run of one job, once it has ended."""
    job: Job
    part: Part
    outcome: Outcome

    @property
    def counts(self) -> bool:
        return not self.part.run_again_because


class Start(NamedTuple):
    number: int
    job: Job
    gpu: int | None


class Stop(NamedTuple):
    number: int


class Publish(NamedTuple):
    """The order to hand the attempts that count to the verdict. Nothing of the suite runs after this."""
    suite: str
    attempts: Sequence[Attempt]
    is_whole: bool
    """Whether every test of the suite ran to its end."""


class Finish(NamedTuple):
    pass


class Record(NamedTuple):
    """What is known of an attempt now. It replaces what was said of the same number before."""
    part: Part


class Announce(NamedTuple):
    text: str


Event = Union[Started, Refused, Sampled, Ended]
Order = Union[Start, Stop, Publish, Finish, Record, Announce]
