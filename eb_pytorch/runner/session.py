"""The thread that accompanies the test command, while eb waits for that command to end."""
from __future__ import annotations

import os
import shutil
import signal
import threading
import time
import traceback
from pathlib import Path

from eb_pytorch import paths, units
from eb_pytorch.machine import proctree
from eb_pytorch.records.model import Facts
from eb_pytorch.runner.context import STOCK, Context
from eb_pytorch.runner.node.link import Link
from eb_pytorch.runner.stock_watcher import StockWatcher
from eb_pytorch.runner.supervisor import Supervisor

OUTPUT = 'output.log'
POLL_SECONDS = 0.1


class Session:
    def __init__(self, context: Context, private_folder: Path, reports: Path) -> None:
        self._context, self._folder, self._reports = context, private_folder, reports
        (private_folder / OUTPUT).touch()
        self._link: Link | None = None
        if context.mode != STOCK:
            # A copy, because the plugin may be upgraded during the hours that the tests take.
            for program in paths.TORCH_SIDE.glob('eb_pytorch_*.py'):
                shutil.copyfile(program, private_folder / program.name)
            self._link = Link(private_folder)
        self._supervisor: Supervisor | None = None
        self._watcher: StockWatcher | None = None
        self._fault: str | None = None
        self._command_ended = self._interrupted = False
        self.out_of_time = False
        self._thread = threading.Thread(target=self._run, name='eb-pytorch tests', daemon=True)

    def start(self) -> None:
        self._thread.start()

    def interrupt(self) -> None:
        """Safe in a signal handler."""
        self._interrupted = True

    def finish(self) -> None:
        self._command_ended = True
        self._thread.join()

    @property
    def second_chances(self) -> list[str]:
        return self._supervisor.ledger.second_chances if self._supervisor else []

    def shortfall(self) -> str | None:
        """Why the test step is incomplete, if our runner had taken it on."""
        if self._fault:
            return f'the scheduler of eb-pytorch failed; EB_PYTORCH_RUNNER=stock runs without it.\n{self._fault}'
        if not self._supervisor:
            return None
        missing = self._supervisor.ledger.missing()
        problems = [] if self._supervisor.all_printed else ['the test runner died']
        if missing:
            problems.append(f'{units.plural(len(missing), "selected suite")} did not run to the end '
                            f'({units.some_of(missing, 20)})')
        return ', and '.join(problems) or None

    def _run(self) -> None:
        guard = self._context.recorder.guard
        try:
            if not self._link:
                self._watch_stock_runner()
            while not self._command_ended and not self._must_stop():
                self._step()
            if self._command_ended and self._link and self._link.connected:
                self._step()  # the shim's last words
        except Exception:
            self._fault = traceback.format_exc()
        finally:
            if self._link:
                self._link.close()  # the shim then ends all that it started
        with guard('record the last suites'):
            if self._supervisor:
                self._supervisor.abandon()
            if self._watcher:
                self._watcher.poll(last=True)
        while not self._command_ended and (self._interrupted or self.out_of_time):
            with guard('stop the tests'):
                self._stop_the_command()
            time.sleep(POLL_SECONDS)

    def _must_stop(self) -> bool:
        with self._context.recorder.guard('check the time limit'):
            all_ran = self._supervisor is not None and self._supervisor.all_ran
            self.out_of_time = not all_ran and self._context.deadline.reached()
        return self._interrupted or self.out_of_time

    def _step(self) -> None:
        if self._watcher:
            with self._context.recorder.guard("follow the runner's output"):
                self._watcher.poll()
        if not self._link:
            time.sleep(POLL_SECONDS)
            return
        for message in self._link.receive(POLL_SECONDS):
            if self._supervisor:
                self._supervisor.handle(message)
            elif message['event'] == 'selected':
                self._supervisor = Supervisor(self._context, self._link, message)
            else:
                self._context.say(f'the tests run the stock way, with MAX_JOBS='
                                  f'{self._context.budget.suite_max_jobs(False)} for a suite: {message["reason"]}')
                self._watch_stock_runner()
        if self._supervisor and not self._link.closed:
            self._supervisor.tick()

    def _watch_stock_runner(self) -> None:
        context = self._context
        context.recorder.add(Facts(runner=STOCK))
        with context.recorder.guard("follow the runner's output"):
            self._watcher = StockWatcher(self._folder / OUTPUT, self._reports, context.budget.suite_max_jobs(False),
                                         context.recorder, context.say)

    def _stop_the_command(self) -> None:
        """During the test step, every process under eb belongs to the test command."""
        tree = proctree.snapshot(os.getpid())
        processes = [process for child in tree.children for process in child.walk()] if tree else []
        proctree.send(processes, signal.SIGTERM)
        give_up = time.monotonic() + 2
        while time.monotonic() < give_up and any(map(proctree.alive, processes)):
            time.sleep(0.05)
        proctree.send(processes, signal.SIGKILL)
