"""Gather what went into the compiles and links of a build, so that a resume can tell whether it is the same build."""
from __future__ import annotations

from pathlib import Path

from eb_pytorch.compiling.tasks import Invocation


class Inputs:
    """The files, commands and compilers of a build. The gate's thread adds them, and others read them afterwards."""

    def __init__(self, unseen_marker: Path | None = None) -> None:
        self._unseen_marker, self._has_a_gap = unseen_marker, False
        self.files: set[str] = set()
        self.commands: set[str] = set()
        self.tools: set[str] = set()
        """A digest for each compiler."""

    @property
    def is_whole(self) -> bool:
        """Whether every command that passed the launcher was seen, with all that it read."""
        return not (self._has_a_gap or (self._unseen_marker and self._unseen_marker.exists()))

    def note_a_gap(self) -> None:
        self._has_a_gap = True

    def add(self, invocation: Invocation, tools: str | None) -> None:
        """Note a command that has ended well. `tools` is None if its compiler could not be read."""
        self.commands.add(' '.join(invocation.words))
        if tools:
            self.tools.add(tools)
        else:
            self.note_a_gap()
        try:
            self.files |= invocation.files_read()
        except OSError:
            self.note_a_gap()
