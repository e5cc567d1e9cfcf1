"""Accompany all compiles of one install, from its configure step to its end."""
from __future__ import annotations

import math
import signal
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Callable, NamedTuple

from eb_pytorch.compiling import launcher_copy, needs
from eb_pytorch.compiling.admission import Admission
from eb_pytorch.compiling.cache import Cache
from eb_pytorch.compiling.gate import Gate
from eb_pytorch.compiling.inputs import Inputs
from eb_pytorch.compiling.misses import Misses
from eb_pytorch.compiling.progress import Progress
from eb_pytorch.compiling.tracker import Tracker
from eb_pytorch.errors import Say, is_from_a_signal
from eb_pytorch.machine.budget import Budget
from eb_pytorch.machine.disks import BUILD, TEMPORARY, Room, Watch
from eb_pytorch.records import attachments
from eb_pytorch.records.model import Facts, Run
from eb_pytorch.records.recorder import Recorder

# The exit codes of a build command that was told to end. Its compilers then fail through no fault of their files.
STOPPED = (-signal.SIGTERM, 128 + signal.SIGTERM)


class Folders(NamedTuple):
    """The folders of a compile, with their links resolved."""
    build: Path
    source: Path
    """The names of the files start from here."""
    own: Path
    """It gets the launcher."""
    may_move: bool = True
    """Whether __FILE__ may be relative, so that the cache also serves another build folder."""


class Session:
    """Holds the gate, the tracker and the copy of the launcher. Making one raises if the launcher cannot work here."""

    def __init__(self, name: str, folders: Folders, budget: Budget, cache: Cache | None, leaves_ccache_to_stock: bool,
                 earlier: Sequence[Run], facts: Facts, recorder: Recorder, say: Say) -> None:
        self._cache, self._guard = cache, recorder.guard
        self._cache_at_first = cache.size() if cache else Room(0, 0)
        self._folder = folders.own / 'launcher'
        self.launcher, self.python_path = self._folder / launcher_copy.PROGRAM, self._folder / launcher_copy.PYTHON_PATH
        self.launcher_as_one_word = self._folder / launcher_copy.AS_ONE_WORD
        self.inputs = Inputs(launcher_copy.unseen_marker(self._folder))
        files = [(run, attachments.compiled_files(run)) for run in earlier]
        compiles = needs.latest_compiles(file for _, own in files for file in own)
        links = needs.latest_compiles(link for run in earlier for link in attachments.links(run))
        of_the_cache = str(cache.folder) if cache else None
        misses = Misses([(run, own) for run, own in files if run.header.name == name and run.compile
                         and run.compile.cache == of_the_cache], facts, self._cache_at_first.inodes)
        self._tracker = Tracker(Progress(compiles), misses, of_the_cache,
                                Watch({BUILD: folders.build, TEMPORARY: Path(tempfile.gettempdir())}), recorder, say)
        admission = Admission(math.inf if budget.given_max_jobs else budget.usable_memory,
                              needs.Needs({**compiles, **links}))
        self._gate = Gate(folders.source, admission, self._tracker, self.inputs, recorder.now, self._guard,
                          before_the_next=self._restore_the_launcher)
        base = folders.build if folders.may_move else None
        self._settings = launcher_copy.LauncherSettings(
            self._gate.address, budget.bound.amount, str(base or ''),
            cache.for_launcher(base, folders.own) if cache else None, leaves_ccache_to_stock)
        try:
            launcher_copy.install(self._folder, self._settings)
        except BaseException:
            self.close()
            raise

    @property
    def has_compiled(self) -> bool:
        return self._tracker.counts().done > 0

    def at_the_first_file(self, action: Callable[[], None]) -> None:
        """Have the gate's thread call `action` before the first compile or link starts."""
        self._gate.before_the_first = action

    def before_a_command(self) -> None:
        """Note that eb goes on with another command, so no file that has failed so far has failed the install."""
        self._restore_the_launcher()
        self._tracker.forget_the_failure()

    @contextmanager
    def accompanying(self, is_the_build: bool) -> Iterator[None]:
        """Go around commands that may compile, and name the cause if they fail.

        Unless they are `the_build`, they may fail for other reasons, which are not the compile's.
        """
        self._restore_the_launcher()
        try:
            yield
        except BaseException as error:  # in EasyBuild 5.2, a failed command is no Exception
            with self._guard('find out why the compile failed', "eb's log has the output"):
                if is_from_a_signal(error) or getattr(error, 'exit_code', 0) in STOPPED:
                    self._tracker.interrupted()
                else:
                    self._tracker.build_failed(getattr(error, 'output', None), str(error), is_the_build)
                self._tracker.tell_the_failure()
            raise
        self._tracker.forget_the_failure()

    def sum_up(self) -> None:
        with self._guard('show the compile', 'Its progress may be missing'):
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
