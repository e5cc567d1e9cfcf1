"""The run of eb that `eb-pytorch test` orders: it ends after the test step, and installs nothing."""
from __future__ import annotations

import math
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

from eb_pytorch import exchange, units
from eb_pytorch.analysis import repeat
from eb_pytorch.errors import UserError
from eb_pytorch.exchange import Order, TestTree
from eb_pytorch.install import choice, configure, module_under_test
from eb_pytorch.install.configure import Node
from eb_pytorch.install.eb import console, installed, read
from eb_pytorch.install.shared_steps import SharedSteps, Stock
from eb_pytorch.install.test import RunCommand
from eb_pytorch.install.values import Built, Settled, Tested
from eb_pytorch.machine import disks, host
from eb_pytorch.records import model, store
from eb_pytorch.records.model import Facts
from eb_pytorch.runner.context import Context
from eb_pytorch.runner.events import Allowed
from eb_pytorch.torch_side.eb_pytorch_choice import Choice


class OrderedTest(SharedSteps):
    """Tests the installed module, or a torch that is built for the test alone. Its record has the verdict, if any."""

    def __init__(self, block: Any, order: Order) -> None:
        super().__init__(block)
        self._order, self.compiles = order, order.compiles
        self._installed_skips: dict[str, str] = {}
        self._has_passed = False
        with console.as_easybuild_errors():
            installed.require_private_folders(block, order)
        installed.follow(block, order)

    @contextmanager
    def whole_run(self) -> Iterator[None]:
        with super().whole_run():
            yield
        if self._has_passed:
            self._forget_kept_results()

    def any_step(self, name: str, stock: Stock) -> None:
        def only_up_to_the_tests() -> None:
            if name not in (*read.BEFORE_THE_TESTS, 'test'):
                raise UserError('eb has skipped the test step, so nothing was tested. Look for an option such as '
                                "--skip or --module-only in the output of 'eb --show-config', and switch it off.")
            stock()

        super().any_step(name, only_up_to_the_tests)
        installed.follow(self._block, self._order)  # again, as a site's hooks may have changed the easyconfig

    def configure(self, stock: Stock) -> None:
        configure.check_names(read.request(self._block), self._order.suites, 'eb-pytorch test')
        super().configure(stock)

    def test(self, stock: Stock) -> None:
        installed.follow(self._block, self._order)
        if not_run := installed.choose_the_suites(self._block, self._order):
            self._out.recorder.add(Facts(not_run=not_run))
            self._out.warn(f'These tests need the build folder, so they are not run: {", ".join(not_run)}')
        if not (self.compiles or self._order.only_prepares):
            self._load_the_module()
        super().test(stock)

    def _load_the_module(self) -> None:
        module, request = installed.load(self._block), read.request(self._block)
        module_under_test.require_its_torch(module, request.python, request.source_folder / 'test')
        with self._out.guard("compare the module's patches with the easyconfig's", 'They may differ'):
            module_under_test.tell_of_missing_patches(module, installed.patches(self._block), self._out)
        if self._order.uses_installed_skips and not self._order.cases:
            self._installed_skips = choice.read_from_the_installation(module.log_folder, self._out)
        self._built = Built(self._look())

    def _begin_the_record(self, preview: Settled, node: Node, **header: Any) -> None:
        order = self._order
        super()._begin_the_record(preview, node, kind=model.TEST, group=order.group,
                                  is_a_helper=not order.gives_verdict)
        if not self._out.recorder.path:
            raise UserError(f'The verdict of a test is read from its record, and {preview.decisions.settings.store} '
                            'cannot be written. Set EB_PYTORCH_STORE to a folder that you can write to.')
        with order.list_of_records.open('ab') as file:
            file.write(os.fsencode(f'{self._out.recorder.path}\0'))
        self._out.recorder.add(Facts(tests_a_module=not order.compiles, chosen_cases=list(order.cases) or None,
                                     is_one_look=order.shows_output or None))

    def _terms_of_the_verdict(self) -> Facts:
        return super()._terms_of_the_verdict()._replace(command=self._order.command,
                                                        eb_arguments=repeat.without_secrets(self._order.eb_arguments))

    def _folders(self, settled: Settled) -> dict[str, Path]:
        return {name: path for name, path in super()._folders(settled).items() if name != disks.INSTALL}

    def _purpose_and_private_folders(self) -> tuple[str, Sequence[str]]:
        return model.TEST, [self._order.folder]

    def _run_tests(self, context: Context, run_command: RunCommand) -> Tested:
        order, reports = self._order, read.request(self._block).reports_folder
        context = context._replace(group=order.group, gives_verdict=order.gives_verdict,
                                   allowed=context.allowed if order.gives_verdict else Allowed(math.inf))
        if order.only_prepares:
            self._describe_the_test_tree(context.environment)
        if order.cases:  # whoever asks for a case wants it to run, and the rest of its suite has no result to keep
            tested = self._run_chosen(context._replace(witness=None, has_every_case=False),
                                      Choice({}, list(order.cases), order.shows_output and not order.in_order,
                                             order.in_order), run_command)
            if order.shows_output:
                self._show_the_output(tested, reports)
            return tested
        listed = self._read_skip_list()
        every_line = {**self._installed_skips, **listed}
        tested = self._run_chosen(context, Choice({**choice.known_failures(self._plan.settled), **every_line}, []),
                                  run_command)
        if order.gives_verdict:
            choice.tell_the_effect(every_line, listed, reports, self._out)
        return tested

    def _describe_the_test_tree(self, before_the_step: Mapping[str, str]) -> NoReturn:
        request, leaving = read.request(self._block), tempfile.gettempdir()
        search_path = host.output_of(request.python, '-c', 'import sys; print(*sys.path, sep="\\n")', timeout=300)
        variables = {name: value.replace(leaving, self._order.folder) for name, value in read.environment().items()
                     if before_the_step.get(name) != value and not name.startswith('EASYBUILD_')}
        exchange.write(TestTree(str(request.source_folder / 'test'), (search_path or '').split('\n'), variables,
                                os.environ.get('PATH', '')), self._order.test_tree)
        console.leave_no_trace()

    def _show_the_output(self, tested: Tested, reports: Path) -> None:
        # With --pipe-logs, what a suite has printed is only in these files.
        logs = [file.read_text(errors='replace') for file in sorted(reports.glob('*.log'), key=os.path.getmtime)]
        for text in logs or [tested.returned[0] if tested.returned else '']:
            self._out.show('\n'.join(map(units.printable, text.expandtabs().splitlines())))

    def _judge(self, stock: Stock) -> None:
        super()._judge(lambda: installed.judge_even_without_reports(stock, read.request(self._block).reports_folder))

    def _give_verdict(self, stock_failure: str | None) -> str | None:
        if not self._order.gives_verdict:
            return None  # the last job of its group does
        if not self._tested.returned:
            raise UserError(f'No test was run. {stock_failure or ""}')
        run = store.read(self._out.recorder.path or Path())
        exit_status = self._tested.returned[1]
        if not run.suites and (exit_status or not self._order.suites):
            raise UserError(f"PyTorch's test runner ended before it had started a suite. {stock_failure or ''}")
        # With no report at all, stock fails too, but no test has.
        has_failed = exit_status and (stock_failure or self._tested.shortfall)
        untested = choice.without_a_result(self._order.suites, self._order.cases, run,
                                           read.request(self._block).reports_folder)
        if untested and not has_failed:
            raise UserError(untested)
        if untested:
            self._out.warn(untested)
        if self._order.in_order and (spoilt := choice.failed_in_order(self._order.cases, run)):
            stock_failure = stock_failure or f'{units.some_of(spoilt)}: failed after the cases before it in its file.'
        failure = super()._give_verdict(stock_failure)
        self._has_passed = not failure
        return failure
