"""The variables that the build command will see: those of the environment, of prebuildopts and of custom_opts."""
from __future__ import annotations

import os
import shlex
from typing import Any

from easybuild.tools import systemtools
from easybuild.tools.run import run_shell_cmd

from eb_pytorch.compiling import options


def texts(easyconfig: Any) -> dict[str, str]:
    """Those of the easyconfig are still shell text."""
    return {**os.environ, **_written(easyconfig)}


def value(block: Any, name: str) -> str:
    written = _written(block.cfg)
    return expanded(block.cfg, written[name].rstrip(';')) if name in written else os.environ.get(name, '')


def expanded(easyconfig: Any, text: str) -> str:
    """What eb's templates and the shell make of `text`."""
    if '%' in text:
        easyconfig.generate_template_values()
        text = easyconfig.resolve_template(text)
    if text and shlex.quote(text) != text:
        text = run_shell_cmd(f'echo {text}', hidden=True, in_dry_run=True, fail_on_error=False).output.strip()
    return text


def _written(easyconfig: Any) -> dict[str, str]:
    return options.by_name([*options.as_list(easyconfig.get_ref('prebuildopts')), *easyconfig.get_ref('custom_opts')])


def excluded_tests(block: Any) -> list[str]:
    architectures = ('', None, systemtools.get_cpu_architecture())
    return [name for arch, listed in block.cfg['excluded_tests'].items() if arch in architectures for name in listed]
