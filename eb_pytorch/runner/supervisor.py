"""Join the dispatcher to the executor: hand it the events, and pass its orders on."""
from __future__ import annotations

from itertools import count
from pathlib import Path
from typing import Callable, Protocol

from eb_pytorch import units
from eb_pytorch.machine import host
from eb_pytorch.planning import jobs, schedule
from eb_pytorch.planning.jobs import Capacity
from eb_pytorch.records import model
from eb_pytorch.runner import events, listeners, policy
from eb_pytorch.runner.context import Context
from eb_pytorch.runner.dispatcher import Dispatcher, Terms
from eb_pytorch.runner.events import Event, Order
from eb_pytorch.runner.kept import KeptPasses
from eb_pytorch.runner.listeners import Listener, Listeners, SuiteEnd
from eb_pytorch.runner.result import Ending, StepResult
from eb_pytorch.torch_side.eb_pytorch_protocol import Selected, SelectedSuite
from eb_pytorch.torchtests import rules


class Executor(Protocol):
    """Runs jobs. node.executor is the real one."""

    @property
    def reports_folder(self) -> Path:
        """Where the verdict looks."""

    def start(self, order: events.Start) -> None: ...

    def stop(self, number: int) -> None: ...

    def publish(self, order: events.Publish) -> list[Path]:
        """Returns the reports that the verdict will read."""

    def finish(self) -> None: ...

    def poll(self) -> list[Event] | Ending:
        """Waits a moment at most. Gives an ending when the runner has one."""

    def close(self) -> None: ...


def terms_for(context: Context, selection: Selected) -> Terms:
    budget = context.decisions.budget
    is_our_order = context.decisions.mode == model.PARALLEL and not policy.why_stock_order(selection)
    capacity = (Capacity(min(budget.slots.amount, host.suites_that_ulimits_allow()), budget.usable_memory,
                         gpus=int(budget.is_gpu_build)) if is_our_order else Capacity(selection.pool_size))
    return Terms(capacity, is_our_order, selection.keep_going, max_jobs_of=lambda suite: budget.suite_max_jobs(
        is_our_order, rules.traits_of(suite).builds_extensions))


