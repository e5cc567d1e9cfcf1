"""Save the core files of crashed tests, whose folders are about to be removed."""
from __future__ import annotations

import shutil
import tempfile
from contextlib import suppress
from pathlib import Path


def move(folder: Path, target: Path | None) -> None:
    """Move the core files below `folder` to `target`, if there is one. Each gets a name of its own."""
    if not target:
        return
    for file in folder.rglob('core*'):
        with suppress(OSError):
            with file.open('rb') as content:
                header = content.read(18)
            if header.startswith(b'\x7fELF') and header[16:] in (b'\4\0', b'\0\4'):
                target.mkdir(parents=True, exist_ok=True)
                shutil.move(file, Path(tempfile.mkdtemp(prefix='', dir=target), file.name))
