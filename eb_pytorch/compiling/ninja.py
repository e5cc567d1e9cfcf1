"""What Ninja can tell: whether a build uses it, and which files that build compiles."""
from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from eb_pytorch.compiling import options
from eb_pytorch.machine import host


def is_the_generator(given: Mapping[str, str], found: bool) -> bool:
    """Return whether PyTorch's setup.py will choose Ninja. `found` is whether ninja is in PATH."""
    if 'CMAKE_GENERATOR' in given:
        return given['CMAKE_GENERATOR'].strip('\'"').lower() == 'ninja'
    return found and not options.is_off(given.get('USE_NINJA', ''))


def compiles(ninja: str, build_folder: Path, file: Path, launcher: str) -> Iterator[list[str]]:
    """Yield the default target's compiles that pass `launcher`. It only reads the Ninja file, which may be in use."""
    commands = host.output_of(ninja, '-C', str(build_folder), '-f', str(file), '-t', 'commands', timeout=300) or ''
    for line in commands.splitlines():
        if launcher in line and ' -c ' in line:
            yield [word.strip('"') for word in re.findall(r'"[^"]*"(?!\S)|\S+', line)]  # shlex would take a minute
