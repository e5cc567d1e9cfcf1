"""Start the session that accompanies the compiles of an install, of PyTorch or of other software."""
from __future__ import annotations

from collections.abc import Sequence
from typing import Callable

from eb_pytorch.compiling import cache
from eb_pytorch.compiling.session import Session
from eb_pytorch.errors import UserError
from eb_pytorch.install.values import Compilation, Outputs
from eb_pytorch.machine import host
from eb_pytorch.records.model import Facts, Run
from eb_pytorch.resume import identity


def start(compilation: Compilation, find_ccache: Callable[[], cache.Program | None], earlier: Sequence[Run],
          facts: Facts, out: Outputs) -> Session | None:
    """Return the session, or None if the launcher cannot work here. `facts` describe this run."""
    program = opened = None
    if compilation.wants_a_cache:
        with out.guard('set up the compile cache', 'Every file is compiled'):
            program = find_ccache()
            opened = open_cache(compilation, program, earlier, out)
    with out.guard('set up its compiler launcher', 'Nothing is cached, and MAX_JOBS is lower'):
        return Session(compilation.name, compilation.folders, compilation.budget, opened,
                       compilation.uses_any_ccache and not program, earlier, facts, out.recorder, out.say)
    return None


def open_cache(compilation: Compilation, program: cache.Program | None, earlier: Sequence[Run],
               out: Outputs) -> cache.Cache | None:
    """Return the cache that the compile will use, and tell the user where it is, or why there is none."""
    if not program:
        out.say(f'ccache was not found, so a second attempt would compile every file again. {cache.HOW_TO_GET_IT}.')
        return None
    try:
        opened = cache.open_cache(program, *compilation.cache_folders, salt(compilation.toolchain))
    except UserError as problem:
        out.warn(f'The compile is not cached: {problem}. Set EB_PYTORCH_CCACHE to another folder.')
        return None
    if opened.is_writable:
        out.say(f'the compile is cached in {opened.folder}, {opened.limit_in_words}')
    else:
        out.warn(f'The compile cache in {opened.folder} is full or cannot be written, so it is only read. '
                 'Set EB_PYTORCH_CCACHE to another folder.')
    if note := cache.about_old_entries(opened.folder, earlier):
        out.warn(note)
    return opened


def salt(toolchain: str) -> str:
    """Return the part of every cache key that no command shows.

    An option such as -xHost depends on the CPU, and the toolchain has the libraries that its compilers run on. Other
    modules can only change an object through their headers, options or programs, and the launcher looks at those.
    """
    return identity.digest(f'{host.cpu_type()} {toolchain}')
