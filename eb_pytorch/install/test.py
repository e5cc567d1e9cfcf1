"""The test step: run the test command with the runner's session beside it, and add our checks to the stock verdict."""
from __future__ import annotations

import signal
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import takewhile
from pathlib import Path
from types import FrameType
from typing import Any, Callable

from eb_pytorch.analysis import triage
from eb_pytorch.checks import first_use
from eb_pytorch.install import checks, fast_library, test_command
from eb_pytorch.install.time_limit import OutOfTime, TimeLimit
from eb_pytorch.install.values import Outputs, Request, Settled, Tested
from eb_pytorch.machine import budget, core_files
from eb_pytorch.planning import estimate
from eb_pytorch.records import model, store
from eb_pytorch.records.model import Run
from eb_pytorch.resume import kept
from eb_pytorch.runner import result
from eb_pytorch.runner.context import Context
from eb_pytorch.runner.result import CommandEnd, Ending
from eb_pytorch.runner.session import Session
from eb_pytorch.torch_side.eb_pytorch_choice import Choice
from eb_pytorch.torchtests import case_lists

RunCommand = Callable[[test_command.Changes], Any]
"""Runs the trial install and the test command, and returns the latter's output and exit status."""


def compile_variables(settled: Settled, max_jobs: int, user_environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variables for a command whose tests may compile extensions."""
    # With --use-ccache, what the tests compile would be cached too.
    uncached = {} if settled.decisions.settings.ccache == 'off' else {'CCACHE_DISABLE': '1'}
    return {**budget.compile_variables(max_jobs, user_environment), **uncached}


def run(request: Request, settled: Settled, limit: TimeLimit, context: Context, chosen: Choice, run_command: RunCommand,
        out: Outputs) -> Tested:
    """Run the tests. It raises UserError for what is no test failure, which --ignore-test-failure must not swallow."""
    _withdraw_contradicted_passes(settled, partial(_last_runs_that_kept_nothing, settled, out), out)
    session, with_shim = None, settled.decisions.mode != model.STOCK
    for_core_files = settled.decisions.settings.core_files
    with out.guard('follow the tests', "PyTorch's own loop runs them"):
        use = _first_use(request, settled)
        files = test_command.write_files(request.build_folder, use, chosen, with_shim, bool(for_core_files))
        changes = test_command.changes(request, files, with_shim)
        session = Session(context, files.folder, files.output, request.reports_folder)
    if not session:
        returned = run_command(test_command.Changes()) if context.gives_verdict else None
        return _judged(request, result.StepResult(Ending.STOCK_LOOP), returned, out)
    tried = checks.FirstUses(files, use if settled.is_checked else None, checks.asked_of(settled, context.environment),
                             out)
    with _on_stop_signals(session.interrupt), checks.repeating(tried.look, 'try the built torch', out):
        session.start()
        try:
            returned = run_command(changes)
        finally:
            ended = session.finish()
            core_files.move(request.source_folder / 'test', for_core_files)
            if not ended.kept or ended.ending is Ending.STOCK_LOOP:
                _withdraw_contradicted_passes(settled, lambda: [store.read(out.recorder.path or Path())], out)
            if ended.ending is Ending.OUT_OF_TIME:  # also if it was the trial install
                raise OutOfTime(f'The tests were interrupted just before the end of {limit.deadline.origin}. '
                                + limit.requeue(ended.kept, otherwise=way_on(settled)))
    if settled.fast.library and (first_output := files.first_use(first_use.BEFORE)).exists():
        fast_library.require_proof(settled.fast.library, first_output.read_text(errors='replace'), False, out)
    checks.stop_if_asked(tried.before_the_suites, settled)
    return _judged(request, ended, returned, out)._replace(has_tried_torch=tried.has_features)


def _withdraw_contradicted_passes(settled: Settled, runs: Callable[[], Iterable[Run]], out: Outputs) -> None:
    with out.guard('forget the saved passes of the tests that have since failed', 'A resume may reuse them'):
        for run in runs() if out.recorder.path else ():
            kept.withdraw(settled.decisions.settings.store, run.header.name, {
                case_lists.id_of(one.suite or '', one.finding.case) for one in triage.lasting_failures(run)})


def _last_runs_that_kept_nothing(settled: Settled, out: Outputs) -> Iterable[Run]:
    """Each has withdrawn the passes that it contradicts at its end, unless it was killed before that."""
    name, runs = settled.request.name, store.Store(settled.decisions.settings.store, out.log)
    own = (run for run in runs.recent(name, estimate.RUNS_TO_READ) if run.header.name == name)
    return takewhile(lambda run: run.facts.runner == model.STOCK or run.facts.chosen_cases, own)


def _first_use(request: Request, settled: Settled) -> test_command.FirstUse | None:
    if not (settled.is_checked or settled.fast.library):
        return None
    return test_command.FirstUse(request.python, checks.gpus_to_try(settled),
                                 settled.decisions.settings.check == 'stop', settled.fast.short)


def way_on(settled: Settled) -> str:
    """Return the sentence that tells how to go on after a test step that was cut short."""
    if settled.decisions.mode == model.STOCK:
        return "PyTorch's own test loop cannot resume, so the next run starts every suite again."
    return 'Run the same command again with EB_PYTORCH_RESUME=1 to reuse the tests that passed.'


def verdict(settled: Settled, tested: Tested, stock_failure: str | None) -> str | None:
    """Return why the test step fails, or None if it passes. It fails whenever stock's verdict does."""
    if not tested.shortfall:
        return stock_failure
    return '\n'.join(filter(None, (f'The test step is incomplete: {tested.shortfall}. {way_on(settled)}',
                                   stock_failure)))


def _judged(request: Request, ended: result.StepResult, returned: Any, out: Outputs) -> Tested:
    output, exit_status = returned or (None, 0)
    command = None if output is None else CommandEnd(output, exit_status, test_command.keeps_going(request))
    shortfall = None
    with out.guard("check the runner's output for suites that did not run", "EasyBuild's verdict is used as it is"):
        shortfall = result.shortfall(ended, command)
    for how, attempts in ended.second_attempts.items():
        out.warn(f'These suites passed only when they were run again, {how}: {"; ".join(attempts)}')
    return Tested(returned, shortfall, ended.kept)


@contextmanager
def _on_stop_signals(action: Callable[[], None]) -> Iterator[None]:
    """Call `action` before eb's own handler, which raises and then waits for a command that nothing has told to end."""
    def handle(number: int, frame: FrameType | None) -> None:
        action()
        previous[number](number, frame)

    may_set_handlers = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGTERM, signal.SIGINT, signal.SIGQUIT) if may_set_handlers else ()
    previous: dict[int, Any] = {n: signal.getsignal(n) for n in numbers if callable(signal.getsignal(n))}
    for number in previous:
        signal.signal(number, handle)
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
