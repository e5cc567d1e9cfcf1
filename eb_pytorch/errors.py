"""The two ways a fault is handled: told to the user, or kept away from their install."""
from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Callable

Say = Callable[[str], None]


class UserError(Exception):
    """Bad input. The message names the cause and the way out, and is shown without a traceback."""


def is_from_a_signal(error: BaseException) -> bool:
    """Return whether a signal has raised this. eb turns SIGTERM into SystemExit."""
    return isinstance(error, (SystemExit, KeyboardInterrupt))


class Guard:
    """Keeps our faults from failing an install. Each activity warns of its first, and logs the traceback."""

    def __init__(self, warn: Say, log: Say = lambda text: None) -> None:
        self._warn, self._log = warn, log
        self._lock = threading.Lock()
        self._warned: set[str] = set()

    @contextmanager
    def __call__(self, activity: str, loss: str = 'Its record may be incomplete') -> Iterator[None]:
        try:
            yield
        except Exception as error:
            with self._lock:
                is_first = activity not in self._warned
                self._warned.add(activity)
            if is_first:
                with suppress(Exception):
                    self._warn(f'eb-pytorch could not {activity} ({type(error).__name__}: {error}). '
                               f'The install continues. {loss}.')
                    import traceback  # which the command would pay for at every start
                    self._log(traceback.format_exc())
