"""Give generated headers with the same text the same time, so that every build preprocesses to the same text.

Under `#pragma once`, GCC takes two files for one if they have the same text and were written in the same second.
PyTorch generates such twins for the operators that have no native function, and ATen.h includes them all. Left alone,
the clock would decide whether the files that include it can come from the cache.
"""
from __future__ import annotations

import os
from collections import defaultdict
from pathlib import Path

FOLDER = 'build/aten/src/ATen/ops'


class Twins:
    """The generated headers of one source folder."""

    def __init__(self, source_folder: Path) -> None:
        self._folder = source_folder / FOLDER
        self._looked_at: int | None = None

    def align(self) -> None:
        """Give each header the time of its latest twin, if a file has been added since the last call."""
        if not self._folder.is_dir() or self._looked_at == (changed := self._folder.stat().st_mtime_ns):
            return
        self._looked_at, by_text = changed, defaultdict(list)
        for header in self._folder.glob('*_native.h'):
            by_text[header.read_bytes()].append(header)
        for twins in (headers for text, headers in by_text.items() if text and len(headers) > 1):
            # An earlier time could hide a change from Ninja.
            latest = max(header.stat().st_mtime_ns for header in twins)
            for header in twins:
                os.utime(header, ns=(latest, latest))
