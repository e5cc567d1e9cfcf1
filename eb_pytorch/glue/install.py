"""All that the plugin adds to one install. The easyblock calls it once in each step."""
from __future__ import annotations

import math
import os
import shlex
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from easybuild.framework.easyblock import StopException
from easybuild.tools import environment, systemtools
from easybuild.tools.config import build_option, log_path
from easybuild.tools.run import run_shell_cmd

from eb_pytorch import units
from eb_pytorch.compiling import options
from eb_pytorch.errors import Guard
from eb_pytorch.glue import acl_build, describe, stock, test_command
from eb_pytorch.glue.console import Voice, as_easybuild_errors
from eb_pytorch.glue.test_step import TestStep
from eb_pytorch.machine import budget, host, limits
from eb_pytorch.machine.deadline import Deadline
from eb_pytorch.planning import estimate
from eb_pytorch.recording.recorder import Recorder
from eb_pytorch.records import model
from eb_pytorch.records.model import Facts
from eb_pytorch.records.store import Store
from eb_pytorch.runner.context import PARALLEL, STOCK, STOCK_ORDER, Context, compile_variables
from eb_pytorch.runner.kept import KeptPasses
from eb_pytorch.torchtests import exclusions


class Bystander:
    """Adds nothing."""

    def _nothing(self, *_: object) -> AbstractContextManager[None]:
        return nullcontext()

    whole_run = step = configuring = testing = test_command = sanity_checking = _nothing

    def raise_what_cannot_be_ignored(self) -> None:
        pass

    def limit_compiles(self) -> None:
        pass


