"""Digest the files that go into a build: its source, what its compilers read, and the software that it depends on."""
from __future__ import annotations

import hashlib
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Callable

from eb_pytorch import paths
from eb_pytorch.resume.identity import Places

NO_INPUT = ('__pycache__', '.git', '.pytest_cache', paths.OWN_FOLDER)
# How a program, a library, an object and an archive begin.
COMPILED_CODE = (b'\x7fELF', b'!<arch>\n')
PRECOMPILED_HEADERS = ('.gch', '.pch')


class Source:
    """The files of eb's build folder. They are read before the build and again after it, which may copy more in.

    `source` is the folder of setup.py. Files that are `left_out` are digested elsewhere.
    """

    def __init__(self, build_folder: Path, source: Path, places: Places, left_out: Callable[[Path], bool]) -> None:
        self._top, self._source, self._places, self._left_out = build_folder, source, places, left_out
        self._output = source / 'build'
        self._at_first = {path: (_stamp(path), _digest(_content(path))) for path in self._files()}

    def before_the_build(self) -> dict[str, str]:
        """Return a digest for each entry of the source folder."""
        return self._by_entry({path: digest for path, (_, digest) in self._at_first.items()})

    def after_the_build(self) -> dict[str, str]:
        """Return the same, with what is new. Left out is what the build compiled, which is never twice the same."""
        # In lib.*, setup.py has copies of all that it will pack, whoever made it.
        made = {os.path.basename(path) for folder in self._output.glob('*') if not folder.name.startswith('lib.')
                for path in (str(folder), *_walk(folder))}
        digests = {}
        for path in self._files():
            stamp, digest = self._at_first.get(path, (None, ''))
            if stamp == _stamp(path):
                digests[path] = digest
            elif stamp or not (path.is_relative_to(self._output) or path.name in made and _is_compiled_code(path)):
                digests[path] = self._portable_digest(path)
        return self._by_entry(digests)

    def others_read(self, files: Iterable[str]) -> dict[str, str]:
        """Return a digest for each folder of the `files` that are generated, or that lie outside the build folder."""
        by_folder: dict[str, list[str]] = {}
        for path in sorted({Path(os.path.realpath(file)) for file in files}):
            is_other = path.is_relative_to(self._output) or not path.is_relative_to(self._top)
            if is_other and path.suffix not in PRECOMPILED_HEADERS:
                by_folder.setdefault(self._places.removed_from(str(path.parent)), []).append(
                    f'{path.name} {self._portable_digest(path)}')
        return {folder: '\n'.join(lines) for folder, lines in by_folder.items()}

    def _files(self) -> Iterator[Path]:
        return (path for path in map(Path, _walk(self._top))
                if not (self._left_out(path) or path.parent.suffix == '.egg-info'))

    def _portable_digest(self, path: Path) -> str:
        """Return the digest of a file that may name the folders of this run. A job's id may be any number in it."""
        return _digest(os.fsencode(self._places._replace(job_id=None).removed_from(os.fsdecode(_content(path)))))

    def _by_entry(self, digests: dict[Path, str]) -> dict[str, str]:
        lines: dict[str, list[str]] = {}
        for path, digest in digests.items():
            name = os.path.relpath(path, self._source)
            entry = '/'.join(name.split('/')[:2 if name.startswith('../') else 1])
            lines.setdefault(entry, []).append(f'{name} {digest}')
        return {entry: _digest(os.fsencode('\n'.join(own))) for entry, own in lines.items()}


def of_installation(folder: str) -> str:
    """Return a digest that changes when any file below `folder` is written. To read them all would take too long."""
    return _digest(repr([(path, _stamp(path)) for path in _walk(folder)]).encode())


def _walk(top: str | Path) -> Iterator[str]:
    """Yield the files and links below `top`, and once those of each folder elsewhere that it links to."""
    walked = [Path(os.path.realpath(top))]

    def is_followed(link: str) -> bool:
        target = Path(link).resolve()
        # A folder above `top` holds all the other software too.
        if is_new := target not in walked[0].parents and not any(map(target.is_relative_to, walked)):
            walked.append(target)
        return is_new

    for folder, subfolders, names in os.walk(top, followlinks=True):
        links = {name for name in subfolders if os.path.islink(f'{folder}/{name}')}
        subfolders[:] = [name for name in sorted(subfolders)
                         if name not in NO_INPUT and (name not in links or is_followed(f'{folder}/{name}'))]
        yield from (f'{folder}/{name}' for name in sorted([*names, *links]))


def _stamp(path: str | Path) -> tuple[int | str, ...]:
    """Return the size and the times of a file, or where a link to a folder leads.

    An installer can set a file's mtime, but not its ctime.
    """
    with suppress(OSError):
        status = os.stat(path)
        if stat.S_ISDIR(status.st_mode):
            return (os.readlink(path),)
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return (0,)


def _content(path: Path) -> bytes:
    """Return the bytes of a file, or where a link to something else leads."""
    if path.is_file():
        return path.read_bytes()
    return os.fsencode(os.readlink(path)) if path.is_symlink() else b''


def _is_compiled_code(path: Path) -> bool:
    with suppress(OSError), path.open('rb') as file:
        return file.read(8).startswith(COMPILED_CODE)
    return False


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
