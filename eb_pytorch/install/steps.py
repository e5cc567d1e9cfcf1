"""An install: one method for each step of eb to which the plugin adds something. `shared_steps` has the first ones."""
from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from eb_pytorch import exchange
from eb_pytorch.bench.results import INSTALLED
from eb_pytorch.bench.torches import Torch
from eb_pytorch.checks import features, first_use
from eb_pytorch.install import answer, checks, choice, fast_library, speed
from eb_pytorch.install.eb import ccache, commands, console, installed, obstacles, parse_hook, read
from eb_pytorch.install.shared_steps import SharedSteps, Stock
from eb_pytorch.install.test import RunCommand
from eb_pytorch.install.values import Settled, Tested
from eb_pytorch.records import model
from eb_pytorch.records.model import Check
from eb_pytorch.runner.context import Context
from eb_pytorch.torch_side.eb_pytorch_choice import Choice


class Install(SharedSteps):
    """One run of eb that is to install PyTorch."""
    _skips: dict[str, str] | None = None
    """The skip list as the test step has read it."""

    @contextmanager
    def whole_run(self) -> Iterator[None]:
        if exchange.ANSWER_VARIABLE in os.environ:
            self._answer_the_command()
        with super().whole_run():
            yield
        if not self._block.cfg['stop'] and self._out.recorder.id:
            self._forget_kept_results()
            self._out.recorder.copy_to(read.log_folder(self._block))

    def install(self, stock: Stock) -> None:
        plan = self._plan
        with plan.limit.watching('install', self._tested.kept), self._accompanying():
            stock()
        with self._out.guard('save the skip list with the installation', "Give it to 'eb-pytorch test' yourself"):
            if not self._block.dry_run:
                skips = self._skips if self._skips is not None else self._all_skips(self._read_skip_list())
                choice.save_with_the_installation(skips, read.log_folder(self._block))
        with self._out.guard('measure its folders', 'The checks of the next install use rough figures'):
            if plan.settled.is_checked:
                of_the_cache = plan.compile.growth_of_the_cache() if plan.compile else None
                checks.measure(self._folders(plan.settled), of_the_cache, self._out)

    def sanity_check(self, stock: Stock) -> Any:
        returned = self.test_cases(stock)
        settled, out = self._plan.settled, self._out
        library, lacks_features = settled.fast.library, settled.is_checked and not self._tested.has_tried_torch
        if self._block.dry_run:
            return returned
        if library:
            with commands.with_the_module(self._block):
                output = self._try_the_installed_torch(lacks_features)
            is_new = settled.request.builds and not self._block.skip
            fast_library.judge_the_installed_torch(library, output, is_new, out)
        if speed.is_wanted(settled):
            with out.guard('try and time the installed torch'), commands.with_the_module(self._block):
                if lacks_features and not library:
                    self._try_the_installed_torch(lacks_features)
                torch = Torch(INSTALLED, [self._block.python_cmd or 'python', '-s'], read.environment())
                checks.tell(speed.measure(settled, torch, self._user_environment,
                                          self._plan.limit.deadline.seconds_left(), out), out)
        return returned

    def test_cases(self, stock: Stock) -> Any:
        """Run a step that may build extensions with the installed torch, as the sanity check may too."""
        variables = self._limit_compiles(self._plan.settled.decisions.budget.bound.amount, self._user_environment)
        self._block.initial_environ.update(variables)  # loading a module starts again from this
        return stock()

    def devel_module(self, stock: Stock) -> Any:
        self._variables.hide_from_eb()
        return stock()

    def _try_the_installed_torch(self, is_its_first_check: bool) -> str:
        """Return what the first use of torch prints. Where no test step has checked torch, this does."""
        settled = self._plan.settled
        gpus = checks.gpus_to_try(settled) if is_its_first_check else 0
        command = first_use.command(self._block.python_cmd or 'python', gpus, settled.fast.short)
        output = commands.output_of(f'{command}; echo "{first_use.STATUS}$?"')
        with self._out.guard('check the installed torch'):
            if is_its_first_check and (use := first_use.judge(first_use.BEFORE, output, gpus)):
                checks.tell([use.check], self._out)
                checks.tell_of_features(use, checks.asked_of(settled, read.environment()), self._out)
        return output

    def _check_the_node(self, preview: Settled) -> list[Check]:
        found = super()._check_the_node(preview)
        if preview.request.is_debug_unasked:
            found.append(features.DEBUG_UNASKED)
        if lacking := parse_hook.lacking_licences.get(preview.request.easyconfig_text):
            found.append(Check('licence', model.WARNING, lacking))
        if preview.decisions.settings.reference:
            found.append(speed.check_the_reference(preview, self._user_environment))
        return found

    def _reason_for_success(self, preview: Settled) -> str | None:
        return preview.request.stop and f'{model.STOPPED_AFTER} {preview.request.stop}'

    def _run_tests(self, context: Context, run_command: RunCommand) -> Tested:
        listed = self._read_skip_list()
        self._skips = self._all_skips(listed)
        tested = self._run_chosen(context, Choice(self._skips, []), run_command)
        choice.tell_the_effect(listed, listed, read.request(self._block).reports_folder, self._out)
        return tested

    def _all_skips(self, listed: dict[str, str]) -> dict[str, str]:
        return {**choice.known_failures(self._plan.settled), **listed}

    def _answer_the_command(self) -> None:
        """Tell eb-pytorch what it has started eb for, and end eb."""
        with console.as_easybuild_errors():
            preview, _ = self._decide()
        found = installed.described(self._block, answer.about(preview))
        if os.environ.get(exchange.CHECKS_VARIABLE):
            found = found._replace(checks=answer.checks_from_afar(
                preview, self._check_the_node(preview), ccache.find(self._block), *read.downloaded_source(self._block),
                read.environment()))
            found = found._replace(checks=[*obstacles.find(self._block), *found.checks])
        exchange.write(found, Path(os.environ[exchange.ANSWER_VARIABLE]))
        console.leave_no_trace()
