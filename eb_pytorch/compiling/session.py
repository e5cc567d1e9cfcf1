"""Accompany all compiles of one install, from its configure step to its end."""
from __future__ import annotations

import math
import signal
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from eb_pytorch import paths
from eb_pytorch.compiling import launcher_copy, needs
from eb_pytorch.compiling.admission import Admission
from eb_pytorch.compiling.cache import Cache
from eb_pytorch.compiling.gate import Gate
from eb_pytorch.compiling.inputs import Inputs
from eb_pytorch.compiling.progress import Progress
from eb_pytorch.compiling.tracker import Tracker
from eb_pytorch.errors import Say, is_from_a_signal
from eb_pytorch.machine.budget import Budget
from eb_pytorch.machine.disks import BUILD, TEMPORARY, Room, Watch
from eb_pytorch.records import attachments
from eb_pytorch.records.model import Run
from eb_pytorch.records.recorder import Recorder

# The exit codes of a build command that was told to end. Its compilers then fail through no fault of their files.
STOPPED = (-signal.SIGTERM, 128 + signal.SIGTERM)


class Session:
    """Holds the gate, the tracker and the copy of the launcher. Making one raises if the launcher cannot work here."""

    def __init__(self, build_folder: Path, source_folder: Path, budget: Budget, cache: Cache | None,
                 leaves_ccache_to_stock: bool, earlier: Sequence[Run], recorder: Recorder, say: Say) -> None:
        self._cache, self._guard = cache, recorder.guard
        self._cache_at_first = cache.size() if cache else Room(0, 0)
        self._folder = build_folder / paths.OWN_FOLDER / 'launcher'
        self.launcher = self._folder / launcher_copy.PROGRAM
        self.inputs = Inputs(launcher_copy.unseen_marker(self._folder))
        compiles = needs.latest_compiles(file for run in earlier for file in attachments.compiled_files(run))
        links = needs.latest_compiles(link for run in earlier for link in attachments.links(run))
        self._tracker = Tracker(Progress(compiles), str(cache.folder) if cache else None,
                                Watch({BUILD: build_folder, TEMPORARY: Path(tempfile.gettempdir())}), recorder, say)
        admission = Admission(math.inf if budget.given_max_jobs else budget.usable_memory,
                              needs.Needs({**compiles, **links}))
        self._gate = Gate(source_folder, admission, self._tracker, self.inputs, recorder.now, self._guard,
                          before_the_next=self._restore_the_launcher)
        self._settings = launcher_copy.LauncherSettings(
            self._gate.address, budget.bound.amount, str(build_folder),
            cache.for_launcher(build_folder) if cache else None, leaves_ccache_to_stock)
        try:
            launcher_copy.install(self._folder, self._settings)
        except BaseException:
            self.close()
            raise

    @contextmanager
    def accompanying(self, sums_up: bool = False) -> Iterator[None]:
        """Go around a command that may compile, as `pip install` may, and name the cause if it fails."""
        self._restore_the_launcher()
        was_compiled = self._tracker.counts().done > 0
        try:
            yield
        except BaseException as error:  # in EasyBuild 5.2, a failed command is no Exception
            with self._guard('find out why the compile failed', "eb's log has the output"):
                if is_from_a_signal(error) or getattr(error, 'exit_code', 0) in STOPPED:
                    self._tracker.interrupted()
                else:
                    self._tracker.build_failed(getattr(error, 'output', None), str(error),
                                               is_the_build=sums_up or not was_compiled)
                self._tracker.tell_the_failure()
            raise
        finally:
            with self._guard('show the compile', 'Its progress may be missing'):
                if sums_up:
                    self._tracker.sum_up()

    def files_in_the_cache(self) -> int:
        """Return how many of the files that are done so far a later build would find in the cache."""
        counts = self._tracker.counts()
        return counts.done if self._cache and self._cache.is_writable else counts.cached

    def growth_of_the_cache(self) -> Room | None:
        """Return what the compiles so far have added to the cache, or None if there is none."""
        if not self._cache:
            return None
        return Room(*(max(0, now - then) for now, then in zip(self._cache.size(), self._cache_at_first)))

    def close(self) -> None:
        self._gate.close()

    def _restore_the_launcher(self) -> None:
        """Write the copy again if it is gone: eb empties the build folder between iterations, and a cleaner may too."""
        with self._guard('restore its launcher', 'The compile may fail'):
            if not launcher_copy.is_whole(self._folder):
                self.inputs.note_a_gap()  # the mark of a command that the gate did not see may have gone with it
                launcher_copy.install(self._folder, self._settings)
