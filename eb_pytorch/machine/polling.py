"""Call a function again and again in a thread of its own."""
from __future__ import annotations

import threading
from typing import Callable

# A call on a dead file server never returns.
LONGEST_WAIT_SECONDS = 10.0


class Poller:
    """A thread that calls `look` every so many seconds, from now until `stop`."""

    def __init__(self, look: Callable[[], None], seconds: float, name: str) -> None:
        self._is_over = threading.Event()

        def keep_looking() -> None:
            while not self._is_over.wait(seconds):
                look()

        self._thread = threading.Thread(target=keep_looking, name=f'eb-pytorch: {name}', daemon=True)
        self._thread.start()

    def stop(self) -> bool:
        """End the thread, and return whether it has ended."""
        self._is_over.set()
        self._thread.join(LONGEST_WAIT_SECONDS)
        return not self._thread.is_alive()
