"""Run PyTorch's run_test.py with one function replaced: run_tests(), the loop that orders the suites.

usage: eb_pytorch_shim.py RUN_TEST_PY [ITS ARGUMENTS]

The dispatcher in the eb process decides what runs when. This starts it, each job in a fork, and reports back. Where
that cannot work, or has failed, PyTorch's own loop does the work.
"""
from __future__ import annotations

import gc
import glob
import importlib.util
import json
import os
import resource
import shutil
import signal
import sys
import tempfile
import time
import traceback
import warnings
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

if TYPE_CHECKING:
    from eb_pytorch.torch_side import eb_pytorch_choice as choice
    from eb_pytorch.torch_side import eb_pytorch_fitness as fitness
    from eb_pytorch.torch_side import eb_pytorch_keeper as keeper
    from eb_pytorch.torch_side import eb_pytorch_protocol as protocol
    from eb_pytorch.torch_side.eb_pytorch_copy import Copy, Original
    from eb_pytorch.torch_side.eb_pytorch_journal import SharedJournal
else:
    import eb_pytorch_choice as choice
    import eb_pytorch_fitness as fitness
    import eb_pytorch_keeper as keeper
    import eb_pytorch_protocol as protocol
    from eb_pytorch_copy import Copy, Original
    from eb_pytorch_journal import SharedJournal

HERE = os.path.dirname(os.path.abspath(__file__))
# The test command may have set these, out of eb's sight.
TOLD_VARIABLES = ('MAX_JOBS', 'TORCHINDUCTOR_COMPILE_THREADS', 'OMP_NUM_THREADS', 'OMP_WAIT_POLICY',
                  'CUDA_VISIBLE_DEVICES', 'TORCHINDUCTOR_CACHE_DIR')


class Fork(NamedTuple):
    number: int
    keeper_pid: int
    start: float
    result: bytearray


