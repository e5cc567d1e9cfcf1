"""Which Python files of the test folder can affect which suite, so that a patch of one need not run all again."""
from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable
from pathlib import Path, PurePath

# pytest, the runner or a handler loads these for any suite.
LOADED_BY_NAME = ('conftest', 'run_test', '__init__', 'setup')
# Also in the text of a `python -c`. torch has modules called testing and utils too.
_IMPORT = re.compile(
    rb"""[\n'";:][ \t]*(?:from (?!torch\b)([\w.]+) import|import(?! torch(?:\.[\w.]+)?(?: as \w+)?\s)) """
    rb'(\([^)]*\)|(?:.*\\\n)*.*)')
# As in import_module('inductor.test_x'), or in a command that starts another file.
_QUOTED_SUITE, _QUOTED_FILE = re.compile(rb"""test_\w+(?=['"])"""), re.compile(rb"""\.py['"]""")
# As in importorskip('helper'), mock.patch('helper.name') or `python -m helper`.
_LOADED = re.compile(rb"""(?:(?:import\w*|patch|resolve_name)\(\s*['"]|-m['", \t\n]+)(?!torch\b)([\w.]+)""")
# A module or a file whose name is computed, as in import_module(name) or f'{name}.py', may be any.
_COMPUTED = re.compile(
    rb"""import(?:_module|__)\((?!\s*(?:f?['"]torch\.|['"][\w.]+['"]\s*[,)]))|(?:[}*'"]|%s)\.py['"]"""
    rb'|spec_from_file_location\(|SourceFileLoader\(|\brun_(?:path|module)\(|loadTestsFromName')
ANY_FILE = '*'


def _is_a_suite(file: PurePath) -> bool:
    return file.stem.startswith('test_') or file.stem.endswith('_test')


def _names(file: PurePath, text: bytes) -> set[str]:
    found = [part for parts in _IMPORT.findall(text) for part in parts] + _LOADED.findall(text)
    if file.stem != 'run_test':  # which names every suite, and is changed by none of them
        found += _QUOTED_SUITE.findall(text)
        ends = (suffix.start() for suffix in _QUOTED_FILE.finditer(text))
        found += [re.split(rb'\W', text[max(0, end - 200):end])[-1] for end in ends]
    names = set(re.findall(r'\w+', b' '.join(found).decode(errors='replace')))
    return names | {ANY_FILE} if file.stem != 'run_test' and _COMPUTED.search(text) else names


class TestSources:
    """A file affects itself, and each file that names it or computes a name, directly or through others.

    Folders are not told apart.
    """

    def __init__(self, folder: Path, earlier: TestSources | None = None) -> None:
        """Read the test folder.

        Finding the names takes seconds, so those of files that are as they were `earlier` are taken over.
        """
        self._digests: dict[PurePath, bytes] = {}
        self._names_in: dict[PurePath, set[str]] = {}
        self._by_name: dict[str, list[PurePath]] = {}
        for path in filter(Path.is_file, folder.rglob('*.py')):
            file, text = path.relative_to(folder), b'\n' + path.read_bytes()
            self._digests[file] = digest = hashlib.sha256(bytes(file) + text).digest()
            self._by_name.setdefault(file.stem, []).append(file)
            self._names_in[file] = (earlier._names_in[file] if earlier and earlier._digests.get(file) == digest
                                    else _names(file, text))

    def common(self) -> dict[str, str]:
        """Return the digests of the files that may affect any suite.

        These are the files that are loaded by name, and helpers whose users cannot be told.
        """
        named = set().union(*self._names_in.values())
        with_suites = {file.parent for file in self._digests if _is_a_suite(file)}
        untraced = {file for file in self._digests
                    if not _is_a_suite(file) and (file.stem not in named or file.parent not in with_suites)}
        loaded = self._reached_from(file for name in LOADED_BY_NAME for file in self._by_name.get(name, ()))
        return {str(file): self._digests[file].hex()
                for file in untraced | {file for file in loaded if file.stem == 'run_test' or not _is_a_suite(file)}}

    def files_of(self, suite: str) -> set[PurePath]:
        """Return the files that can affect a suite.

        A suite without a file of its own has a handler, which may run any.
        """
        own = PurePath(f'{suite}.py')
        return self._reached_from([own]) if own in self._digests else set(self._digests)

    def digest_of(self, suite: str) -> str:
        return hashlib.sha256(b''.join(sorted(map(self._digests.__getitem__, self.files_of(suite))))).hexdigest()[:16]

    def _reached_from(self, first: Iterable[PurePath]) -> set[PurePath]:
        reached = set(first)
        waiting = list(reached)
        while waiting:
            names = self._names_in[waiting.pop()]
            if ANY_FILE in names:
                return set(self._digests)
            new = {file for name in names & self._by_name.keys() for file in self._by_name[name]} - reached
            reached |= new
            waiting += new
        return reached
