"""Carry out the dispatcher's orders through the shim, and make events of what the processes do."""
from __future__ import annotations

import errno
import math
import os
import shutil
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Callable

from eb_pytorch.machine import budget, gpus, proctree
from eb_pytorch.machine.counters import Counters
from eb_pytorch.machine.proctree import Process
from eb_pytorch.planning import estimate
from eb_pytorch.planning.jobs import Job
from eb_pytorch.records import model
from eb_pytorch.runner import events, policy
from eb_pytorch.runner.context import Context
from eb_pytorch.runner.dispatcher import Terms
from eb_pytorch.runner.events import Event, Outcome, Usage
from eb_pytorch.runner.listeners import Listeners
from eb_pytorch.runner.node import autopsy
from eb_pytorch.runner.node.hangs import HangWatch
from eb_pytorch.runner.node.journal import Journal
from eb_pytorch.runner.node.link import POLL_SECONDS, Link
from eb_pytorch.runner.node.watch import SuiteWatch
from eb_pytorch.runner.node.wind_down import WindDown
from eb_pytorch.runner.node.workspace import LACK_OF_RESOURCES, Folders, FromTheLog, Workspace
from eb_pytorch.runner.result import Ending
from eb_pytorch.torch_side import eb_pytorch_protocol as protocol
from eb_pytorch.torchtests import junit, output

# We look ten times a second. A longer gap than this means that the job was suspended, and no suite was idle in it.
LONGEST_GAP = 2.0


class ShimTookOver(Exception):
    """The news that PyTorch's own loop runs what is left. Its text says why."""


@dataclass
class _Watched:
    job: Job
    workspace: Workspace
    watch: SuiteWatch
    hangs: HangWatch
    journal: Journal
    oom_kills_before: int | None
    keeper_pid: int | None = None

    def close(self) -> None:
        self.watch.close()
        self.journal.close()


def _refusal(number: int, reason: str) -> events.Refused:
    return events.Refused(number, f'a suite could not be started ({reason})')


