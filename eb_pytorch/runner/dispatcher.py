"""The one place that decides what runs when. It does no I/O: events go in, and orders come out."""
from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Callable, NamedTuple

from eb_pytorch.machine.gpus import STOCK_POOL_SIZE
from eb_pytorch.planning import jobs, schedule
from eb_pytorch.planning.jobs import Capacity, Job
from eb_pytorch.planning.schedule import Placed
from eb_pytorch.records import model
from eb_pytorch.records.model import Part
from eb_pytorch.runner import events, policy
from eb_pytorch.runner.events import Attempt, Event, Order, Outcome, Usage
from eb_pytorch.torch_side.eb_pytorch_protocol import SelectedSuite


class Terms(NamedTuple):
    """What holds for the whole test step."""
    capacity: Capacity
    is_our_order: bool
    """Whether we order the jobs. If not, they are stock's three phases, and their company is no doing of ours."""
    keep_going: bool
    max_jobs_of: Callable[[str], int]


class CannotStart(Exception):
    """The error for a machine on which not even one job can be started."""


@dataclass
class _Running:
    placed: Placed
    part: Part
    usage: Usage = field(default_factory=Usage)
    has_started: bool = False
    most_at_once: int = 1
    is_evicted: bool = False
    had_unlike_neighbour: bool = False

    @property
    def is_superseded(self) -> bool:
        return bool(self.part.run_again_because)

    def as_it_turned_out(self) -> Placed:
        job = self.placed.job
        needs = job.needs._replace(memory_bytes=max(job.needs.memory_bytes, self.usage.memory_bytes))
        return self.placed._replace(job=job._replace(needs=needs))


@dataclass
class _Sharing:
    """How the GPUs are shared now, and how that has gone."""
    width: int
    suites_run_again: set[str] = field(default_factory=set)
    cases_run_again: int = 0
    cases_run: int = 0


