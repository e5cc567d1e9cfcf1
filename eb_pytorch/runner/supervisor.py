"""Join the dispatcher to the executor: hand it the events, and pass its orders on."""
from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from itertools import count
from typing import Callable

from eb_pytorch import units
from eb_pytorch.machine import host, slurm
from eb_pytorch.machine.gpus import STOCK_POOL_SIZE, VARIABLE, Gpus
from eb_pytorch.planning import jobs, schedule
from eb_pytorch.planning.estimate import Estimate, Estimates
from eb_pytorch.planning.jobs import Capacity
from eb_pytorch.records import model
from eb_pytorch.resume import witness
from eb_pytorch.resume.kept import KeptResults, KeptSuite
from eb_pytorch.resume.kept_cases import KeptCases
from eb_pytorch.runner import events, listeners, reuse
from eb_pytorch.runner.context import Context
from eb_pytorch.runner.dispatcher import Dispatcher, Terms
from eb_pytorch.runner.events import Order
from eb_pytorch.runner.listeners import Listener, Listeners, SuiteEnd
from eb_pytorch.runner.node.executor import Executor
from eb_pytorch.runner.result import Ending, StepResult
from eb_pytorch.torch_side.eb_pytorch_protocol import OWN_HANDLER, SUBPROCESS, Selected, SelectedSuite
from eb_pytorch.torchtests import rules

HANDED_OVER = "the plugin's scheduler failed, and PyTorch's own loop ran it"
# How often the record hears of the cases: after a twentieth of the time so far, within these seconds.
CASES_EVERY = (2.0, 30.0)


def _why_stock_order(context: Context, selection: Selected) -> str | None:
    """Return why the suites cannot be reordered, or None."""
    on_gpus = context.decisions.budget.is_gpu_build
    if selection.all_alone:
        return 'run_test.py is set to run every suite alone'
    if on_gpus and selection.variables.get(VARIABLE) != context.environment.get(VARIABLE):
        return 'the test command chooses its own GPUs'
    if on_gpus and selection.pool_size != STOCK_POOL_SIZE:
        return f'run_test.py is set to a pool of {selection.pool_size}'
    return None


def terms_for(context: Context, selection: Selected) -> Terms:
    budget = context.decisions.budget
    is_our_order = context.decisions.mode == model.PARALLEL and not _why_stock_order(context, selection)
    slots, gpus = min(budget.slots.amount, host.suites_that_ulimits_allow()), budget.gpus or Gpus()
    capacity = (Capacity(slots, budget.usable_memory, gpus.amount, gpus.width(slots)) if is_our_order
                else Capacity(selection.pool_size))
    return Terms(capacity, is_our_order, selection.keep_going, max_jobs_of=lambda suite: budget.suite_max_jobs(
        is_our_order, rules.traits_of(suite).builds_extensions), allowed=context.allowed)


def _shortened(estimates: Estimates, kept: Mapping[str, KeptCases]) -> Estimates:
    """Return the estimates without the time of the cases that are reused."""
    def of_the_rest(suite: str) -> Estimate:
        whole, saved = estimates(suite), kept.get(suite, KeptCases()).seconds
        return whole._replace(seconds=max(min(jobs.START_SECONDS, whole.seconds), whole.seconds - saved))
    return of_the_rest