class Loop:
    """Stands in for run_tests(): it makes the calls that this would make, when eb orders them."""

    def __init__(self, channel: protocol.Channel, runner: Any, calls: dict[str, list[fitness.Call]], folder: str,
                 failures: list[Any]) -> None:
        self._channel, self._runner, self._calls, self._failures = channel, runner, calls, failures
        self._original = Original.read(Path(folder))
        self._forks: dict[int, Fork] = {}  # by the pipe on which the result comes
        self._published: set[str] = set()

    def serve(self) -> str | None:
        """Carry out the scheduler's orders. Return why PyTorch's own loop must finish the work, or None."""
        # bash hands over its own children when it starts us with exec, and one of them carries our output.
        inherited = set(keeper.children())
        keeper.adopt_orphans()
        warnings.filterwarnings('ignore', '.*fork', DeprecationWarning)  # the fork only starts programs
        try:
            while True:
                for ready in wait([*self._forks, self._channel.connection]):
                    if isinstance(ready, int):
                        self._collect(ready)
                    elif isinstance(order := self._receive(), protocol.Finish):
                        self._send(protocol.Finished())
                        return None
                    elif isinstance(order, protocol.HandOver):
                        return order.reason
                    else:
                        self._carry_out(order)
        except Exception as error:
            traceback.print_exc()
            return f"the plugin's wrapper of run_test.py failed ({error!r})"
        finally:
            for pipe in self._forks:
                os.close(pipe)
            keeper.kill_descendants(spare=inherited)

    def take_back_the_rest(self) -> list[Any]:
        """Return the suites that were not published, and remove their reports: the verdict lets any success win."""
        rest = [own[0].test for suite, own in self._calls.items() if suite not in self._published]
        for test in rest:
            for report in self._original.tests.glob(f'test-reports/*/{glob.escape(test.name.replace("/", "."))}/*.xml'):
                report.unlink()
        return rest

    def _receive(self) -> protocol.Message:
        try:
            return self._channel.receive()
        except (EOFError, OSError):
            sys.exit('eb-pytorch: eb is gone or has stopped the tests')

    def _send(self, message: protocol.Message) -> None:
        with suppress(ConnectionError):  # eb is gone, and the next receive finds that out
            self._channel.send(message)

    def _carry_out(self, order: protocol.Message) -> None:
        if isinstance(order, protocol.Start):
            self._start(order)
        elif isinstance(order, protocol.Publish):
            self._publish(order)
        elif isinstance(order, protocol.Stop):
            for fork in self._forks.values():
                if fork.number == order.number:
                    os.kill(fork.keeper_pid, signal.SIGTERM)
        else:
            raise TypeError(order)

    def _start(self, order: protocol.Start) -> None:
        pipe: tuple[int, ...] = ()
        try:
            pipe = reading, writing = os.pipe()
            pid = keeper.start(lambda: self._work(order, writing), order.log, result=writing,
                               close=[self._channel.connection.fileno(), reading, *self._forks])
        except OSError as error:
            for end in pipe:
                os.close(end)
            self._send(protocol.Refused(order.number, error.strerror or repr(error)))
        else:
            os.close(writing)
            self._forks[reading] = Fork(order.number, pid, time.monotonic(), bytearray())
            self._send(protocol.Started(order.number, pid))

    def _work(self, order: protocol.Start, result: int) -> None:
        """Run one job as PyTorch's loop would. This is in the fork, so changes to the runner stay here."""
        assignment = protocol.Assignment.read(order.assignment)
        own = Copy(assignment.copy, assignment.temporary_folder)
        try:
            tests = own.prepare(self._original, assignment.reports, assignment.other_copies, assignment.keeps_the_files)
        except OSError as error:
            os.write(result, json.dumps({'refused': error.strerror or repr(error)}).encode())
            return
        with suppress(ValueError, OSError):  # the command may have started anywhere
            os.chdir(tests.parent / Path.cwd().relative_to(self._original.tests.parent))
        self._runner.REPO_ROOT = tests.parent
        call = self._calls[order.suite][0 if order.is_serial_pass else -1]
        call.options.additional_args.extend(['-p', 'eb_pytorch_probe', f'--eb-pytorch-assignment={order.assignment}'])
        os.environ.update({**call.variables, **order.variables})
        os.environ['PYTHONPATH'] = os.pathsep.join(filter(None, [os.environ.get('PYTHONPATH'), HERE]))
        journal = SharedJournal(assignment.journal, own)
        journal.note_exits(is_for_one_case=False, orphans=keeper.orphans)
        failure = self._runner.run_test_module(call.test, str(tests), call.options)
        journal.note_what_is_left()
        os.write(result, json.dumps({'failure': failure and failure.message[:2000]}).encode())

    def _collect(self, pipe: int) -> None:
        if data := os.read(pipe, 65536):
            self._forks[pipe].result.extend(data)
            return
        os.close(pipe)
        fork = self._forks.pop(pipe)
        usage = os.wait4(fork.keeper_pid, 0)[2]
        result = json.loads(fork.result or '{}')
        if 'refused' in result:
            self._send(protocol.Refused(fork.number, result['refused']))
            return
        # A fork starts at our own size, so only a larger peak is the suite's. It shows spikes between the samples.
        peak = usage.ru_maxrss if usage.ru_maxrss > 1.05 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss else 0
        self._send(protocol.Ended(
            fork.number, wall_seconds=time.monotonic() - fork.start, cpu_seconds=usage.ru_utime + usage.ru_stime,
            largest_process_bytes=peak * 1024, ran_to_its_end=bool(result), failure=result.get('failure')))

    def _publish(self, order: protocol.Publish) -> None:
        sys.stdout.flush()
        for output in order.outputs:
            sys.stderr.flush()
            with open(output.log, 'rb') as file:
                shutil.copyfileobj(file, sys.stderr.buffer)
                file.seek(max(0, file.tell() - 1))
                if file.read() != b'\n':  # the verdict looks for "X failed!" at the start of a line
                    sys.stderr.buffer.write(b'\n')
            if output.failure:
                self._failures.append(self._runner.TestFailure(self._calls[order.suite][0].test.test, output.failure))
                print(output.failure, file=sys.stderr)
            print(output.last_line, file=sys.stderr, flush=True)
        self._published.add(order.suite)


