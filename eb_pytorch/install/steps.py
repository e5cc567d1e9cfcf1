"""The table of contents of an install: one method for each step of eb to which the plugin adds something."""
from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any, Callable

from easybuild.framework.easyblock import StopException
from easybuild.tools.build_log import EasyBuildError
from easybuild.tools.run import RunShellCmdError

from eb_pytorch import exchange
from eb_pytorch.compiling.inputs import Inputs
from eb_pytorch.compiling.session import Session
from eb_pytorch.install import acl, acl_proof, answer, build, checks, configure, earlier, record, test, test_command
from eb_pytorch.install.configure import Node
from eb_pytorch.install.eb import ccache, commands, console, dependencies, edit, installed, loading, read, test_report
from eb_pytorch.install.eb.variables import OwnVariables
from eb_pytorch.install.time_limit import TimeLimit
from eb_pytorch.install.values import Built, Settled, Tested
from eb_pytorch.records import model, store
from eb_pytorch.records.model import Check, Facts
from eb_pytorch.records.recorder import status_after
from eb_pytorch.resume.identity import Command
from eb_pytorch.resume.witness import Sighting, Witness

Stock = Callable[[], Any]
"""A step of the easyblock that ours extends."""


class Install:
    """Holds the values of one install as its steps return them. A step that eb skips leaves its value empty."""

    def __init__(self, block: Any) -> None:
        self._block, self._out, self._variables = block, console.outputs(block.log), OwnVariables()
        self._user_environment = dict(os.environ)
        self._environment_before_the_tests: Mapping[str, str] | None = None
        order = exchange.read_order(os.environ)
        self._not_run = installed.prepare(block, order) if order else []
        # A first look refuses bad input at once. The configure step settles for good, with the modules loaded.
        with console.as_easybuild_errors():
            self._settled, self._node = self._settle()
        self._is_configured = False
        self._compile: Session | None = None
        self._built, self._tested = Built(), Tested()

    @contextmanager
    def whole_run(self) -> Iterator[None]:
        """Open the record, and close it however the run ends. No hook of eb fires on SIGTERM."""
        out, request = self._out, self._settled.request
        if exchange.ANSWER_VARIABLE in os.environ:
            self._answer_the_command()
        if request.builds:
            if self._settled.decisions.settings.insists_on_ccache:
                ccache.require(self._block)
            record.begin(self._settled, out)
            record.describe(self._settled, self._node, os.environ, out)
            if request.order:
                record.describe_the_order(request.order, self._not_run, out)
        is_stopped = bool(request.stop) and not request.order
        status, reason = model.SUCCESS, f'{model.STOPPED_AFTER} {request.stop}' if is_stopped else None
        try:
            with self._checking():
                yield
        except BaseException as error:
            status, reason = status_after(error), record.reason_for(error)
            raise
        finally:
            if self._compile:
                self._compile.close()
            out.recorder.end(status, reason)
            with out.guard('sum up the run', "eb's test report lacks our section; see 'eb-pytorch failures'"):
                if out.recorder.path:
                    test_report.add(self._block.full_mod_name, record.sum_up(store.read(out.recorder.path), out))
        if not self._block.cfg['stop'] or (request.order and request.order.gives_verdict):
            with out.guard('remove the test results that it kept for resuming', 'They stay in the store'):
                if self._tested.kept:
                    self._tested.kept.clear(store.Store(self._settled.decisions.settings.store, out.log).is_running)
        if not self._block.cfg['stop']:
            out.recorder.copy_to(read.log_folder(self._block))

    def any_step(self, name: str, stock: Stock) -> None:
        """Record the step, with a site's hooks around it."""
        stop = None
        with self._out.recorder.step(name), console.as_easybuild_errors():
            try:
                stock()
            except StopException as requested:  # --stop: the step went well
                stop = requested
        if stop:
            raise stop

    def configure(self, stock: Stock) -> None:
        if not self._is_configured:  # eb repeats the step for each value of an option that is a list
            self._is_configured = True
            self._prepare()
        block, settled, acl_root = self._block, self._settled, None
        request = read.request(block)
        configure.check_excluded_tests(request)
        if settled.acl.wanted and not request.is_dry_run:
            located, acl_root = acl.locate(settled, read.custom_option(block.cfg, acl.ROOT_VARIABLE), os.environ,
                                           self._out)
            self._settled = settled._replace(acl=located)
            self._out.recorder.add(Facts(acl=located.fact))
        block.cfg['custom_opts'] = configure.custom_opts(request, settled)
        with edit.acl_hidden_from_stock(settled.acl.wanted, acl_root):
            stock()
        if self._compile:
            self._variables.set({build.LAUNCHER_VARIABLE: str(self._compile.launcher)})
            edit.set_parameters(block.cfg, build.with_the_launcher(read.commands(block.cfg)))

    def build(self, stock: Stock) -> None:
        sighting, ran = self._look() if self._compile else None, list[Command]()
        with self._limit.watching('build'), self._accompanying(sums_up=True), commands.noted_in(ran):
            stock()
        self._built = Built(sighting, [*self._built.commands, *ran])

    def test(self, stock: Stock) -> None:
        """Run the stock test step, which calls `test_command` for the output that it judges."""
        if self._block.dry_run:
            stock()
            return
        with self._out.guard('describe the build'):
            self._out.recorder.add(record.terms_of_the_verdict(read.request(self._block)))
        if self._settled.request.tests_a_module:
            installed.load(self._block)
            self._built = Built(self._look())
        try:
            self._judge(stock)
        except (EasyBuildError, RunShellCmdError):
            self._out.recorder.add(Facts(failures_ignored=self._settled.request.ignores_failures or None))
            raise

    def _judge(self, stock: Stock) -> None:
        self._environment_before_the_tests, self._tested, stock_error = dict(os.environ), Tested(), None
        try:
            stock()
        except EasyBuildError as error:
            stock_error = error
        if order := self._settled.request.order:
            order.verdict_mark.touch()
        if failure := test.verdict(self._settled, self._tested, stock_error and stock_error.msg):
            raise stock_error if stock_error and failure == stock_error.msg else EasyBuildError('%s', failure)

    def test_command(self, stock: Stock) -> Any:
        if (environment := self._environment_before_the_tests) is None:
            return stock()
        ran = list[Command]()
        inputs = self._compile.inputs if self._compile else Inputs()
        witness = self._built.sighting and Witness(self._built.sighting, self._built.commands, ran, inputs, environment)

        def run_command(changes: test_command.Changes) -> Any:
            self._variables.set(changes.variables)
            with edit.parameters_set(self._block.cfg, changes.parameters), self._accompanying(), commands.noted_in(ran):
                return stock()

        # This is what PyTorch's own loop gets. Ours sets each job's own.
        self._limit_compiles(self._settled.decisions.budget.suite_max_jobs(parallel_runner=False), environment)
        self._tested = test.run(read.request(self._block), self._settled, self._limit, self._earlier.estimates,
                                witness, environment, run_command, loading.count_failures, self._out)
        return self._tested.returned

    def install(self, stock: Stock) -> None:
        with self._limit.watching('install', self._tested.kept), self._accompanying():
            stock()
        with self._out.guard('measure its folders', 'The checks of the next install go by rough figures'):
            if self._is_checked:
                of_the_cache = self._compile.growth_of_the_cache() if self._compile else None
                checks.measure(checks.folders_of(self._settled), of_the_cache, self._out)

    def sanity_check(self, stock: Stock) -> Any:
        returned = self.test_cases(stock)
        if self._settled.acl.wanted and not self._block.dry_run:
            proof = acl_proof.command(self._block.python_cmd or 'python', with_operation=True)
            acl_proof.judge(commands.output_with_the_module(self._block, proof), 'the installed torch', self._out)
        return returned

    def test_cases(self, stock: Stock) -> Any:
        """Run a step that may build extensions with the installed torch, as the sanity check may too."""
        variables = self._limit_compiles(self._settled.decisions.budget.bound.amount, self._user_environment)
        self._block.initial_environ.update(variables)  # loading a module starts again from this
        return stock()

    def devel_module(self, stock: Stock) -> Any:
        self._variables.hide_from_eb()
        return stock()

    @property
    def _is_checked(self) -> bool:
        return self._settled.request.builds and self._settled.decisions.settings.check != 'off'

    @contextmanager
    def _checking(self) -> Iterator[None]:
        """Check the node before eb touches anything, and watch its disks from then on."""
        if not self._is_checked:
            yield
            return
        found, folders = [], checks.folders_of(self._settled)
        with self._out.guard('check the node', 'What may be wrong with it is not known'):
            checks.tell(found := self._checks(folders), self._out)
        with console.as_easybuild_errors():
            checks.stop_if_asked(found, self._settled)
        with checks.repeating(checks.DiskWatch(folders, self._out).look, 'watch the disks', self._out):
            yield

    def _checks(self, folders: Mapping[str, Path]) -> list[Check]:
        return checks.before_the_compile(self._settled, folders, earlier.space_taken(self._settled, self._out),
                                         dependencies.nvcc_of(self._block), os.environ)

    def _answer_the_command(self) -> None:
        """Tell eb-pytorch what it has started eb for, and end eb."""
        found = installed.described(self._block, answer.about(self._settled))
        if os.environ.get(exchange.CHECKS_VARIABLE):
            folders = checks.folders_of(self._settled)
            found = found._replace(checks=answer.checks_from_afar(
                self._settled, self._checks(folders), ccache.find(self._block), *read.downloaded_source(self._block),
                os.environ))
        exchange.write(found, Path(os.environ[exchange.ANSWER_VARIABLE]))
        console.leave_no_trace()

    def _look(self) -> Sighting | None:
        """Look at the source and the modules, so that the results of the tests can be kept."""
        with self._out.guard('keep the test results of this build', 'They are neither kept nor reused'):
            if self._out.recorder.id and self._settled.decisions.mode != model.STOCK:
                return build.look(read.request(self._block), self._settled, dict(os.environ), self._user_environment,
                                  self._out)
        return None

    def _settle(self) -> tuple[Settled, Node]:
        request = read.request(self._block)
        settings = read.settings(self._block.cfg, request.working_folder)
        node = configure.probe(request, settings, os.environ)
        return configure.settle(request, settings, node, self._user_environment), node

    def _prepare(self) -> None:
        """Settle the install, start what accompanies its compile, and tell the user."""
        out, (self._settled, self._node) = self._out, self._settle()
        if not (self._block.dry_run or self._settled.request.tests_a_module):
            program = None
            with out.guard('find ccache', 'Every file is compiled'):
                program = ccache.find(self._block) if self._settled.wants_a_cache else None
            with out.guard('accompany the compile', 'It is not cached, and MAX_JOBS allows for the largest compiler'):
                self._compile = build.start(self._settled, program, self._earlier.compiled, out)
            if not self._compile:
                self._settled = configure.without_the_launcher(self._settled)
        for line in loading.about_the_base():
            out.say(line)
        configure.announce(self._settled, out)
        record.describe(self._settled, self._node, os.environ, out)
        if self._block.dry_run:
            return
        self._limit.announce(self._earlier.install_seconds)
        acl.tell_of_known_failures(self._settled, out)
        if gpus := self._settled.decisions.budget.gpus:
            out.recorder.watch_gpus(gpus.uuids)

    @cached_property
    def _earlier(self) -> earlier.Earlier:
        return earlier.read(self._settled, record.machine_facts(self._settled), os.environ, self._out)

    @cached_property
    def _limit(self) -> TimeLimit:
        return TimeLimit(self._settled.decisions.settings, os.environ, self._earlier.job_before,
                         lambda: self._compile.files_in_the_cache() if self._compile else 0, self._out)

    def _accompanying(self, sums_up: bool = False) -> AbstractContextManager[None]:
        return self._compile.accompanying(sums_up) if self._compile else nullcontext()

    def _limit_compiles(self, max_jobs: int, user_environment: Mapping[str, str]) -> dict[str, str]:
        self._variables.set(variables := test.compile_variables(self._settled, max_jobs, user_environment))
        return variables
