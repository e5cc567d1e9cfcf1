"""Tell the record and the terminal how the compile goes."""
from __future__ import annotations

import threading
from collections.abc import Iterable, Mapping

from eb_pytorch import units
from eb_pytorch.compiling import failure
from eb_pytorch.compiling.misses import Misses
from eb_pytorch.compiling.progress import Progress
from eb_pytorch.compiling.tasks import Task
from eb_pytorch.errors import Say
from eb_pytorch.machine.disks import Watch
from eb_pytorch.records import model
from eb_pytorch.records.model import Compile, CompiledFile
from eb_pytorch.records.recorder import Recorder

SHORTEST_INTERVAL, LONGEST_INTERVAL = 0.5, 30.0
LINES, SILENCE_SECONDS = 10, 300


class Tracker:
    """Follows the compile. The gate's thread feeds it, and eb's own thread tells it how a build command has ended."""

    def __init__(self, progress: Progress, misses: Misses, cache: str | None, disks: Watch, recorder: Recorder,
                 say: Say) -> None:
        self._misses = misses
        self._progress, self._disks, self._recorder, self._say = progress, disks, recorder, say
        self._lock = threading.Lock()
        self._recorded = self._shown = Compile(cache=cache)
        self._failure: failure.Failure | None = None
        self._has_news = self._is_interrupted = False

    def planned(self, tasks: Iterable[Task]) -> None:
        with self._lock:
            self._progress.plan(tasks)
            self._has_news = True

    def ended(self, file: CompiledFile, is_link: bool) -> None:
        with self._lock:
            self._recorder.attach(file, is_link)
            if not is_link:
                self._progress.add(file)
                self._misses.add(file)
            self._has_news = True
        self._tell_of_misses(is_the_end=False)
        if file.status == model.KILLED:
            self._say(f'the {"linker" if is_link else "compiler"} of {file.name} was killed or ran out of memory, at '
                      f'{units.size(file.peak_memory_bytes)}; such a command is run once more, alone')

    def command_failed(self, task: Task, output: str, killed: bool) -> None:
        kind = model.LINK_ERROR if task.is_link else model.COMPILE_ERROR
        self._fail(failure.of_command(task.name, kind, output, killed))

    def build_failed(self, output: str | None, message: str, is_the_build: bool) -> None:
        """Note the cause, unless a launcher has told of one. `output` is None if eb failed, and not its command.

        A later command, such as `pip install`, counts only if a file of the build or a full disk is to blame.
        """
        found = failure.of_a_full_disk(message) if output is None else failure.of_build(output)
        if found and (is_the_build or found.file != failure.BUILD_COMMAND or found.kind == model.DISK_ERROR):
            self._fail(found)

    def forget_the_failure(self) -> None:
        """Note that the build has gone on. It may have tried a file that it can do without."""
        with self._lock:
            self._has_news |= bool(self._failure)
            self._failure = None

    def interrupted(self) -> None:
        with self._lock:
            self._failure, self._is_interrupted, self._has_news = None, True, True

    def counts(self) -> Compile:
        """Return how many files are done so far, and how many of them came from the cache."""
        with self._lock:
            return Compile(done=self._progress.done, cached=self._progress.cached)

    def tick(self, now: float, running: Mapping[str, float]) -> None:
        """Record and show the progress if it is time to: often at first, and less so as the build goes on."""
        with self._lock:
            self._disks.look()
            interval = min(LONGEST_INTERVAL, max(SHORTEST_INTERVAL, now / 200))
            if (self._has_news or running) and now - self._recorded.time >= interval:
                self._record(now, self._progress.seconds_left(now, running))
                self._show_now_and_then()

    def tell_the_failure(self) -> None:
        if error := self._last_state().error:
            self._say(f'the {error}')

    def sum_up(self) -> None:
        state = self._last_state()
        if state.done and not state.error:
            hits = f', and {state.cached} came from the cache' if state.cache else ''
            self._say(f'{units.plural(state.done - state.cached, "file")} compiled{hits}')
            self._tell_of_misses(is_the_end=True)

    def _tell_of_misses(self, is_the_end: bool) -> None:
        with self._lock:
            news = self._misses.news(is_the_end)
        if news:
            self._recorder.add(model.Facts(cache_misses=news))
            self._say(news)

    def _last_state(self) -> Compile:
        with self._lock:
            if self._has_news:
                self._record(self._recorder.now(), None)
            return self._recorded

    def _fail(self, found: failure.Failure) -> None:
        with self._lock:
            if not (self._is_interrupted or self._failure):
                self._failure, self._has_news = failure.with_the_disks(found, self._disks.look()), True

    def _record(self, now: float, seconds_left: float | None) -> None:
        progress, (file, text, kind) = self._progress, self._failure or (None, None, None)
        self._recorded = self._recorded._replace(
            time=now, done=progress.done, total=progress.total, cached=progress.cached, seconds_left=seconds_left,
            error_file=file, error_text=text, error_kind=kind)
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
