"""Put a copy of the launcher where the build can run it. The plugin may be upgraded during the compile."""
from __future__ import annotations

import marshal
import shlex
import shutil
import sys
from pathlib import Path
from typing import Any, NamedTuple

from eb_pytorch.compiling import setuptools_side
from eb_pytorch.compiling.launcher import cached_compile
from eb_pytorch.compiling.launcher import main as launcher
from eb_pytorch.machine import host

PROGRAM, AS_ONE_WORD, PYTHON_PATH = 'eb-pytorch-launcher', 'launch', 'python'
# Read at once: by the configure step, hours may have been spent on dependencies.
_SOURCES = {file.name: file.read_bytes() for file in Path(launcher.HERE).glob('*.py')}
_FOR_SETUPTOOLS = {file.name: file.read_bytes() for file in Path(setuptools_side.__file__).parent.glob('[!_]*.py')}
# Whatever becomes of the Python program, the command runs.
_SCRIPT = '''#!/bin/sh
{python} "$@"
case $? in 0) exit;; {failed}) exit 1;; {not_for_us}) ;; *) touch {unseen}; esac
for word; do shift; [ "$word" = -- ] && [ -z "${{is_cut-}}" ] && is_cut=1 || set -- "$@" "$word"; done
exec "$@"
'''
_START = 'import sys; sys.path.insert(0, sys.argv.pop(1)); from eb_pytorch.compiling.launcher.main import main; main()'


class LauncherSettings(NamedTuple):
    """What each launcher reads as it starts."""
    address: str
    """The address of the gate's socket."""
    bound: int
    """How many commands may run at once without the gate."""
    base: str
    """The build folder, or nothing if the compilers must get their paths unchanged."""
    cache: dict[str, Any] | None = None
    leaves_ccache_to_stock: bool = False


def install(folder: Path, settings: LauncherSettings) -> Path:
    """Write the copy to `folder`, in place of all that is there. Return the program."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(0o700, parents=True)  # ccache's settings may hold a password
    (modules := _modules_in(folder)).mkdir(parents=True)
    for name, source in {**_SOURCES, '../__init__.py': b'', '../../__init__.py': b''}.items():
        (modules / name).write_bytes(source)
    (modules / launcher.SETTINGS).write_bytes(marshal.dumps(settings._asdict()))
    if settings.cache:
        (modules / cached_compile.CONFIGURATION).write_text(settings.cache['configuration'])
    (folder / PYTHON_PATH).mkdir()
    for name, source in _FOR_SETUPTOOLS.items():
        (folder / PYTHON_PATH / name).write_bytes(source)
    program = folder / PROGRAM
    program.write_text(_SCRIPT.format(
        python=shlex.join([sys.executable, '-IS', '-c', _START, str(folder)]), failed=launcher.COMMAND_FAILED,
        not_for_us=launcher.NOT_FOR_US, unseen=shlex.quote(str(unseen_marker(folder)))))
    (folder / AS_ONE_WORD).write_text(f'#!/bin/sh\nexec {shlex.quote(str(program))} -- "$@"\n')
    (modules / cached_compile.TEXT_CHECK).write_text(cached_compile.TEXT_CHECK_SCRIPT)
    for file in (program, folder / AS_ONE_WORD, modules / cached_compile.TEXT_CHECK):
        file.chmod(0o755)
    if host.output_of(str(program), '--', 'true') is None or unseen_marker(folder).exists():
        raise ChildProcessError(f'{sys.executable} does not start with the modules of this build loaded')
    return program


def is_whole(folder: Path) -> bool:
    modules = (_modules_in(folder) / name for name in (launcher.SETTINGS, cached_compile.TEXT_CHECK, *_SOURCES))
    return all(map(Path.exists, (folder / PROGRAM, folder / AS_ONE_WORD, *modules)))


def unseen_marker(folder: Path) -> Path:
    """Return the file that the copy in `folder` leaves when it runs a command that the gate does not see."""
    return _modules_in(folder) / launcher.UNSEEN


def _modules_in(folder: Path) -> Path:
    return folder / 'eb_pytorch/compiling/launcher'
