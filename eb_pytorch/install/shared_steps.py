"""The steps of eb that an install and `eb-pytorch test` have in common, from the first to the test step."""
from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, Callable, NamedTuple

from easybuild.tools.build_log import EasyBuildError
from easybuild.tools.run import RunShellCmdError

from eb_pytorch.checks import space
from eb_pytorch.compiling.inputs import Inputs
from eb_pytorch.compiling.libraries import ACL
from eb_pytorch.compiling.session import Session
from eb_pytorch.install import (
    acl,
    build,
    checks,
    choice,
    compilation,
    configure,
    earlier,
    fast_library,
    record,
    test,
    test_command,
)
from eb_pytorch.install.configure import Node
from eb_pytorch.install.eb import (
    ccache,
    commands,
    console,
    dependencies,
    edit,
    loading,
    read,
    requirements,
    test_report,
)
from eb_pytorch.install.eb.variables import OwnVariables
from eb_pytorch.install.test import RunCommand
from eb_pytorch.install.time_limit import TimeLimit
from eb_pytorch.install.values import Built, Settled, Tested
from eb_pytorch.machine import disks
from eb_pytorch.records import model, store
from eb_pytorch.records.model import Check, Facts
from eb_pytorch.records.recorder import status_after
from eb_pytorch.resume.identity import Command
from eb_pytorch.resume.witness import Sighting, Witness
from eb_pytorch.runner.context import Context
from eb_pytorch.runner.events import Allowed
from eb_pytorch.torch_side.eb_pytorch_choice import Choice

Stock = Callable[[], Any]
"""A step of the easyblock that ours extends."""


class Plan(NamedTuple):
    """The decisions of a run and what follows from them. It is made once, and never changed."""
    settled: Settled
    earlier: earlier.Earlier
    limit: TimeLimit
    compile: Session | None


