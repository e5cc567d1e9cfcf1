"""Set our own variables for eb's commands, and keep them out of the devel module."""
from __future__ import annotations

import os
from collections.abc import Mapping

from easybuild.tools import environment

# Paths reach the commands through variables with this prefix, so they are safe from the shell and from eb's templates.
PATHS_PREFIX = 'EBPYTORCH_'


class OwnVariables:
    """eb writes each variable that was set during an install to the devel module, also when it only restored one."""

    def __init__(self) -> None:
        self._of_stock: dict[str, str | None] = {}

    def set(self, variables: Mapping[str, str]) -> None:
        for name, value in variables.items():
            self._of_stock.setdefault(name, environment.get_changes().get(name))
            os.environ[name] = value

    def hide_from_eb(self) -> None:
        """Make eb's list of changed variables what it would be without us."""
        changes = environment.get_changes()
        for name in [name for name in changes if name.startswith(PATHS_PREFIX) or name in self._of_stock]:
            del changes[name]
        changes.update({name: value for name, value in self._of_stock.items() if value is not None})