class Install:
    def __init__(self, block: Any) -> None:
        self._block = block
        self._voice = Voice(block.log)
        self._guard = Guard(self._voice.warn)
        self._recorder = Recorder(self._guard)
        self._user_environment = dict(os.environ)
        self._begun = self._configured = False
        self._kept: KeptPasses | None = None
        self._test_step: TestStep | None = None
        self._estimates: estimate.Estimates = estimate.rough

    @contextmanager
    def whole_run(self) -> Iterator[None]:
        """No hook fires on SIGTERM, which arrives here as SystemExit."""
        status, reason = model.INTERRUPTED, 'eb was stopped by a signal'
        try:
            yield
            status, reason = model.SUCCESS, f'stopped after {stop}' if (stop := self._block.cfg['stop']) else ''
        except Exception as error:
            status, reason = getattr(error, 'run_status', model.FAILED), str(getattr(error, 'msg', error))
            raise
        finally:
            self._recorder.end(status, reason or None)
        with self._guard('remove the reports that it kept for resuming'):
            if self._kept and self._test_step:
                self._kept.clear()
        if not self._block.cfg['stop']:
            self._recorder.copy_to(Path(self._block.installdir, log_path(ec=self._block.cfg)))

    @contextmanager
    def step(self, name: str) -> Iterator[None]:
        # Not in __init__: with --job that also runs on the submit host, and cfg.parallel is not set yet.
        if not self._begun:
            self._begun = True
            self._begin()
        stop = None
        with self._recorder.step(name), as_easybuild_errors():
            try:
                yield
            except StopException as requested:  # --stop: the step went well
                stop = requested
        if stop:
            raise stop

    @contextmanager
    def configuring(self) -> Iterator[None]:
        block = self._block
        if not self._configured:
            self._configured = True
            self._decide()  # again: a site's hooks may have changed the options since the start
            self._announce()
            with self._guard('describe the build'):
                self._recorder.add(describe.facts(block, self._budget, self._acl.fact))
                if self._recorder.id:
                    self._kept = KeptPasses(self._settings.store, describe.name(block),
                                            describe.fingerprint(block, self._acl.fact))
        self._check_excluded_tests()
        block.cfg['custom_opts'] = options.merge(block.cfg.get_ref('custom_opts'),
                                                 [f'MAX_JOBS={self._budget.max_jobs.amount}'])
        with self._acl.configuring(self._voice):
            yield
        self._recorder.add(Facts(acl=self._acl.fact))

    @contextmanager
    def testing(self) -> Iterator[None]:
        if self._block.dry_run:
            yield
            return
        # The modules are loaded by now, and what they set counts as the user's.
        context = Context(self._runner_mode()[0], self._settings, self._budget, self._deadline, self._estimates,
                          self._kept, self._recorder, dict(os.environ), self._voice.say, self._voice.warn)
        self._test_step = TestStep(self._block, context, self._acl, self._voice)
        with self._test_step.verdict():
            yield

    @contextmanager
    def test_command(self) -> Iterator[None]:
        with self._test_step.command() if self._test_step else nullcontext():
            yield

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
            self._recorder.add(Facts(acl_proof=acl_build.judge_proof(output, 'the installed torch', self._voice)))

    def limit_compiles(self) -> None:
        for name, value in compile_variables(self._budget.max_jobs.amount, self._user_environment).items():
            environment.setvar(name, value)
            self._block.initial_environ[name] = value  # loading a module starts again from this

    def _begin(self) -> None:
        block = self._block
        with as_easybuild_errors():
            self._decide()
        self._deadline = Deadline(self._settings.time_limit, os.environ)
        builds_nothing = (block.dry_run or block.cfg['stop'] == 'fetch' or block.cfg['module_only']
                          or build_option('module_only') or build_option('sanity_check_only'))
        if builds_nothing:
            return
        self._recorder.begin(self._settings.store, describe.name(block))
        if self._recorder.id:
            self._voice.say(f'eb-pytorch records this run as {self._recorder.id} in {self._settings.store}')
        with self._guard('describe the build'):
            left = self._deadline.seconds_left()
            self._recorder.add(describe.facts(block, self._budget, self._acl.fact)._replace(
                deadline=None if math.isinf(left) else max(0.0, self._recorder.now() + left)))
        self._learn_from_earlier_runs()

    def _decide(self) -> None:
        block = self._block
        self._settings = stock.settings_for(block.cfg)
        given = (options.max_jobs_from({'MAX_JOBS': self._max_jobs_in_custom_opts()}, 'custom_opts')
                 or options.max_jobs_from(self._user_environment, 'the environment'))
        self._budget = budget.decide(limits.probe(os.environ), self._settings, block.cfg.parallel,
                                     describe.is_gpu_build(block), describe.build_filesystem(block) == 'tmpfs', given)
        self._acl = acl_build.AclBuild(block, self._settings.acl)

    def _max_jobs_in_custom_opts(self) -> str:
        """It is shell text, and may hold a template."""
        cfg = self._block.cfg
        text = options.by_name(cfg.get_ref('custom_opts')).get('MAX_JOBS', '')
        if '%' in text:
            cfg.generate_template_values()
            text = cfg.resolve_template(text)
        if text and shlex.quote(text) != text:
            text = run_shell_cmd(f'echo {text}', hidden=True, in_dry_run=True, fail_on_error=False).output
        return text

    def _announce(self) -> None:
        mode, reason = self._runner_mode()
        self._voice.say(self._budget.announcement(parallel_runner=mode == PARALLEL))
        if reason:
            self._voice.say(reason)
        for ignored in self._budget.ignored:
            self._voice.warn(ignored)
        self._acl.tell(self._voice)
        merged = options.by_name(self._block.cfg.get_ref('custom_opts'))
        if any(option.partition('=')[0] not in merged for option in self._settings.custom_opts):
            self._voice.warn('EB_PYTORCH_CUSTOM_OPTS has no effect without --hooks=$(eb-pytorch path hooks).')

    def _runner_mode(self) -> tuple[str, str | None]:
        if self._settings.runner == 'stock':
            return STOCK, 'the stock runner cannot resume, so every suite runs' if self._settings.resume else None
        if problem := test_command.why_no_shim(self._block):
            return STOCK, f'the tests run the stock way: {problem}'
        if self._settings.runner == 'auto' and describe.is_gpu_build(self._block):
            return STOCK_ORDER, "the suites keep stock's order and concurrency: this is a GPU build"
        return PARALLEL, None

    def _check_excluded_tests(self) -> None:
        block, cfg = self._block, self._block.cfg
        command = ' '.join(str(cfg.get_ref(name)) for name in ('runtest', 'testopts'))
        tests_run = not (block.dry_run or build_option('skip_test_step') or 'test' in cfg['skipsteps']
                         or cfg['stop'] in ('configure', 'build'))
        if tests_run and '%(excluded_tests)s' in command and not test_command.why_no_shim(block):
            architectures = ('', None, systemtools.get_cpu_architecture())
            names = [name for arch, listed in cfg['excluded_tests'].items() if arch in architectures for name in listed]
            commands = ' '.join(str(cfg.get_ref(name)) for name in ('prebuildopts', 'pretestopts', 'runtest'))
            exclusions.check(Path(block.start_dir), block.version, names, commands)

    def _learn_from_earlier_runs(self) -> None:
        name, runs = describe.name(self._block), []
        with self._guard('read the earlier runs'):
            store = Store(self._settings.store, self._block.log.warning)
            runs = store.recent(name, estimate.RUNS_TO_READ)
        with self._guard('estimate from the earlier runs'):
            site = estimate.load_site_estimator(self._settings.estimator)
            self._estimates = estimate.Estimator(runs, host.cpu_model(), site, self._voice.warn)
            last = next((run for run in runs if run.header.name == name and run.end.status == model.SUCCESS), None)
            if last and (took := last.end.wall_seconds or 0) > (left := self._deadline.seconds_left()):
                self._voice.warn(f'The last install of this took {units.duration(took)}, and '
                                 f'{units.duration(max(0, left))} is left of {self._deadline.origin}. '
                                 "'eb-pytorch advise' tells what to ask for.")
