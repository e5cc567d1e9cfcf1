"""A TMPDIR for each suite while it runs, so that what one leaves there cannot fail the next."""
from __future__ import annotations

import getpass
import re
import shutil
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path

VARIABLES = ('TMPDIR', 'TMP', 'TEMP')
INDUCTOR_VARIABLE = 'TORCHINDUCTOR_CACHE_DIR'


class Scratch:
    """The pieces of a file share their folder, as its cases do in stock. Inductor's caches stay shared by all."""

    def __init__(self, shared: Path) -> None:
        """`shared` is eb's own temporary folder, which stock gives to every suite."""
        self._shared = shared
        self._folders: dict[str, Path] = {}
        self._users: Counter[str] = Counter()

    def enter(self, suite: str) -> dict[str, str]:
        """Return the variables for an attempt that starts. There are none if no folder can be made."""
        self._users[suite] += 1
        with suppress(OSError, KeyError):  # a user may have no name
            caches = self._shared / ('torchinductor_' + re.sub(r'[\\/:*?"<>|]', '_', getpass.getuser()))
            if suite not in self._folders:
                # Beside eb's and as long as that: the path of a socket in it may have only 107 characters.
                self._folders[suite] = own = Path(tempfile.mkdtemp(prefix='eb-', dir=self._shared.parent))
                # Inductor keeps these under TMPDIR, whatever its variable says.
                (headers := caches / 'precompiled_headers').mkdir(parents=True, exist_ok=True)
                (own / caches.name).mkdir()
                (own / caches.name / headers.name).symlink_to(headers)
            return {**dict.fromkeys(VARIABLES, str(self._folders[suite])), INDUCTOR_VARIABLE: str(caches)}
        return {}

    def leave(self, suite: str) -> None:
        self._users[suite] -= 1
        if not self._users[suite] and suite in self._folders:
            shutil.rmtree(self._folders.pop(suite), ignore_errors=True)
