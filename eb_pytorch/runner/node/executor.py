"""Carry out the dispatcher's orders through the shim, and make events of what the processes do."""
from __future__ import annotations

import math
import os
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from eb_pytorch import paths
from eb_pytorch.machine import budget, gpus, proctree
from eb_pytorch.machine.counters import Counters
from eb_pytorch.machine.proctree import Process
from eb_pytorch.planning import estimate
from eb_pytorch.planning.jobs import Job
from eb_pytorch.records import model
from eb_pytorch.runner import events, rule
from eb_pytorch.runner.context import Context
from eb_pytorch.runner.dispatcher import Terms
from eb_pytorch.runner.events import Event, Outcome, Usage
from eb_pytorch.runner.listeners import Listeners
from eb_pytorch.runner.node import autopsy, wind_down
from eb_pytorch.runner.node.hangs import HangWatch
from eb_pytorch.runner.node.journal import MOST_RESTARTS, WHY_GIVEN_UP, Journal
from eb_pytorch.runner.node.link import Link
from eb_pytorch.runner.node.scratch import Place, Scratch
from eb_pytorch.runner.node.watch import SuiteWatch
from eb_pytorch.runner.node.workspace import LACK_OF_RESOURCES, FromTheLog, Workspace
from eb_pytorch.runner.result import Ending
from eb_pytorch.torch_side import eb_pytorch_protocol as protocol
from eb_pytorch.torch_side.eb_pytorch_copy import REPORTS, remove
from eb_pytorch.torchtests import findings, junit, output

# We look ten times a second. A longer gap than this means that the job was suspended, and no suite was idle in it.
LONGEST_GAP = 2.0
JOURNAL_SECONDS = 0.5


class ShimTookOver(Exception):
    """The news that PyTorch's own loop runs what is left. Its text says why."""


@dataclass
class _Watched:
    job: Job
    place: Place
    workspace: Workspace
    watch: SuiteWatch
    hangs: HangWatch
    journal: Journal
    oom_kills_before: int | None
    keeper_pid: int | None = None
    is_endless: bool = False


def _refusal(number: int, reason: str) -> events.Refused:
    return events.Refused(number, f'a suite could not be started ({reason})')


def _progress_of(attempts: Mapping[int, _Watched]) -> events.Progressed:
    return events.Progressed({number: watched.journal.progress() for number, watched in attempts.items()})


