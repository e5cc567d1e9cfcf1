"""Keep the reports of passed suites outside the build folder, so that a later run of the same build can reuse them."""
from __future__ import annotations

import hashlib
import json
import os
import shutil
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from eb_pytorch import units
from eb_pytorch.records import model, record
from eb_pytorch.records.model import Header, Part

FORGET_AFTER_SECONDS = 60 * 86400
Fingerprint = Mapping[str, Mapping[str, str]]


class KeptSuite(NamedTuple):
    parts: list[Part]
    reports: list[Path]


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors='surrogateescape')).hexdigest()[:20]


def sha256(path: str | Path) -> str:
    checksum = hashlib.sha256()
    with open(path, 'rb') as file:
        while block := file.read(units.MIB):
            checksum.update(block)
    return checksum.hexdigest()


class KeptPasses:
    """A folder for each build, named by its fingerprint, with a folder for each suite that has passed in it."""

    def __init__(self, store: Path, name: str, fingerprint: Fingerprint) -> None:
        self._fingerprint = fingerprint
        self._text = json.dumps(fingerprint, sort_keys=True, indent=1)
        self._builds = store / 'passed' / quote(name, safe='')
        self._folder = self._builds / digest(self._text)

    def keep(self, run_id: str, parts: Sequence[Part], reports: Sequence[Path], reports_folder: Path) -> None:
        self.drop(parts[0].suite)
        if not reports:
            return
        draft = self._folder / f'.{os.urandom(4).hex()}.tmp'
        try:
            draft.mkdir(parents=True)
            (self._folder / 'build.json').write_text(self._text)
            sums = {str(file.relative_to(reports_folder)): sha256(file) for file in reports}
            for name in sums:
                _copy(reports_folder / name, draft / 'reports' / name)
            (draft / 'sha256.json').write_text(json.dumps(sums))
            (draft / 'parts').write_bytes(record.header_line(Header(run_id, '')) + b''.join(map(record.line_of, parts)))
            draft.rename(self._suite_folder(parts[0].suite))
        except OSError:
            # Another job with the same build may have kept this suite first, or have succeeded and cleared all.
            if draft.exists() and not self._suite_folder(parts[0].suite).exists() or not self._builds.exists():
                raise
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def drop(self, suite: str) -> None:
        shutil.rmtree(self._suite_folder(suite), ignore_errors=True)

    def restore(self, suite: str, reports_folder: Path) -> KeptSuite | None:
        """Put a suite's reports where the verdict reads them. None if anything of them is missing or changed."""
        folder, restored = self._suite_folder(suite), []
        try:
            sums = json.loads((folder / 'sha256.json').read_text())
            kept = record.Contents((folder / 'parts').read_bytes())
            counted = {(part.suite, part.status) for part in kept.parts if not part.run_again_because}
            if not sums or counted != {(suite, model.PASSED)}:
                return None
            for name, expected in sums.items():
                if os.path.isabs(name) or '..' in Path(name).parts:
                    raise ValueError(name)
                restored.append(_copy(folder / 'reports' / name, reports_folder / name))
                if sha256(restored[-1]) != expected:
                    raise ValueError(name)
        except (OSError, ValueError, AttributeError, record.BadRecord):
            for file in restored:
                file.unlink()
            return None
        return KeptSuite([part._replace(start=None, reused_from=kept.header.id) for part in kept.parts], restored)

    def why_nothing_is_kept(self) -> str:
        others = sorted(self._builds.glob('*/build.json'), key=os.path.getmtime)
        if self._folder.exists():
            return 'no suite of this build has been kept whole'
        with suppress(IndexError, OSError, ValueError, AttributeError):
            differences = self._differences(json.loads(others[-1].read_text()))
            return f'this build differs from the unfinished one in {differences}'
        return 'the store has no unfinished run of this build'

    def clear(self) -> None:
        """The install has succeeded. Builds for other CPUs or options keep theirs, for a while."""
        for folder in list(self._builds.glob('*')):
            with suppress(OSError):
                if folder == self._folder or time.time() - folder.stat().st_mtime > FORGET_AFTER_SECONDS:
                    shutil.rmtree(folder, ignore_errors=True)

    def _suite_folder(self, suite: str) -> Path:
        return self._folder / f'suite-{quote(suite, safe="")}'

    def _differences(self, earlier: Fingerprint) -> str:
        found = []
        for topic, values in self._fingerprint.items():
            before = earlier.get(topic, {})
            changed = sorted(name for name in {*values, *before} if values.get(name) != before.get(name))
            if changed:
                found.append(f'{topic} ({units.some_of(changed)})')
        return ', '.join(found)


def _copy(source: Path, target: Path) -> Path:
    target.parent.mkdir(parents=True, exist_ok=True)
    return shutil.copyfile(source, target)
