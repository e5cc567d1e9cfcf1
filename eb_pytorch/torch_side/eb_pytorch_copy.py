"""A private copy of PyTorch's test folder and a TMPDIR, in which one attempt runs, and what it leaves in them.

Running suites would see one another's files in a shared folder. In a copy, each starts from a clean state, and a
listing shows what it wrote, whichever process or library did that.
"""
from __future__ import annotations

import errno
import filecmp
import json
import os
import re
import shutil
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

REPORTS, MANIFEST, TMPDIR = 'test-reports', 'manifest.json', '$TMPDIR/'
NOT_COPIED = ('__pycache__', '.pytest_cache', '.hypothesis', '.eb-pytorch', REPORTS)
# Stock shares these between all suites, so no test can rely on what they hold.
CACHES_IN_TMPDIR = ('torchinductor_', 'pytest-of-')
# A later case cannot guess these names, from multiprocessing, torch, gcc and NFS.
RANDOM_NAMES = re.compile(r'(pymp-|torch-shm-dir-|torch-file-|torchelastic_|\.nfs)[\w-]{6,}|cc[^\W_]{6}\.(s|o|res)')
FROM_TEMPFILE = re.compile('tmp[a-z0-9_]{8}')
# The start of a name, as in f'tmp_model_{number}.pt', that only looks like one from `tempfile`.
LOOKS_ALIKE = re.compile(r'''['"/](tmp[a-z0-9_]{4,8})''')
# Larger Python files make up most of the folder. The copies have hard links to one spare of each.
LARGEST_COPIED_SOURCE = 2**14
# A folder of this many empty files is a list of names, such as dynamo_expected_failures.
SHORTEST_LIST = 100
ROOM_FOR_COPIES = 10


class Original(NamedTuple):
    """The test folder of the source."""
    tests: Path
    fixed_names: tuple[str, ...]
    size: int
    """The bytes that one copy takes."""

    @classmethod
    def read(cls, tests: Path) -> Original:
        files = [tests / name for name, stamp in _stamps(str(tests)) if stat.S_ISREG(stamp[0])]
        texts = (file.read_text('latin-1') for file in files if file.suffix == '.py')
        return cls(tests, tuple({name for text in texts for name in LOOKS_ALIKE.findall(text)}),
                   sum(file.stat().st_blocks * 512 for file in files if not _is_shared(file)))


class Copy(NamedTuple):
    """One attempt's folders. The next attempt gets the same copy, if this one has left it clean."""
    folder: str
    temporary_folder: str

    def prepare(self, original: Original, reports: str, others: int, keeps_its_files: bool = False) -> Path:
        """Make the copy clean, and return its test folder. `others` is the number of copies that are in use."""
        tests = Path(self.folder, original.tests.parent.name, original.tests.name)
        if not keeps_its_files and (not Path(self.folder, MANIFEST).exists() or self.left_behind()):
            remove(self.folder)
            os.makedirs(self.folder)
            try:
                self._fill(original, tests.parent, others)
            except OSError:
                remove(self.folder)
                raise
        (tests / REPORTS).unlink(missing_ok=True)
        (tests / REPORTS).symlink_to(reports)
        return tests

    def left_behind(self) -> list[str]:
        """Return the files that were made, changed or removed since the copy was clean."""
        try:
            manifest = json.loads(Path(self.folder, MANIFEST).read_text())
        except OSError:
            return [MANIFEST]
        clean, now = manifest['files'], dict(_stamps(manifest['top']))
        changed = [name for name in clean if now.get(name) != clean[name]]
        made = [*(now.keys() - clean.keys()), *(name for name, _ in _stamps(self.temporary_folder, TMPDIR))]
        return sorted(changed + [name for name in made if not _is_random(name, tuple(manifest['fixed names']))])

    def _fill(self, original: Original, top: Path, others: int) -> None:
        # The others may be filled at this same moment, and the tests need room too.
        if shutil.disk_usage(self.folder).free < (ROOM_FOR_COPIES + others) * original.size:
            raise OSError(errno.ENOSPC, 'the build folder has too little room for a copy of the test folder')
        _mirror(original.tests.parent, top, Path(self.folder).with_name('shared'), only=original.tests.name)
        Path(self.folder, MANIFEST).write_text(json.dumps(
            {'top': str(top), 'files': dict(_stamps(str(top))), 'fixed names': original.fixed_names}))


def remove(folder: str | Path) -> None:
    """Remove a folder as far as that can be done, with the subfolders that a test has made read-only."""
    shutil.rmtree(folder, ignore_errors=True)
    for parent, subfolders, _ in os.walk(folder):
        for path in (Path(parent, name) for name in ('', *subfolders)):
            with suppress(OSError):
                if not path.is_symlink():
                    path.chmod(0o700)
    shutil.rmtree(folder, ignore_errors=True)


def _is_random(path: str, fixed_names: tuple[str, ...]) -> bool:
    return any(RANDOM_NAMES.fullmatch(name) or (FROM_TEMPFILE.match(name) and not name.startswith(fixed_names))
               for name in path.split('/'))


def _is_shared(file: Path) -> bool:
    return file.suffix == '.py' and file.stat().st_size > LARGEST_COPIED_SOURCE


def _mirror(source: Path, target: Path, spares: Path, only: str | None = None) -> None:
    """Copy a folder. With `only`, its other subfolders become links."""
    target.mkdir()
    for path in (path for path in source.iterdir() if path.name not in NOT_COPIED):
        new = target / path.name
        if path.is_symlink():
            new.symlink_to(path.resolve() if only else os.readlink(path))
        elif path.is_file() and _is_shared(path):
            _link(path, new, spares / path.name)
        elif path.is_file():
            shutil.copy2(path, new)
        elif path.is_dir() and only in (None, path.name) and not _is_a_list(path):
            _mirror(path, new, spares / path.name)
        else:
            new.symlink_to(path)


def _link(source: Path, target: Path, spare: Path) -> None:
    """Link to a spare of the file, which is renewed if a test has written to it. The original is never linked."""
    with suppress(OSError):
        if filecmp.cmp(source, spare) and source.stat().st_mode == spare.stat().st_mode:
            os.link(spare, target)
            return
    shutil.copy2(source, target)
    with suppress(OSError):  # not every file system has hard links, and another copy may be first
        spare.parent.mkdir(parents=True, exist_ok=True)
        spare.unlink(missing_ok=True)
        os.link(target, spare)


def _is_a_list(folder: Path) -> bool:
    files = list(folder.iterdir())
    return len(files) >= SHORTEST_LIST and not any(file.suffix == '.py' or file.lstat().st_size for file in files)


def _stamps(folder: str, prefix: str = '') -> Iterator[tuple[str, list[int]]]:
    """Yield each path below a folder, with its mode and, unless it is a folder, its size and time."""
    with suppress(OSError):
        for entry in list(os.scandir(folder)):
            with suppress(OSError):  # a process that the test has left may have removed it
                if entry.name in NOT_COPIED or (prefix == TMPDIR and entry.name.startswith(CACHES_IN_TMPDIR)):
                    continue
                status = entry.stat(follow_symlinks=False)
                if entry.is_dir(follow_symlinks=False):
                    yield prefix + entry.name, [status.st_mode]
                    yield from _stamps(entry.path, f'{prefix}{entry.name}/')
                else:
                    yield prefix + entry.name, [status.st_mode, status.st_size, status.st_mtime_ns]