class SharedSteps:
    """Holds the values of one run as its steps return them. A step that eb skips leaves its value empty.

    The easyblock calls `whole_run`, and the methods that are named for eb's steps.
    """
    compiles = True

    def __init__(self, block: Any) -> None:
        requirements.check()
        self._block, self._out, self._variables = block, console.outputs(block.log), OwnVariables()
        self._user_environment = read.environment()
        self._environment_before_the_tests: Mapping[str, str] | None = None
        self._plan_if_made: Plan | None = None
        self._built, self._tested = Built(), Tested()

    @contextmanager
    def whole_run(self) -> Iterator[None]:
        """Open the record, and close it however the run ends. No hook of eb fires on SIGTERM."""
        out = self._out
        # This preview refuses bad input and serves the checks, before eb --rebuild has removed the old module.
        with console.as_easybuild_errors():
            preview, node = self._decide()
            if preview.request.builds:
                if preview.decisions.settings.insists_on_ccache:
                    ccache.require(self._block)
                self._begin_the_record(preview, node)
        status, reason = model.SUCCESS, self._reason_for_success(preview)
        try:
            with self._checking(preview):
                yield
        except BaseException as error:
            status, reason = status_after(error), record.reason_for(error)
            raise
        finally:
            if self._plan_if_made and self._plan_if_made.compile:
                self._plan_if_made.compile.close()
            out.recorder.end(status, reason)
            with out.guard('sum up the run', "eb's test report lacks our section; see 'eb-pytorch failures'"):
                if out.recorder.path:
                    test_report.add(self._block.full_mod_name, record.sum_up(store.read(out.recorder.path), out))

    def any_step(self, name: str, stock: Stock) -> None:
        """Record the step, with a site's hooks around it."""
        with commands.as_a_step(self._out.recorder.step(name)), console.as_easybuild_errors():
            stock()

    def configure(self, stock: Stock) -> None:
        block, request = self._block, read.request(self._block)
        configure.check_excluded_tests(request)
        if not self._plan_if_made:  # eb repeats the step for each value of an option that is a list
            self._plan_if_made = self._settle(is_configuring=not block.dry_run)
            self._announce(self._plan_if_made)
        settled = self._plan.settled
        block.cfg['custom_opts'] = configure.custom_opts(request, settled)
        with edit.acl_hidden_from_stock(settled.fast.library is ACL, acl.folder_for_the_build(settled)):
            stock()
        if self._plan.compile:
            self._variables.set({build.LAUNCHER_VARIABLE: str(self._plan.compile.launcher)})
            edit.set_parameters(block.cfg, build.with_the_launcher(read.commands(block.cfg)))

    def build(self, stock: Stock) -> None:
        sighting = self._look() if self._plan.compile else None
        ran = list[Command]()
        try:
            with self._plan.limit.watching('build'), self._accompanying(is_the_build=True), commands.noted_in(ran):
                stock()
        finally:
            if self._plan.compile:
                self._plan.compile.sum_up()
        self._built = Built(sighting, [*self._built.commands, *ran])

    def test(self, stock: Stock) -> None:
        """Run the stock test step, which calls `test_command` for the output that it judges."""
        if self._block.dry_run:
            stock()
            return
        with self._out.guard('describe the build'):
            self._out.recorder.add(self._terms_of_the_verdict())
        self._environment_before_the_tests, self._tested = read.environment(), Tested()
        try:
            self._judge(stock)
        except (EasyBuildError, RunShellCmdError):
            self._out.recorder.add(Facts(failures_ignored=self._plan.settled.request.ignores_failures or None))
            raise

    def test_command(self, stock: Stock) -> Any:
        if (environment := self._environment_before_the_tests) is None:
            return stock()
        plan, request, ran = self._plan, read.request(self._block), list[Command]()
        inputs = plan.compile.inputs if plan.compile else Inputs()
        witness = self._built.sighting and Witness(self._built.sighting, self._built.commands, ran, inputs, environment)
        context = Context(plan.settled.decisions, plan.limit.deadline, plan.earlier.estimates, witness,
                          self._out.recorder, environment, self._out.say, self._out.warn, self._out.guard,
                          loading.count_failures, Allowed(request.allowed_failures, request.allows_missing_suites))

        def run_command(changes: test_command.Changes) -> Any:
            self._variables.set(changes.variables)
            with edit.parameters_set(self._block.cfg, changes.parameters), self._accompanying(), commands.noted_in(ran):
                return stock()

        # This is what PyTorch's own loop gets. Ours sets each job's own.
        self._limit_compiles(plan.settled.decisions.budget.suite_max_jobs(parallel_runner=False), environment)
        self._tested = self._run_tests(context, run_command)
        return self._tested.returned

    @property
    def _plan(self) -> Plan:
        """The configure step makes the plan. Where eb skips that step, the first step that needs one does."""
        if not self._plan_if_made:
            self._plan_if_made = self._settle(is_configuring=False)
        return self._plan_if_made

    def _decide(self) -> tuple[Settled, Node]:
        request = read.request(self._block)
        settings = read.settings(self._block.cfg, request.working_folder)
        node = configure.probe(request, settings, read.environment())
        return configure.settle(request, settings, node, self._user_environment), node

    def _settle(self, is_configuring: bool) -> Plan:
        """Decide how the run will go, now that the modules are loaded and a site's hooks have had their say."""
        out, environment, session = self._out, read.environment(), None
        settled, node = self._decide()
        before = earlier.read(settled, record.machine_facts(settled), environment, out)
        if is_configuring:
            settled = fast_library.locate(settled, partial(read.custom_option, self._block.cfg), environment, out)
        facts = record.describe(settled, node, environment, out)
        if is_configuring and self.compiles:
            session = compilation.start(settled.compilation, partial(ccache.find, self._block), before.compiled, facts,
                                        out)
            if not session:
                settled = configure.without_the_launcher(settled)
                record.describe(settled, node, environment, out)
        limit = TimeLimit(settled.decisions.settings, environment, before.job_before,
                          session.files_in_the_cache if session else int, out)
        return Plan(settled, before, limit, session)

    def _announce(self, plan: Plan) -> None:
        for line in loading.about_the_base():
            self._out.say(line)
        configure.announce(plan.settled, self._out)
        if not self._block.dry_run:
            plan.limit.announce(plan.earlier.install_seconds)
            acl.tell_of_known_failures(plan.settled, self._out)
            if gpus := plan.settled.decisions.budget.gpus:
                self._out.recorder.watch_gpus(gpus.uuids)

    def _begin_the_record(self, preview: Settled, node: Node, **header: Any) -> None:
        record.begin(preview.decisions.settings.store, preview.request.name, self._out, **header)
        record.describe(preview, node, read.environment(), self._out)

    def _reason_for_success(self, preview: Settled) -> str | None:
        return None

    def _terms_of_the_verdict(self) -> Facts:
        return record.terms_of_the_verdict(read.request(self._block))

    @contextmanager
    def _checking(self, preview: Settled) -> Iterator[None]:
        """Check the node before eb touches anything, and watch its disks from then on."""
        if not preview.is_checked:
            yield
            return
        found = []
        with self._out.guard('check the node', 'Problems with it may go unnoticed'):
            found = self._check_the_node(preview)
            checks.tell(found, self._out)
        with console.as_easybuild_errors():
            checks.stop_if_asked(found, preview)
        with checks.repeating(checks.DiskWatch(self._folders(preview), self._out).look, 'watch the disks', self._out):
            yield

    def _folders(self, settled: Settled) -> dict[str, Path]:
        return checks.folders_of(settled)

    def _check_the_node(self, preview: Settled) -> list[Check]:
        folders, taken = self._folders(preview), earlier.space_taken(preview, self._out)
        needs = {name: space.need_of(name, preview.decisions.budget.is_gpu_build, taken) for name in folders}
        if not self.compiles:
            needs[disks.BUILD] = space.FOR_THE_SOURCE
        return checks.before_the_compile(preview, folders, needs, dependencies.nvcc_of(self._block), read.environment())

    def _look(self) -> Sighting | None:
        """Look at the source and the modules, so that the results of the tests can be kept."""
        with self._out.guard('identify this build', 'Its test results are neither saved nor reused'):
            if self._out.recorder.id and self._plan.settled.decisions.mode != model.STOCK:
                return build.look(read.request(self._block), self._plan.settled, read.environment(),
                                  self._user_environment, *self._purpose_and_private_folders(), self._out)
        return None

    def _purpose_and_private_folders(self) -> tuple[str, Sequence[str]]:
        """Return what the results are kept for, and the folders besides the build folder that differ in each run."""
        return self._block.installdir, ()

    def _run_tests(self, context: Context, run_command: RunCommand) -> Tested:
        raise NotImplementedError

    def _run_chosen(self, context: Context, chosen: Choice, run_command: RunCommand) -> Tested:
        return test.run(read.request(self._block), self._plan.settled, self._plan.limit, context, chosen, run_command,
                        self._out)

    def _judge(self, stock: Stock) -> None:
        stock_error = None
        try:
            stock()
        except EasyBuildError as error:
            stock_error = error
        if failure := self._give_verdict(stock_error and stock_error.msg):
            raise stock_error if stock_error and failure == stock_error.msg else EasyBuildError('%s', failure)

    def _give_verdict(self, stock_failure: str | None) -> str | None:
        """Record the verdict. Return why the test step fails, or None if it passes."""
        failure = test.verdict(self._plan.settled, self._tested, stock_failure)
        self._out.recorder.add(Facts(verdict=model.FAILED if failure else model.PASSED))
        return failure

    def _read_skip_list(self) -> dict[str, str]:
        with self._out.guard('read EB_PYTORCH_SKIP', 'Its cases are not skipped'):
            return choice.read_skip_list(self._plan.settled)
        return {}

    def _forget_kept_results(self) -> None:
        with self._out.guard('remove the test results that it saved for resuming', 'They stay in the store'):
            if self._tested.kept:
                folder = self._plan.settled.decisions.settings.store
                self._tested.kept.clear(store.Store(folder, self._out.log).running())

    def _accompanying(self, is_the_build: bool = False) -> AbstractContextManager[None]:
        """Return the context for a command that may compile. Some easyconfigs compile only in a `pip install`."""
        session = self._plan.compile
        return session.accompanying(is_the_build or not session.has_compiled) if session else nullcontext()

    def _limit_compiles(self, max_jobs: int, user_environment: Mapping[str, str]) -> dict[str, str]:
        variables = test.compile_variables(self._plan.settled, max_jobs, user_environment)
        self._variables.set(variables)
        return variables
