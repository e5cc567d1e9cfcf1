"""Check the names in excluded_tests against the source, before the compile."""
from __future__ import annotations

import difflib
import glob
import re
from collections.abc import Iterable
from pathlib import Path

from eb_pytorch.errors import UserError

_PLAIN_NAME = re.compile(r'\w[\w/.-]*')


def check(source: Path, version: str, entries: Iterable[str], commands: str = '') -> None:
    """Refuse only what the runner is sure to refuse: a name that is no file, and that its code never mentions.

    Nor may the easyconfig's `commands` mention it: they can make the file later.
    """
    tests = source / 'test'
    code = ''.join(path.read_text(encoding='utf-8', errors='replace')
                   for path in (tests / 'run_test.py', source / 'tools/testing/discover_tests.py') if path.is_file())
    if not re.search(r'"--exclude",\s+nargs="\+",\s+choices=TESTS,', code):
        return  # this runner does not check names in the way that we know
    words = ' '.join(entries).split()
    if not all(map(_PLAIN_NAME.fullmatch, words)):
        return  # options or shell syntax: what follows them need not be a name
    # The names under cpp/ are programs that the compile has yet to make.
    unknown = [name for name in words if not (name.startswith('cpp/') or (tests / f'{name}.py').exists()
                                              or f'"{name}"' in code or f"'{name}'" in code
                                              or f'{Path(name).name}.py' in commands)]
    if unknown:
        files = glob.glob(f'{glob.escape(str(tests))}/**/test_*.py', recursive=True)
        suites = [str(Path(file).relative_to(tests).with_suffix('')) for file in files]
        raise UserError(' '.join(_complaint(name, version, suites) for name in unknown))


def _complaint(name: str, version: str, suites: list[str]) -> str:
    nearest = difflib.get_close_matches(name, suites, 1, 0)
    return (f'excluded_tests names {name!r}, which PyTorch {version} does not have. '
            + (f'Did you mean {nearest[0]!r}?' if nearest else 'Remove it.'))
