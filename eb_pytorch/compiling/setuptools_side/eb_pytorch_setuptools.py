"""Once this Python imports setuptools, start the compilers of its extensions through the launcher.

What the software's own tests compile, or torch compiles just in time, is left alone.
"""
from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from types import FrameType
    from typing import Any

LAUNCHER, BUILD_FOLDER, NINJA_FILE = 'EBPYTORCH_LAUNCHER', 'EBPYTORCH_BUILD_FOLDER', 'EBPYTORCH_NINJA_FILE'
# The function with which torch's BuildExtension compiles, if it has Ninja.
_WITH_NINJA = '_write_ninja_file_and_compile_objects'


class _ImportWatch:
    """An import finder that finds nothing. Most Pythons of a build never need the subprocess module."""
    has_seen_setuptools = False

    def find_spec(self, name: str, *_: object) -> None:
        if name in ('setuptools', 'distutils') and not self.has_seen_setuptools:
            self.has_seen_setuptools = True
            _watch_commands()


def _watch_commands() -> None:
    import subprocess
    from contextlib import suppress
    start: Any = subprocess.Popen.__init__

    def start_through_the_launcher(self: Any, args: Any, *others: Any, **options: Any) -> None:
        with suppress(Exception):
            if isinstance(args, list) and os.access(os.environ[LAUNCHER], os.X_OK):
                args, options = _changed(args, options)
        start(self, args, *others, **options)

    subprocess.Popen.__init__ = start_through_the_launcher  # type: ignore[method-assign]


def _changed(words: list[str], options: dict[str, Any]) -> tuple[list[str], dict[str, Any]]:
    callers = list(_callers())
    if os.path.basename(words[0]) == 'ninja' and options.get('cwd') and any(
            caller.f_code.co_name == _WITH_NINJA for caller in callers):
        copy = _ninja_file_with_the_launcher(options['cwd'])
        return [*words, '-f', copy], {**options, 'env': {**(options.get('env') or os.environ), NINJA_FILE: copy}}
    modules = (caller.f_globals.get('__name__', '') for caller in callers)
    if '-o' in words and any('distutils' in name and 'compiler' in name for name in modules):
        # A setup.py tries out options on files in TMPDIR, and some of those compiles are meant to fail.
        made_from = words[words.index('-c' if '-c' in words else '-o') + 1]
        if os.path.realpath(made_from).startswith(f'{os.environ[BUILD_FOLDER]}/'):
            return [os.environ[LAUNCHER], '--', *words], options
    return words, options


def _callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame:
        yield frame
        frame = frame.f_back


def _ninja_file_with_the_launcher(folder: str) -> str:
    """Write a changed copy of torch's Ninja file, and return its path. The original may end up being installed."""
    import re
    import shlex
    import tempfile
    launcher = os.environ[LAUNCHER]
    prefix = os.fsencode(f'{shlex.quote(launcher)} -- '.replace('$', '$$'))
    with open(os.path.join(folder, 'build.ninja'), 'rb') as original, tempfile.NamedTemporaryFile(
            dir=os.path.dirname(launcher), suffix='.ninja', delete=False) as copy:
        copy.write(re.sub(rb'(?m)^(cxx|nvcc) = ', lambda found: found[0] + prefix, original.read()))
    return copy.name


if __name__ == 'eb_pytorch_setuptools':
    sys.meta_path.insert(0, _ImportWatch())
