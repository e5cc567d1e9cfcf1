"""What the dispatcher hears (events) and says (orders). Attempts are known by their number."""
from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, Union

from eb_pytorch.planning.jobs import Job
from eb_pytorch.records.model import CaseEnd, Part
from eb_pytorch.runner.whole_runs import Standing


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
    is_explained: bool = True
    """Whether it has run to its end, and has failed for nothing but its failed cases."""
    counted: frozenset[str] = frozenset()
    """The names of the tests that its reports show as failed, which is what the verdict counts."""


class Progress(NamedTuple):
    """What an attempt has told since the last time."""
    listed: Sequence[str] | None = None
    """The cases that it is to run, in their order. It tells them once."""
    ended: Sequence[CaseEnd] = ()
    """Each try at a case."""
    serial_cases: int | None = None


class Started(NamedTuple):
    number: int


class Refused(NamedTuple):
    """The system would not start it. Nothing of it has run."""
    number: int
    reason: str


class Sampled(NamedTuple):
    usage: Mapping[int, Usage]


class Progressed(NamedTuple):
    """It comes at short intervals, with news or without, and before each Taken and Ended."""
    progress: Mapping[int, Progress]


class Taken(NamedTuple):
    """The answer to Take, unless the attempt has ended first: those of the cases that it will never run."""
    number: int
    cases: Sequence[str]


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
    without: Collection[str] = ()
    """The cases that count from an earlier run."""


class Take(NamedTuple):
    """The order to take cases away from a running attempt, as far as it has not begun them."""
    number: int
    cases: Sequence[str]


class Stop(NamedTuple):
    number: int


class Publish(NamedTuple):
    """The order to hand the attempts that count to the verdict. Nothing of the suite runs after this."""
    suite: str
    attempts: Sequence[Attempt]
    is_whole: bool
    """Whether every test of the suite ran to its end."""
    reused: Mapping[str, str] = {}
    """The outcome of each case that counts from an earlier run."""
    unconfirmed: Collection[str] = ()
    """The cases that count as failed, though they have failed only apart from their file."""
    failed_in_order: Collection[str] = ()
    """The other failed cases."""
    doubtful_passes: Collection[str] = ()
    """The cases that have failed, and then passed apart from their file."""
    standing: Standing = Standing()
    reused_failure: str | None = None
    """What PyTorch's runner said of it in the run from which all of it is taken, if it failed there."""


class Finish(NamedTuple):
    pass


class Record(NamedTuple):
    """What is known of an attempt now. It replaces what was said of the same number before."""
    part: Part


class Announce(NamedTuple):
    text: str


Event = Union[Started, Refused, Sampled, Progressed, Taken, Ended]
Order = Union[Start, Take, Stop, Publish, Finish, Record, Announce]
