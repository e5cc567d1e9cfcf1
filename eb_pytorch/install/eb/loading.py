"""Put our easyblock on top of the one that eb would use without us: the stock one, a site's, or a pull request's.

Of several files called pytorch.py, eb takes the first in --include-easyblocks, and that of a pull request before any.
"""
from __future__ import annotations

import importlib.util
import inspect
import os
import shlex
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from easybuild.tools import include
from easybuild.tools.build_log import EasyBuildError
from easybuild.tools.config import build_option
from easybuild.tools.filetools import expand_glob_paths

from eb_pytorch import paths

MODULE, STOCK_MODULE = 'easybuild.easyblocks.pytorch', 'easybuild.easyblocks.p.pytorch'
_theirs: list[Path] = []
"""The other files called pytorch.py that eb was given. The first is the one that ours extends."""


def load_base() -> Any:
    """Return the class that our easyblock extends.

    It is loaded through a link of another name, because eb copies each easyblock to reprod/ under its file name.
    """
    if given := [path for path in _called_pytorch(_being_included()) if not _is_ours(path)]:
        _theirs[:] = given
    name, file = ('pytorch_site', _theirs[0]) if _theirs else ('pytorch_stock', _file_of(STOCK_MODULE))
    link = Path(tempfile.mkdtemp(prefix='base-easyblock-'), f'{name}.py')
    link.symlink_to(file)
    if not hasattr(module := _load(f'easybuild.easyblocks.{name}', link), 'EB_PyTorch'):
        raise EasyBuildError('%s has no class EB_PyTorch. Add one, or leave it out of --include-easyblocks.', file)
    return module.EB_PyTorch


def about_the_base() -> Iterator[str]:
    """Yield what to tell the user about the easyblock that ours extends, unless that is the stock one."""
    if _theirs:
        yield f'easybuild-pytorch extends the easyblock {_theirs[0]}'
    for unused in _theirs[1:]:
        yield f'{unused} is not used: of several files called pytorch.py, eb takes the first'


def count_failures(reports: Path) -> int:
    """Return the number of failed tests in a folder of reports, by the stock easyblock's own reader."""
    suites = importlib.import_module(STOCK_MODULE).get_test_results(reports)
    return sum(suite.failures + suite.errors for suite in suites.values())


def is_ours_in_use() -> bool:
    return hasattr(importlib.import_module(MODULE).EB_PyTorch, 'plugin')


def was_ours_given() -> bool:
    """Return whether ours is in --include-easyblocks, on the command line or in eb's configuration."""
    option = '--include-easyblocks='
    words = build_option('command_line') or ()
    lists = [shlex.split(word)[0][len(option):] for word in words if word.startswith(option)]
    return any(_is_ours(path) for text in lists for path in _called_pytorch(filter(None, text.split(','))))


def put_ours_on_top() -> Path:
    """Make eb use our easyblock, extending the one that was in use. Return the file of that one."""
    in_use = _file_of(MODULE)
    _theirs[:] = [in_use] * (in_use != _file_of(STOCK_MODULE))
    _load(MODULE, paths.EASYBLOCK)
    return in_use


def _being_included() -> list[str]:
    """Return the paths of --include-easyblocks. eb imports us as it reads its options, so only the stack has them."""
    frame = inspect.currentframe()
    while frame and frame.f_code is not include.include_easyblocks.__code__:
        frame = frame.f_back
    return list(frame.f_locals.get('paths', ())) if frame else []


def _called_pytorch(patterns: Iterable[str]) -> list[Path]:
    files = (path for path in expand_glob_paths(list(patterns)) if os.path.basename(path) == 'pytorch.py')
    return list(dict.fromkeys(Path(path).resolve() for path in files))


def _is_ours(file: Path) -> bool:
    """Return whether the file is our easyblock, of this or another release."""
    return b'from eb_pytorch.install.eb import' in file.read_bytes()


def _file_of(module: str) -> Path:
    spec: Any = importlib.util.find_spec(module)
    return Path(spec.origin).resolve()


def _load(name: str, file: Path) -> Any:
    spec: Any = importlib.util.spec_from_file_location(name, file)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    sys.modules[name] = module
    return module
