"""The one place that decides what runs when. It does no I/O: events go in, and orders come out."""
from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Callable, NamedTuple

from eb_pytorch import units
from eb_pytorch.planning import jobs, schedule
from eb_pytorch.planning.jobs import Capacity, Job
from eb_pytorch.planning.schedule import Placed
from eb_pytorch.records import model
from eb_pytorch.records.model import Cases, Part
from eb_pytorch.resume.kept_cases import KeptCases
from eb_pytorch.runner import events, rule
from eb_pytorch.runner.events import Attempt, Event, Order, Outcome, Progress, Standing, Usage
from eb_pytorch.runner.file import File
from eb_pytorch.runner.ledger import RESULTS, State
from eb_pytorch.runner.pace import Pace
from eb_pytorch.runner.round import Round
from eb_pytorch.runner.sharing import Sharing
from eb_pytorch.torch_side.eb_pytorch_protocol import SelectedSuite

# Some cases take this many times the mean of its file, and cannot be split. So files of slow cases should end early.
SLOWEST_CASE = 10


class Terms(NamedTuple):
    """What holds for the whole test step."""
    capacity: Capacity
    is_our_order: bool
    """Whether we order the jobs. If not, they are stock's three phases, and none reruns for its company."""
    keep_going: bool
    max_jobs_of: Callable[[str], int]
    allowed: events.Allowed
    claims: Callable[[str], bool] = lambda suite: True
    """Asks for a suite when it is the next to start, where other nodes may have taken it."""


class CannotStart(Exception):
    """The error for a machine on which not even one job can be started."""


@dataclass
class _Running:
    placed: Placed
    round: Round
    attempt: Attempt
    pace: Pace
    began_with: Capacity
    usage: Usage = field(default_factory=Usage)
    has_started: bool = False
    keeps_its_cases: bool = False
    is_dropped: bool = False
    """Whether we have stopped it because its round was replaced."""

    @property
    def cases_left(self) -> int:
        return self.round.ledger.count_assigned(self.attempt.part.number)

    def record(self) -> events.Record:
        return events.Record(self.round.part_of(self.attempt))