class Supervisor:
    """One test step under our loop. It owns the account of what has reached the verdict, which outlives a fault."""

    def __init__(self, context: Context, selection: Selected, audience: list[Listener]) -> None:
        self._context, self._selection = context, selection
        self.listeners = Listeners(audience, context.guard)
        self._kept: KeptResults | None = None
        self._selected = {one.suite: one for one in selection.suites}
        self._parts: dict[int, model.Part] = {}
        self._published: dict[str, bool] = {}
        self._second_attempts: dict[str, list[str]] = {}
        self._reused: dict[str, events.Standing] = {}
        self.numbers = count()

    def result(self, ending: Ending) -> StepResult:
        return StepResult(ending, list(self._selected), dict(self._published), self._second_attempts, self._kept)

    def run(self, terms: Terms, executor: Executor, must_stop: Callable[[], Ending | None]) -> Ending:
        try:
            dispatcher = self._prepare(terms, executor)
            try:
                return self._serve(dispatcher, executor, must_stop)
            finally:
                for part in dispatcher.unfinished():
                    self._record(part)
        except Exception:
            for part in [part for part in self._parts.values() if part.suite not in self._published]:
                self._record(part._replace(run_again_because=HANDED_OVER, how_run_again=model.AS_IN_STOCK))
            raise
        finally:
            executor.close()

    def _serve(self, dispatcher: Dispatcher, executor: Executor, must_stop: Callable[[], Ending | None]) -> Ending:
        orders, recorder = dispatcher.begin(), self._context.recorder
        began = told = recorder.now()
        while not self._carry_out(orders, executor):
            if (now := recorder.now()) - told >= sorted([(now - began) / 20, *CASES_EVERY])[1]:
                told = now
                recorder.add(dispatcher.cases())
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
        """Carry out the orders, and return whether they end with the order to finish."""
        for order in orders:
            if isinstance(order, events.Start):
                executor.start(order)
            elif isinstance(order, events.Take):
                executor.take(order)
            elif isinstance(order, events.Stop):
                executor.stop(order.number)
            elif isinstance(order, events.Record):
                self._record(order.part)
            elif isinstance(order, events.Announce):
                self._context.say(order.text)
            elif isinstance(order, events.Publish):
                self._end_suite(SuiteEnd(order, executor.publish(order), executor.reports_folder))
            else:
                executor.finish()
                return True
        return False

    def _record(self, part: model.Part) -> None:
        self._parts[part.number] = part
        self.listeners.tell(lambda listener: listener.attempt_changed(part))

    def _end_suite(self, end: SuiteEnd) -> None:
        suite, is_whole = end.as_suite(), end.result.is_whole
        self._published[suite.name] = is_whole
        if is_whole or not end.passed:
            self.listeners.tell(lambda listener: listener.suite_ended(end))
        if is_whole and end.passed and any(one.status in model.BAD_ENDS or one.cases_run_again for one in suite.parts):
            self._second_attempts.setdefault(suite.how_run_again, []).append(f'{suite.name} ({suite.second_chance})')

    def _prepare(self, terms: Terms, executor: Executor) -> Dispatcher:
        context, selection = self._context, self._selection
        if context.decisions.mode == model.PARALLEL and not terms.is_our_order:
            context.say(f"the suites keep PyTorch's own order, with MAX_JOBS={terms.max_jobs_of('')} for a suite: "
                        f'{_why_stock_order(context, selection)}')
        mode = model.PARALLEL if terms.is_our_order else model.STOCK_ORDER
        self.listeners.tell(lambda listener: listener.began(mode))
        stock_alone = {suite: one.stock_alone for suite, one in self._selected.items()}
        self.listeners.tell(lambda listener: listener.selected(stock_alone))
        by_handler = {kind: sorted(suite for suite, one in self._selected.items() if one.handler == kind)
                      for kind in (SUBPROCESS, OWN_HANDLER)}
        context.recorder.add(model.Facts(own_handlers=sorted(by_handler[SUBPROCESS] + by_handler[OWN_HANDLER]),
                                         subprocess_handlers=by_handler[SUBPROCESS]))
        with context.guard('identify this build', 'Its test results are neither saved nor reused'):
            if context.witness and context.recorder.id:
                self._kept = witness.kept_results(context.witness, selection.environment,
                                                  context.decisions.settings.store, context.recorder.id)
                self.listeners.members.append(listeners.ForAResume(self._kept, by_handler[OWN_HANDLER]))
        kept_cases: dict[str, KeptCases] = {}
        if context.decisions.settings.resume or (context.group and context.gives_verdict):
            with context.guard('reuse the suites that passed before', 'The others run again'):
                kept_cases = self._reuse(self._kept, executor)
        to_run = [one for one in selection.suites if one.suite not in self._published]
        estimates = _shortened(context.estimates, kept_cases)
        queue = (jobs.our_jobs(to_run, estimates, terms.capacity) if terms.is_our_order
                 else jobs.stock_jobs(to_run, estimates))
        with context.guard('estimate the test step', 'There is no forecast'):
            self._forecast(to_run, estimates, terms)
        if context.group and not context.gives_verdict:
            queue = jobs.own_share_first(queue, *slurm.place_in_the_array(context.environment))
            # Without a place to keep them, its results would be of use to nobody.
            terms = terms._replace(claims=partial(self._kept.claim, context.group) if self._kept else lambda _: False)
        return Dispatcher(queue, self._selected, kept_cases, terms, context.recorder.now, self.numbers, self._reused)

    def _reuse(self, kept: KeptResults | None, executor: Executor) -> dict[str, KeptCases]:
        """Publish the suites that need not run again, and return what is kept of each other one."""
        context = self._context
        if not kept:
            context.say('not resuming, so every suite runs: the build could not be identified')
            return {}
        whole, self._reused, by_suite = reuse.gather(context, kept, self._selected, executor.reports_folder)
        for suite, found in whole.items():
            self._take_over(suite, found, executor)
        cases = sum(len(one.done) for one in by_suite.values())
        failed = sum(bool(one.failure) for one in whole.values())
        if whole or cases:
            context.say(f'resuming: {len(whole) - failed} of {len(self._selected)} suites passed before, '
                        + f'{failed} failed, ' * bool(failed)
                        + f'and {units.plural(cases, "case")} of unfinished suites; these results are reused')
        else:
            context.say(f'not resuming, so every suite runs: {kept.why_new or "no result of these suites is saved"}')
        return by_suite

    def _take_over(self, suite: str, found: KeptSuite, executor: Executor) -> None:
        parts = [part._replace(number=next(self.numbers)) for part in found.parts]
        result = events.Publish(suite, parts, is_whole=found.is_whole, failure=found.failure)
        executor.publish(result)
        for part in parts:
            self._record(part)
        self._end_suite(SuiteEnd(result, found.reports, executor.reports_folder))
        if findings := reuse.findings_of(self._context, suite, found):
            self._context.recorder.attach(findings)

    def _forecast(self, to_run: list[SelectedSuite], estimates: Estimates, terms: Terms) -> None:
        context = self._context
        plan = schedule.plan(to_run, estimates, terms.capacity)
        seconds = plan.predicted_seconds if terms.is_our_order else plan.stock_seconds
        source = max(plan.sources, key=plan.sources.__getitem__, default='nothing to run')
        context.say(f'running {units.plural(len(to_run), "suite")}, up to {terms.capacity.cpus} at once: '
                    f'about {units.duration(seconds)} ({source})')
        if seconds > (left := context.deadline.seconds_left()) and not context.decisions.settings.requeue:
            context.warn(f'The tests need about {units.duration(seconds)}, and {units.duration(max(0, left))} is '
                         f'left of {context.deadline.origin}. If they do not fit, eb stops just before the end. '
                         'Run it again with EB_PYTORCH_RESUME=1 to continue from there.')
