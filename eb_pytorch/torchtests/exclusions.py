"""Check the names in excluded_tests against the source, before the compile."""
from __future__ import annotations

import difflib
import glob
import os
import re
import tarfile
from collections.abc import Iterable, Set
from pathlib import Path
from typing import NamedTuple

from eb_pytorch.torchtests import rules

_PLAIN_NAME = re.compile(r'\w[\w/.-]*')
_RUNNER_FILES = ('test/run_test.py', 'tools/testing/discover_tests.py')


class Source(NamedTuple):
    """What tells which names the runner takes."""
    files: Set[str]
    """The Python files below test/, named as suites are."""
    runner_code: str


def in_folder(source: Path) -> Source:
    files = glob.glob(f'{glob.escape(str(source))}/test/**/*.py', recursive=True)
    return Source({os.path.relpath(file, source / 'test').removesuffix('.py') for file in files}, ''.join(
        (source / name).read_text('utf-8', 'replace') for name in _RUNNER_FILES if (source / name).is_file()))


def in_archive(archive: Path) -> Source:
    files, code = set(), ''
    with tarfile.open(archive, 'r|*') as members:
        for member in members:
            name = member.name.removeprefix('./').partition('/')[2]
            if name.startswith('test/') and name.endswith('.py'):
                files.add(name.removeprefix('test/').removesuffix('.py'))
            if name in _RUNNER_FILES and member.isfile() and (content := members.extractfile(member)):
                code += content.read().decode(errors='replace')
    return Source(files, code)


def complaints(source: Source, version: str, entries: Iterable[str], makers: str = '',
               origin: str = 'excluded_tests') -> list[str]:
    """Name only what the runner is sure to refuse: a name that is no file, and that its code never mentions.

    Nor may the `makers` mention it: the commands and patches that can make the file later.
    """
    code = source.runner_code
    if not re.search(r'"--exclude",\s+nargs="\+",\s+choices=TESTS,', code):
        return []  # this runner does not check names in the way that we know
    words = ' '.join(entries).split()
    if not all(map(_PLAIN_NAME.fullmatch, words)):
        return []  # options or shell syntax: what follows them need not be a name
    suites = sorted(name for name in source.files if os.path.basename(name).startswith('test_'))
    # The names under cpp/ are programs that the compile has yet to make.
    return [_complaint(origin, name, version, suites) for name in words if not (
        rules.needs_the_build_folder(name) or name in source.files or f'"{name}"' in code
        or f"'{name}'" in code or f'{Path(name).name}.py' in makers)]


def _complaint(origin: str, name: str, version: str, suites: list[str]) -> str:
    nearest = difflib.get_close_matches(name, suites, 1, 0)
    return (f'{origin} names {name!r}, which PyTorch {version} does not have. '
            + (f'Did you mean {nearest[0]!r}?' if nearest else 'Remove it.'))
