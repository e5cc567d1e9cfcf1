"""What the command and our easyblock tell each other when the command starts eb. Each goes through a file."""
from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from eb_pytorch.records.model import INSTALL, Check

# These name the files.
ANSWER_VARIABLE, ORDER_VARIABLE = 'EBPYTORCH_ANSWER', 'EBPYTORCH_ORDER'
# If it is set, the answer has the checks too. Its value is WITH_ROBOT if the user's eb would use --robot.
CHECKS_VARIABLE, WITH_ROBOT = 'EBPYTORCH_ANSWER_WITH_CHECKS', 'robot'
# The name of the check of each single patch.
PATCH = 'patch'


class Answer(NamedTuple):
    """What eb makes of an easyconfig, after a site's hooks."""
    name: str
    is_gpu_build: bool
    excluded: Sequence[str]
    store: str
    why_not_shared: str | None
    """Why several jobs cannot share the suites."""
    module: str = ''
    is_installed: bool = False
    has_acl: bool = False
    """Whether the installed module has the Arm Compute Library."""
    module_path: str = ''
    build_path: str = ''
    job_cores: int | None = None
    checks: Sequence[Check] = ()
    kind: str = INSTALL
    version: str = ''


class Order(NamedTuple):
    """The order to run the test step and no more, in a folder of its own."""
    folder: str
    """It holds eb's build folder, and the installation folder that eb never gets to."""
    command: str
    """The command that gives this order again."""
    eb_arguments: Sequence[str]
    """Those that the user gave."""
    module_path: str
    """The MODULEPATH in which eb finds the module and its dependencies."""
    suites: Sequence[str] = ()
    cases: Sequence[str] = ()
    shows_output: bool = False
    compiles: bool = False
    """Whether a torch is built for it, as there is no module."""
    uses_installed_skips: bool = True
    group: str | None = None
    """The id that the Slurm jobs of one test step have in common."""
    gives_verdict: bool = True
    in_order: bool = False
    """Whether the cases before those that are named run too."""
    only_prepares: bool = False
    """Whether eb only describes the test tree, in which the command then runs another torch."""

    @property
    def test_tree(self) -> Path:
        return Path(self.folder, 'test-tree.json')

    @property
    def list_of_records(self) -> Path:
        """The file to which our easyblock adds the path of each record that it begins, and a NUL."""
        return Path(self.folder, 'records')


class TestTree(NamedTuple):
    """The patched tests of an easyconfig, and what its test step gives them."""
    folder: str
    search_path: Sequence[str]
    """Where the Python of the easyconfig finds its packages."""
    variables: Mapping[str, str]
    programs: str
    """The PATH with its dependencies."""


def read_test_tree(order: Order) -> TestTree:
    return TestTree(**json.loads(order.test_tree.read_text()))


def write(message: Answer | Order | TestTree, file: Path) -> None:
    file.write_text(json.dumps(message._asdict()))


def read_answer(file: Path) -> Answer:
    fields = json.loads(file.read_text())
    return Answer(**{**fields, 'checks': [Check(*one) for one in fields['checks']]})


def read_order(environment: Mapping[str, str]) -> Order | None:
    file = environment.get(ORDER_VARIABLE)
    return Order(**json.loads(Path(file).read_text())) if file else None
