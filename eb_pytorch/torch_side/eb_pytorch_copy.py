"""A private copy of PyTorch's test folder and a TMPDIR, in which one attempt runs, and what it leaves in them.

Running suites would see one another's files in a shared folder. In a copy, each starts from a clean state, and a
listing shows what it wrote, whichever process or library did that.
"""
from __future__ import annotations

import errno
import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

REPORTS, MANIFEST = 'test-reports', 'manifest.json'
# Stock shares these between all suites, so no test can rely on what they hold.
CACHES = re.compile(rf'__pycache__|\.pytest_cache|\.hypothesis|\.eb-pytorch|{REPORTS}|torchinductor_.*|pytest-of-.*')
# A later case cannot guess these names, from multiprocessing, torch, gcc and NFS.
RANDOM_NAMES = re.compile(r'(pymp-|torch-shm-dir-|torch-file-|torchelastic_|\.nfs)[\w-]{6,}|cc[^\W_]{6}\.(s|o|res)')
FROM_TEMPFILE = re.compile('tmp[a-z0-9_]{8}')
# Python files make up nine tenths of the folder, and no test writes into a large one.
LARGEST_COPIED_SOURCE = 2**14
# A folder of this many empty files is a list of names, such as dynamo_expected_failures.
SHORTEST_LIST = 100
ROOM_FOR_COPIES = 10


class Original(NamedTuple):
    """The test folder of the source."""
    tests: Path
    fixed_names: list[str]
    """The words in its Python files that only look like names from `tempfile`, such as tmp_results."""

    @classmethod
    def read(cls, tests: Path) -> Original:
        texts = (file.read_text('latin-1') for file in tests.rglob('*.py') if file.is_file())
        return cls(tests, sorted({name for text in texts for name in FROM_TEMPFILE.findall(text)}))


class Copy(NamedTuple):
    """One attempt's folders. The next attempt gets the same copy, if this one has left it clean."""
    folder: str
    temporary_folder: str

    def prepare(self, original: Original, reports: str, is_spare: bool, keeps_its_files: bool = False) -> Path:
        """Make the copy clean, and return its test folder. A spare copy is refused if the disk is nearly full."""
        tests = Path(self.folder, original.tests.parent.name, original.tests.name)
        if not keeps_its_files and (not Path(self.folder, MANIFEST).exists() or self.left_behind()):
            shutil.rmtree(self.folder, ignore_errors=True)
            os.makedirs(self.folder)
            try:
                self._fill(original, tests.parent, is_spare)
            except OSError:
                shutil.rmtree(self.folder, ignore_errors=True)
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
        made = [*(now.keys() - clean.keys()), *(name for name, _ in _stamps(self.temporary_folder, '$TMPDIR/'))]
        return sorted(changed + [name for name in made if not _is_random(name, manifest['fixed names'])])

    def _fill(self, original: Original, top: Path, is_spare: bool) -> None:
        size = _mirror(original.tests.parent, top, only=original.tests.name)
        if is_spare and shutil.disk_usage(top).free < ROOM_FOR_COPIES * size:
            raise OSError(errno.ENOSPC, 'the build folder has little room for more copies of the test folder')
        Path(self.folder, MANIFEST).write_text(json.dumps(
            {'top': str(top), 'files': dict(_stamps(str(top))), 'fixed names': original.fixed_names}))


def _is_random(path: str, fixed_names: list[str]) -> bool:
    return any(RANDOM_NAMES.fullmatch(name) or ((found := FROM_TEMPFILE.match(name)) and found[0] not in fixed_names)
               for name in path.split('/'))


def _mirror(source: Path, target: Path, only: str | None = None) -> int:
    """Copy a folder, and return the bytes that this took. With `only`, its other subfolders become links."""
    target.mkdir()
    size = 0
    for path in source.iterdir():
        if CACHES.fullmatch(path.name):
            continue
        new = target / path.name
        if path.is_symlink():
            new.symlink_to(path.resolve() if only else os.readlink(path))
        elif path.is_file():
            size += _copy_file(path, new)
        elif path.is_dir() and only in (None, path.name) and not _is_a_list(path):
            size += _mirror(path, new)
        else:
            new.symlink_to(path)
    return size


def _copy_file(source: Path, target: Path) -> int:
    size = source.stat().st_size
    if source.suffix == '.py' and size > LARGEST_COPIED_SOURCE:
        with suppress(OSError):  # not every file system has hard links
            os.link(source, target)
            return 0
    shutil.copy2(source, target)
    return size


def _is_a_list(folder: Path) -> bool:
    files = list(folder.iterdir())
    return len(files) >= SHORTEST_LIST and not any(file.suffix == '.py' or file.lstat().st_size for file in files)


def _stamps(folder: str, prefix: str = '') -> Iterator[tuple[str, list[int]]]:
    """Yield each path below a folder, with its mode and, unless it is a folder, its size and time."""
    with suppress(OSError):
        for entry in list(os.scandir(folder)):
            with suppress(OSError):  # a process that the test has left may have removed it
                if CACHES.fullmatch(entry.name):
                    continue
                status = entry.stat(follow_symlinks=False)
                if entry.is_dir(follow_symlinks=False):
                    yield prefix + entry.name, [status.st_mode]
                    yield from _stamps(entry.path, f'{prefix}{entry.name}/')
                else:
                    yield prefix + entry.name, [status.st_mode, status.st_size, status.st_mtime_ns]
