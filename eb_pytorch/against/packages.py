"""Lend another torch's Python the packages that the easyconfig has for its tests, such as pytest and expecttest."""
from __future__ import annotations

import json
import re
import subprocess
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from eb_pytorch import units
from eb_pytorch.bench.torches import Torch
from eb_pytorch.errors import UserError

_DESCRIBE = """import importlib.metadata, json, pkgutil, sys, torch
print('\\n' + json.dumps([torch.__version__, sys.implementation.cache_tag,
                         [one.name for one in pkgutil.iter_modules()],
                         [one.metadata['Name'] or '' for one in importlib.metadata.distributions()]]))
"""


class Python(NamedTuple):
    """What the Python of a torch has."""
    torch_version: str
    tag: str
    """Such as cpython-312, which is in the names of its compiled modules."""
    modules: Sequence[str]
    distributions: Sequence[str]


def describe(torch: Torch) -> Python:
    """Import torch, or raise UserError."""
    ended = subprocess.run([*torch.python, '-c', _DESCRIBE], env=torch.environment, cwd='/', capture_output=True,
                           stdin=subprocess.DEVNULL, text=True, errors='replace')
    if ended.returncode:
        raise UserError(f'The torch of {torch.name} cannot be imported: {units.last_error(ended.stderr)}')
    return Python(*json.loads(next(line for line in reversed(ended.stdout.splitlines()) if line.startswith('["'))))


def lend(search_path: Sequence[str], borrower: Python, folder: Path) -> None:
    """Link each distribution in `search_path` into `folder`, if the borrower lacks it and can import it."""
    has = {*map(_normal, borrower.distributions), 'torch'}
    for one in metadata.distributions(path=list(search_path)):
        files = [file for file in one.files or () if file.parts[0] not in ('..', '/', '__pycache__')]
        tops = {file.parts[0] for file in files}
        is_foreign = any(file.suffix == '.so' and '.cpython-' in file.name and f'.{borrower.tag}-' not in file.name
                         for file in files)
        if (name := _normal(one.metadata['Name'] or '')) not in has and not is_foreign:
            has.add(name)
            for top in tops:
                if top.removesuffix('.py') not in borrower.modules and not (folder / top).is_symlink():
                    (folder / top).symlink_to(str(one.locate_file(top)))


def _normal(name: str) -> str:
    return re.sub(r'[-_.]+', '-', name.lower())
