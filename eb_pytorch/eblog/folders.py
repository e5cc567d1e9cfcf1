"""Find the logs and records below a folder, which may be a whole tree of software."""
from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path

from eb_pytorch.errors import Say
from eb_pytorch.records import store

_OF_PYTORCH = re.compile(r'easybuild-PyTorch-v?\d+[.-].*\.log(\.\w+)?|easybuild-PyTorch-v?\d+\.log(\.\w+)?')
_COPY_OF_A_RECORD = re.compile(f'{store.COPY_PREFIX}.*{re.escape(store.SUFFIX)}')
_ANY_OTHER = re.compile(r'(?!easybuild-|\.).*\.(log|out|txt|jsonl)(\.(gz|bz2|xz))?')


def is_named_for_pytorch(file: Path) -> bool:
    return bool(_OF_PYTORCH.fullmatch(file.name) or _COPY_OF_A_RECORD.fullmatch(file.name))


def candidates(top: Path, warn: Say) -> Iterator[Path]:
    """Yield the files below `top` that may hold a run. In an install, only its easybuild folder is searched."""
    for name, subfolders, _ in os.walk(top, onerror=lambda error: warn(f'{error.filename} cannot be read.')):
        folder = Path(name)
        subfolders[:] = sorted(one for one in subfolders if not (folder / one).with_suffix(store.SUFFIX).is_file())
        if any((folder / 'easybuild').glob('easybuild-*.log*')):  # an install, of 100,000 files perhaps
            subfolders[:] = ['easybuild']
        else:
            yield from _in_one(folder)


def _in_one(folder: Path) -> list[Path]:
    """Return the candidates in one folder. Copies of records are left out if there are logs, which lead to them."""
    files = sorted(file for file in folder.iterdir() if file.is_file())
    logs, copies, others = ([file for file in files if pattern.fullmatch(file.name)]
                            for pattern in (_OF_PYTORCH, _COPY_OF_A_RECORD, _ANY_OTHER))
    return [*(logs or copies), *(file for file in others if file not in copies)]
