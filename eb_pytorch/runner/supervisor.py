"""Start jobs as the scheduler allows, watch them, and decide what follows from each."""
from __future__ import annotations

import os
import shutil
from pathlib import Path
from typing import Any

from eb_pytorch import units
from eb_pytorch.machine import host, proctree
from eb_pytorch.planning import schedule
from eb_pytorch.planning.schedule import Capacity, Choice, Job
from eb_pytorch.records import model
from eb_pytorch.records.model import Facts, Part
from eb_pytorch.runner.context import PARALLEL, STOCK_ORDER, Context, compile_variables
from eb_pytorch.runner.ledger import Ledger
from eb_pytorch.runner.node.attempt import REPORTS_VARIABLE, Attempt, Folders
from eb_pytorch.runner.node.link import Link
from eb_pytorch.torchtests import rules

# Stock's floor. It is there for numerics, not for speed.
THREADS = '4'


class Supervisor:
    def __init__(self, context: Context, link: Link, selection: dict[str, Any]) -> None:
        self._context, self._link, self._recorder = context, link, context.recorder
        self._shim_pid: int = selection['pid']
        self._keep_going: bool = selection['keep_going']
        seen = selection['variables']
        self._folders = Folders(Path(selection['test_folder']), seen.pop(REPORTS_VARIABLE, 'python-unittest'))
        self._set_by_the_command = {name: value for name, value in seen.items() if value != os.environ.get(name)}
        self._counters = host.Counters()
        self._pacer = proctree.Pacer(share=0.008, shortest=0.2, longest=10)
        self._free_at_last_sample = 0
        self._running: dict[int, Attempt] = {}
        self._queue: list[Job] = []
        self._serial_pass_queued: set[str] = set()
        self.all_ran = self.all_printed = False

        choices = [Choice(*choice) for choice in selection['choices']]
        self._choices = {choice.suite: choice for choice in choices}
        self._stock_pool = Capacity(selection['pool_size'])
        self._parallel = context.mode == PARALLEL and self._may_reorder(selection)
        self._capacity = (Capacity(context.budget.slots.amount, context.budget.usable_memory) if self._parallel
                          else self._stock_pool)
        self._recorder.add(Facts(runner=PARALLEL if self._parallel else STOCK_ORDER))
        self._recorder.selected({choice.suite: choice.stock_alone for choice in choices})
        shutil.rmtree(self._folders.attempts, ignore_errors=True)
        self.ledger = Ledger(context, link, self._folders, list(self._choices))
        reused = self.ledger.reuse()
        self._fill_queue([choice for choice in choices if choice.suite not in reused])

    def handle(self, message: dict[str, Any]) -> None:
        event, number = message.pop('event'), message.pop('number', None)
        if event == 'finished':
            self.all_printed = True
        elif event == 'started':
            self._running[number].keeper_pid = message['pid']
        else:
            attempt = self._running.pop(number)
            attempt.finish(**message, guard=self._recorder.guard)
            self._conclude(attempt)

    def tick(self) -> None:
        with self._recorder.guard('watch the suites'):
            self._watch()
        while job := schedule.next_job(self._queue, self._running_jobs(), self._capacity):
            self._queue.remove(job)
            self._start(job)
        if not self._running and not self.all_ran:
            self.all_ran = True
            self.ledger.publish_the_rest()
            self._link.send('finish')

    def abandon(self) -> None:
        """The runner is gone or is being stopped. Keep what is known of the suites that were running."""
        for attempt in self._running.values():
            attempt.watch.close()
            self._recorder.add(attempt.part._replace(
                status=model.UNFINISHED, wall_seconds=self._recorder.now() - (attempt.part.start or 0), idle=False,
                cpu_seconds=attempt.watch.cpu_seconds, peak_memory_bytes=attempt.watch.peak_memory_bytes or None,
                hangs=attempt.hang_watch.hangs))
        self._running.clear()

    def _may_reorder(self, selection: dict[str, Any]) -> bool:
        reason = ('run_test.py is set to run every suite alone' if selection['one_at_a_time'] else
                  'the test command has its own -m' if selection['own_marker'] else None)
        if reason:
            max_jobs = self._context.budget.suite_max_jobs(False)
            self._context.say(f"the suites keep stock's order, with MAX_JOBS={max_jobs} for a suite: {reason}")
        return not reason

    def _fill_queue(self, choices: list[Choice]) -> None:
        context = self._context
        for job in (schedule.our_jobs(choices, context.estimates, self._capacity) if self._parallel
                    else schedule.stock_jobs(choices, context.estimates)):
            self._enqueue(job)
        with self._recorder.guard('estimate the test step'):
            plan = schedule.plan(choices, context.estimates, self._capacity)
            seconds = plan.predicted_seconds if self._parallel else plan.stock_seconds
            source = max(plan.sources, key=plan.sources.__getitem__, default='nothing to run')
            context.say(f'running {units.plural(len(choices), "suite")}, up to {self._capacity.cpus} at once: '
                        f'about {units.duration(seconds)} ({source})')
            if seconds > (left := context.deadline.seconds_left()):
                context.warn(f'The tests need about {units.duration(seconds)}, and {units.duration(max(0, left))} is '
                             f'left of {context.deadline.origin}. If they do not fit, eb stops just before the end. '
                             'Run it again with EB_PYTORCH_RESUME=1 to go on from there.')

    def _enqueue(self, job: Job) -> None:
        self._queue.append(job)
        self.ledger.owe(job)

    def _running_jobs(self) -> list[Job]:
        """Each with the memory that it was expected to need, or that it has turned out to."""
        return [attempt.job._replace(memory_bytes=max(attempt.job.memory_bytes, attempt.watch.memory_bytes))
                for attempt in self._running.values()]

    def _start(self, job: Job) -> None:
        context = self._context
        max_jobs = context.budget.suite_max_jobs(self._parallel, rules.rule_for(job.suite).builds_extensions)
        part = Part(next(self.ledger.part_numbers), job.suite, job.shard, job.shards, job.tests,
                    start=self._recorder.now(), max_jobs=max_jobs)
        attempt = Attempt(job, part, self._folders, context.settings.idle_timeout, context.say)
        with self._recorder.guard('count OOM kills'):
            attempt.oom_kills_before = self._counters.oom_kills()
        self._running[part.number] = attempt
        for other in self._running.values():
            other.shared |= len(self._running) > 1
        variables = {**attempt.variables(), **compile_variables(max_jobs, context.user_environment)}
        if self._parallel:
            # Threads that spin while they wait would take the cores from other suites.
            for name, value in (('OMP_NUM_THREADS', THREADS), ('OMP_WAIT_POLICY', 'PASSIVE')):
                variables[name] = context.user_environment.get(name) or value
        if not job.alone:  # as in stock: PyTorch divides a GPU's memory by it
            variables['NUM_PARALLEL_PROCS'] = str(self._capacity.cpus)
        self._recorder.add(part)
        self._link.send('start', number=part.number, test=attempt.test, arguments=attempt.arguments(),
                        variables={**variables, **self._set_by_the_command}, log=str(attempt.log))

    def _watch(self) -> None:
        now = self._recorder.now()
        for attempt in self._running.values():
            attempt.hang_watch.go_on_stopping(now)
        # On a large node full samples are seconds apart. A drop in free memory is cheap to see, and brings one forward.
        if self._pacer.due() or self._pacer.due(urgent=True) and self._memory_is_tight():
            with self._pacer:
                self._sample(now)
            self._relieve_memory()
            self.ledger.progress.break_silence(now, (str(attempt.job) for attempt in self._running.values()))

    def _sample(self, now: float) -> None:
        shim = proctree.snapshot(self._shim_pid)
        keepers = {keeper.handle.pid: keeper for keeper in shim.children} if shim else {}
        self._free_at_last_sample = host.available_memory() or 0
        for number, attempt in self._running.items():
            if attempt.keeper_pid in keepers:
                attempt.observe(now, keepers[attempt.keeper_pid])
                if attempt.hang_watch.hopeless:
                    self._link.send('stop', number=number)
                if attempt.watch.idle != attempt.part.idle:
                    attempt.part = attempt.part._replace(idle=attempt.watch.idle)
                    self._recorder.add(attempt.part)

    def _memory_in_use(self) -> int:
        return sum(attempt.watch.memory_bytes for attempt in self._running.values() if not attempt.evicted)

    def _memory_is_tight(self) -> bool:
        growth = self._free_at_last_sample - (host.available_memory() or 0)
        return len(self._running) > 1 and self._memory_in_use() + growth > self._capacity.memory_bytes

    def _relieve_memory(self) -> None:
        """Stop the suite that is furthest over its estimate, before the kernel stops something at random."""
        staying = [attempt for attempt in self._running.values() if not attempt.evicted]
        if len(staying) > 1 and self._memory_in_use() > self._capacity.memory_bytes:
            greediest = max(staying, key=lambda attempt: attempt.watch.memory_bytes - attempt.job.memory_bytes)
            greediest.evicted = greediest.watch.stopped_by_us = True
            self._link.send('stop', number=greediest.part.number)

    def _conclude(self, attempt: Attempt) -> None:
        job = attempt.job
        if reason := self._reason_to_run_again(attempt):
            attempt.part = attempt.part._replace(run_again_because=reason)
            self._context.say(f'{job} will run again, alone: {reason}')
            as_in_stock = self._choices[job.suite].stock_alone and job.shards == 1 and job.tests == model.OTHER_TESTS
            self._enqueue(job._replace(alone=True, second_attempt=True,
                                       tests=model.ALL_TESTS if as_in_stock else job.tests))
        elif attempt.failure and not self._keep_going:
            self._queue.clear()
        elif self._needs_serial_pass(attempt):
            self._serial_pass_queued.add(job.suite)
            self._enqueue(schedule.serial_job(job.suite, 0.0))
        self.ledger.settle(attempt)

    def _reason_to_run_again(self, attempt: Attempt) -> str | None:
        """The one extra chance, for a failure that may be our doing."""
        if not attempt.failure or attempt.job.second_attempt:
            return None
        if attempt.evicted:
            return f'we stopped it at {units.size(attempt.watch.peak_memory_bytes)} to keep within the memory budget'
        we_made_it_share = attempt.shared and self._parallel
        # PyTorch's own retry needs a test to have started.
        if attempt.hang_watch.hangs and (we_made_it_share or attempt.serial_tests() is None):
            return 'it hung, and we stopped it'
        if we_made_it_share and attempt.was_killed and self._counters.oom_kills() != attempt.oom_kills_before:
            return 'the OOM killer stopped it'
        if we_made_it_share and self._choices[attempt.job.suite].stock_alone:
            return 'it failed beside other suites, and stock runs it alone'
        return None

    def _needs_serial_pass(self, attempt: Attempt) -> bool:
        job = attempt.job
        if not self._parallel or job.tests != model.OTHER_TESTS or job.suite in self._serial_pass_queued:
            return False
        found = attempt.serial_tests()
        if found is None:  # a file that passes without pytest has no markers; one that crashed may have
            return bool(attempt.failure) and not self._choices[job.suite].stock_alone
        return found > 0
