"""The two ways a fault is handled: told to the user, or kept away from their install."""
from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Callable

Say = Callable[[str], None]


class UserError(Exception):
    """Bad input. The message names the cause and the way out, and is shown without a traceback."""


class Guard:
    """Keeps faults in bookkeeping from failing an install. The first one gives a warning, the rest are silent."""

    def __init__(self, warn: Say) -> None:
        self._warn = warn
        self._unused = threading.Lock()

    @contextmanager
    def __call__(self, activity: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self._unused.acquire(blocking=False):
                with suppress(Exception):
                    self._warn(f'eb-pytorch could not {activity} ({type(error).__name__}: {error}). '
                               'The install goes on, but its record may be incomplete.')
