"""Run PyTorch's run_test.py with one function replaced: run_tests(), the loop that orders the suites.

usage: eb_pytorch_shim.py RUN_TEST_PY [ITS ARGUMENTS]

The supervisor in the eb process decides what runs when. This starts it, each job in a fork, and reports back.
"""
from __future__ import annotations

import copy
import importlib.util
import inspect
import json
import os
import resource
import select
import shutil
import signal
import socket
import sys
import time
import warnings
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

if TYPE_CHECKING:
    from eb_pytorch.torch_side import eb_pytorch_keeper as keeper
else:
    import eb_pytorch_keeper as keeper

HERE = os.path.dirname(os.path.abspath(__file__))
REPORTS_VARIABLE = 'TEST_REPORT_SOURCE_OVERRIDE'
# The test command may have set these, out of eb's sight.
TOLD_VARIABLES = (REPORTS_VARIABLE, 'MAX_JOBS', 'TORCHINDUCTOR_COMPILE_THREADS', 'OMP_NUM_THREADS', 'OMP_WAIT_POLICY')
FUNCTIONS = {
    'main': [],
    'run_tests': ['selected_tests', 'test_directory', 'options', 'failures'],
    'run_test_module': ['test', 'test_directory', 'options'],
    'must_serial': ['file'],
    'can_run_in_pytest': ['test'],
}
OTHER_NAMES = ('CUSTOM_HANDLERS', 'NUM_PROCS', 'TestFailure', 'torch')


class Link:
    """JSON lines to and from the supervisor."""

    def __init__(self) -> None:
        self.socket = socket.socket(socket.AF_UNIX)
        folder = os.open(HERE, os.O_PATH)
        self.socket.connect(f'/proc/self/fd/{folder}/socket')  # the real path may be over the limit of 108 bytes
        os.close(folder)
        self._unread = b''

    def send(self, **message: Any) -> None:
        self.socket.sendall(json.dumps(message).encode() + b'\n')

    def receive(self) -> list[dict[str, Any]]:
        data = self.socket.recv(65536)
        if not data:
            sys.exit('eb-pytorch: eb is gone or has stopped the tests')
        *lines, self._unread = (self._unread + data).split(b'\n')
        return [json.loads(line) for line in lines]


class Started(NamedTuple):
    number: int
    pid: int
    time: float
    result: bytearray


class Loop:
    def __init__(self, link: Link, runner: Any, tests: list[Any], folder: str, options: Any, failures: list[Any]):
        self.link, self.runner, self.folder, self.options, self.failures = link, runner, folder, options, failures
        self.tests = {(test.name, test.shard): test for test in tests}
        self.started: dict[int, Started] = {}  # by the pipe on which the result comes

    def serve(self) -> None:
        # bash hands over its own children when it starts us with exec, and one of them carries our output.
        inherited = set(keeper.children())
        keeper.adopt_orphans()
        warnings.filterwarnings('ignore', '.*fork', DeprecationWarning)  # the fork only starts programs
        try:
            while True:
                for ready in select.select([*self.started, self.link.socket.fileno()], [], [])[0]:
                    if ready in self.started:
                        self._collect(ready)
                        continue
                    for order in self.link.receive():
                        action = order.pop('do')
                        if action == 'finish':
                            self.link.send(event='finished')
                            return
                        getattr(self, f'_{action}')(**order)
        finally:
            keeper.kill_descendants(spare=inherited)

    def _test(self, suite: str, shard: int, shards: int) -> Any:
        test = copy.copy(self.tests.get((suite, shard)) or self.tests[suite, 1])
        test.shard, test.num_shards = shard, shards
        return test

    def _start(self, number: int, test: list[Any], arguments: list[str], variables: dict[str, str], log: str) -> None:
        reading, writing = os.pipe()

        def work() -> None:
            os.environ.update(variables)
            os.environ['PYTHONPATH'] = os.pathsep.join(filter(None, [os.environ.get('PYTHONPATH'), HERE]))
            sharded = self._test(*test)
            if self.runner.can_run_in_pytest(sharded):
                self.options.pytest = True
            self.options.additional_args.extend(arguments)
            failure = self.runner.run_test_module(sharded, self.folder, self.options)
            os.write(writing, json.dumps({'failure': failure and failure.message[:2000]}).encode())

        pid = keeper.start(work, log, close=[self.link.socket.fileno(), reading, *self.started])
        os.close(writing)
        self.started[reading] = Started(number, pid, time.monotonic(), bytearray())
        self.link.send(event='started', number=number, pid=pid)

    def _stop(self, number: int) -> None:
        for job in self.started.values():
            if job.number == number:
                os.kill(job.pid, signal.SIGTERM)

    def _collect(self, pipe: int) -> None:
        if data := os.read(pipe, 65536):
            self.started[pipe].result.extend(data)
            return
        os.close(pipe)
        job = self.started.pop(pipe)
        usage = os.wait4(job.pid, 0)[2]
        # A fork starts at our own size, so only a larger peak is the suite's. It shows spikes between the samples.
        peak = usage.ru_maxrss if usage.ru_maxrss > 1.05 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss else 0
        self.link.send(event='ended', number=job.number, wall_seconds=time.monotonic() - job.time,
                       cpu_seconds=usage.ru_utime + usage.ru_stime, largest_process_bytes=peak * 1024,
                       result=json.loads(job.result) if job.result else None)

    def _publish(self, test: list[Any], log: str, failure: str | None, note: str) -> None:
        sys.stdout.flush()
        sys.stderr.flush()
        with open(log, 'rb') as file:
            shutil.copyfileobj(file, sys.stderr.buffer)
            file.seek(max(0, file.tell() - 1))
            if file.read() != b'\n':  # the verdict looks for "X failed!" at the start of a line
                sys.stderr.buffer.write(b'\n')
        if failure:
            self.failures.append(self.runner.TestFailure(self._test(*test).test, failure))
            print(failure, file=sys.stderr)
        print(note, file=sys.stderr, flush=True)