def handler_of(runner: Any, suite: str) -> str:
    if suite not in runner.CUSTOM_HANDLERS:
        return protocol.PLAIN
    only_adds_subprocess = runner.CUSTOM_HANDLERS[suite] is getattr(runner, 'run_test_with_subprocess', None)
    return protocol.SUBPROCESS if only_adds_subprocess else protocol.OWN_HANDLER


def selection(runner: Any, calls: dict[str, list[fitness.Call]], folder: str, options: Any) -> protocol.Selected:
    variables = {name: os.environ[name] for name in TOLD_VARIABLES if name in os.environ}
    return protocol.Selected(
        protocol.VERSION, os.getpid(), folder, pool_size=runner.NUM_PROCS,
        suites=[protocol.SelectedSuite(suite, not own[-1].is_pooled, handler_of(runner, suite),
                                       is_pooled_whole=own[0].is_pooled) for suite, own in calls.items()],
        keep_going=bool(options.continue_through_error), all_alone=bool(runner.must_serial('')),
        variables={**variables, 'TMPDIR': tempfile.gettempdir()}, built_for=fitness.built_for())


def main() -> None:
    del sys.argv[0]
    script = os.path.abspath(sys.argv[0])
    command, environment, folder = [sys.executable, *sys.argv], dict(os.environ), os.getcwd()
    for_the_choice = choice.variables_that_load_it(HERE) if choice.VARIABLE in os.environ else {}
    os.environ.update(for_the_choice)

    def start_again_the_stock_way(reason: str | None) -> NoReturn:
        if reason:
            channel.send(protocol.Unfit(reason, fitness.built_for()))
        sys.stdout.flush()
        os.chdir(folder)
        os.execve(sys.executable, command, {**environment, **for_the_choice})

    def run_tests(selected_tests: list[Any], test_directory: str, options: Any, failures: list[Any]) -> None:
        runner.run_tests = stock_loop
        try:
            calls = fitness.calls_of_the_loop(runner, selected_tests, test_directory, options)
            loop = Loop(channel, runner, calls, test_directory, failures)
            channel.send(selection(runner, calls, test_directory, options)._replace(environment=environment))
        except fitness.Unfit as error:
            start_again_the_stock_way(str(error))
        except Exception as error:
            start_again_the_stock_way(f'run_test.py does not behave as the plugin expects ({error!r})')
        if reason := loop.serve():
            rest = loop.take_back_the_rest()
            channel.send(protocol.Unfit(reason))
            stock_loop(rest, test_directory, options, failures)

    try:
        channel = protocol.connect(HERE)
    except OSError:  # no eb is waiting, as when the command is replayed from its cmd.sh
        start_again_the_stock_way(None)
    # The workers of PyTorch's own pool get this path, and import this file again.
    sys.path[:] = [os.path.dirname(os.path.realpath(script)), *sys.path[1:], HERE]
    spec: Any = importlib.util.spec_from_file_location('run_test', script)
    runner: Any = importlib.util.module_from_spec(spec)
    sys.modules['run_test'] = runner
    gc.disable()  # collecting is a quarter of the import of torch, while all CPUs wait
    try:
        spec.loader.exec_module(runner)
        reason = fitness.lacking_interface(runner)
    except Exception as error:
        reason = f'run_test.py cannot be imported ({error!r})'
    if reason:
        start_again_the_stock_way(reason)
    gc.freeze()  # the forks then share these pages, and the exit is quick
    gc.enable()
    stock_loop, runner.run_tests = runner.run_tests, run_tests
    runner.main()


if __name__ == '__main__':
    main()
