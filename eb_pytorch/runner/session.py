"""The thread that accompanies the test command, while eb waits for that command to end."""
from __future__ import annotations

import shutil
import threading
import time
from itertools import count
from pathlib import Path

from eb_pytorch import paths
from eb_pytorch.machine import gpus
from eb_pytorch.machine.proctree import Command
from eb_pytorch.planning import estimate
from eb_pytorch.records import model
from eb_pytorch.runner import listeners
from eb_pytorch.runner.context import Context
from eb_pytorch.runner.evidence import Evidence
from eb_pytorch.runner.node.executor import Executor, ShimTookOver
from eb_pytorch.runner.node.link import POLL_SECONDS, Link
from eb_pytorch.runner.result import Ending, StepResult
from eb_pytorch.runner.stock_watcher import StockWatcher
from eb_pytorch.runner.supervisor import Supervisor, terms_for
from eb_pytorch.torch_side import eb_pytorch_protocol as protocol


class Session:
    """The runner's side of one test command. eb's thread calls `start` before the command and `finish` after it.

    Our loop runs the suites if it can. Otherwise, or after a fault of ours, PyTorch's loop runs the rest, and the
    session only watches. At a signal or the time limit, it ends the command.
    """

    def __init__(self, context: Context, private_folder: Path, output: Path, reports_folder: Path) -> None:
        """Prepare for the command, which copies what it prints to `output`, and finds the shim in `private_folder`."""
        self._context, self._output, self._reports_folder = context, output, reports_folder
        output.write_bytes(b'')
        self._link: Link | None = None
        if context.decisions.mode != model.STOCK:
            # A copy, because the plugin may be upgraded during the hours that the tests take.
            for program in paths.TORCH_SIDE.glob('eb_pytorch_*.py'):
                shutil.copyfile(program, private_folder / program.name)
            self._link = Link(private_folder)
        self._audience = [listeners.Record(context.recorder), listeners.Terminal(context.say, context.recorder.now),
                          Evidence(context.recorder, context.has_every_case)]
        self._command = Command()
        self._result = StepResult(Ending.STOCK_LOOP)
        self._thread = threading.Thread(target=self._run, name='eb-pytorch tests', daemon=True)
        # eb's thread writes these two, and nothing else.
        self._is_interrupted = self._command_has_ended = False

    def start(self) -> None:
        self._thread.start()

    def interrupt(self) -> None:
        """Ask the session to end the test command. This is safe in a signal handler."""
        self._is_interrupted = True

    def finish(self) -> StepResult:
        self._command_has_ended = True
        self._thread.join()
        return self._result

    def _run(self) -> None:
        try:
            self._result = self._accompany()
        finally:
            if self._link:
                self._link.close()  # a shim that still takes orders then ends all that it started
        while not self._command_has_ended:
            if self._is_interrupted or self._result.ending is Ending.OUT_OF_TIME:
                with self._context.guard('stop the tests', 'They may continue until the job ends'):
                    self._command.end()
            time.sleep(POLL_SECONDS)

    def _accompany(self) -> StepResult:
        result, numbers, link = StepResult(Ending.STOCK_LOOP), count(), self._link
        if link:
            with self._context.guard('schedule the suites', "PyTorch's own loop runs the remaining ones"):
                supervisor = None
                try:
                    first = self._first_message(link)
                    if not isinstance(first, protocol.Selected):
                        return result._replace(ending=first)
                    supervisor = Supervisor(self._context, first, self._audience)
                    terms = terms_for(self._context, first)
                    executor = Executor(link, first, terms, self._context, supervisor.listeners)
                    return supervisor.result(supervisor.run(terms, executor, self._must_stop))
                except ShimTookOver as reason:
                    self._context.say(f"PyTorch's own loop runs the tests, with MAX_JOBS="
                                      f'{self._context.decisions.budget.suite_max_jobs(False)} for a suite: {reason}')
                except Exception:
                    link.send(protocol.HandOver('the scheduler of eb-pytorch failed'))
                    raise
                finally:
                    if supervisor:
                        result, numbers = supervisor.result(Ending.STOCK_LOOP), supervisor.numbers
        if not self._context.gives_verdict:  # PyTorch's loop would run every suite in each of the jobs
            self._context.say('this job ends here, and leaves the remaining suites to the last job')
            self.interrupt()
            return result._replace(ending=Ending.INTERRUPTED)
        return result._replace(ending=self._watch_stock_loop(result, next(numbers)))

    def _first_message(self, link: Link) -> protocol.Selected | Ending:
        """Wait for the suites that the runner has selected. The trial install comes first, and takes minutes."""
        while not (messages := link.receive()):
            if self._command_has_ended or link.is_closed:
                return Ending.STOCK_LOOP
            if ending := self._must_stop():
                return ending
        if isinstance(messages[0], (protocol.Selected, protocol.Unfit)) and messages[0].built_for:
            self._allow_for_gpus(messages[0].built_for)
        if isinstance(messages[0], protocol.Unfit):
            raise ShimTookOver(messages[0].reason)
        if not isinstance(messages[0], protocol.Selected) or messages[0].version != protocol.VERSION:
            raise TypeError('the plugin was changed while eb ran')
        return messages[0]

    def _allow_for_gpus(self, built_for: str) -> None:
        """Decide again if torch is built for GPUs, and neither its dependencies nor its options have shown that."""
        context = self._context
        if not context.decisions.budget.is_gpu_build:
            own = gpus.FOR_ROCM if built_for == protocol.ROCM else gpus.probe(context.environment,
                                                                              context.decisions.settings.gpus)
            self._context = context._replace(decisions=(decided := context.decisions.with_gpus(own)),
                                             estimates=estimate.as_from_elsewhere(context.estimates))
            context.recorder.add(model.gpu_facts(own))
            context.say(f'the torch under test is built for {built_for}, so it is tested as a GPU build')
            for line in filter(None, (*decided.budget.about_the_gpus(decided.mode == model.PARALLEL),
                                      decided.why_this_mode, *decided.gpu_warnings)):
                context.say(line)

    def _must_stop(self) -> Ending | None:
        if self._is_interrupted:
            return Ending.INTERRUPTED
        with self._context.guard('check the time limit', 'The tests continue until the job ends'):
            if not self._command_has_ended and self._context.deadline.reached():
                return Ending.OUT_OF_TIME
        return None

    def _watch_stock_loop(self, so_far: StepResult, first_number: int) -> Ending:
        context, watcher = self._context, None
        activity = "follow the runner's output"
        with context.guard(activity):
            watcher = StockWatcher(self._output, self._reports_folder, context, self._audience,
                                   skipped=so_far.published.keys(), first_number=first_number)
        while not (ending := self._must_stop()) and not self._command_has_ended:
            with context.guard(activity):
                if watcher:
                    watcher.poll()
            time.sleep(POLL_SECONDS)
        with context.guard(activity):
            if watcher:
                watcher.poll(last=True)
        return ending or Ending.STOCK_LOOP
