"""The one place that decides what runs when. It does no I/O: events go in, and orders come out."""
from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Callable, NamedTuple

from eb_pytorch.planning import jobs, schedule
from eb_pytorch.planning.jobs import Capacity, Job
from eb_pytorch.planning.schedule import Placed
from eb_pytorch.records import model
from eb_pytorch.records.model import Cases, Part
from eb_pytorch.resume.kept_cases import KeptCases
from eb_pytorch.runner import events, policy, whole_runs
from eb_pytorch.runner.account import Account
from eb_pytorch.runner.events import Event, Order, Outcome, Progress, Usage
from eb_pytorch.runner.pace import Pace
from eb_pytorch.runner.sharing import Sharing
from eb_pytorch.runner.whole_runs import Standing
from eb_pytorch.torch_side.eb_pytorch_protocol import SelectedSuite

# Some cases take this many times the mean of its file, and cannot be split. So files of slow cases should end early.
SLOWEST_CASE = 10


class Terms(NamedTuple):
    """What holds for the whole test step."""
    capacity: Capacity
    is_our_order: bool
    """Whether we order the jobs. If not, they are stock's three phases, and their company is no doing of ours."""
    keep_going: bool
    max_jobs_of: Callable[[str], int]
    allowed_failures: float = 0
    """How many tests may fail in an install that passes."""
    claims: Callable[[str], bool] = lambda suite: True
    """Asks for a suite when it is the next to start, where other nodes may have taken it."""


class CannotStart(Exception):
    """The error for a machine on which not even one job can be started."""


@dataclass
class _Running:
    placed: Placed
    part: Part
    pace: Pace
    began_with: Capacity
    usage: Usage = field(default_factory=Usage)
    conditions: policy.Conditions = policy.Conditions()
    has_started: bool = False
    keeps_its_cases: bool = False