class Supervisor:
    """One test step under our loop. It owns the account of what has reached the verdict, which outlives a fault."""

    def __init__(self, context: Context, selection: Selected, audience: list[Listener]) -> None:
        self._context, self._selection, self._audience = context, selection, list(audience)
        self._listeners = Listeners(self._audience, context.guard)
        self._selected = {one.suite: one for one in selection.suites}
        self._published: dict[str, bool] = {}
        self._second_attempts: dict[str, list[str]] = {}
        self.numbers = count()

    def result(self, ending: Ending) -> StepResult:
        return StepResult(ending, list(self._selected), dict(self._published), self._second_attempts)

    def run(self, terms: Terms, executor: Executor, must_stop: Callable[[], Ending | None]) -> Ending:
        try:
            dispatcher = self._prepare(terms, executor)
            try:
                return self._serve(dispatcher, executor, must_stop)
            finally:
                for part in dispatcher.unfinished():
                    self._record(part)
        finally:
            executor.close()

    def _serve(self, dispatcher: Dispatcher, executor: Executor, must_stop: Callable[[], Ending | None]) -> Ending:
        orders = dispatcher.begin()
        while not self._carry_out(orders, executor):
            polled = executor.poll()
            news = must_stop() or polled  # suites that died of the signal that stops eb have not failed
            if isinstance(news, Ending):
                return news
            orders = [order for event in news for order in dispatcher.handle(event)]
        # All has run, so the time limit is no reason to stop the printing.
        while not isinstance(news := executor.poll(), Ending):
            if must_stop() is Ending.INTERRUPTED:
                return Ending.INTERRUPTED
        return news

    def _carry_out(self, orders: list[Order], executor: Executor) -> bool:
        """Whether they end with the order to finish."""
        for order in orders:
            if isinstance(order, events.Start):
                executor.start(order)
            elif isinstance(order, events.Stop):
                executor.stop(order.number)
            elif isinstance(order, events.Record):
                self._record(order.part)
            elif isinstance(order, events.Announce):
                self._context.say(order.text)
            elif isinstance(order, events.Publish):
                parts = [attempt.part for attempt in order.attempts]
                self._end_suite(SuiteEnd(order.suite, parts, executor.publish(order), executor.reports_folder),
                                order.is_whole)
            else:
                executor.finish()
                return True
        return False

    def _record(self, part: model.Part) -> None:
        self._listeners.tell(lambda listener: listener.attempt_changed(part))

    def _end_suite(self, end: SuiteEnd, is_whole: bool) -> None:
        self._published[end.suite] = is_whole
        if is_whole or not end.passed:
            self._listeners.tell(lambda listener: listener.suite_ended(end))
        if is_whole and (suite := end.as_suite()).second_chance and end.passed:
            self._second_attempts.setdefault(suite.how_run_again, []).append(f'{end.suite} ({suite.second_chance})')

    def _prepare(self, terms: Terms, executor: Executor) -> Dispatcher:
        context, selection = self._context, self._selection
        if context.decisions.mode == model.PARALLEL and not terms.is_our_order:
            context.say(f"the suites keep stock's order, with MAX_JOBS={terms.max_jobs_of('')} for a suite: "
                        f'{policy.why_stock_order(selection)}')
        if selection.unknown_runner:
            context.say(f'eb-pytorch has not been run with {selection.unknown_runner}, whose run_tests() it replaces '
                        'and which may do more there. EB_PYTORCH_RUNNER=stock keeps it.')
        mode = model.PARALLEL if terms.is_our_order else model.STOCK_ORDER
        self._listeners.tell(lambda listener: listener.began(mode))
        stock_alone = {suite: one.stock_alone for suite, one in self._selected.items()}
        self._listeners.tell(lambda listener: listener.selected(stock_alone))
        kept = context.open_kept_passes()
        if kept and context.recorder.id:
            self._audience.append(listeners.Passes(kept, context.recorder.id))
        if context.decisions.settings.resume:
            with context.guard('reuse the suites that passed before', 'The others run again'):
                self._reuse(kept, executor)
        to_run = [one for one in selection.suites if one.suite not in self._published]
        queue = (jobs.our_jobs(to_run, context.estimates, terms.capacity) if terms.is_our_order
                 else jobs.stock_jobs(to_run, context.estimates))
        with context.guard('estimate the test step', 'There is no forecast'):
            self._forecast(to_run, terms)
        return Dispatcher(queue, self._selected, terms, context.recorder.now, self.numbers)

    def _reuse(self, kept: KeptPasses | None, executor: Executor) -> None:
        for suite in self._selected:
            if kept and (found := kept.restore(suite, executor.reports_folder)):
                executor.publish(events.Publish(suite, [], is_whole=True))
                parts = [part._replace(number=next(self.numbers)) for part in found.parts]
                for part in parts:
                    self._record(part)
                self._end_suite(SuiteEnd(suite, parts, found.reports, executor.reports_folder), is_whole=True)
        if kept and self._published:
            self._context.say(f'resuming: {len(self._published)} of {len(self._selected)} suites passed before, '
                              f'and their reports are reused{kept.caveat()}')
        else:
            reason = kept.why_nothing_is_kept() if kept else 'the build could not be identified'
            self._context.say(f'not resuming, so every suite runs: {reason}')

    def _forecast(self, to_run: list[SelectedSuite], terms: Terms) -> None:
        context = self._context
        plan = schedule.plan(to_run, context.estimates, terms.capacity)
        seconds = plan.predicted_seconds if terms.is_our_order else plan.stock_seconds
        source = max(plan.sources, key=plan.sources.__getitem__, default='nothing to run')
        context.say(f'running {units.plural(len(to_run), "suite")}, up to {terms.capacity.cpus} at once: '
                    f'about {units.duration(seconds)} ({source})')
        if seconds > (left := context.deadline.seconds_left()):
            context.warn(f'The tests need about {units.duration(seconds)}, and {units.duration(max(0, left))} is '
                         f'left of {context.deadline.origin}. If they do not fit, eb stops just before the end. '
                         'Run it again with EB_PYTORCH_RESUME=1 to go on from there.')
