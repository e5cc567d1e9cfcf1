"""What Ninja can tell: which files a build compiles, and where a build failed."""
from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from eb_pytorch.compiling import options
from eb_pytorch.machine import host

_ERROR = re.compile(r'(?m)^.{0,2000}?(?:\berror(?: #[\w-]+)? ?:|\bError:|undefined reference|multiple definition).*')
_OUT_OF_MEMORY = re.compile(r'out of memory|memory exhausted|Cannot allocate memory|Killed signal|signal 9 \[Killed\]')
_COLOUR = re.compile(r'\x1b\[[0-9;]*[A-Za-z]')
LONGEST_ERROR = 600


class Failure(NamedTuple):
    file: str
    text: str


def is_the_generator(given: Mapping[str, str], found: bool) -> bool:
    """As PyTorch's setup.py decides. `found` is whether ninja is in PATH."""
    if 'CMAKE_GENERATOR' in given:
        return given['CMAKE_GENERATOR'].strip('\'"').lower() == 'ninja'
    return found and not options.is_off(given.get('USE_NINJA', ''))


def object_files(ninja: str, build_folder: Path, launcher: str) -> list[str]:
    """Those that the default target compiles through `launcher`. This reads build.ninja only, so it may be running."""
    commands = host.output_of(ninja, '-C', str(build_folder), '-t', 'commands', timeout=300) or ''
    found = (re.search(r' -o (?:"([^"]+)"|(\S+)) -c |-c (?:"[^"]+"|\S+) -o (?:"([^"]+)"|(\S+))', line)
             for line in commands.splitlines() if launcher in line)
    return [next(filter(None, match.groups())) for match in found if match]


def first_error(output: str, killed: bool = False) -> str:
    """In the output of one command."""
    output = _COLOUR.sub('', output)
    found = _ERROR.search(output)
    text = (found[0] if found else next(iter(output.strip().splitlines()), '')).strip()[:LONGEST_ERROR]
    if killed:
        return 'memory ran out: the compiler was killed by SIGKILL, also when it ran alone'
    return f'memory ran out: {text}' if _OUT_OF_MEMORY.search(output) else text or 'it failed, and printed nothing'


def first_failure(build_output: str) -> Failure | None:
    """For what does not pass the launcher, such as a link. Ninja prints the target, the command and its output."""
    found = re.search(r'(?m)^FAILED: (?:\[code=\d+\] )?(\S+).*\n.*\n((?:(?!\[\d+/\d+\] |ninja: ).*\n)*)',
                      _COLOUR.sub('', build_output))
    return Failure(found[1], first_error(found[2])) if found else None
