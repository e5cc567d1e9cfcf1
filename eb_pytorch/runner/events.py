"""What the dispatcher hears (events) and says (orders). Attempts are known by their number."""
from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Union

from eb_pytorch.planning.jobs import Job
from eb_pytorch.records import model
from eb_pytorch.records.model import CaseEnd, Part


class Usage(NamedTuple):
    """What a running attempt has used so far."""
    memory_bytes: int = 0
    peak_memory_bytes: int = 0
    cpu_seconds: float | None = None
    is_idle: bool = False
    hangs: int = 0
    is_given_up: bool = False
    frees_its_cpus: bool = False
    """Whether it has been idle for so long that others may have its CPUs."""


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
    has_collected: bool = True
    """Whether pytest got as far as collecting the cases."""
    died_at_an_exit: bool = False
    """Whether a test process crashed or hung after pytest had finished."""
    counted: int | None = 0
    """The number of failed tests that the stock easyblock finds in its reports. None if it refuses them."""

    @property
    def status(self) -> str:
        if not self.failure:
            return model.PASSED
        return model.TIMEOUT if self.hangs else model.KILLED if self.was_signalled else model.FAILED


class Progress(NamedTuple):
    """What an attempt has told since the last time."""
    listed: dict[str, bool] | None = None
    """The cases that stock would run in its place, in order, each with whether it will. It tells them once."""
    ended: Sequence[CaseEnd] = ()
    """Each try at a case."""
    has_serial_cases: bool | None = None
    left_behind: Sequence[str] = ()
    """Some of the files that it has made, changed or removed."""


class Conditions(NamedTuple):
    """What our scheduling did to an attempt that stock's would not have."""
    most_at_once: int = 1
    """How many suites ran, itself among them, by our choice."""
    evicted: bool = False
    """We stopped it for its memory."""
    unlike_neighbour: bool = False
    """Whether its GPU also had a suite that stock's pool would not have put there."""
    had_sibling: bool = False
    """Whether another piece of its file ran at the same time."""


@dataclass
class Attempt:
    """One run of one job."""
    job: Job
    part: Part
    is_in_order: bool
    """Whether it has just the cases that one start of the file has in stock."""
    conditions: Conditions = Conditions()
    outcome: Outcome = Outcome(0.0)
    has_given_a_piece: bool = False
    has_twins: bool = False
    """Whether two of its cases have one name. Stock refuses a report with both."""
    is_countable: bool = False
    failed_by_itself: set[str] = field(default_factory=set)
    short_of_memory: set[str] = field(default_factory=set)
    """The cases that were skipped, or failed, for lack of memory."""

    @property
    def needs_its_order(self) -> bool:
        return bool(self.part.left_behind) or self.has_twins


class Allowed(NamedTuple):
    """What an install that passes may have."""
    failures: float = 0
    """It is infinite if failures are ignored."""
    missing_suites: bool = False


class Standing(NamedTuple):
    """What one suite adds to the verdict."""
    confirmed: int = 0
    """The number of failed tests that stock would count too."""
    unconfirmed: int = 0
    is_uncountable: bool = False
    """Whether it ran outside stock's order, and failed in a way that its reports do not show."""
    lacks_results: bool = False
    is_missing: bool = False
    """Whether it failed in stock's order with no failed test to count."""

    @property
    def is_in_doubt(self) -> bool:
        return bool(self.unconfirmed or self.is_uncountable or self.lacks_results)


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
    """The result of a suite, and the order to hand it to the verdict. Nothing of the suite runs after this."""
    suite: str
    parts: Sequence[Part]
    """The record of all its attempts, also of those that do not count."""
    attempts: Sequence[Attempt] = ()
    """The attempts that count. There are none if all of the suite is reused."""
    is_whole: bool = True
    """Whether every test of the suite ran to its end."""
    failure: str | None = None
    reused: Mapping[str, str] = {}
    """The outcome of each case that counts from an earlier run."""
    unconfirmed: Collection[str] = ()
    """The cases that count as failed, though they have failed only outside stock's order."""
    failed_in_order: Collection[str] = ()
    """The other failed cases."""
    standing: Standing = Standing()
    has_listed_skips: bool = False
    passed_on_resume: Sequence[str | None] = ()
    """The names of the cases that had failed in an earlier run. None stands for the suite as a whole."""


class Finish(NamedTuple):
    pass


class Record(NamedTuple):
    """What is known of an attempt now. It replaces what was said of the same number before."""
    part: Part


class Announce(NamedTuple):
    text: str


Event = Union[Started, Refused, Sampled, Progressed, Taken, Ended]
Order = Union[Start, Take, Stop, Publish, Finish, Record, Announce]
