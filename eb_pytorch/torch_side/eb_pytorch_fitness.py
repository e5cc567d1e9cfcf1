"""Whether the shim can stand in for the loop of this run_test.py, and whether we have ever run that one."""
from __future__ import annotations

import hashlib
import inspect
import os
import re
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from eb_pytorch.torch_side.eb_pytorch_protocol import REPORTS_VARIABLE
else:
    from eb_pytorch_protocol import REPORTS_VARIABLE

FUNCTIONS = {
    'main': [],
    'run_tests': ['selected_tests', 'test_directory', 'options', 'failures'],
    'run_test_module': ['test', 'test_directory', 'options'],
    'must_serial': ['file'],
    'can_run_in_pytest': ['test'],
}
OTHER_NAMES = ('CUSTOM_HANDLERS', 'NUM_PROCS', 'TestFailure', 'torch')
# The releases whose runner has been compared with ours, each with the `loop_digest` of its run_tests().
KNOWN_LOOPS = {'2.6.0': 'e63964be6bc2', '2.7.1': 'caac7cbe80c9', '2.8.0': '6137ee178d7e'}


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


def why_unknown(runner: Any) -> str | None:
    """Newer runners do more inside run_tests(), which we replace."""
    release = re.sub(r'^(\d+\.\d+\.\d+).*', r'\1', str(runner.torch.__version__))
    if release not in KNOWN_LOOPS:
        return f'the test runner of PyTorch {release}'
    if loop_digest(inspect.getsource(runner.run_tests)) != KNOWN_LOOPS[release]:
        return f'this changed test runner of PyTorch {release}'
    return None


def loop_digest(source: str) -> str:
    return hashlib.sha256(re.sub(r'(?m)^\s*#.*|\s', '', source).encode()).hexdigest()[:12]
