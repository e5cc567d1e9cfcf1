"""Tell compilers apart by their content. It is part of the launcher.

ccache's own check fails both ways under eb. With --rpath it sees a new wrapper in every run, and never hits. And it
knows neither what -march=native means on this CPU, nor the programs that gcc and nvcc start.
"""
from __future__ import annotations

import hashlib
import os
import shutil
import subprocess
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

from eb_pytorch.compiling.launcher import NVCC_THREADS, nvcc

NATIVE_FLAGS = ('-march=native', '-mcpu=native')
# gcc is only a driver for these.
HELPERS = ('cc1', 'cc1plus', 'as', 'ld')
# These change what a compiler does, and ccache cannot see them in the command.
VARIABLES = (*nvcc.FLAG_VARIABLES, 'NVCC_CCBIN', 'CUDAFE_FLAGS', 'PTXAS_FLAGS', 'CCC_OVERRIDE_OPTIONS')


def digest(compilers: Iterable[str], other_files: Iterable[str] = ()) -> str:
    """Return a digest of the compilers, of the programs that they start, and of the content of `other_files`."""
    values = [[word for word in nvcc.with_threads(nvcc.words_of(os.environ.get(name, '')))
               if not word.startswith(NVCC_THREADS)] for name in VARIABLES]
    checksum = hashlib.sha256(repr(values).encode())
    for file in other_files:
        checksum.update(Path(file).read_bytes())
    for compiler in compilers:
        for evidence in _evidence(behind_wrappers(compiler)):
            checksum.update(evidence)
    return checksum.hexdigest()


def behind_wrappers(program: str) -> Path:
    """Return the real program. Each wrapper of --rpath and --use-ccache calls the next one of its name in PATH."""
    name = os.path.basename(program)
    for found in filter(None, (shutil.which(program), *(shutil.which(name, path=one) for one in os.get_exec_path()))):
        path = Path(found).absolute()
        if path.parent.parent.name != 'rpath_wrappers' and path.resolve().name != 'ccache':
            return path
    raise FileNotFoundError(program)


def _evidence(compiler: Path) -> Iterator[bytes]:
    yield _digest_of(compiler)
    yield _answer(compiler, '--version')
    for helper in HELPERS:
        if path := shutil.which(os.fsdecode(_answer(compiler, f'-print-prog-name={helper}').strip())):
            yield _digest_of(behind_wrappers(path))
    for flag in NATIVE_FLAGS:
        # The indented lines are the commands that the driver would run, with "native" spelt out.
        lines = _answer(compiler, flag, '-###', '-E', '-x', 'c', os.devnull).splitlines()
        yield from (line for line in lines if line.startswith(b' '))


def _digest_of(program: Path) -> bytes:
    """Return the digest of a program. gcc and g++ share 60 MB of helpers, so each is read once unless it changes."""
    status = program.stat()
    return _read(program, (status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns))


@cache
def _read(program: Path, stamp: tuple[int, ...]) -> bytes:
    return hashlib.sha256(program.read_bytes()).digest()


def _answer(compiler: Path, *arguments: str) -> bytes:
    result = subprocess.run([compiler, *arguments], cwd='/', env={**os.environ, 'LC_ALL': 'C'},
                            stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    if result.returncode < 0:  # an answer that is cut short would void the cache for this run and the next
        raise ChildProcessError(result)
    return b'' if result.returncode else result.stdout
