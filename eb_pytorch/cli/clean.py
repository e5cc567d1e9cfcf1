"""The clean command: what the store and the cache take, and what can go."""
from __future__ import annotations

import math
import os
import shlex
import time
from argparse import Namespace
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from eb_pytorch import settings, units
from eb_pytorch.cli import common
from eb_pytorch.compiling import cache
from eb_pytorch.errors import UserError
from eb_pytorch.machine import disks
from eb_pytorch.records import housekeeping
from eb_pytorch.report.document import Document, Entry, Table, count, size
from eb_pytorch.resume import kept

DAY = 86400


class Heap(NamedTuple):
    """One kind of thing that takes room."""
    what: str
    bytes: int
    to_remove: list[list[Path]]
    """The paths of each thing that can go."""
    folder: Path | None = None
    """The folder to name in place of the paths, where those are thousands of digests."""

    @property
    def paths(self) -> list[Path]:
        return [path for paths in self.to_remove for path in paths]

    def names(self) -> list[str]:
        if self.folder:
            return [f'{units.plural(len(self.paths), "file")} in {self.folder}']
        return list(map(str, self.paths))


def clean(arguments: Namespace) -> None:
    chosen, store, now = settings.load(os.environ), common.open_store(), time.time()
    before = None if arguments.older_than is None else now - arguments.older_than * DAY
    given = chosen.ccache if isinstance(chosen.ccache, Path) else os.environ.get('CCACHE_DIR')
    folder = cache.folder_of(cache.in_path(), Path(given) if given else None, store.folder / cache.NAME)
    running = store.running()
    if arguments.cache and arguments.yes and running:
        raise UserError("An install is running, and may need the compile cache. Wait for it to end ('eb-pytorch "
                        "status' shows it), or leave out --cache.")
    leftovers = list(housekeeping.leftovers(store.folder, now))
    builds = kept.unwanted(store.folder, before or now - kept.FORGET_AFTER_SECONDS, running)
    entries = list(housekeeping.cache_entries(folder))
    own_entries = [one for one in entries if arguments.cache and housekeeping.is_in_namespace(one, cache.NAMESPACE)]
    heaps = [
        Heap('runs', _bytes(path for paths in (*housekeeping.old_runs(store, math.inf), *leftovers) for path in paths),
             _own([*housekeeping.old_runs(store, before or -math.inf), *leftovers])),
        Heap('kept test results', _bytes(kept.all_builds(store.folder)), _own([one] for one in builds)),
        Heap('compile cache', _bytes(entries),
             _own([one] for one in own_entries if one.stat().st_mtime < (before or math.inf)), folder)]
    rows = [{'what': heap.what, 'bytes': heap.bytes, 'items_to_remove': len(heap.to_remove),
             'bytes_to_remove': _bytes(heap.paths), 'removed': arguments.yes, 'paths': list(map(str, heap.paths))}
            for heap in heaps]
    notes = [f'The store is {store.folder}, and the compile cache is {folder}.']
    if running:
        notes.append('The test results that are saved for an easyconfig stay while it is being installed or tested.')
    if arguments.cache and len(own_entries) < len(entries):
        notes.append(f'{units.plural(len(entries) - len(own_entries), "file")} in the cache may belong to other '
                     'software, or to an earlier release of the plugin. To empty the whole cache, run: '
                     f'ccache --dir {shlex.quote(str(folder))} --clear')
    if arguments.yes:
        housekeeping.remove(path for heap in heaps for path in heap.paths)
    common.show(arguments, lambda: rows, lambda: _document(heaps, rows, arguments.yes)._replace(footnotes=notes))


def _document(heaps: Sequence[Heap], rows: Sequence[dict[str, Any]], is_done: bool) -> Document:
    freed = units.size(sum(row['bytes_to_remove'] for row in rows))
    answer = f'Removed {freed}.' if is_done else f'With --yes, this command would remove {freed}.'
    if not any(heap.to_remove for heap in heaps):
        answer = 'There is nothing of yours to remove. Add --older-than or --cache to remove more.'
    table = Table('', ('what', 'size', 'removed' if is_done else 'to remove', 'space freed'), [
        (row['what'], size(row['bytes']), count(row['items_to_remove']), size(row['bytes_to_remove'])) for row in rows])
    return Document('', [answer], [table],
                    entries=[Entry(heap.what, list(heap.names())) for heap in heaps if heap.to_remove])


def _own(things: Iterable[list[Path]]) -> list[list[Path]]:
    return [paths for paths in things if housekeeping.is_ours_to_remove(paths[0])]


def _bytes(paths: Iterable[Path]) -> int:
    return int(sum(path.lstat().st_blocks * 512 + disks.taken_by(path).bytes for path in paths))