class Dispatcher:
    """Owns the queue and the account of every suite, from `begin` to its order to finish.

    A job is queued, then running, and then an attempt of its suite. When a suite has no job left, it is published.
    A second attempt supersedes all of its suite that it covers, be that queued, running or ended.
    """

    def __init__(self, queue: Iterable[Job], selected: Mapping[str, SelectedSuite], terms: Terms,
                 clock: Callable[[], float], numbers: Iterator[int]) -> None:
        self._selected, self._terms, self._clock, self._numbers = selected, terms, clock, numbers
        self._queue = list(queue)
        self._running: dict[int, _Running] = {}
        self._attempts: dict[str, list[Attempt]] = {}
        self._has_serial_pass: set[str] = set()
        self._cut_short: set[str] = set()
        self._most_at_once = math.inf
        self._has_failed_fast = False
        self._sharing = _Sharing(terms.capacity.gpu_width)

    def begin(self) -> list[Order]:
        return list(self._go_on())

    def handle(self, event: Event) -> list[Order]:
        if isinstance(event, events.Started):
            self._running[event.number].has_started = True
            return [events.Record(self._running[event.number].part)]
        if isinstance(event, events.Sampled):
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

    def _go_on(self) -> Iterator[Order]:
        if self._sharing.width != self._terms.capacity.gpu_width:
            self._queue = [jobs.at_width(job, self._sharing.width) for job in self._queue]
        while placed := self._next_job():
            self._queue.remove(placed.job)
            job, number = placed.job, next(self._numbers)
            self._running[number] = _Running(placed, Part(
                number, job.suite, job.tests.shard, job.tests.shards, job.tests.marker, start=self._clock(),
                max_jobs=self._terms.max_jobs_of(job.suite), gpu=placed.gpu))
            self._note_the_company()
            yield events.Start(number, job, placed.gpu)
        if not self._running:
            yield from map(self._publish, list(self._attempts))
            yield events.Finish()

    def _note_the_company(self) -> None:
        placed = [running.placed for running in self._running.values()]
        for running in self._running.values():
            running.most_at_once = max(running.most_at_once, len(placed))
            if (gpu := running.placed.gpu) is not None:
                running.had_unlike_neighbour |= not all(map(jobs.is_as_in_stocks_pool, schedule.on_gpu(gpu, placed)))

    def _next_job(self) -> Placed | None:
        if len(self._running) >= self._most_at_once:
            return None
        # What is being stopped may still hold the ports and files that its successor needs.
        winding_down = {running.part.suite for running in self._running.values() if running.is_superseded}
        return schedule.next_job((job for job in self._queue if job.suite not in winding_down),
                                 [running.as_it_turned_out() for running in self._running.values()],
                                 self._terms.capacity)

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
        staying = [running for running in self._running.values() if not (running.is_evicted or running.is_superseded)]
        if len(staying) > 1 and sum(one.usage.memory_bytes for one in staying) > self._terms.capacity.memory_bytes:
            greediest = max(staying, key=lambda one: one.usage.memory_bytes - one.placed.job.needs.memory_bytes)
            greediest.is_evicted = True
            yield events.Stop(greediest.part.number)

    def _on_refusal(self, number: int, reason: str) -> Iterator[Order]:
        running = self._running.pop(number)
        if running.most_at_once == 1:
            raise CannotStart(reason)
        if running.has_started:
            yield events.Record(running.part._replace(status=model.UNFINISHED, run_again_because=reason,
                                                      alone_again=False))
        if not running.is_superseded:
            self._queue.insert(0, running.placed.job)
        if self._has_failed_fast:
            self._drop_first_attempts()
        yield from self._narrow(min(len(self._running), running.most_at_once - 1), reason)

    def _narrow(self, most_at_once: int, reason: str) -> Iterator[Order]:
        if max(1, most_at_once) < self._most_at_once:
            self._most_at_once = max(1, most_at_once)
            yield events.Announce(f'from now on at most {self._most_at_once} at once: {reason}')

    def _on_end(self, number: int, outcome: Outcome) -> Iterator[Order]:
        running = self._running.pop(number)
        job = running.placed.job
        part = running.part._replace(
            status=model.UNFINISHED if running.is_superseded else policy.status_of(outcome), idle=False,
            wall_seconds=outcome.wall_seconds, cpu_seconds=outcome.cpu_seconds, hangs=outcome.hangs,
            peak_memory_bytes=outcome.peak_memory_bytes or None, retries=outcome.retries,
            needed_stocks_conditions=policy.needed_stocks_conditions(job, outcome))
        conditions = policy.Conditions(running.most_at_once if self._terms.is_our_order else 1, running.is_evicted,
                                       running.had_unlike_neighbour)
        again = not running.is_superseded and policy.second_attempt(job, self._selected[job.suite], outcome, conditions)
        if again and again.by_case:
            part = part._replace(status=model.PASSED, cases_run_again=sorted(again.job.tests.cases or ()))
            outcome = outcome._replace(failure=None)
            yield from self._run_again(again)
            self._follow_up(job, outcome)
        elif again:
            part = again.replacing(part)
            yield from self._run_again(again)
            if again.fewer_at_once:
                yield from self._narrow(running.most_at_once // 2, again.reason)
        elif not running.is_superseded:
            self._follow_up(job, outcome)
        yield from self._review_the_sharing(job, outcome, is_run_again=bool(again and again.job.checks_our_sharing))
        self._attempts.setdefault(job.suite, []).append(Attempt(job, part, outcome))
        yield events.Record(part)
        to_come = [*self._queue, *(other.placed.job for other in self._running.values())]
        if all(other.suite != job.suite for other in to_come):
            yield self._publish(job.suite)

    def _run_again(self, again: policy.Again) -> Iterator[Order]:
        def is_covered(job: Job) -> bool:
            return job.suite == again.job.suite and again.job.tests.cover(job.tests)

        yield events.Announce(str(again))
        self._queue = [job for job in self._queue if not is_covered(job)]
        for number, running in self._running.items():
            if is_covered(running.placed.job) and not running.is_superseded:
                running.part = again.replacing(running.part)
                yield events.Stop(number)
        attempts = self._attempts.get(again.job.suite, [])
        for place, attempt in enumerate(attempts):
            if is_covered(attempt.job) and attempt.counts:
                attempts[place] = attempt._replace(part=again.replacing(attempt.part))
                yield events.Record(attempts[place].part)
        # Emptying the machine or a GPU costs least at the end. A whole file may be long, so it starts at once.
        goes_last = again.job.needs.alone or again.job.needs.gpu_use is jobs.GpuUse.AS_IN_STOCK
        self._queue.insert(len(self._queue) if goes_last else 0, again.job)

    def _review_the_sharing(self, job: Job, outcome: Outcome, is_run_again: bool) -> Iterator[Order]:
        sharing = self._sharing
        if sharing.width <= STOCK_POOL_SIZE or job.needs.gpu_width != sharing.width:
            return
        sharing.cases_run += len(outcome.settled or ())
        if is_run_again:
            sharing.suites_run_again.add(job.suite)
            sharing.cases_run_again += len(outcome.failed | outcome.short_of_memory) or 1
        if policy.is_often(len(sharing.suites_run_again), sharing.cases_run_again, sharing.cases_run):
            self._sharing = _Sharing(max(STOCK_POOL_SIZE, sharing.width // 2))
            yield events.Announce(f'from now on {self._sharing.width} suites share a GPU: with {sharing.width}, too '
                                  'many cases had to run again')

    def _follow_up(self, job: Job, outcome: Outcome) -> None:
        serial = policy.serial_pass(job, self._selected[job.suite], outcome)
        if serial and self._terms.is_our_order and job.suite not in self._has_serial_pass:
            self._has_serial_pass.add(job.suite)
            self._queue.append(serial)
        self._has_failed_fast |= bool(outcome.failure) and not self._terms.keep_going
        if self._has_failed_fast:
            self._drop_first_attempts()

    def _drop_first_attempts(self) -> None:
        """Drop the waiting jobs, other than second attempts.

        Without those, a failure of our making would stand, or be lost.
        """
        self._cut_short.update(job.suite for job in self._queue if not job.is_second_attempt)
        self._queue = [job for job in self._queue if job.is_second_attempt]

    def _publish(self, suite: str) -> events.Publish:
        attempts = self._attempts.pop(suite)
        ran_through = all(attempt.outcome.ran_to_its_end for attempt in attempts if attempt.counts)
        return events.Publish(suite, attempts, is_whole=ran_through and suite not in self._cut_short)
