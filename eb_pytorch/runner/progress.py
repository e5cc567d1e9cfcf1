"""What the terminal shows during the test step."""
from __future__ import annotations

from collections.abc import Iterable, Sequence

from eb_pytorch import units
from eb_pytorch.errors import Say
from eb_pytorch.records import model
from eb_pytorch.records.model import Part

SILENCE_SECONDS = 600


class Progress:
    def __init__(self, say: Say, now: float) -> None:
        self._say, self._last_line = say, now
        self.total = 0
        self._done: set[str] = set()

    def suite_done(self, now: float, parts: Sequence[Part]) -> None:
        (suite,) = model.gather_suites(parts, {parts[0].suite: None}, live=False).values()
        self._done.add(suite.name)
        attempt = ' on its second attempt' if suite.second_chance else ''
        self._line(now, f'{suite.name}: {suite.status}{attempt} ({units.duration(suite.wall_seconds)})')

    def reused(self, suites: Iterable[str]) -> None:
        self._done.update(suites)

    def break_silence(self, now: float, running: Iterable[str]) -> None:
        if now - self._last_line > SILENCE_SECONDS:
            self._line(now, f'running {units.some_of(running) or "nothing"}')

    def _line(self, now: float, text: str) -> None:
        self._last_line = now
        self._say(f'[{len(self._done)}/{self.total or "?"}] {text}')
