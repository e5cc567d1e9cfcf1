"""Take the paths of the launcher out of installed files. A build may copy its variables into a script or a config."""
from __future__ import annotations

import mmap
import os
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path

# The clock of a file server may be behind ours.
SLACK_SECONDS = 3600


def remove(folder: Path, paths: Sequence[bytes], since: float) -> Iterator[Path]:
    """Remove the paths from the text files that were written `since`. Yield the binary files that have one."""
    common = os.path.commonprefix(paths) or b''
    for file in (Path(parent, name) for parent, _, names in os.walk(folder) for name in names):
        status = file.lstat()
        if not (stat.S_ISREG(status.st_mode) and status.st_size and status.st_ctime > since - SLACK_SECONDS):
            continue
        with file.open('rb') as opened, mmap.mmap(opened.fileno(), 0, prot=mmap.PROT_READ) as content:
            text = content[:] if content.find(common) >= 0 else b''
        if b'\0' in text:
            yield file
        elif text:
            for path in paths:
                text = text.replace(path, b'')
            file.chmod(status.st_mode | stat.S_IWUSR)
            file.write_bytes(text)
            file.chmod(status.st_mode)