def lacking_interface(runner: Any) -> str | None:
    for name in (*FUNCTIONS, *OTHER_NAMES):
        if not hasattr(runner, name):
            return f'run_test.py has no {name}'
    for name, parameters in FUNCTIONS.items():
        if list(inspect.signature(getattr(runner, name)).parameters) != parameters:
            return f'{name}() in run_test.py takes other arguments than we know'
    common_utils = sys.modules.get('torch.testing._internal.common_utils')
    if common_utils is None or REPORTS_VARIABLE not in inspect.getsource(common_utils):
        return f'this PyTorch does not know {REPORTS_VARIABLE}'
    if runner.torch.version.hip:
        return "on ROCm, PyTorch's own pool gives each worker its GPU"
    return None


def unsupported_use(tests: list[Any], options: Any) -> str | None:
    for name in ('additional_args', 'continue_through_error'):
        if not hasattr(options, name):
            return f'the options of run_test.py have no {name}'
    if not all(hasattr(test, name) for test in tests for name in ('name', 'test', 'shard', 'num_shards', '__dict__')):
        return 'run_test.py describes its suites in a way that we do not know'
    if len({(test.name, test.shard) for test in tests}) < len(tests):
        return 'the test command selects a suite twice'
    if getattr(options, 'cpp', False) or os.environ.get('PYTORCH_TEST_RERUN_DISABLED_TESTS') == '1':
        return 'the test command is for C++ tests or disabled tests'
    return None


def main() -> None:
    del sys.argv[0]
    script = os.path.abspath(sys.argv[0])
    command, environment, folder = [sys.executable, *sys.argv], dict(os.environ), os.getcwd()
    link = Link()

    def run_the_stock_way(reason: str) -> NoReturn:
        link.send(event='unfit', reason=reason)
        sys.stdout.flush()
        os.chdir(folder)
        os.execve(sys.executable, command, environment)

    def run_tests(selected_tests: list[Any], test_directory: str, options: Any, failures: list[Any]) -> None:
        if reason := unsupported_use(selected_tests, options):
            run_the_stock_way(reason)
        variables = {name: os.environ[name] for name in TOLD_VARIABLES if os.environ.get(name)}
        link.send(event='selected', pid=os.getpid(), test_folder=test_directory, pool_size=runner.NUM_PROCS,
                  keep_going=bool(options.continue_through_error), variables=variables,
                  one_at_a_time=bool(runner.must_serial('')),
                  own_marker=any(argument.startswith('-m') for argument in options.additional_args),
                  choices=[[test.name, bool(runner.must_serial(test)), test.name in runner.CUSTOM_HANDLERS,
                            test.shard, test.num_shards] for test in selected_tests])
        Loop(link, runner, selected_tests, test_directory, options, failures).serve()

    sys.path[0] = os.path.dirname(os.path.realpath(script))
    spec: Any = importlib.util.spec_from_file_location('run_test', script)
    runner: Any = importlib.util.module_from_spec(spec)
    sys.modules['run_test'] = runner
    try:
        spec.loader.exec_module(runner)
        reason = lacking_interface(runner)
    except Exception as error:
        reason = f'run_test.py cannot be imported ({error!r})'
    if reason:
        run_the_stock_way(reason)
    runner.run_tests = run_tests
    runner.main()


if __name__ == '__main__':
    main()
