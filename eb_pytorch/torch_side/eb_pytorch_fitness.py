"""Whether the shim can stand in for the loop of this run_test.py, and which calls that loop would make.

The loop is asked, by a dry run. So whatever a newer one adds to a suite's options or environment, we add too.
"""
from __future__ import annotations

import ast
import inspect
import io
import os
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Callable, NamedTuple
from unittest import mock

if TYPE_CHECKING or __package__:
    from eb_pytorch.torch_side.eb_pytorch_journal import UTILITIES
    from eb_pytorch.torch_side.eb_pytorch_protocol import CUDA, ROCM
else:
    from eb_pytorch_journal import UTILITIES
    from eb_pytorch_protocol import CUDA, ROCM

FUNCTIONS = {
    'main': [],
    'run_tests': ['selected_tests', 'test_directory', 'options', 'failures'],
    'run_test_module': ['test', 'test_directory', 'options'],
    'must_serial': ['file'],
}
OTHER_NAMES = ('CUSTOM_HANDLERS', 'NUM_PROCS', 'REPO_ROOT', 'TestFailure', 'get_context', 'retry_shell')
# Python's audit events for what outlasts a call.
EFFECTS = ('os.mkdir', 'os.remove', 'os.rename', 'os.rmdir', 'os.link', 'os.symlink', 'os.chdir', 'os.chmod', 'os.fork',
           'os.system', 'os.posix_spawn', 'shutil.', 'socket.', 'subprocess.', 'tempfile.', 'resource.setrlimit')


class Unfit(Exception):
    """The news that PyTorch's own loop must run the suites. Its text says why."""


class Call(NamedTuple):
    """One call of run_test_module() by PyTorch's loop."""
    test: Any
    options: Any
    variables: dict[str, str]
    """The variables that the loop has set by then."""
    is_pooled: bool

    def is_only_for(self, marker: str) -> bool:
        """Return whether its -m, such as `serial and not periodic`, lets only tests through that `marker` does."""
        words = self.options.additional_args
        expressions = [following for word, following in zip(words, words[1:]) if word == '-m']
        return bool(expressions) and marker in _terms(ast.parse(expressions[-1].strip(), mode='eval').body)


def _terms(node: ast.expr) -> list[str]:
    if isinstance(node, ast.BoolOp) and isinstance(node.op, ast.And):
        return [term for value in node.values for term in _terms(value)]
    return [ast.unparse(node)]


def built_for() -> str | None:
    """Return the kind of GPU that the imported torch is built for, if any."""
    version = sys.modules.get('torch.version')
    return ROCM if getattr(version, 'hip', None) else CUDA if getattr(version, 'cuda', None) else None


def lacking_interface(runner: Any) -> str | None:
    for name in (*FUNCTIONS, *OTHER_NAMES):
        if not hasattr(runner, name):
            return f'run_test.py has no {name}'
    for name, parameters in FUNCTIONS.items():
        if list(inspect.signature(getattr(runner, name)).parameters) != parameters:
            return f'{name}() in run_test.py takes arguments unknown to the plugin'
    if runner.retry_shell.__module__ != UTILITIES or 'shell' not in runner.retry_shell.__code__.co_names:
        return 'run_test.py starts its test processes in a way unknown to the plugin'
    if built_for() == ROCM:
        return "on ROCm, PyTorch's own pool gives each worker its GPU"
    return None


def calls_of_the_loop(runner: Any, tests: list[Any], folder: str, options: Any) -> dict[str, list[Call]]:
    """Return the calls for each suite: one, or one for its `serial` tests and then one in the pool for the others."""
    if len({test.name for test in tests}) < len(tests) or any(test.num_shards > 1 for test in tests):
        raise Unfit('the test command selects a suite twice, or a shard of one')
    if options.cpp or options.coverage or os.environ.get('PYTORCH_TEST_RERUN_DISABLED_TESTS') == '1':
        raise Unfit('the test command is for C++ tests, coverage or disabled tests')
    calls, _ = _dry_run(runner, tests, folder, options, failure=None)
    failure = runner.TestFailure(None, '')
    again, failures = _dry_run(runner, tests, folder, Namespace(**{**vars(options), 'continue_through_error': True}),
                               failure)
    if list(map(len, again.values())) != list(map(len, calls.values())) or failures != sum(map(len, again.values())):
        raise Unfit('run_tests() in run_test.py does more with a failed suite than to report it')
    for suite, own in calls.items():
        is_in_two = ([call.is_pooled for call in own] == [False, True] and own[0].is_only_for('serial')
                     and own[1].is_only_for('not serial'))
        if len(own) != 1 and not is_in_two:
            raise Unfit(f'run_tests() in run_test.py starts {suite} in a way unknown to the plugin')
    return calls


@contextmanager
def _without_effects() -> Iterator[None]:
    """Refuse to write a file or start a process. What a loop sets up would be gone when we make its calls."""
    def check(event: str, arguments: tuple[Any, ...]) -> None:
        if is_on and (event.startswith(EFFECTS) or (event == 'open' and arguments[2] & (os.O_WRONLY | os.O_RDWR))):
            refused.append(event)
            raise Unfit(event)

    is_on, refused = True, list[str]()
    sys.addaudithook(check)  # which cannot be removed
    try:
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()), mock.patch.dict(os.environ), \
                mock.patch.object(sys, 'dont_write_bytecode', True):
            yield
    finally:
        is_on = False
        if refused:
            raise Unfit(f'run_tests() in run_test.py does more than to start the suites ({refused[0]})')


def _dry_run(runner: Any, tests: list[Any], folder: str, options: Any,
             failure: Any) -> tuple[dict[str, list[Call]], int]:
    """Return the loop's calls if each ends in this `failure`, and the number of failures that it then reports."""
    calls: dict[str, list[Call]] = {test.name: [] for test in tests}
    before, failures = dict(os.environ), list[Any]()

    def note(test: Any, test_directory: str, options: Any, is_pooled: bool = False) -> Any:
        if test_directory != folder or before.keys() - os.environ.keys() - {'NUM_PARALLEL_PROCS'}:
            raise Unfit(f'run_tests() in run_test.py runs {test.name} in another folder, or with fewer variables')
        calls[test.name].append(Call(test, options, dict(os.environ.items() - before.items()), is_pooled))
        return failure and failure._replace(test=test.test, message=f'{test} failed!')

    def apply_async(function: Callable[..., Any], args: tuple[Any, ...], callback: Callable[[Any], None]) -> None:
        callback(function(*args, is_pooled=True))

    def do_nothing() -> None:
        pass

    # A loop that asks any more of its pool fails here, and so is used itself.
    pool = SimpleNamespace(apply_async=apply_async, close=do_nothing, join=do_nothing, terminate=do_nothing)
    context = SimpleNamespace(Pool=lambda processes, maxtasksperchild=None: pool)
    with mock.patch.multiple(runner, run_test_module=note, get_context=lambda _: context), _without_effects():
        runner.run_tests(tests, folder, options, failures)
    return calls, len(failures)
