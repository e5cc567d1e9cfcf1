"""All that the plugin adds to one install. The easyblock calls it once in each step."""
from __future__ import annotations

import math
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from easybuild.framework.easyblock import StopException
from easybuild.tools.config import build_option, log_path
from easybuild.tools.run import run_shell_cmd

from eb_pytorch import units
from eb_pytorch.analysis import chain
from eb_pytorch.compiling import options
from eb_pytorch.errors import Guard
from eb_pytorch.glue import acl_build, build_step, ccache, describe, easyblocks, summing_up, test_step
from eb_pytorch.glue.build_step import BuildStep
from eb_pytorch.glue.console import Console, as_easybuild_errors
from eb_pytorch.glue.requeue import Requeue
from eb_pytorch.glue.reuse import Reuse
from eb_pytorch.glue.test_step import TestStep
from eb_pytorch.glue.variables import OwnVariables
from eb_pytorch.machine import budget, host, slurm
from eb_pytorch.machine.deadline import Deadline
from eb_pytorch.planning import decisions, estimate
from eb_pytorch.records import model, store
from eb_pytorch.records.model import Facts, Run
from eb_pytorch.records.recorder import Recorder, status_after
from eb_pytorch.runner.context import Context


class Install:
    """Made in the first step, and not with the easyblock: with --job, that is also made on the submit host."""

    def __init__(self, block: Any) -> None:
        self._block = block
        self._console = Console(block.log)
        self._guard = Guard(self._console.warn, block.log.warning)
        self._recorder = Recorder(self._guard)
        self._environment_at_start = self._environment_of_the_tests = dict(os.environ)
        self._decisions, self._acl = self._decide(compiles_one_by_one=True)
        settings = self._decisions.settings
        self._deadline = Deadline(settings.time_limit, os.environ, self._console.warn, bool(settings.requeue))
        self._requeue = Requeue(settings.requeue, os.environ, self._deadline, self._has_progressed, self._console,
                                self._guard)
        self._reuse = Reuse(block, self._console.say, self._guard)
        self._estimates: estimate.Estimates = estimate.rough
        self._variables = OwnVariables()
        self._is_configured = False
        self._build_step: BuildStep | None = None
        self._test_step: TestStep | None = None

    @contextmanager
    def whole_run(self) -> Iterator[None]:
        """Opens the record, and closes it however the run ends. No hook of eb fires on SIGTERM."""
        self._begin()
        status, reason = model.SUCCESS, f'{model.STOPPED_AFTER} {stop}' if (stop := self._block.cfg['stop']) else None
        try:
            yield
        except BaseException as error:
            status = status_after(error)
            by_a_signal = isinstance(error, (SystemExit, KeyboardInterrupt))
            reason = 'eb was stopped by a signal' if by_a_signal else str(getattr(error, 'msg', error))
            raise
        finally:
            if self._build_step:
                self._build_step.close()
            self._recorder.end(status, reason)
            with self._guard('sum up the run', "eb's test report lacks our section; see 'eb-pytorch failures'"):
                if self._recorder.path:
                    summing_up.tell(self._block, store.read(self._recorder.path), self._console)
        if not self._block.cfg['stop']:
            self._reuse.installed(self._store())
            self._recorder.copy_to(Path(self._block.installdir, log_path(ec=self._block.cfg)))

    @contextmanager
    def step(self, name: str) -> Iterator[None]:
        stop = None
        with self._recorder.step(name), as_easybuild_errors():
            try:
                with self._requeue.watching(name) if name in ('build', 'install') else nullcontext(), \
                        self._accompanying() if name == 'install' else nullcontext():
                    yield
            except StopException as requested:  # --stop: the step went well
                stop = requested
        if stop:
            raise stop

    @contextmanager
    def configuring(self) -> Iterator[None]:
        block = self._block
        test_step.check_excluded_tests(block)
        if not self._is_configured:  # eb repeats the step for each value of an option that is a list
            self._is_configured = True
            self._settle_the_build()
        block.cfg['custom_opts'] = options.merge(block.cfg.get_ref('custom_opts'),
                                                 [f'MAX_JOBS={self._decisions.budget.max_jobs.amount}'])
        with self._acl.configuring(self._console):
            yield
        self._recorder.add(Facts(acl=self._acl.fact))
        if self._build_step:
            self._build_step.join_the_commands()

    @contextmanager
    def building(self) -> Iterator[None]:
        accompanied = self._build_step.building() if self._build_step else nullcontext()
        with accompanied, self._reuse.building(self._decisions.settings):
            yield

    @contextmanager
    def testing(self) -> Iterator[None]:
        if self._block.dry_run:
            yield
            return
        self._reuse.before_the_tests()
        with self._guard('describe the build'):
            self._recorder.add(describe.terms_of_the_verdict(self._block))
        self._environment_of_the_tests = dict(os.environ)
        context = Context(self._decisions, self._deadline, self._estimates, recorder=self._recorder,
                          open_kept_results=lambda: self._reuse.open(self._decisions.settings, self._recorder.id),
                          environment=self._environment_of_the_tests, say=self._console.say,
                          warn=self._console.warn, guard=self._guard)
        self._test_step = TestStep(self._block, context, self._acl, self._requeue, self._console)
        with self._test_step.verdict():
            yield

    def run_test_command(self, run: test_step.RunCommand) -> Any:
        def run_and_note() -> Any:
            with self._reuse.testing(), self._accompanying():
                return run()

        if self._test_step:  # what PyTorch's own loop would get; ours sets each job's own
            self._limit_compiles(self._decisions.budget.suite_max_jobs(False), self._environment_of_the_tests)
        return self._test_step.run_command(run_and_note) if self._test_step else run()

    def raise_what_cannot_be_ignored(self) -> None:
        """--ignore-test-failure swallows every error of the test step, also those that are no test failure."""
        if self._test_step and self._test_step.not_to_be_ignored:
            raise self._test_step.not_to_be_ignored

    @contextmanager
    def sanity_checking(self) -> Iterator[None]:
        self.limit_compiles()
        yield
        if self._acl.wanted and not self._block.dry_run:
            with ExitStack() as stack:
                if not build_option('sanity_check_only'):  # which leaves the real module loaded
                    stack.enter_context(self._block.fake_module_environment())
                output = run_shell_cmd(self._acl.proof_command(with_operation=True), fail_on_error=False).output
            self._recorder.add(Facts(acl_proof=acl_build.judge_proof(output, 'the installed torch', self._console)))

    def limit_compiles(self) -> None:
        """Set the variables for the sanity check and the test cases, which build extensions."""
        variables = self._limit_compiles(self._decisions.budget.bound.amount, self._environment_at_start)
        self._block.initial_environ.update(variables)  # loading a module starts again from this

    def before_the_devel_module(self) -> None:
        self._variables.hide_from_eb()

    def _limit_compiles(self, max_jobs: int, user_environment: dict[str, str]) -> dict[str, str]:
        variables = budget.compile_variables(max_jobs, user_environment)
        if self._decisions.settings.ccache != 'off':  # with --use-ccache, the tests' own compiles would be cached
            variables['CCACHE_DISABLE'] = '1'
        self._variables.set(variables)
        return variables

    def _accompanying(self) -> AbstractContextManager[None]:
        return self._build_step.accompanying() if self._build_step else nullcontext()

    def _decide(self, compiles_one_by_one: bool) -> tuple[decisions.Decisions, acl_build.AclBuild]:
        with as_easybuild_errors():
            decided = decisions.decide(describe.situation(self._block, self._environment_at_start, compiles_one_by_one))
            return decided, acl_build.AclBuild(self._block, decided.settings.acl)

    def _begin(self) -> None:
        block, settings = self._block, self._decisions.settings
        builds_nothing = (block.dry_run or block.cfg['stop'] == 'fetch' or block.cfg['module_only']
                          or build_option('module_only') or build_option('sanity_check_only'))
        if builds_nothing:
            return
        if settings.insists_on_ccache:
            with as_easybuild_errors():
                ccache.require(block)
        self._recorder.begin(settings.store, describe.name(block))
        if self._recorder.id:
            self._console.say(f'eb-pytorch records this run as {self._recorder.id} in {settings.store}')
        with self._guard('describe the build'):
            left = self._deadline.seconds_left()
            self._recorder.add(describe.facts(block, self._decisions.budget, self._acl.fact)._replace(
                deadline=None if math.isinf(left) else max(0.0, self._recorder.now() + left)))
        with self._guard('prepare to queue the job again', 'It may not be'):
            self._requeue.check()
            if slurm.restarts(os.environ) and (job := host.job_id(os.environ)):
                self._recorder.add(Facts(continues=chain.last_run_of_job(self._store(), describe.name(block), job,
                                                                         self._recorder.id)))
        with self._guard('estimate from the earlier runs', 'Rough estimates are used'):
            self._learn_from(self._earlier_runs(store.has_suites))

    def _store(self) -> store.Store:
        return store.Store(self._decisions.settings.store, self._block.log.warning)

    def _has_progressed(self) -> bool:
        """Whether another job would get further than this one began."""
        return bool((self._build_step and self._build_step.has_added_to_the_cache)
                    or (self._test_step and self._test_step.has_kept_results))

    def _earlier_runs(self, wanted: store.Filter) -> list[Run]:
        with self._guard('read the earlier runs', 'Rough estimates are used'):
            if self._recorder.id:
                return self._store().recent(describe.name(self._block), estimate.RUNS_TO_READ, wanted)
        return []

    def _learn_from(self, runs: list[Run]) -> None:
        site = estimate.load_site_estimator(self._decisions.settings.estimator)
        self._estimates = estimate.Estimator(estimate.from_runs(runs, host.cpu_model()), site, self._console.warn)
        name = describe.name(self._block)
        last = next((run for run in runs if run.header.name == name and run.end.status == model.SUCCESS
                     and not run.shortcuts()), None)
        took, left = (last and last.end.wall_seconds) or 0, self._deadline.seconds_left()
        if took and took > left and not self._decisions.settings.requeue:
            self._console.warn(f'The last install of this took {units.duration(took)}, and '
                               f'{units.duration(max(0, left))} is left of {self._deadline.origin}. '
                               "'eb-pytorch advise' tells what to ask for.")

    def _settle_the_build(self) -> None:
        """Decide again: the modules are loaded now, and a site's hooks may have changed the options."""
        block = self._block
        self._decisions, self._acl = self._decide(build_step.passes_the_launcher_in_full(block))
        if not block.dry_run:
            with self._guard('accompany the compile', 'It is not cached, and MAX_JOBS allows for the largest compiler'):
                self._build_step = BuildStep(block, self._decisions, self._earlier_runs(store.has_compiled),
                                             self._recorder, self._console, self._guard)
            if not self._build_step:
                self._decisions = self._decisions._replace(budget=self._decisions.budget._replace(one_by_one=False))
        self._announce()
        with self._guard('skip the tests that are known to fail under ACL', 'They may fail the install'):
            self._recorder.add(Facts(known_skips=self._acl.skip_known_failures(self._console) or None))
        with self._guard('describe the build'):
            self._recorder.add(describe.facts(block, self._decisions.budget, self._acl.fact))
        if gpus := self._decisions.budget.gpus:
            self._recorder.watch_gpus(gpus.uuids)
        if self._recorder.id and self._decisions.mode != model.STOCK:
            self._reuse.begin(self._acl.fact, self._build_step, self._environment_at_start)

    def _announce(self) -> None:
        settings, chosen, mode, why_this_mode = self._decisions
        for about in easyblocks.about_the_base():
            self._console.say(about)
        self._console.say(chosen.announcement(parallel_runner=mode == model.PARALLEL))
        for line in filter(None, (*chosen.about_the_gpus(mode == model.PARALLEL), why_this_mode)):
            self._console.say(line)
        for warning in self._decisions.warnings:
            self._console.warn(warning)
        self._acl.tell(self._console)
        merged = options.by_name(self._block.cfg.get_ref('custom_opts'))
        if any(option.partition('=')[0] not in merged for option in settings.custom_opts):
            self._console.warn('EB_PYTORCH_CUSTOM_OPTS has no effect without --hooks=$(eb-pytorch path hooks).')
