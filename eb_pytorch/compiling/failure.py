"""Find the cause of a failed build in its output: the first real error, its kind, and the way out."""
from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

from eb_pytorch import units
from eb_pytorch.machine.disks import BUILD, REMEDIES, Disk
from eb_pytorch.records import model

LONGEST_ERROR = 600
BUILD_COMMAND = 'the build command'
# A disk with less room can fill between two looks.
TIGHT_BYTES = 4 * units.GIB

_COLOUR = re.compile(r'\x1b\[[0-9;]*[A-Za-z]')
# GNU ld, gold, lld and mold, on x86-64, Arm and POWER.
_TOO_LARGE = (r'relocation truncated to fit|relocation overflow|PC-relative offset overflow'
              r'|relocation \S+ .*out of range|failed to convert GOTPCREL|\.eh_frame_hdr.*overflow'
              r'|overflow in \.eh_frame_hdr')
# ptxas does not say why it could not write.
_NO_SPACE = r'No space left on device|Disk quota exceeded|Internal error: writing file'
_SAYS_IT_LACKS_MEMORY = r'out of memory|memory exhausted|Cannot allocate memory'
_NO_MEMORY = rf'{_SAYS_IT_LACKS_MEMORY}|Killed signal|signal 9 \[Killed\]|\bMemoryError'
_ERROR = (r'\b(?:[Ee]rror|fatal)(?: #[\w-]+)? *:|undefined reference|multiple definition|\bld(?:\.\w+)?: cannot '
          r'|: (?:command )?not found$')
# The drivers end with such a line, whatever the cause was.
_SUMMARY = re.compile(r'ld returned \d+ exit status|linker command failed|subprocess-exited-with-error')
_EXCEPTION = re.compile(r'(?m)^( *)Traceback \(most recent call last\):\n(?:\1 .*\n)+\1(?!\S*CalledProcessError)(\w.*)')
_CMAKE_ERROR = re.compile(r'(?m)^( *)CMake Error(?: at (\S+?):\d+| in (\S+):)?.*(?:(?:\n *(?=\n))*\n\1  .*)*')
# Ninja prints the target, the command, and then what the command printed.
_NINJA_FAILED = re.compile(r'(?m)^( *)FAILED: (?:\[code=\d+\] )?(\S+).*\n.*\n((?:(?!\1\[\d+/\d+\] |\1ninja: ).*\n)*)')

FEWER_ARCHITECTURES = ('The library is too large to link. Build for fewer compute capabilities, with '
                       '--cuda-compute-capabilities: each one adds a copy of every kernel.')


class Failure(NamedTuple):
    """Why a build failed. `file` is a source, a target or one of CMake's files."""
    file: str
    text: str
    kind: str


def of_command(file: str, kind: str, output: str, killed: bool = False) -> Failure:
    """Return the failure that the output of one compiler, linker or code generator tells of."""
    if killed and not _line_with(_SAYS_IT_LACKS_MEMORY, output):
        program = 'linker' if kind == model.LINK_ERROR else 'compiler'
        return Failure(file, f'memory ran out: the {program} was killed by SIGKILL, also when it ran alone',
                       model.MEMORY_ERROR)
    output = _COLOUR.sub('', output)
    if full := of_a_full_disk(output, file):
        return full
    if line := _line_with(_NO_MEMORY, output):
        return Failure(file, f'memory ran out: {line}', model.MEMORY_ERROR)
    if line := _line_with(_TOO_LARGE, output):
        return Failure(file, f'{line.rstrip(".")}. {FEWER_ARCHITECTURES}', model.LINK_ERROR)
    exception, lines = _EXCEPTION.search(output), output.strip().splitlines()
    text = (exception and exception[2]) or _line_with(_ERROR, output) or next(
        (line for line in reversed(lines) if not _SUMMARY.search(line)), 'it failed, and printed nothing')
    return Failure(file, text.strip()[:LONGEST_ERROR], kind)


def of_build(output: str) -> Failure:
    """Return the first failure in all that a build command printed, for what did not pass our launcher."""
    output = _COLOUR.sub('', output)
    if ninja := _NINJA_FAILED.search(output):
        is_link = re.search(r'\.(so|a)(\.\d+)*$|^bin/', ninja[2])
        return of_command(ninja[2], model.LINK_ERROR if is_link else model.COMPILE_ERROR, ninja[3])
    if cmake := _CMAKE_ERROR.search(output):
        # CMake runs compilers and code generators too, and then says at length that one has failed.
        exception = _EXCEPTION.search(output, 0, cmake.start())
        cause = exception[2] if exception else _line_with(_ERROR, cmake[0].partition('\n')[2])
        text = units.headline(' '.join(cmake[0].split()), LONGEST_ERROR // 2 if cause else LONGEST_ERROR)
        return of_a_full_disk(output) or Failure(cmake[2] or cmake[3] or 'CMake',
                                                 f'{text} The cause: {cause}' if cause else text, model.CONFIGURE_ERROR)
    has_compiled = re.search(r'(?m)^\s*\[ *\d+(?:%|/\d+)\] ', output)
    return of_command(BUILD_COMMAND, model.COMPILE_ERROR if has_compiled else model.CONFIGURE_ERROR, output)


def of_a_full_disk(text: str, file: str = BUILD_COMMAND) -> Failure | None:
    line = _line_with(_NO_SPACE, text)
    return Failure(file, line, model.DISK_ERROR) if line else None


def with_the_disks(failure: Failure, disks: Mapping[str, Disk]) -> Failure:
    """Return the failure with the disk that was full, if one was. `disks` are by the name that a user knows."""
    names = [name for name, disk in disks.items() if disk.is_full]
    if failure.kind == model.DISK_ERROR:
        # A compiler removes its files as it fails, and a quota does not show as free space. So its words count too,
        # but for the first, which is the file that it was reading.
        suspects = [name for name, disk in disks.items() if disk.free_bytes < TIGHT_BYTES] or list(disks)
        said = failure.text.partition(': ')[2]
        named = sorted((name for name in suspects if f'{disks[name].folder}/' in said),
                       key=lambda name: len(disks[name].folder))
        names = named[-1:] or names or suspects
    elif failure.kind == model.MEMORY_ERROR or not names:
        return failure
    which = ' or '.join(f'the {name} ({disks[name].folder})' if name == BUILD else f'{name} ({disks[name].folder})'
                        for name in names)
    remedies = ' or '.join(REMEDIES[name] for name in names)
    return Failure(failure.file, f'{failure.text.rstrip(".")}. The disk of {which} was full. Make room there, or '
                                 f'{remedies}.', model.DISK_ERROR)


def _line_with(pattern: str, output: str) -> str | None:
    """Return the first line that has the pattern, cut so that the pattern stays in it."""
    for line in output.splitlines():
        if (found := re.search(pattern, line)) and not (_SUMMARY.search(line) or re.match(r' *(\d+ )?\| ', line)):
            return line[max(0, found.end() - LONGEST_ERROR // 2):].strip()[:LONGEST_ERROR]
    return None
