"""Tell the record and the terminal how the compile goes."""
from __future__ import annotations

import threading
from collections.abc import Iterable, Mapping

from eb_pytorch import units
from eb_pytorch.compiling.ninja import Failure
from eb_pytorch.compiling.progress import Progress
from eb_pytorch.errors import Say
from eb_pytorch.recording.recorder import Recorder
from eb_pytorch.records import model
from eb_pytorch.records.model import Compile, CompiledFile

SHORTEST_INTERVAL, LONGEST_INTERVAL = 0.5, 30.0
LINES, SILENCE_SECONDS = 10, 300


class Tracker:
    """The gate's thread feeds it. eb's own calls `failed` and `sum_up` when a build command has ended."""

    def __init__(self, progress: Progress, cache: str | None, recorder: Recorder, say: Say) -> None:
        self._progress, self._recorder, self._say = progress, recorder, say
        self._lock = threading.Lock()
        self._recorded = self._shown = Compile(cache=cache)
        self._failure: Failure | None = None
        self._has_news = self._is_interrupted = False

    def planned(self, outputs: Iterable[str]) -> None:
        with self._lock:
            self._progress.plan(outputs)
            self._has_news = True

    def ended(self, file: CompiledFile) -> None:
        with self._lock:
            self._recorder.attach(file)
            self._progress.add(file)
            self._has_news = True
        if file.status == model.KILLED:
            self._say(f'the compiler of {file.name} was killed at {units.size(file.peak_memory_bytes)}; '
                      'a killed compile is run again, alone and once')

    def failed(self, failure: Failure) -> None:
        with self._lock:
            self._failure = None if self._is_interrupted else self._failure or failure
            self._has_news = True

    def interrupted(self) -> None:
        with self._lock:
            self._failure, self._is_interrupted, self._has_news = None, True, True

    @property
    def compiled(self) -> int:
        with self._lock:
            return self._progress.done - self._progress.cached

    def tick(self, now: float, running: Mapping[str, float]) -> None:
        """Dense at first, as the samples are."""
        with self._lock:
            interval = min(LONGEST_INTERVAL, max(SHORTEST_INTERVAL, now / 200))
            if (self._has_news or running) and now - self._recorded.time >= interval:
                self._record(now, self._progress.seconds_left(now, running))
                self._show_now_and_then()

    def sum_up(self) -> None:
        with self._lock:
            if self._has_news:
                self._record(self._recorder.now(), None)
            state = self._recorded
        if state.error_file:
            self._say(f'the compile failed in {state.error_file}: {state.error_text}')
        elif state.done:
            hits = f', and {state.cached} came from the cache' if state.cache else ''
            self._say(f'{units.plural(state.done - state.cached, "file")} compiled{hits}')

    def _record(self, now: float, seconds_left: float | None) -> None:
        progress, failure = self._progress, self._failure
        self._recorded = self._recorded._replace(
            time=now, done=progress.done, total=progress.total, cached=progress.cached, seconds_left=seconds_left,
            error_file=failure.file if failure else None, error_text=failure.text if failure else None)
        self._recorder.add(self._recorded)
        self._has_news = False

    def _show_now_and_then(self) -> None:
        state, shown = self._recorded, self._shown
        has_advanced = state.total and (not shown.total or (state.done - shown.done) * LINES >= state.total)
        if has_advanced or state.time - shown.time > SILENCE_SECONDS:
            self._shown = state
            hits = f', {state.cached} from the cache' if state.cached else ''
            left = f', about {units.duration(state.seconds_left)} left' if state.seconds_left else ''
            self._say(f'compiling: {state.done} of {state.total or "?"} files done{hits}{left}')
