"""Give each running attempt a copy of the test folder, which the shim fills, and an empty TMPDIR."""
from __future__ import annotations

import getpass
import re
import tempfile
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import NamedTuple

from eb_pytorch.machine import core_files
from eb_pytorch.machine.sockets import LONGEST_TMPDIRS
from eb_pytorch.torch_side.eb_pytorch_copy import remove

VARIABLES = ('TMPDIR', 'TMP', 'TEMP')
INDUCTOR_VARIABLE = 'TORCHINDUCTOR_CACHE_DIR'


class Place(NamedTuple):
    """Where one attempt runs."""
    copy: Path
    others: int
    temporary_folder: Path
    variables: dict[str, str]


class Scratch:
    """Hands out the places. Inductor's caches stay shared by all, as in stock."""

    def __init__(self, copies: Path, shared: Path, for_core_files: Path | None = None) -> None:
        """`shared` is the TMPDIR that stock gives to every suite."""
        self.copies, self._shared, self._for_core_files = copies, shared, for_core_files
        self.in_use: list[Place] = []

    def enter(self) -> Place:
        taken = {place.copy.name for place in self.in_use}
        number = next(number for number in count() if str(number) not in taken)
        own, variables = self._make_a_temporary_folder(), {}
        with suppress(OSError, KeyError):  # a user may have no name
            caches = self._shared / ('torchinductor_' + re.sub(r'[\\/:*?"<>|]', '_', getpass.getuser()))
            variables[INDUCTOR_VARIABLE] = str(caches)
            # Inductor keeps these under TMPDIR, whatever its variable says.
            (headers := caches / 'precompiled_headers').mkdir(parents=True, exist_ok=True)
            (own / caches.name).mkdir()
            (own / caches.name / headers.name).symlink_to(headers)
        variables.update(dict.fromkeys(VARIABLES, str(own)))
        self.in_use.append(Place(self.copies / str(number), len(taken), own, variables))
        return self.in_use[-1]

    def leave(self, place: Place) -> None:
        self.in_use.remove(place)
        for folder in (place.copy, place.temporary_folder):
            core_files.move(folder, self._for_core_files)
        remove(place.temporary_folder)

    def _make_a_temporary_folder(self) -> Path:
        with suppress(OSError):  # beside eb's and as long as that, if we can
            if self._shared.samefile(tempfile.gettempdir()):
                return Path(tempfile.mkdtemp(prefix='eb-', dir=self._shared.parent))
        if any(0 <= most - len(bytes(self._shared)) < len('/XXXXXXXX') for most in LONGEST_TMPDIRS):
            raise OSError(0, 'the path of a folder in TMPDIR would be too long for a socket')
        self._shared.mkdir(parents=True, exist_ok=True)  # a cleaner may have removed it
        return Path(tempfile.mkdtemp(prefix='', dir=self._shared))