class Dispatcher:
    """Owns the queue and every suite's `File`, from `begin` to its order to finish.

    When there is room that no waiting job can use, a running one gives up cases to a new job. A suite with no job left
    is published, unless its result is in doubt: then it waits until it is known whether the verdict depends on it.
    """

    def __init__(self, queue: Iterable[Job], selected: Mapping[str, SelectedSuite], kept: Mapping[str, KeptCases],
                 terms: Terms, clock: Callable[[], float], numbers: Iterator[int],
                 reused: Mapping[str, Standing] = {}) -> None:
        self._terms, self._clock, self._numbers = terms, clock, numbers
        self._queue = list(queue)
        self._files = {suite: File(selected[suite], job, kept.get(suite) or KeptCases())
                       for suite, job in {job.suite: job for job in self._queue}.items()}
        """The suites that are not published."""
        self._claimed: set[str] = set()
        self._standings = dict(reused)
        self._running: dict[int, _Running] = {}
        self._start_seconds: dict[str, float] = {}
        self._awaits_cases_of: int | None = None
        self._cases_of_the_published = 0
        self._most_at_once = math.inf
        self._sharing = Sharing(terms.capacity)

    def begin(self) -> list[Order]:
        return list(self._go_on())

    def handle(self, event: Event) -> list[Order]:
        if isinstance(event, events.Started):
            self._running[event.number].has_started = True
            return [self._running[event.number].record()]
        orders: Iterable[Order] = ()
        if isinstance(event, events.Progressed):
            orders = [order for number, progress in event.progress.items()
                      for order in self._on_progress(self._running[number], progress)]
        elif isinstance(event, events.Taken):
            orders = self._on_taken(self._running[event.number], event.cases)
        elif isinstance(event, events.Sampled):
            orders = self._on_sample(event.usage)
        elif isinstance(event, events.Refused):
            orders = self._on_refusal(self._leave(event.number), event.reason)
        else:
            orders = self._on_end(self._leave(event.number), event.outcome)
        return [*orders, *self._go_on()]

    def unfinished(self) -> list[Part]:
        """Return what is known of the attempts that run, for when they will never report their end."""
        return [running.record().part._replace(
            status=model.UNFINISHED, wall_seconds=self._clock() - (running.attempt.part.start or 0), idle=False,
            cpu_seconds=running.usage.cpu_seconds, peak_memory_bytes=running.usage.peak_memory_bytes or None,
            hangs=running.usage.hangs) for running in self._running.values() if running.has_started]

    def cases(self) -> Cases:
        """Return how far the cases are, and how long each running attempt needs for the rest of its own."""
        now, ledgers = self._clock(), [file.round.ledger for file in self._files.values()]
        timed = [(number, left, round(seconds, 1)) for number, running in self._running.items()
                 if (left := running.cases_left) and (seconds := running.pace.seconds_left(now, left))]
        return Cases(now, self._cases_of_the_published + sum(one.count(State.REUSED, *RESULTS) for one in ledgers),
                     sum(one.count(State.WAITING, State.ASSIGNED) for one in ledgers), *map(list, zip(*timed)))

    def _go_on(self) -> Iterator[Order]:
        # The room stays free for the cases that we have asked for.
        while self._awaits_cases_of is None and len(self._running) < self._most_at_once:
            placed, capacity = list(map(self._room_of, self._running.values())), self._sharing.capacity
            self._claim_the_next(placed)
            if piece := schedule.next_piece(list(self._pieces_on_offer()), self._queue, placed, capacity):
                yield self._ask_for_cases(piece.piece)
            elif chosen := schedule.next_job(self._queue, placed, capacity):
                self._queue.remove(chosen.job)
                yield self._start(chosen)
            else:
                break
        if not self._running:
            for suite in list(self._files):
                yield from self._publish(suite)
            yield events.Finish()

    def _claim_the_next(self, placed: Sequence[Placed]) -> None:
        """Drop the suites that other nodes have taken, up to the first that we get. None of those waits for room."""
        while job := next(schedule.waiting_for_room(self._queue, placed, self._sharing.capacity), None):
            if job.suite in self._claimed or self._terms.claims(job.suite):
                self._claimed.add(job.suite)
                return
            del self._files[job.suite]
            self._queue = [other for other in self._queue if other.suite != job.suite]

    def _as_it_stands(self, running: _Running) -> Job:
        """Return a running job with the time that it has left, and the memory that it has turned out to need."""
        job = running.placed.job
        needs = job.needs._replace(memory_bytes=max(job.needs.memory_bytes, running.usage.memory_bytes))
        seconds = running.pace.seconds_left(self._clock(), running.cases_left)
        return job._replace(needs=needs, seconds=seconds or job.seconds)

    def _room_of(self, running: _Running) -> Placed:
        job = self._as_it_stands(running)
        if running.usage.frees_its_cpus and self._terms.is_our_order:
            job = job._replace(needs=job.needs._replace(cpus=0))
        return running.placed._replace(job=job)

    def _enqueue(self, job: Job) -> None:
        job = jobs.at_width(job, self._sharing.capacity.gpu_width)
        self._queue.insert(len(self._queue) if job.empties_something else 0, job)

    def _start(self, placed: Placed) -> events.Start:
        job, number, now = placed.job, next(self._numbers), self._clock()
        current = self._files[job.suite].round
        attempt = current.begin(job, Part(number, job.suite, tests=job.tests.marker, start=now, gpu=placed.gpu,
                                          max_jobs=self._terms.max_jobs_of(job.suite), piece=job.piece))
        pace = Pace(now, 0.0 if job.is_guessed else job.seconds, self._start_seconds.get(job.suite, jobs.START_SECONDS))
        pace.expect(len(job.tests.cases or ()))
        self._running[number] = _Running(placed, current, attempt, pace, self._sharing.capacity)
        if self._terms.is_our_order:
            self._note_the_company(job)
        return events.Start(number, job, placed.gpu, without=() if job.tests.cases else current.kept.done.keys())

    def _note_the_company(self, new: Job) -> None:
        placed = [running.placed for running in self._running.values()]
        unlike = {gpu for gpu in range(self._terms.capacity.gpus)
                  if not all(map(jobs.is_as_in_stocks_pool, schedule.on_gpu(gpu, placed)))}
        are_siblings = bool(new.piece) and sum(one.job.suite == new.suite for one in placed) > 1
        for running in self._running.values():
            so_far = running.attempt.conditions
            running.attempt.conditions = so_far._replace(
                most_at_once=max(so_far.most_at_once, len(placed)),
                unlike_neighbour=so_far.unlike_neighbour or running.placed.gpu in unlike,
                had_sibling=so_far.had_sibling or (are_siblings and running.placed.job.suite == new.suite))

    def _pieces_on_offer(self) -> Iterator[Job]:
        """Yield what the running attempts could give up, longest first. `piece` is the number of each attempt."""
        now = self._clock()
        at_worst = [(spare + SLOWEST_CASE * running.pace.seconds_for_a_case(now), number)
                    for number, running in self._running.items() if (spare := self._seconds_to_spare(running))]
        for seconds, number in sorted(at_worst, reverse=True):
            job = self._as_it_stands(self._running[number])._replace(seconds=seconds, piece=number)
            yield jobs.at_width(job, self._sharing.capacity.gpu_width)

    def _ask_for_cases(self, number: int) -> events.Take:
        self._awaits_cases_of, running = number, self._running[number]
        count = round(self._seconds_to_spare(running) / running.pace.seconds_for_a_case(self._clock()))
        return events.Take(number, running.round.ledger.tail(number, max(1, count)))

    def _seconds_to_spare(self, running: _Running) -> float:
        left, pace, now, attempt = running.cases_left, running.pace, self._clock(), running.attempt
        is_leaving = attempt.conditions.evicted or running.usage.is_given_up or running.is_dropped
        if left < 2 or is_leaving or running.keeps_its_cases or attempt.needs_its_order or not attempt.job.may_split:
            return 0.0
        return jobs.seconds_to_spare(pace.seconds_to_start(now) + left * pace.seconds_for_a_case(now),
                                     pace.start_seconds)

    def _on_taken(self, running: _Running, cases: Sequence[str]) -> Iterator[Order]:
        self._awaits_cases_of = None
        running.keeps_its_cases = not cases  # it has run them meanwhile, or its journal cannot be written
        if cases and not running.is_dropped:
            file = self._files[running.placed.job.suite]
            file.pieces, running.attempt.has_given_a_piece = file.pieces + 1, True
            seconds = len(cases) * running.pace.seconds_for_a_case(self._clock())
            job = self._as_it_stands(running)._replace(seconds=seconds, piece=file.pieces, is_guessed=False)
            self._enqueue(running.round.give_up(running.attempt, cases, job))
            yield from self._check_the_order(running)

    def _on_progress(self, running: _Running, progress: Progress) -> Iterator[Order]:
        if running.is_dropped or not (progress.ended or progress.left_behind or progress.listed is not None):
            return
        others = (one.part for one in running.round.attempts if one is not running.attempt)
        last_end = max(((part.start or 0) + (part.wall_seconds or math.inf) for part in others), default=0.0)
        running.round.note(running.attempt, progress, alone_for=self._clock() - last_end)
        if progress.listed is not None:
            running.pace.expect(sum(progress.listed.values()))
            running.pace.note_the_list(self._clock())
            self._start_seconds[running.placed.job.suite] = running.pace.start_seconds
        running.pace.note_cases(tried.seconds for tried in progress.ended)
        yield from self._check_the_order(running)

    def _check_the_order(self, running: _Running) -> Iterator[Order]:
        if reason := rule.why_whole_at_once(running.attempt, running.round.selected):
            yield from self._drop_jobs_of(running.placed.job.suite)
            yield from self._files[running.placed.job.suite].run_whole(reason)

    def _drop_jobs_of(self, suite: str) -> Iterator[Order]:
        self._queue = [job for job in self._queue if job.suite != suite]
        for number, running in self._running.items():
            if running.placed.job.suite == suite and not running.is_dropped:
                running.is_dropped = True
                yield events.Stop(number)

    def _on_sample(self, sampled: Mapping[int, Usage]) -> Iterator[Order]:
        for number, usage in sampled.items():
            running = self._running[number]
            running.usage = usage
            if usage.is_given_up:
                yield events.Stop(number)
            if usage.is_idle != running.attempt.part.idle:
                running.attempt.part = running.attempt.part._replace(idle=usage.is_idle)
                yield running.record()
        # Stop the suite that is furthest over its estimate, before the kernel stops something at random.
        staying = [one for one in self._running.values() if not (one.attempt.conditions.evicted or one.is_dropped)]
        if len(staying) > 1 and sum(one.usage.memory_bytes for one in staying) > self._terms.capacity.memory_bytes:
            greediest = max(staying, key=lambda one: one.usage.memory_bytes - one.placed.job.needs.memory_bytes).attempt
            greediest.conditions = greediest.conditions._replace(evicted=True)
            yield events.Stop(greediest.part.number)

    def _leave(self, number: int) -> _Running:
        if self._awaits_cases_of == number:
            self._awaits_cases_of = None
        return self._running.pop(number)

    def _on_refusal(self, running: _Running, reason: str) -> Iterator[Order]:
        attempt = running.attempt
        at_once = max(attempt.conditions.most_at_once, len(self._running) + 1)
        if at_once == 1:
            raise CannotStart(reason)
        attempt.part = attempt.part._replace(status=model.UNFINISHED, alone_again=False)
        if not running.is_dropped:
            self._queue.insert(0, running.round.replace(attempt, attempt.job, reason))
        if running.has_started:
            yield running.record()
        else:
            running.round.attempts.remove(attempt)
        yield from self._narrow(min(len(self._running), at_once - 1), reason)
        yield from self._go_on_with(attempt.job.suite)

    def _narrow(self, most_at_once: int, reason: str) -> Iterator[Order]:
        if max(1, most_at_once) < self._most_at_once:
            self._most_at_once = max(1, most_at_once)
            yield events.Announce(f'from now on at most {self._most_at_once} suites run at once: {reason}')

    def _on_end(self, running: _Running, outcome: Outcome) -> Iterator[Order]:
        attempt, job = running.attempt, running.placed.job
        attempt.outcome, attempt.part = outcome, attempt.part._replace(
            status=model.UNFINISHED if running.is_dropped else outcome.status, idle=False, hangs=outcome.hangs,
            wall_seconds=outcome.wall_seconds, cpu_seconds=outcome.cpu_seconds, retries=outcome.retries,
            peak_memory_bytes=outcome.peak_memory_bytes or None)
        cases_run = len(running.round.ledger.of(attempt.part.number, *RESULTS))
        rerun = None if running.is_dropped else running.round.close(attempt)
        reason, cases = rerun and rerun.reason, attempt.part.cases_run_again or ()
        if reason is rule.Reason.NO_PROCESSES:
            yield from self._narrow(attempt.conditions.most_at_once // 2, reason.words)
        had_too_little = max(1, len(cases)) if reason is rule.Reason.LESS_THAN_IN_STOCK else 0
        if news := self._sharing.review(job, running.began_with, cases_run, had_too_little):
            self._queue = [jobs.at_width(other, self._sharing.capacity.gpu_width) for other in self._queue]
            yield events.Announce(news)
        if reason:
            what = f'{job.suite}: {units.some_of(cases)}' if cases else job.label
            yield events.Announce(f'{what} will run again, {reason.how}: {reason.words}')
        yield running.record()
        yield from self._go_on_with(job.suite)

    def _go_on_with(self, suite: str) -> Iterator[Order]:
        """Queue a suite's next job if it has none. If its round has ended, see what follows for the verdict."""
        if any(job.suite == suite for job in (*self._queue, *(one.placed.job for one in self._running.values()))):
            return
        file = self._files[suite]
        if job := file.round.next_job():
            self._enqueue(job)
            return
        self._standings[suite], file.fallback = file.round.standing(), None
        if self._standings[suite].is_in_doubt:
            yield events.Announce(f'{suite} has unconfirmed failures, and runs again if the verdict depends on them')
        else:
            if not self._terms.keep_going and file.round.failure():
                self._files = {name: other for name, other in self._files.items() if other.rounds[0].attempts}
                self._queue = [job for job in self._queue if job.suite in self._files]
            yield from self._publish(suite)
        yield from self._confirm_what_the_verdict_needs()

    def _confirm_what_the_verdict_needs(self) -> Iterator[Order]:
        are_all_in = self._files.keys() <= self._standings.keys()
        wanted = rule.files_to_run_whole(self._standings, self._terms.allowed, are_all_in)
        for suite, file in list(self._files.items()):
            if suite in wanted and not file.fallback:
                yield from file.run_whole(wanted[suite])
                yield from self._go_on_with(suite)
            elif suite not in wanted and file.fallback:
                yield from self._drop_jobs_of(suite)
                yield from file.fall_back(file.fallback)

    def _publish(self, suite: str) -> Iterator[Order]:
        file = self._files.pop(suite)
        self._cases_of_the_published += file.round.ledger.count(State.REUSED, *RESULTS)
        yield from file.publish()