class Executor:
    """Knows the pids and paths of the attempts that run on this node, and decides nothing about them."""

    def __init__(self, link: Link, selection: protocol.Selected, terms: Terms, context: Context,
                 listeners: Listeners, done_in: Callable[[str], Iterable[str]]) -> None:
        """Take over the link to the shim. `done_in` gives the cases of a suite that count from an earlier run."""
        self._link, self._terms, self._context = link, terms, context
        self._listeners, self._done_in = listeners, done_in
        self._hung_cases: dict[str, set[str]] = {}
        self._shim_pid, self._stock_pool = selection.pid, selection.pool_size
        self._selected = {one.suite: one for one in selection.suites}
        seen = {name: value for name, value in selection.variables.items() if value}
        self._folders = Folders(Path(selection.test_folder), seen.pop(protocol.REPORTS_VARIABLE, 'python-unittest'))
        self._set_by_the_command = {name: value for name, value in seen.items() if value != os.environ.get(name)}
        self._counters = Counters()
        self._pacer = proctree.Pacer(share=0.008, shortest=0.2, longest=10)
        self._free_at_last_sample = 0
        self._awake_seconds, self._last_poll = 0.0, time.monotonic()
        self._watched: dict[int, _Watched] = {}
        self._refused: list[Event] = []
        shutil.rmtree(self._folders.attempts, ignore_errors=True)

    @property
    def reports_folder(self) -> Path:
        return self._folders.reports

    def start(self, order: events.Start) -> None:
        job, say, now = order.job, self._context.say, self._awake_seconds
        workspace = Workspace(self._folders, order.number, job)
        try:
            workspace.create(without=self._done_in(job.suite))
            journal = Journal(workspace.journal)
        except OSError as error:
            if error.errno not in (errno.EMFILE, errno.ENFILE):
                raise
            self._refused.append(_refusal(order.number, os.strerror(error.errno)))
            return
        watch = SuiteWatch(str(job), now, say)
        watch.follow(str(workspace.log))
        hangs = HangWatch(watch, self._context.decisions.settings.idle_timeout, now, say,
                          self._hung_cases.setdefault(job.suite, set()), self._usual_seconds(job))
        self._watched[order.number] = _Watched(job, workspace, watch, hangs, journal, self._counters.oom_kills())
        self._link.send(protocol.Start(
            order.number, job.suite, job.tests.shard, job.tests.shards, arguments=workspace.arguments(),
            variables={**workspace.variables(), **self._variables(order), **self._set_by_the_command},
            log=str(workspace.log)))

    def stop(self, number: int) -> None:
        if watched := self._watched.get(number):  # it may have ended in the same moment
            watched.watch.expect_signals()
            self._link.send(protocol.Stop(number))

    def publish(self, order: events.Publish) -> list[Path]:
        reports, outputs = [], []
        for job, part, outcome in (attempt for attempt in order.attempts if attempt.counts):
            workspace = Workspace(self._folders, part.number, job)
            if part.cases_run_again:  # its reports and its output have failures and skips that do not count
                if outcome.settled:
                    reports.append(junit.write_kept(self.reports_folder, job.suite, outcome.settled, str(part.number)))
                continue
            reports += workspace.publish_reports()
            outputs.append(protocol.Output(str(workspace.log), outcome.failure,
                                           output.timing_line(str(job), outcome.wall_seconds)))
        self._link.send(protocol.Publish(order.suite, outputs))
        return reports

    def finish(self) -> None:
        self._link.send(protocol.Finish())

    def poll(self) -> list[Event] | Ending:
        news, self._refused = self._refused, []
        for message in self._link.receive():
            if isinstance(message, protocol.Finished):
                return Ending.FINISHED
            news.append(self._event_of(message))
        if self._link.is_closed:
            return news or Ending.RUNNER_DIED
        now = time.monotonic()
        self._awake_seconds, self._last_poll = self._awake_seconds + min(LONGEST_GAP, now - self._last_poll), now
        with self._context.guard('watch the suites', 'Hangs and greedy suites may go unnoticed'):
            news += self._watch()
        return news

    def close(self) -> None:
        with self._context.guard('let the test processes exit', 'A resume would run their cases again'):
            self._wind_down()
        for watched in self._watched.values():
            with self._context.guard('keep the last cases', 'A resume would run them again'):
                self._pass_on_cases(watched)
            watched.close()

    def _wind_down(self) -> None:
        keepers, waiting = self._keepers(), []
        for watched in self._watched.values():
            if keeper := keepers.get(watched.keeper_pid):
                waiting.append(WindDown(self._observe(watched, keeper), watched.journal, watched.watch))
        while waiting := [one for one in waiting if not one.is_over()]:
            time.sleep(POLL_SECONDS)

    def _keepers(self) -> dict[int | None, Process]:
        shim = proctree.snapshot(self._shim_pid)
        return {keeper.handle.pid: keeper for keeper in shim.children} if shim else {}

    def _usual_seconds(self, job: Job) -> float:
        """Return the usual time of the job's suite, by which a busy hang is told, or infinity if that is not wanted.

        Only on GPUs does a deadlock keep a CPU busy.
        """
        expected, own = self._context.estimates(job.suite), self._context.decisions.budget.gpus
        is_known = own and not own.are_missing and expected.source != estimate.ROUGH
        return expected.seconds + expected.serial_seconds if is_known else math.inf

    def _variables(self, order: events.Start) -> dict[str, str]:
        job, environment, own = order.job, self._context.environment, self._context.decisions.budget.gpus
        variables = budget.compile_variables(self._terms.max_jobs_of(job.suite), environment)
        if self._terms.is_our_order:
            variables.update(budget.thread_variables(environment))
        if pool := policy.pool_of(job, self._selected[job.suite], self._stock_pool):
            variables['NUM_PARALLEL_PROCS'] = str(pool)
        if own and own.amount > 1 and order.gpu is not None:
            variables[gpus.VARIABLE] = own.rotated(order.gpu)
        return variables

    def _event_of(self, message: protocol.Message) -> Event:
        if isinstance(message, protocol.Started):
            self._watched[message.number].keeper_pid = message.keeper_pid
            return events.Started(message.number)
        if isinstance(message, protocol.Refused):
            self._watched.pop(message.number).close()
            return _refusal(message.number, message.reason)
        if isinstance(message, protocol.Ended):
            return events.Ended(message.number, self._outcome(self._watched.pop(message.number), message))
        if isinstance(message, protocol.Unfit):
            raise ShimTookOver(message.reason)
        raise TypeError(message)

    def _outcome(self, watched: _Watched, ended: protocol.Ended) -> Outcome:
        suite, journal = watched.job.suite, watched.journal
        watched.close()
        watched.workspace.tidy_up()
        failure = ended.failure if ended.ran_to_its_end else f'{watched.job} failed! Received signal: SIGKILL'
        logged = FromTheLog()
        with self._context.guard("read a suite's output", 'A crash may be taken for a plain failure'):
            logged = watched.workspace.read_log()
        outcome = Outcome(
            ended.wall_seconds, failure, ended.ran_to_its_end, cpu_seconds=ended.cpu_seconds,
            peak_memory_bytes=max(watched.watch.peak_memory_bytes, ended.largest_process_bytes),
            hangs=watched.hangs.hangs, retries=logged.retries,
            was_signalled=logged.was_signalled or 'Received signal' in (failure or ''),
            oom_killer_struck=self._counters.oom_kills() != watched.oom_kills_before,
            lacked_resources=logged.lacked_resources or bool(LACK_OF_RESOURCES.search(os.fsencode(failure or ''))),
            serial_cases=journal.serial_cases)
        outcome = autopsy.with_cases(outcome, suite, journal, logged,
                                     reached_all=ended.ran_to_its_end and (self._terms.keep_going or not failure))
        with self._context.guard("read a suite's reports", "'eb-pytorch failures' may lack its cases"):
            found = autopsy.examine(ended.number, suite, watched.workspace, journal, logged, policy.status_of(outcome),
                                    was_stopped=not (ended.ran_to_its_end or watched.hangs.given_up))
            is_unexplained = any(finding.case is None for finding in found.findings)
            if ended.ran_to_its_end and (not failure or logged.bad_exits <= journal.failed_processes):
                journal.release(journal.held)
            cases = [*journal.take_ended(), *[model.CaseEnd(None, model.FAILED)] * is_unexplained]
            self._listeners.tell(lambda listener: listener.cases_ended(suite, cases))
            self._listeners.tell(lambda listener: listener.attempt_ended(found))
        return outcome

    def _pass_on_cases(self, watched: _Watched) -> None:
        watched.journal.read()
        if ended := list(watched.journal.take_ended()):
            self._listeners.tell(lambda listener: listener.cases_ended(watched.job.suite, ended))

    def _watch(self) -> list[Event]:
        for watched in self._watched.values():
            watched.hangs.go_on_stopping(self._awake_seconds)
        # On a large node full samples are seconds apart. A drop in free memory is cheap to see, and brings one forward.
        is_due = self._pacer.due() or (self._pacer.due(urgent=True) and self._memory_is_tight())
        if not (self._watched and is_due):
            return []
        with self._pacer:
            keepers = self._keepers()
            self._free_at_last_sample = proctree.available_memory()
            usage = {number: self._usage(watched, keepers[watched.keeper_pid])
                     for number, watched in self._watched.items() if watched.keeper_pid in keepers}
        self._listeners.tell(lambda listener: listener.still_running(str(one.job) for one in self._watched.values()))
        return [events.Sampled(usage)]

    def _observe(self, watched: _Watched, keeper: Process) -> list[Process]:
        """Take a sample of one attempt, and return its test processes."""
        # The keeper and the worker are forks of the runner. What they start is the suite.
        workers = [child for child in keeper.children if child.command == keeper.command]
        test_processes = [child for worker in workers for child in worker.children]
        watched.watch.observe(self._awake_seconds, test_processes, cpu_seconds=proctree.cpu_seconds([keeper]),
                              memory_bytes=proctree.memory_bytes(keeper.children))
        self._pass_on_cases(watched)
        return test_processes

    def _usage(self, watched: _Watched, keeper: Process) -> Usage:
        test_processes, watch, hangs = self._observe(watched, keeper), watched.watch, watched.hangs
        hangs.check(self._awake_seconds, test_processes, watched.journal.current)
        return Usage(watch.memory_bytes, watch.peak_memory_bytes, watch.cpu_seconds, is_idle=watch.idle,
                     hangs=hangs.hangs, is_given_up=hangs.given_up)

    def _memory_is_tight(self) -> bool:
        in_use = sum(watched.watch.memory_bytes for watched in self._watched.values())
        growth = self._free_at_last_sample - proctree.available_memory()
        return len(self._watched) > 1 and in_use + growth > self._terms.capacity.memory_bytes