class Dispatcher:
    """Owns the queue and the account of every suite, from `begin` to its order to finish.

    A job is queued, then running, and then an attempt of its suite. When there is room that no waiting job can use, a
    running one gives up cases to a new job. A suite with no job left is published, unless its result is in doubt: then
    it waits for the end, when it is known whether the verdict depends on it.
    """

    def __init__(self, queue: Iterable[Job], selected: Mapping[str, SelectedSuite], kept: Mapping[str, KeptCases],
                 terms: Terms, clock: Callable[[], float], numbers: Iterator[int]) -> None:
        self._terms, self._clock, self._numbers = terms, clock, numbers
        self._queue = list(queue)
        by_suite: dict[str, list[Job]] = {}
        for job in self._queue:
            by_suite.setdefault(job.suite, []).append(job)
        self._accounts = {suite: Account(selected[suite], own, kept.get(suite) or KeptCases(), terms.keep_going)
                          for suite, own in by_suite.items()}
        """Those of the suites that are not published."""
        self._claimed: set[str] = set()
        self._standings: dict[str, Standing] = {}
        self._running: dict[int, _Running] = {}
        self._start_seconds: dict[str, float] = {}
        self._awaits_cases_of: int | None = None
        self._has_begun_whole_runs = self._has_failed_fast = False
        self._cases_of_the_published = 0
        self._most_at_once = math.inf
        self._sharing = Sharing(terms.capacity)

    def begin(self) -> list[Order]:
        return list(self._go_on())

    def handle(self, event: Event) -> list[Order]:
        if isinstance(event, events.Started):
            self._running[event.number].has_started = True
            return [events.Record(self._running[event.number].part)]
        orders: Iterable[Order] = ()
        if isinstance(event, events.Progressed):
            for number, progress in event.progress.items():
                self._on_progress(number, progress)
        elif isinstance(event, events.Taken):
            self._on_taken(event.number, event.cases)
        elif isinstance(event, events.Sampled):
            orders = self._on_sample(event.usage)
        elif isinstance(event, events.Refused):
            orders = self._on_refusal(event.number, event.reason)
        else:
            orders = self._on_end(event.number, event.outcome)
        return [*orders, *self._go_on()]

    def unfinished(self) -> list[Part]:
        """Return what is known of the attempts that run, for when they will never report their end."""
        return [running.part._replace(
            status=model.UNFINISHED, wall_seconds=self._clock() - (running.part.start or 0), idle=False,
            cpu_seconds=running.usage.cpu_seconds, peak_memory_bytes=running.usage.peak_memory_bytes or None,
            hangs=running.usage.hangs) for running in self._running.values() if running.has_started]

    def cases(self) -> Cases:
        """Return how far the cases are, and how long each running attempt needs for the rest of its own."""
        now, ledgers = self._clock(), [account.ledger for account in self._accounts.values()]
        timed = [(number, left, round(seconds, 1)) for number, running in self._running.items()
                 if (left := self._cases_left(running)) and (seconds := running.pace.seconds_left(now, left))]
        return Cases(now, self._cases_of_the_published + sum(ledger.cases_ended for ledger in ledgers),
                     sum(ledger.cases_left for ledger in ledgers), *map(list, zip(*timed)))

    def _cases_left(self, running: _Running) -> int:
        return len(self._accounts[running.part.suite].ledger[running.part.number].left)

    def _go_on(self) -> Iterator[Order]:
        if self._has_begun_whole_runs or not (self._queue or self._running):
            yield from self._begin_whole_runs()
        # The room stays free for the cases that we have asked for.
        while self._awaits_cases_of is None and len(self._running) < self._most_at_once:
            placed, capacity = list(map(self._as_it_stands, self._running.values())), self._sharing.capacity
            self._claim_the_next(placed)
            if piece := schedule.next_piece(list(self._pieces_on_offer()), self._queue, placed, capacity):
                yield self._ask_for_cases(piece.piece)
            elif chosen := schedule.next_job(self._queue, placed, capacity):
                self._queue.remove(chosen.job)
                yield self._start(chosen)
            else:
                break
        if not self._running:
            for suite in list(self._accounts):
                yield from self._publish(suite)
            yield events.Finish()

    def _claim_the_next(self, placed: Sequence[Placed]) -> None:
        """Drop the suites that other nodes have taken, up to the first that we get. None of those waits for room."""
        while job := next(schedule.waiting_for_room(self._queue, placed, self._sharing.capacity), None):
            if job.suite in self._claimed or self._terms.claims(job.suite):
                self._claimed.add(job.suite)
                return
            del self._accounts[job.suite]
            self._queue = [other for other in self._queue if other.suite != job.suite]

    def _as_it_stands(self, running: _Running) -> Placed:
        """Return a running job with the time that it has left, and the memory that it has turned out to need."""
        job, now = running.placed.job, self._clock()
        needs = job.needs._replace(memory_bytes=max(job.needs.memory_bytes, running.usage.memory_bytes))
        seconds = running.pace.seconds_left(now, self._cases_left(running))
        return running.placed._replace(job=job._replace(needs=needs, seconds=seconds or job.seconds))

    def _enqueue(self, job: Job) -> None:
        job = jobs.at_width(job, self._sharing.capacity.gpu_width)
        self._queue.insert(len(self._queue) if job.empties_something else 0, job)

    def _start(self, placed: Placed) -> events.Start:
        job, number, now = placed.job, next(self._numbers), self._clock()
        ledger = self._accounts[job.suite].ledger
        ledger.hand_out(number, job.tests.cases)
        part = Part(number, job.suite, job.tests.shard, job.tests.shards, job.tests.marker, start=now, gpu=placed.gpu,
                    max_jobs=self._terms.max_jobs_of(job.suite), piece=job.piece, reused_cases=len(ledger.reused))
        pace = Pace(now, 0.0 if job.is_guessed else job.seconds, self._start_seconds.get(job.suite, jobs.START_SECONDS))
        pace.expect(len(job.tests.cases or ()))
        self._running[number] = _Running(placed, part, pace, self._sharing.capacity)
        self._note_the_company(job)
        return events.Start(number, job, placed.gpu, without=() if job.tests.cases else ledger.reused.keys())

    def _note_the_company(self, new: Job) -> None:
        if not self._terms.is_our_order:
            return
        placed = [running.placed for running in self._running.values()]
        unlike = {gpu for gpu in range(self._terms.capacity.gpus)
                  if not all(map(jobs.is_as_in_stocks_pool, schedule.on_gpu(gpu, placed)))}
        are_siblings = bool(new.piece) and sum(one.job.suite == new.suite for one in placed) > 1
        for running in self._running.values():
            so_far = running.conditions
            running.conditions = so_far._replace(
                most_at_once=max(so_far.most_at_once, len(placed)),
                unlike_neighbour=so_far.unlike_neighbour or running.placed.gpu in unlike,
                had_sibling=so_far.had_sibling or (are_siblings and running.part.suite == new.suite))

    def _pieces_on_offer(self) -> Iterator[Job]:
        """Yield what the running attempts could give up, longest first. `piece` is the number of each attempt."""
        now = self._clock()
        at_worst = [(spare + SLOWEST_CASE * running.pace.seconds_for_a_case(now), number)
                    for number, running in self._running.items() if (spare := self._seconds_to_spare(running))]
        for seconds, number in sorted(at_worst, reverse=True):
            job = self._as_it_stands(self._running[number]).job._replace(seconds=seconds, piece=number)
            yield jobs.at_width(job, self._sharing.capacity.gpu_width)

    def _ask_for_cases(self, number: int) -> events.Take:
        self._awaits_cases_of, running = number, self._running[number]
        count = round(self._seconds_to_spare(running) / running.pace.seconds_for_a_case(self._clock()))
        return events.Take(number, self._accounts[running.part.suite].ledger.tail(number, max(1, count)))

    def _seconds_to_spare(self, running: _Running) -> float:
        left, pace, now = self._cases_left(running), running.pace, self._clock()
        is_staying = not (running.conditions.evicted or running.usage.is_given_up or self._has_failed_fast)
        if left < 2 or running.keeps_its_cases or not (running.placed.job.may_split and is_staying):
            return 0.0
        return jobs.seconds_to_spare(pace.seconds_to_start(now) + left * pace.seconds_for_a_case(now),
                                     pace.start_seconds)

    def _on_taken(self, number: int, cases: Sequence[str]) -> None:
        self._awaits_cases_of, running = None, self._running[number]
        if not cases:  # it has run them meanwhile, or its journal cannot be written
            running.keeps_its_cases = True
            return
        seconds = len(cases) * running.pace.seconds_for_a_case(self._clock())
        job = self._as_it_stands(running).job._replace(seconds=seconds)
        self._enqueue(self._accounts[job.suite].piece_of(number, job, cases))

    def _on_progress(self, number: int, progress: Progress) -> None:
        running = self._running[number]
        self._accounts[running.part.suite].note(number, running.placed.job, progress)
        if progress.listed is not None:
            running.pace.expect(len(progress.listed))
            running.pace.note_the_list(self._clock())
            self._start_seconds[running.part.suite] = running.pace.start_seconds
        running.pace.note_cases(tried.seconds for tried in progress.ended)

    def _on_sample(self, sampled: Mapping[int, Usage]) -> Iterator[Order]:
        for number, usage in sampled.items():
            running = self._running[number]
            running.usage = usage
            if usage.is_given_up:
                yield events.Stop(number)
            if usage.is_idle != running.part.idle:
                running.part = running.part._replace(idle=usage.is_idle)
                yield events.Record(running.part)
        # Stop the suite that is furthest over its estimate, before the kernel stops something at random.
        staying = [running for running in self._running.values() if not running.conditions.evicted]
        if len(staying) > 1 and sum(one.usage.memory_bytes for one in staying) > self._terms.capacity.memory_bytes:
            greediest = max(staying, key=lambda one: one.usage.memory_bytes - one.placed.job.needs.memory_bytes)
            greediest.conditions = greediest.conditions._replace(evicted=True)
            yield events.Stop(greediest.part.number)

    def _leave(self, number: int) -> _Running:
        if self._awaits_cases_of == number:
            self._awaits_cases_of = None
        return self._running.pop(number)

    def _on_refusal(self, number: int, reason: str) -> Iterator[Order]:
        running = self._leave(number)
        at_once = max(running.conditions.most_at_once, len(self._running) + 1)
        if at_once == 1:
            raise CannotStart(reason)
        if running.has_started:
            yield events.Record(running.part._replace(status=model.UNFINISHED, run_again_because=reason,
                                                      alone_again=False))
        self._queue.insert(0, self._accounts[running.part.suite].in_place_of(number, running.placed.job))
        if self._has_failed_fast:
            self._drop_first_attempts()
        yield from self._narrow(min(len(self._running), at_once - 1), reason)

    def _narrow(self, most_at_once: int, reason: str) -> Iterator[Order]:
        if max(1, most_at_once) < self._most_at_once:
            self._most_at_once = max(1, most_at_once)
            yield events.Announce(f'from now on at most {self._most_at_once} at once: {reason}')

    def _on_end(self, number: int, outcome: Outcome) -> Iterator[Order]:
        running = self._leave(number)
        job, account = running.placed.job, self._accounts[running.part.suite]
        held = account.ledger[number]
        again = policy.second_attempt(job, account.selected, outcome, held, running.conditions)
        if again and again.how == model.AMONG_FEWER:
            yield from self._narrow(running.conditions.most_at_once // 2, again.reason)
        had_too_little = max(1, len(again.cases)) if again and again.how == model.AS_IN_STOCK else 0
        if news := self._sharing.review(job, running.began_with, len(held.ended), had_too_little):
            self._queue = [jobs.at_width(other, self._sharing.capacity.gpu_width) for other in self._queue]
            yield events.Announce(news)
        yield from account.close(job, running.part._replace(
            status=policy.status_of(outcome), idle=False, wall_seconds=outcome.wall_seconds, hangs=outcome.hangs,
            cpu_seconds=outcome.cpu_seconds, peak_memory_bytes=outcome.peak_memory_bytes or None,
            retries=outcome.retries), outcome, again)
        if not self._terms.keep_going and account.has_failed_for_certain():
            self._has_failed_fast = True
            self._drop_first_attempts()
        yield from self._go_on_with(job.suite)

    def _go_on_with(self, suite: str) -> Iterator[Order]:
        """Queue a suite's next job if it has none, or else publish it if nothing of it is in doubt."""
        if any(job.suite == suite for job in (*self._queue, *(one.placed.job for one in self._running.values()))):
            return
        account = self._accounts[suite]
        while job := account.next_job():
            if job.is_second_attempt or not self._has_failed_fast:
                self._enqueue(job)
                return
            account.is_cut_short = True
        self._standings[suite] = account.standing()
        if self._standings[suite].is_in_doubt:
            yield events.Announce(f'{suite}: its file runs whole at the end, if the verdict depends on it')
        else:
            yield from self._publish(suite)

    def _begin_whole_runs(self) -> Iterator[Order]:
        self._has_begun_whole_runs = True
        for suite in whole_runs.wanted(self._standings, self._terms.allowed_failures):
            account = self._accounts[suite]
            self._standings[suite] = Standing(self._standings[suite].certain)
            yield from account.begin_the_whole_run()
            self._queue += account.whole_run()

    def _drop_first_attempts(self) -> None:
        """Drop the waiting jobs, other than second attempts.

        Without those, a failure of our making would stand, or be lost.
        """
        for job in self._queue:
            self._accounts[job.suite].is_cut_short |= not job.is_second_attempt
        self._queue = [job for job in self._queue if job.is_second_attempt]

    def _publish(self, suite: str) -> Iterator[Order]:
        account = self._accounts.pop(suite)
        self._cases_of_the_published += account.ledger.cases_ended
        if account.attempts:
            yield from account.publish()
