"""The test step: run the test command with the runner's session beside it, and add our checks to the stock verdict."""
from __future__ import annotations

import math
import os
import signal
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any, Callable

from eb_pytorch import units
from eb_pytorch.exchange import Order
from eb_pytorch.install import acl_proof, checks, choice, test_command
from eb_pytorch.install.time_limit import OutOfTime, TimeLimit
from eb_pytorch.install.values import Outputs, Request, Settled, Tested
from eb_pytorch.machine import budget
from eb_pytorch.planning.estimate import Estimates
from eb_pytorch.records import model
from eb_pytorch.resume.witness import Witness
from eb_pytorch.runner import result
from eb_pytorch.runner.context import Context
from eb_pytorch.runner.events import Allowed
from eb_pytorch.runner.result import CommandEnd, Ending
from eb_pytorch.runner.session import Session

RunCommand = Callable[[test_command.Changes], Any]
"""Runs the trial install and the test command, and returns the latter's output and exit status."""


def compile_variables(settled: Settled, max_jobs: int, user_environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variables for a command whose tests may compile extensions."""
    # With --use-ccache, what the tests compile would be cached too.
    uncached = {} if settled.decisions.settings.ccache == 'off' else {'CCACHE_DISABLE': '1'}
    return {**budget.compile_variables(max_jobs, user_environment), **uncached}


def run(request: Request, settled: Settled, limit: TimeLimit, estimates: Estimates, witness: Witness | None,
        environment: Mapping[str, str], run_command: RunCommand, count_failures: Callable[[Path], int],
        out: Outputs) -> Tested:
    """Run the tests. `environment` is that from before the stock test step set its own variables.

    It raises UserError for what is no test failure, so that --ignore-test-failure does not swallow it.
    """
    session, order, reports = None, request.order, request.source_folder / 'test/test-reports'
    listed, with_shim = {}, settled.decisions.mode != model.STOCK
    with out.guard('read EB_PYTORCH_SKIP', 'Its cases are not skipped'):
        listed = choice.of_the_user(settled)
    chosen = choice.choose(settled, listed)
    with out.guard('follow the tests', 'They run the stock way'):
        proof = acl_proof.command(request.python, with_operation=False) if settled.acl.wanted else None
        use = _first_use(request, settled)
        files = test_command.write_files(request.build_folder, proof, use, chosen, with_shim)
        changes = test_command.changes(request, files, with_shim)
        context = Context(settled.decisions, limit.deadline, estimates, witness, out.recorder, environment, out.say,
                          out.warn, out.guard, count_failures,
                          Allowed(request.allowed_failures, request.allows_missing_suites))
        session = Session(_as_ordered(context, order) if order else context, files.folder, files.output, reports)
    if not session:
        return _judged(request, result.StepResult(Ending.STOCK_LOOP), run_command(test_command.Changes()), out)
    tried = checks.FirstUses(files, use, out)
    with _on_stop_signals(session.interrupt), checks.repeating(tried.look, 'try the built torch', out):
        session.start()
        try:
            returned = run_command(changes)
        finally:
            if (ended := session.finish()).ending is Ending.OUT_OF_TIME:  # also if it was the trial install
                raise OutOfTime(f'The tests were interrupted just before the end of {limit.deadline.origin}. '
                                + limit.requeue(ended.kept, otherwise=way_on(settled)))
    if files.proof.exists():
        acl_proof.judge(files.proof.read_text(errors='replace'), 'the torch under test', out)
    checks.stop_if_asked(tried.before_the_suites, settled)
    if order and order.shows_output:
        # With --pipe-logs, what a suite has printed is only in these files.
        for file in sorted(reports.glob('*.log'), key=os.path.getmtime) or [files.output]:
            out.show('\n'.join(map(units.printable, file.read_text(errors='replace').expandtabs().splitlines())))
    if chosen and chosen.only and not returned[1]:
        choice.require_a_result(chosen, reports)
    with out.guard('tell what was skipped', 'The reports of the suites have it'):
        if chosen and chosen.skips and not (order and not order.gives_verdict):
            choice.tell_the_effect(listed, reports, out)
    return _judged(request, ended, returned, out)


def _as_ordered(context: Context, order: Order) -> Context:
    """Return the context for `eb-pytorch test`. What a choice of cases leaves of a suite is not kept."""
    return context._replace(witness=None if order.cases else context.witness, has_every_case=not order.cases,
                            group=order.group, gives_verdict=order.gives_verdict,
                            allowed=context.allowed if order.gives_verdict else Allowed(math.inf))


def _first_use(request: Request, settled: Settled) -> test_command.FirstUse | None:
    setting, own = settled.decisions.settings.check, settled.decisions.budget.gpus
    # Where nvidia-smi does not tell how many there are, there should be one.
    gpus = 0 if not own or own.are_missing else own.amount or 1
    return None if setting == 'off' else test_command.FirstUse(request.python, gpus, must_work=setting == 'stop')


def way_on(settled: Settled) -> str:
    """Return the sentence that tells how to go on after a test step that was cut short."""
    if settled.decisions.mode == model.STOCK:
        return 'The stock runner cannot resume, so the next run starts every suite again.'
    return 'Run eb again with EB_PYTORCH_RESUME=1 to reuse the tests that passed.'


def verdict(settled: Settled, tested: Tested, stock_failure: str | None) -> str | None:
    """Return why the test step fails, or None if it passes. It fails whenever stock's verdict does."""
    if settled.request.order and not settled.request.order.gives_verdict:
        return None  # the last job of its group does
    if not tested.shortfall:
        return stock_failure
    return '\n'.join(filter(None, (f'The test step is incomplete: {tested.shortfall}. {way_on(settled)}',
                                   stock_failure)))


def _judged(request: Request, ended: result.StepResult, returned: Any, out: Outputs) -> Tested:
    output, exit_status = returned or (None, 0)
    command = None if output is None else CommandEnd(output, exit_status, test_command.keeps_going(request))
    shortfall = None
    with out.guard("check the runner's output for suites that did not run", "Stock's verdict stands"):
        shortfall = result.shortfall(ended, command)
    for how, attempts in ended.second_attempts.items():
        out.warn(f'These suites passed only on a second attempt, {how}: {"; ".join(attempts)}')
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
