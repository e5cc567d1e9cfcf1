"""Change an easyconfig's parameters, and what the stock easyblock sees of its modules."""
from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from easybuild.tools import environment

from eb_pytorch.compiling.libraries import ACL


def set_parameters(cfg: Any, parameters: Mapping[str, object]) -> None:
    for name, value in parameters.items():
        cfg[name] = value


@contextmanager
def parameters_set(cfg: Any, parameters: Mapping[str, object]) -> Iterator[None]:
    """Give the parameters these values for a while. eb writes the easyconfig to the installation afterwards."""
    before = {name: cfg.get_ref(name) for name in parameters}
    set_parameters(cfg, parameters)
    try:
        yield
    finally:
        set_parameters(cfg, before)


@contextmanager
def acl_hidden_from_stock(is_wanted: bool, root: Path | None) -> Iterator[None]:
    """Hide ACL's module from the stock configure step, which sets the flags on any architecture, or never (5.2)."""
    module_root = os.environ.pop(ACL.module_variable, None)
    try:
        if root:
            environment.setvar(ACL.root_variable, str(root))
        elif module_root and not is_wanted:
            environment.unset_env_vars([ACL.root_variable], verbose=False)  # ACL's module sets it
        yield
    finally:
        if module_root:
            os.environ[ACL.module_variable] = module_root
