"""Whether the shim can stand in for the loop of this run_test.py, and whether that loop is one that we know."""
from __future__ import annotations

import ast
import hashlib
import inspect
import os
import re
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from eb_pytorch.torch_side.eb_pytorch_protocol import CUDA, REPORTS_VARIABLE, ROCM
else:
    from eb_pytorch_protocol import CUDA, REPORTS_VARIABLE, ROCM

FUNCTIONS = {
    'main': [],
    'run_tests': ['selected_tests', 'test_directory', 'options', 'failures'],
    'run_test_module': ['test', 'test_directory', 'options'],
    'must_serial': ['file'],
    'can_run_in_pytest': ['test'],
}
OTHER_NAMES = ('CUSTOM_HANDLERS', 'NUM_PROCS', 'TestFailure', 'torch')
# The `loop_digest` of each run_tests() that has been compared with ours.
KNOWN_LOOPS = (
    '20c4d982d735',  # 2.6.0 and 2.7.1
    '0852f61f3818',  # 2.8.0, and the one after it
)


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
            return f'{name}() in run_test.py takes other arguments than we know'
    common_utils = sys.modules.get('torch.testing._internal.common_utils')
    if common_utils is None or REPORTS_VARIABLE not in inspect.getsource(common_utils):
        return f'this PyTorch does not know {REPORTS_VARIABLE}'
    if built_for() == ROCM:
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
    """Return a name for this runner if its run_tests(), which we replace, may do more than those that we know."""
    if loop_digest(inspect.getsource(runner.run_tests)) in KNOWN_LOOPS:
        return None
    return f'this test runner of PyTorch {str(runner.torch.__version__).partition("+")[0]}'


class _WithoutTheHarmless(ast.NodeTransformer):
    """Removes from a loop what cannot change a result: types, what it does in PyTorch's CI, and a guard of its pool."""

    def visit_arg(self, node: ast.arg) -> ast.AST:
        return ast.arg(node.arg)

    def visit_Assign(self, node: ast.Assign) -> ast.AST | None:
        return None if ast.unparse(node) == 'pool = None' else node

    def visit_If(self, node: ast.If) -> ast.AST | list[ast.stmt]:
        self.generic_visit(node)
        condition = ast.unparse(node.test)
        is_a_conjunction = isinstance(node.test, ast.BoolOp) and isinstance(node.test.op, ast.And)
        if condition == 'IS_CI' or (is_a_conjunction and condition.startswith('IS_CI and ')):
            return node.orelse
        return node.body if condition in ('pool', 'pool is not None') and not node.orelse else node


def loop_digest(source: str) -> str:
    text = ast.unparse(_WithoutTheHarmless().visit(ast.parse(source)))
    return hashlib.sha256(re.sub(r"""[\s()'"]""", '', text).encode()).hexdigest()[:12]  # Pythons differ in these
