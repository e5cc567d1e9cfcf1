"""Read the files of /proc and /sys, any of which may be missing or closed to us."""
from __future__ import annotations

from pathlib import Path


def read(path: Path) -> str | None:
    try:
        return path.read_text(encoding='utf-8', errors='surrogateescape').strip()
    except (OSError, ValueError):
        return None
