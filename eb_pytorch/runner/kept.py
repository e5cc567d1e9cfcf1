"""Keep the reports of passed suites outside the build folder, so that a later run of the same build can reuse them."""
from __future__ import annotations

import hashlib
import json
import os
import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from eb_pytorch import units
from eb_pytorch.compiling import identity
from eb_pytorch.compiling.identity import Fingerprint
from eb_pytorch.records import model, record
from eb_pytorch.records.model import Header, Part

FORGET_AFTER_SECONDS = 60 * 86400


class KeptSuite(NamedTuple):
    parts: list[Part]
    reports: list[Path]


def _sha256(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _text(fingerprint: Fingerprint) -> str:
    return json.dumps(fingerprint, sort_keys=True, indent=1)


class KeptPasses:
    """A folder for each build, named by its fingerprint, with a folder for each suite that has passed in it.

    Passes of format 1 lie under the coarser fingerprint of that time. They are still read, and never written.
    """

    def __init__(self, store: Path, name: str, fingerprint: Fingerprint, format_1_fingerprint: Fingerprint) -> None:
        self._fingerprint = fingerprint
        self._builds = store / 'passed' / quote(name, safe='')
        self._folder, self._format_1_folder = (self._builds / identity.digest(_text(one))
                                               for one in (fingerprint, format_1_fingerprint))
        self._has_used_format_1 = False

    def keep(self, run_id: str, parts: Sequence[Part], reports: Sequence[Path], reports_folder: Path) -> None:
        self.drop(parts[0].suite)
        if not reports:
            return
        target = _suite_folder(self._folder, parts[0].suite)
        draft = self._folder / f'.{os.urandom(4).hex()}.tmp'
        try:
            draft.mkdir(parents=True)
            (self._folder / 'build.json').write_text(_text(self._fingerprint))
            sums = {str(file.relative_to(reports_folder)): _sha256(file) for file in reports}
            for name in sums:
                _copy(reports_folder / name, draft / 'reports' / name)
            (draft / 'sha256.json').write_text(json.dumps(sums))
            (draft / 'parts').write_bytes(record.header_line(Header(run_id, '')) + b''.join(map(record.line_of, parts)))
            draft.rename(target)
        except OSError:
            # Another job with the same build may have kept this suite first, or have succeeded and cleared all.
            if draft.exists() and not target.exists() or not self._builds.exists():
                raise
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def drop(self, suite: str) -> None:
        for build in (self._folder, self._format_1_folder):
            shutil.rmtree(_suite_folder(build, suite), ignore_errors=True)

    def restore(self, suite: str, reports_folder: Path) -> KeptSuite | None:
        """Put a suite's reports where the verdict reads them. None if anything of them is missing or changed."""
        build = self._folder if _suite_folder(self._folder, suite).exists() else self._format_1_folder
        folder, restored = _suite_folder(build, suite), []
        try:
            sums = json.loads((folder / 'sha256.json').read_text())
            kept = record.RecordReader((folder / 'parts').read_bytes())
            counted = {(part.suite, part.status) for part in kept.parts if not part.run_again_because}
            if not sums or counted != {(suite, model.PASSED)}:
                return None
            for name, expected in sums.items():
                if os.path.isabs(name) or '..' in Path(name).parts:
                    raise ValueError(name)
                restored.append(_copy(folder / 'reports' / name, reports_folder / name))
                if _sha256(restored[-1]) != expected:
                    raise ValueError(name)
        except (OSError, ValueError, AttributeError, record.BadRecord):
            for file in restored:
                file.unlink()
            return None
        self._has_used_format_1 |= build == self._format_1_folder
        return KeptSuite([part._replace(start=None, reused_from=kept.header.id) for part in kept.parts], restored)

    def caveat(self) -> str:
        """To follow the line that says what is reused."""
        return ('. An earlier release kept them, which did not note hooks or the environment: if those have changed '
                'since, run without EB_PYTORCH_RESUME' if self._has_used_format_1 else '')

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
                is_ours = folder in (self._folder, self._format_1_folder)
                if is_ours or time.time() - folder.stat().st_mtime > FORGET_AFTER_SECONDS:
                    shutil.rmtree(folder, ignore_errors=True)

    def _differences(self, earlier: Fingerprint) -> str:
        found = []
        for topic, values in self._fingerprint.items():
            before = earlier.get(topic, {})
            changed = sorted(name for name in {*values, *before} if values.get(name) != before.get(name))
            if changed:
                found.append(f'{topic} ({units.some_of(changed)})')
        return ', '.join(found)


def _suite_folder(build: Path, suite: str) -> Path:
    return build / f'suite-{quote(suite, safe="")}'


def _copy(source: Path, target: Path) -> Path:
    target.parent.mkdir(parents=True, exist_ok=True)
    return shutil.copyfile(source, target)
