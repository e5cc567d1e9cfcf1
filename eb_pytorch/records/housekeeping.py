"""Find what can be removed from a store and from a compile cache. Either folder may hold files that are not ours."""
from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

from eb_pytorch.records import attachments, model, store
from eb_pytorch.records.store import Store

# A draft that is this old has been left by a process that was killed.
DRAFT_SECONDS = 86400
_DRAFT, _LOG = re.compile(r'\.[0-9a-f]{16}\.tmp'), re.compile(r'(\S+)-\d+\.log')


def is_ours_to_remove(path: Path) -> bool:
    """Return whether this user made it. In a store that a group shares, each admin cleans up their own."""
    return os.getuid() in (0, path.lstat().st_uid)


def old_runs(runs: Store, before: float) -> Iterator[list[Path]]:
    """Yield the record and the attachments of each run that has ended, and was last written `before` that time."""
    for summary in runs.summaries():
        record = runs.folder / f'{summary.header.id}{store.SUFFIX}'  # a copy under another name is the user's
        if summary.end.status == model.RUNNING or not record.exists():
            continue
        started = summary.header.started
        if (started + (summary.end.wall_seconds or 0) if started else record.stat().st_mtime) < before:
            yield [record, *filter(_holds_only_attachments, [attachments.folder_of(record)])]


def leftovers(folder: Path, now: float) -> Iterator[list[Path]]:
    """Yield the drafts of killed processes, and the attachments of records that have been deleted."""
    orphans = (one for one in folder.glob('*.d') if store.OWN_ID.fullmatch(one.stem)
               and not one.with_suffix(store.SUFFIX).exists() and _holds_only_attachments(one))
    drafts = (one for one in folder.glob('.*.tmp') if _DRAFT.fullmatch(one.name) and one.is_file())
    return ([one] for one in (*orphans, *drafts) if now - one.stat().st_mtime > DRAFT_SECONDS)


def _holds_only_attachments(folder: Path) -> bool:
    if folder.is_symlink() or not folder.is_dir() or not all(map(Path.is_file, files := list(folder.iterdir()))):
        return False
    logs = [_LOG.fullmatch(file.name) for file in files
            if file.name not in attachments.NAMES and not _DRAFT.fullmatch(file.name)]
    suites = {unquote(log[1]) for log in logs if log}
    return all(logs) and (not suites or suites == set(
        attachments.findings_of_some(folder.with_suffix(store.SUFFIX), list(suites))))


def cache_entries(cache: Path) -> Iterator[Path]:
    """Yield the entries of a ccache, whoever has made them."""
    return (file for file in cache.glob('[0-9a-f]/[0-9a-f]/**/*') if re.fullmatch(r'[0-9a-z]{28,}[A-Z]?', file.name))


def is_in_namespace(entry: Path, namespace: str) -> bool:
    """Return whether the header of a ccache entry names this namespace. Its length comes before it, in one byte."""
    with suppress(OSError), entry.open('rb') as file:
        return bytes([len(namespace)]) + namespace.encode() in file.read(128)
    return False


def remove(paths: Iterable[Path]) -> None:
    for path in paths:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