class Executor:
    """Knows the pids and paths of the attempts that run on this node, and decides nothing about them."""

    def __init__(self, link: Link, selection: protocol.Selected, terms: Terms, context: Context,
                 listeners: Listeners) -> None:
        self._link, self._terms, self._context, self._listeners = link, terms, context, listeners
        self._hung_cases: dict[str, set[str]] = {}
        self._shim_pid, self._stock_pool = selection.pid, selection.pool_size
        self._selected = {one.suite: one for one in selection.suites}
        seen = {name: value for name, value in selection.variables.items() if value}
        self._tests = Path(selection.test_folder)
        self.reports_folder = self._tests / REPORTS
        self._scratch = Scratch(link.folder / 'copies', Path(seen.pop('TMPDIR')),
                                context.decisions.settings.core_files)
        self._handed_on: dict[str, Place] = {}
        self._set_by_the_command = {name: value for name, value in seen.items() if value != os.environ.get(name)}
        self._counters = Counters()
        self._pacer = proctree.Pacer(share=0.008, shortest=0.2, longest=10)
        self._free_at_last_sample = 0
        self._awake_seconds, self._last_poll = 0.0, time.monotonic()
        self._watched: dict[int, _Watched] = {}
        self._answers: list[Event] = []
        self._journals_read = 0.0
        shutil.rmtree(self._tests / paths.OWN_FOLDER, ignore_errors=True)

    def start(self, order: events.Start) -> None:
        job, say, now = order.job, self._context.say, self._awake_seconds
        workspace, place = Workspace(self._tests, order.number, job), self._handed_on.pop(job.suite, None)
        keeps_the_files = place is not None and not job.hands_on_its_files
        try:
            place = place if place and keeps_the_files else self._scratch.enter()
            workspace.create(place, order.without, keeps_the_files)
            journal = Journal(workspace.journal)
        except OSError as error:
            self._answers.append(_refusal(order.number, error.strerror or repr(error)))
            return
        watch = SuiteWatch(job.label, now, say)
        watch.follow(str(workspace.log))
        hangs = HangWatch(watch, self._context.decisions.settings.idle_timeout, now, say,
                          self._hung_cases.setdefault(job.suite, set()), self._usual_seconds(job))
        self._watched[order.number] = _Watched(job, place, workspace, watch, hangs, journal, self._counters.oom_kills())
        self._link.send(protocol.Start(
            order.number, job.suite, rule.is_serial_pass(job, self._selected[job.suite]), str(workspace.assignment),
            {'TORCH_EXTENSIONS_DIR': str(workspace.extensions), **place.variables, **self._variables(order),
             **self._set_by_the_command}, str(workspace.log)))

    def take(self, order: events.Take) -> None:
        if watched := self._watched.get(order.number):  # it may have ended in the same moment
            taken = watched.journal.take(order.cases)
            self._answers += [_progress_of({order.number: watched}), events.Taken(order.number, taken)]

    def stop(self, number: int) -> None:
        if watched := self._watched.get(number):  # it may have ended in the same moment
            watched.watch.expect_signals()
            self._link.send(protocol.Stop(number))

    def publish(self, order: events.Publish) -> list[Path]:
        """Hand a suite to the verdict, and return the reports that it will read."""
        # Not before now: PyTorch's own loop, if it has to take over, runs every case.
        reports = [junit.write_kept(self.reports_folder, order.suite, order.reused)] if order.reused else []
        outputs = [protocol.Output(os.devnull, order.failure, '')] if order.failure and not order.attempts else []
        for attempt in order.attempts:
            part, outcome = attempt.part, attempt.outcome
            workspace = Workspace(self._tests, part.number, attempt.job)
            reports += workspace.publish_reports(without=part.cases_run_again or ())
            if outcome.failure or not part.cases_run_again:  # else its output tells of failures that do not count
                outputs.append(protocol.Output(str(workspace.log), outcome.failure,
                                               output.timing_line(str(attempt.job), outcome.wall_seconds)))
        self._link.send(protocol.Publish(order.suite, outputs))
        return reports

    def finish(self) -> None:
        self._link.send(protocol.Finish())

    def poll(self) -> list[Event] | Ending:
        """Return the new events, or the runner's ending if it has ended. This waits a moment at most."""
        news, self._answers = self._answers, []
        if news:
            return news
        for message in self._link.receive():
            if isinstance(message, protocol.Finished):
                return Ending.FINISHED
            news += self._events_of(message)
        if self._link.is_closed:
            return news or Ending.RUNNER_DIED
        now = time.monotonic()
        self._awake_seconds, self._last_poll = self._awake_seconds + min(LONGEST_GAP, now - self._last_poll), now
        if now - self._journals_read >= JOURNAL_SECONDS:
            self._journals_read = now
            for watched in self._watched.values():
                watched.journal.read()
            news.append(_progress_of(self._watched))
        with self._context.guard('watch the suites', 'Hangs and memory use may go unnoticed'):
            news += self._watch()
        return news

    def close(self) -> None:
        with self._context.guard('let the test processes exit', 'A resume would run their cases again'):
            self._wind_down()
        if not self._watched:  # else the time is short, and eb removes them with the build folder
            remove(self._scratch.copies)
        for number in list(self._watched):
            self._leave(number)
        for place in list(self._scratch.in_use):
            self._scratch.leave(place)

    def _wind_down(self) -> None:
        keepers, processes = self._keepers(), {}
        for watched in self._watched.values():
            watched.watch.expect_signals()
            self._pass_on_cases(watched)
            if keeper := keepers.get(watched.keeper_pid):
                processes[watched.journal] = self._observe(watched, keeper)
        wind_down.interrupt_and_wait(processes, self._context.deadline.seconds_to_the_end())
        for watched in self._watched.values():
            self._pass_on_cases(watched, with_failures=False)  # the case that we have interrupted has not failed

    def _keepers(self) -> dict[int | None, Process]:
        shim = proctree.snapshot(self._shim_pid)
        return {keeper.handle.pid: keeper for keeper in shim.children} if shim else {}

    def _usual_seconds(self, job: Job) -> float:
        """Return the suite's usual time, by which a busy hang is told. Only on GPUs does a deadlock keep a CPU busy."""
        expected, own = self._context.estimates(job.suite), self._context.decisions.budget.gpus
        is_known = own and not own.are_missing and expected.source in (estimate.HERE, estimate.SITE)
        return expected.seconds + expected.serial_seconds if is_known else math.inf

    def _variables(self, order: events.Start) -> dict[str, str]:
        job, environment, own = order.job, self._context.environment, self._context.decisions.budget.gpus
        variables = budget.compile_variables(self._terms.max_jobs_of(job.suite), environment)
        if self._terms.is_our_order:
            variables.update(budget.thread_variables(environment))
        if pool := rule.pool_of(job, self._selected[job.suite], self._stock_pool):
            variables['NUM_PARALLEL_PROCS'] = str(pool)
        if own and own.amount > 1 and order.gpu is not None:
            variables[gpus.VARIABLE] = own.rotated(order.gpu)
        return variables

    def _events_of(self, message: protocol.Message) -> Iterator[Event]:
        if isinstance(message, protocol.Started):
            self._watched[message.number].keeper_pid = message.keeper_pid
            yield events.Started(message.number)
        elif isinstance(message, protocol.Refused):
            self._leave(message.number)
            yield _refusal(message.number, message.reason)
        elif isinstance(message, protocol.Ended):
            outcome = self._outcome(watched := self._leave(message.number), message)
            yield from (_progress_of({message.number: watched}), events.Ended(message.number, outcome))
        elif isinstance(message, protocol.Unfit):
            raise ShimTookOver(message.reason)
        else:
            raise TypeError(message)

    def _leave(self, number: int) -> _Watched:
        watched = self._watched.pop(number)
        watched.watch.close()
        watched.journal.close()
        if watched.job.hands_on_its_files:
            self._handed_on[watched.job.suite] = watched.place
        else:
            self._scratch.leave(watched.place)
        return watched

    def _outcome(self, watched: _Watched, ended: protocol.Ended) -> Outcome:
        suite, journal = watched.job.suite, watched.journal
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
            has_collected=journal.has_collected, died_at_an_exit=journal.died_at_an_exit, counted=None)
        of_the_suite = None
        if watched.is_endless:
            of_the_suite = model.Finding(None, model.CRASHED, WHY_GIVEN_UP)
        elif failure and (ended.ran_to_its_end or watched.hangs.given_up):  # else we have stopped it
            of_the_suite = findings.of_the_suite(outcome.status, logged.last_lines, bool(journal.last_words))
        with self._context.guard("read a suite's reports", "'eb-pytorch failures' may lack its cases"):
            with suppress(ValueError):
                outcome = outcome._replace(counted=self._context.count_failures(watched.workspace.reports_folder))
            found = autopsy.examine(ended.number, suite, watched.workspace, journal, logged, of_the_suite)
            if ended.ran_to_its_end and (outcome.counted is None or (outcome.counted and not failure)):
                found = found._replace(suspects=journal.last_words)
            self._pass_on_cases(watched)
            self._listeners.tell(lambda listener: listener.attempt_ended(found))
        return outcome

    def _pass_on_cases(self, watched: _Watched, with_failures: bool = True) -> None:
        watched.journal.read()
        if ended := [one for one in watched.journal.results_to_keep() if with_failures or one.outcome != model.FAILED]:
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
        self._listeners.tell(lambda listener: listener.still_running(one.job.label for one in self._watched.values()))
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
        watch, hangs, journal = watched.watch, watched.hangs, watched.journal
        test_processes = self._observe(watched, keeper)
        hangs.check(self._awake_seconds, test_processes, journal.current, is_exiting=journal.has_finished)
        if journal.blameless_exits >= MOST_RESTARTS and not watched.is_endless:
            watched.is_endless = True
            self._context.say(f'{watch.label} is abandoned: {WHY_GIVEN_UP}')
        return Usage(watch.memory_bytes, watch.peak_memory_bytes, watch.cpu_seconds, watch.idle, hangs.hangs,
                     is_given_up=hangs.given_up or watched.is_endless, frees_its_cpus=hangs.frees_its_cpus)

    def _memory_is_tight(self) -> bool:
        in_use = sum(watched.watch.memory_bytes for watched in self._watched.values())
        growth = self._free_at_last_sample - proctree.available_memory()
        return len(self._watched) > 1 and in_use + growth > self._terms.capacity.memory_bytes
