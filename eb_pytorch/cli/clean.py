"""The clean command: what the store and the cache take, and what can go."""
from __future__ import annotations

import math
import os
import time
from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from eb_pytorch import settings, units
from eb_pytorch.cli import common
from eb_pytorch.compiling import cache
from eb_pytorch.errors import UserError
from eb_pytorch.machine import disks
from eb_pytorch.records import housekeeping, model
from eb_pytorch.report.document import Document, Table, count, size
from eb_pytorch.resume import kept

DAY = 86400


class Heap(NamedTuple):
    """One kind of thing that takes room."""
    what: str
    bytes: int
    to_remove: list[list[Path]]
    """The paths of each thing that can go."""

    @property
    def bytes_to_remove(self) -> int:
        return _bytes(path for paths in self.to_remove for path in paths)


def clean(arguments: Namespace) -> None:
    chosen, store, now = settings.load(os.environ), common.open_store(), time.time()
    before = None if arguments.older_than is None else now - arguments.older_than * DAY
    folder = chosen.ccache if isinstance(chosen.ccache, Path) else store.folder / cache.NAME
    if arguments.cache and arguments.yes and any(one.end.status == model.RUNNING for one in store.summaries()):
        raise UserError("An install is running, and may need the cache. Wait for it ('eb-pytorch status'), or leave "
                        'out --cache.')
    of_runs = [*housekeeping.old_runs(store, before or -math.inf), *housekeeping.leftovers(store.folder, now)]
    builds = kept.unwanted(store.folder, before or now - kept.FORGET_AFTER_SECONDS, store.is_running)
    heaps = [Heap('runs', _bytes([*store.folder.glob('*.jsonl'), *store.folder.glob('*.d')]), _own(of_runs)),
             Heap('kept test results', _bytes(store.folder.glob('passed*')), _own([one] for one in builds)),
             Heap('compile cache', _bytes(folder.glob('?')),
                  _own(housekeeping.cache_entries(folder, before or math.inf)) if arguments.cache else [])]
    rows = [{'what': heap.what, 'bytes': heap.bytes, 'items_to_remove': len(heap.to_remove),
             'bytes_to_remove': heap.bytes_to_remove, 'removed': arguments.yes} for heap in heaps]
    freed = units.size(sum(row['bytes_to_remove'] for row in rows))
    if arguments.yes:
        housekeeping.remove(path for heap in heaps for paths in heap.to_remove for path in paths)
    answer = (f'Removed {freed}.' if arguments.yes else f'--yes would remove {freed}.') if any(
        heap.to_remove for heap in heaps) else 'There is nothing of yours to remove. See --older-than and --cache.'
    table = Table('', ('what', 'takes', 'removed' if arguments.yes else 'to remove', 'which frees'), [
        (row['what'], size(row['bytes']), count(row['items_to_remove']), size(row['bytes_to_remove'])) for row in rows])
    common.show(arguments, lambda: rows,
                lambda: Document('', [answer], [table], [f'The store is {store.folder}, and the cache {folder}.']))


def _own(things: Iterable[list[Path]]) -> list[list[Path]]:
    return [paths for paths in things if housekeeping.is_ours_to_remove(paths[0])]


def _bytes(paths: Iterable[Path]) -> int:
    return int(sum(path.lstat().st_blocks * 512 + disks.taken_by(path).bytes for path in paths))
