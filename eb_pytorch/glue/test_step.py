"""The test step: set up the session around the test command, and add our checks to the stock verdict."""
from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from easybuild.tools import environment
from easybuild.tools.build_log import EasyBuildError

from eb_pytorch.errors import UserError
from eb_pytorch.glue import acl_build, test_command
from eb_pytorch.glue.console import OutOfTime, Voice
from eb_pytorch.records.model import Facts
from eb_pytorch.runner.context import STOCK, Context, compile_variables
from eb_pytorch.runner.session import Session


class TestStep:
    def __init__(self, block: Any, context: Context, acl: acl_build.AclBuild, voice: Voice) -> None:
        self._block, self._context, self._acl, self._voice = block, context, acl, voice
        self._session: Session | None = None
        self.not_to_be_ignored: EasyBuildError | None = None

    @contextmanager
    def command(self) -> Iterator[None]:
        """Around the trial install and the test command. The stock easyblock has set its variables by now."""
        context, folder = self._context, None
        # What PyTorch's own loop would get. Our runner sets each job's own.
        for name, value in compile_variables(context.budget.suite_max_jobs(False), context.user_environment).items():
            environment.setvar(name, value)
        with context.recorder.guard('follow the tests, which run the stock way'):
            folder = Path(tempfile.mkdtemp(prefix='eb-pytorch-'))
            self._session = Session(context, folder, Path(self._block.start_dir, 'test/test-reports'))
        session = self._session
        proof = self._acl.proof_command(with_operation=False) if self._acl.wanted else None
        try:
            with ExitStack() as stack:
                stack.enter_context(test_command.rewritten(self._block, folder if session else None,
                                                           context.mode != STOCK, proof))
                if session:
                    stack.enter_context(test_command.on_stop_signals(session.interrupt))
                    session.start()
                    stack.callback(session.finish)
                yield
        except Exception:
            self._stop_if_out_of_time()  # we stopped the trial install
            raise
        self._stop_if_out_of_time()
        if folder and session:
            self._judge_proof(folder / test_command.PROOF_OUTPUT)
            if session.second_chances:
                self._voice.warn('These suites passed only on a second attempt, alone: '
                                 + '; '.join(session.second_chances))

    @contextmanager
    def verdict(self) -> Iterator[None]:
        """Around the stock test step, which ignores the runner's exit status once any test has failed."""
        stock_error = None
        try:
            yield
        except EasyBuildError as error:
            stock_error = error
        if not self.not_to_be_ignored and self._session and (shortfall := self._session.shortfall()):
            raise EasyBuildError('The test step is incomplete: %s. Run eb again with EB_PYTORCH_RESUME=1 to reuse the '
                                 'suites that passed.%s', shortfall, f'\n{stock_error.msg}' if stock_error else '')
        if stock_error:
            raise stock_error

    def _stop_if_out_of_time(self) -> None:
        if self._session and self._session.out_of_time:
            advice = ('Give the job more time.' if self._context.mode == STOCK else
                      'Run eb again with EB_PYTORCH_RESUME=1 to reuse the suites that passed.')
            self.not_to_be_ignored = OutOfTime('The tests were interrupted just before the end of %s. %s',
                                               self._context.deadline.origin, advice)
            raise self.not_to_be_ignored

    def _judge_proof(self, output: Path) -> None:
        if output.exists():
            try:
                shown = acl_build.judge_proof(output.read_text(errors='replace'), 'the torch under test', self._voice)
            except UserError as error:
                self._context.recorder.add(Facts(acl_proof='not compiled in'))
                self.not_to_be_ignored = EasyBuildError('%s', str(error))
                raise self.not_to_be_ignored from None
            self._context.recorder.add(Facts(acl_proof=shown))
