"""Find what can be removed from a store and from a compile cache."""
from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from eb_pytorch.records import attachments, model, store
from eb_pytorch.records.store import Store

# A draft that is this old has been left by a process that was killed.
DRAFT_SECONDS = 86400


def is_ours_to_remove(path: Path) -> bool:
    """Return whether this user made it. In a store that a group shares, each admin cleans up their own."""
    return os.getuid() in (0, path.lstat().st_uid)


def old_runs(runs: Store, before: float) -> Iterator[list[Path]]:
    """Yield the record and the attachments of each run that has ended, and was last written `before` that time."""
    for summary in runs.summaries():
        record = runs.path(summary.header.id)
        ended = summary.header.started + (summary.end.wall_seconds or 0) if summary.header.started else None
        if summary.end.status != model.RUNNING and (ended or record.stat().st_mtime) < before:
            yield [record, *filter(Path.exists, [attachments.folder_of(record)])]


def leftovers(folder: Path, now: float) -> Iterator[list[Path]]:
    """Yield the drafts of killed processes, and the attachments of records that have been deleted."""
    orphans = (one for one in folder.glob('*.d')
               if not one.with_suffix(store.SUFFIX).exists() and any(one.glob('*.jsonl')))
    drafts = (one for one in folder.glob('.*.tmp') if re.fullmatch(r'\.[0-9a-f]{16}\.tmp', one.name))
    return ([one] for one in (*orphans, *drafts) if now - one.stat().st_mtime > DRAFT_SECONDS)


def cache_entries(cache: Path, before: float) -> Iterator[list[Path]]:
    """Yield the entries of a ccache that were last used `before` that time. Whatever else is in its folder stays."""
    return ([file] for file in cache.glob('[0-9a-f]/[0-9a-f]/**/*')
            if re.fullmatch(r'[0-9a-z]{28,}[A-Z]?', file.name) and file.stat().st_mtime < before)


def remove(paths: Iterable[Path]) -> None:
    for path in paths:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
