"""Set our own variables for eb's commands, and keep them out of the devel module."""
from __future__ import annotations

import os
from collections.abc import Mapping

from easybuild.tools import environment


class OwnVariables:
    """Remembers what we have set. eb writes every variable that an install set or restored to the devel module."""

    def __init__(self) -> None:
        self._of_stock: dict[str, str | None] = {}

    def set(self, variables: Mapping[str, str]) -> None:
        for name, value in variables.items():
            self._of_stock.setdefault(name, environment.get_changes().get(name))
            os.environ[name] = value

    def hide_from_eb(self) -> None:
        """Make eb's list of changed variables what it would be without us."""
        changes = environment.get_changes()
        for name, value in self._of_stock.items():
            changes.pop(name, None)
            if value is not None:
                changes[name] = value
