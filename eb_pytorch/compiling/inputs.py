"""Gather what went into the compiles and links of a build, so that a resume can tell whether it is the same build."""
from __future__ import annotations

from eb_pytorch.compiling.tasks import Invocation


class Inputs:
    """The gate's thread adds to it. Others read it once the build's commands have ended."""

    def __init__(self) -> None:
        self.files: set[str] = set()
        self.commands: set[str] = set()
        self.tools: set[str] = set()
        """A digest for each compiler."""
        self.is_whole = True

    def add(self, invocation: Invocation, tools: str | None) -> None:
        """Note a command that has ended well. `tools` is None if its compiler could not be read."""
        self.commands.add(' '.join(invocation.words))
        if tools:
            self.tools.add(tools)
        else:
            self.is_whole = False
        try:
            self.files |= invocation.files_read()
        except OSError:
            self.is_whole = False
