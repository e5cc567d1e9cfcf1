"""The test step: set up the session around the test command, and add our checks to the stock verdict."""
from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Callable

from easybuild.tools.build_log import EasyBuildError
from easybuild.tools.config import build_option

from eb_pytorch import paths
from eb_pytorch.errors import UserError
from eb_pytorch.glue import acl_build, given, test_command
from eb_pytorch.glue.console import Console, OutOfTime
from eb_pytorch.glue.requeue import Requeue
from eb_pytorch.records import model
from eb_pytorch.records.model import Facts
from eb_pytorch.runner import result
from eb_pytorch.runner.context import Context
from eb_pytorch.runner.result import CommandEnd, Ending, StepResult
from eb_pytorch.runner.session import Session
from eb_pytorch.torchtests import exclusions

RunCommand = Callable[[], Any]
"""PythonPackage's test step: the trial install and the test command. It returns that one's output and exit status."""


def check_excluded_tests(block: Any) -> None:
    cfg = block.cfg
    command = ' '.join(str(cfg.get_ref(name)) for name in ('runtest', 'testopts'))
    tests_run = not (block.dry_run or build_option('skip_test_step') or 'test' in cfg['skipsteps']
                     or cfg['stop'] in ('configure', 'build'))
    if tests_run and '%(excluded_tests)s' in command and not test_command.why_no_shim(block):
        commands = ' '.join(str(cfg.get_ref(name)) for name in ('prebuildopts', 'pretestopts', 'runtest'))
        exclusions.check(Path(block.start_dir), block.version, given.excluded_tests(block), commands)


class TestStep:
    """`verdict` goes around the stock test step, which calls `run_command` for the output that it judges."""

    def __init__(self, block: Any, context: Context, acl: acl_build.AclBuild, requeue: Requeue,
                 console: Console) -> None:
        self._block, self._context, self._acl, self._console = block, context, acl, console
        self._requeue = requeue
        self._shortfall: str | None = None
        self.has_kept_results = False
        self.not_to_be_ignored: EasyBuildError | None = None

    @contextmanager
    def verdict(self) -> Iterator[None]:
        stock_error = None
        try:
            yield
        except EasyBuildError as error:
            stock_error = error
        if self._shortfall and not self.not_to_be_ignored:
            raise EasyBuildError('The test step is incomplete: %s. %s%s', self._shortfall, self._way_on(),
                                 f'\n{stock_error.msg}' if stock_error else '')
        if stock_error:
            raise stock_error

    def run_command(self, run: RunCommand) -> Any:
        context = self._context
        session = files = None
        with context.guard('follow the tests', 'They run the stock way'):
            (own := Path(self._block.builddir, paths.OWN_FOLDER)).mkdir(exist_ok=True)
            files = test_command.Files(Path(tempfile.mkdtemp(prefix='tests-', dir=own)))
            session = Session(context, files.folder, files.output, Path(self._block.start_dir, 'test/test-reports'))
        ended = StepResult(Ending.STOCK_LOOP)
        with ExitStack() as stack:
            if session and files:
                proof = self._acl.proof_command(with_operation=False) if self._acl.wanted else None
                with_shim = context.decisions.mode != model.STOCK
                stack.enter_context(test_command.rewritten(self._block, files, with_shim, proof))
                stack.enter_context(test_command.on_stop_signals(session.interrupt))
                session.start()
            try:
                returned = run()
            finally:
                ended = session.finish() if session else ended
                self.has_kept_results = ended.has_kept_results
                self._stop_if_out_of_time(ended)  # also if it was the trial install that we stopped
        if files:
            self._judge_proof(files.proof)
        self._judge_completeness(ended, returned)
        return returned

    def _judge_completeness(self, ended: StepResult, returned: Any) -> None:
        output, exit_status = returned or (None, 0)
        command = None if output is None else CommandEnd(output, exit_status, test_command.keeps_going(self._block))
        with self._context.guard("check the runner's output for suites that did not run", "Stock's verdict stands"):
            self._shortfall = result.shortfall(ended, command)
        for how, attempts in ended.second_attempts.items():
            self._console.warn(f'These suites passed only on a second attempt, {how}: {"; ".join(attempts)}')

    def _way_on(self) -> str:
        if self._context.decisions.mode == model.STOCK:
            return 'The stock runner cannot resume, so the next run starts every suite again.'
        return 'Run eb again with EB_PYTORCH_RESUME=1 to reuse the tests that passed.'

    def _stop_if_out_of_time(self, ended: StepResult) -> None:
        if ended.ending is Ending.OUT_OF_TIME:
            way_on = self._requeue.at_the_limit() or self._requeue.why_not() + self._way_on()
            self.not_to_be_ignored = OutOfTime('The tests were interrupted just before the end of %s. %s',
                                               self._context.deadline.origin, way_on)
            raise self.not_to_be_ignored

    def _judge_proof(self, output: Path) -> None:
        if output.exists():
            try:
                shown = acl_build.judge_proof(output.read_text(errors='replace'), 'the torch under test', self._console)
            except UserError as error:
                self._context.recorder.add(Facts(acl_proof='not compiled in'))
                self.not_to_be_ignored = EasyBuildError('%s', str(error))
                raise self.not_to_be_ignored from None
            self._context.recorder.add(Facts(acl_proof=shown))
