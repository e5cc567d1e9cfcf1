"""Build options: NAME=VALUE words that the stock easyblock puts in front of a shell command."""
from __future__ import annotations

import re
import shlex
from collections.abc import Iterable, Mapping

from eb_pytorch import settings, units
from eb_pytorch.machine.limits import Limit

_WORD = re.compile(r'''(?:\$\((?:\([^()]*\)|[^()])*\)|`[^`]*`|'[^']*'|"(?:\\.|[^"\\])*"|\\.|\S)+''')
_ASSIGNMENT = re.compile(r'([A-Za-z_][A-Za-z0-9_]*)=(.*)', re.DOTALL)


def as_list(value: str | Iterable[str]) -> list[str]:
    """Return the values of an option. It can be a list, and eb then repeats the build for each value."""
    return [value] if isinstance(value, str) else list(value)


def words(entries: Iterable[str]) -> list[str]:
    """Return the single options, each still as shell text. An entry may hold several."""
    return [word for entry in entries for word in _WORD.findall(entry)]


def by_name(entries: Iterable[str]) -> dict[str, str]:
    """Return the shell text of each value. As in the shell, the last one of a name wins."""
    return {match[1]: match[2] for match in map(_ASSIGNMENT.fullmatch, words(entries)) if match}


def quoted(option: str) -> str:
    """Return the shell text that gives a NAME=VALUE option exactly this value."""
    name, _, value = option.partition('=')
    return f'{name}={shlex.quote(value)}'


def merge(entries: Iterable[str], additions: Iterable[str]) -> list[str]:
    """Return the options and the additions with each name once, in its first place and with its last value."""
    merged: dict[object, str] = {}
    for place, word in enumerate(words([*entries, *additions])):
        assignment = _ASSIGNMENT.fullmatch(word)
        merged[assignment[1] if assignment else place] = word
    return list(merged.values())


def is_off(value: str) -> bool:
    """Return whether CMake and PyTorch's setup.py read this value as a switch that is off."""
    return value.strip('\'";&').upper() in ('0', 'OFF', 'NO', 'FALSE', 'N')


def is_for_rocm(given: Mapping[str, str], names: Iterable[str]) -> bool:
    """Return whether a build is for AMD's GPUs. `names` are those of its toolchain and its dependencies."""
    if 'USE_ROCM' in given:
        return not is_off(given['USE_ROCM'])
    return any(re.fullmatch(r'(?i)rocm(-llvm|-compilers)?|hip|rocblas|rompi|rfbf|rfoss', name) for name in names)


def max_jobs_from(values: Mapping[str, str], place: str) -> Limit | None:
    text = values.get('MAX_JOBS', '')
    if not text.strip():
        return None
    return Limit(settings.parse_named(f'In {place}, MAX_JOBS', text, units.parse_count), f'from {place}')
