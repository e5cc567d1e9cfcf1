"""Check that what `eb-pytorch test` is about to test is the installed module, as the easyconfig describes it."""
from __future__ import annotations

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from eb_pytorch import units
from eb_pytorch.errors import UserError
from eb_pytorch.install.values import Outputs
from eb_pytorch.machine import host
from eb_pytorch.records.model import Facts

_FIND_TORCH = ('import importlib.util, os, sys; os.chdir(sys.argv[1]); found = importlib.util.find_spec("torch"); '
               'print("torch is:", found and found.origin or "")')
# The tests and their runner come from the patched source. A patch may name the top folder before these.
_OF_THE_TESTS = re.compile(r'([^/]+/)?(test|tools/testing)(/|$)')


class Module(NamedTuple):
    """An installed module that is loaded."""
    name: str
    root: Path
    log_folder: Path
    """The folder in which eb has left the log, the easyconfig and the patches of its install."""


class Patch(NamedTuple):
    """A patch of the easyconfig, with the paths in the source that it changes."""
    file: Path
    changes: list[str]


def require_its_torch(module: Module, python: str, test_folder: Path) -> None:
    """Raise UserError unless the tests would import the module's own torch."""
    output = host.output_of(python, '-c', _FIND_TORCH, str(test_folder), timeout=300) or ''
    origin = output.rpartition('torch is:')[2].strip()
    own = module.root.glob('lib*/python*/site-packages/torch/__init__.py')
    if not origin:
        raise UserError(f'With {module.name} loaded, {python} finds no torch. Install the module again.')
    if not (Path(origin).resolve().is_relative_to(module.root.resolve()) or any(map(Path(origin).samefile, own))):
        raise UserError(f'With {module.name} loaded, Python imports torch from {os.path.dirname(origin)}, which is not '
                        f"in the module's folder, {module.root}. Remove that torch from PYTHONPATH, leave the virtual "
                        'environment, or install the module again.')


def tell_of_missing_patches(module: Module, patches: Iterable[Patch], out: Outputs) -> None:
    """Warn of the patches that change PyTorch itself, and that the module was built without."""
    of_torch = [patch.file for patch in patches if not all(map(_OF_THE_TESTS.match, patch.changes))]
    if of_torch and not any(module.log_folder.glob('*.eb')):
        out.warn(f'{module.log_folder} does not show how the module was built, so it may lack some patches.')
        return
    missing = [file.name for file in of_torch if not (copy := module.log_folder / file.name).is_file()
               or copy.read_bytes() != file.read_bytes()]
    if missing:
        out.recorder.add(Facts(missing_patches=missing))
        out.warn(f'The module was built without these patches of the easyconfig: {units.some_of(missing, 20)}. Their '
                 'changes outside test/ have no effect on this test. To test them, add --build, or rebuild the module.')
