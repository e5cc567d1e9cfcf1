"""The test processes' end of an attempt's journal. runner/node/journal.py describes its lines, and reads them in eb."""
from __future__ import annotations

import json
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Callable

if TYPE_CHECKING or __package__:
    from eb_pytorch.torch_side.eb_pytorch_copy import Copy
else:
    from eb_pytorch_copy import Copy

UTILITIES = 'torch.testing._internal.common_utils'
# What PyTorch's runner makes of a process that it has had to kill.
TIMED_OUT = 124
MOST_NAMES = 5


class SharedJournal:
    """eb appends to the journal too, to take cases for another process.

    A case belongs to whoever names it first. Both sides append and then read, so they agree without a lock or a wait.
    """

    def __init__(self, path: str, copy: Copy) -> None:
        self._path, self._copy, self._bytes_read = path, copy, 0
        self._is_ours: dict[str, bool] = {}
        self.has_the_list = self._has_left = False
        self._catch_up()

    def note(self, *lines: Sequence[object]) -> None:
        """Append lines in one write. The file is opened each time, because a test may close any descriptor."""
        with suppress(OSError), open(self._path, 'ab', buffering=0) as file:
            file.write(''.join(json.dumps(line) + '\n' for line in lines).encode())

    def note_what_is_left(self, orphans: Callable[[], list[str]] = list) -> None:
        if not self._has_left and (names := orphans() or self._copy.left_behind()):
            self._has_left = True
            self.note(['left', names[:MOST_NAMES]])

    def note_exits(self, is_for_one_case: bool, orphans: Callable[[], list[str]] = list) -> None:
        """From now on, note how each test process that PyTorch starts from this one exits, and what it leaves."""
        utilities: Any = sys.modules[UTILITIES]
        shell: Callable[..., int] = utilities.shell

        def noting(*arguments: Any, **keywords: Any) -> int:
            status = TIMED_OUT
            try:
                status = shell(*arguments, **keywords)
                return status
            finally:
                self.note_what_is_left(orphans)
                self.note(['exit', status, is_for_one_case])

        utilities.shell = noting

    def claim(self, case: str, kind: str = 'claim') -> bool:
        """Name the case in a line of this kind, and return whether it is ours to run."""
        if self.is_ours(case):
            self.note([kind, case])
            self._catch_up()
        return self.is_ours(case)

    def is_ours(self, case: str) -> bool:
        return self._is_ours.get(case, True)

    def _catch_up(self) -> None:
        with suppress(OSError), open(self._path, 'rb') as file:
            file.seek(self._bytes_read)
            for line in file:
                if not line.endswith(b'\n'):
                    return
                self._bytes_read += len(line)
                self.has_the_list |= line.startswith(b'["listed"')
                if line.startswith((b'["take"', b'["start"', b'["claim"')):
                    with suppress(ValueError):
                        kind, case = json.loads(line)
                        self._is_ours.setdefault(case, kind != 'take')
