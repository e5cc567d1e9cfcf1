"""Parse and format durations, sizes, counts and lists of names."""
from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping
from typing import Callable

MIB, GIB = 2**20, 2**30
_NUMBER = r'[0-9]{1,15}(?:\.[0-9]+)?'
_SECONDS_IN = {'d': 86400, 'h': 3600, 'm': 60, 's': 1}


def parse_duration(text: str) -> float:
    """Return the seconds in `90s`, `1h30m`, or Slurm's `MM:SS`, `HH:MM:SS` and `D-HH[:MM[:SS]]`."""
    text = text.strip().lower()
    if re.fullmatch(rf'(?:{_NUMBER} ?[dhms] ?)+', text):
        return sum(float(number) * _SECONDS_IN[unit] for number, unit in re.findall(rf'({_NUMBER}) ?([dhms])', text))
    if re.fullmatch(r'[0-9]{1,6}-[0-9]{1,6}(?::[0-9]{1,2}){0,2}', text):
        return float(sum(int(part) * size for part, size in zip(re.split('[-:]', text), _SECONDS_IN.values())))
    if re.fullmatch(r'[0-9]{1,6}(?::[0-9]{1,2}){1,2}', text):
        return float(sum(int(part) * 60**place for place, part in enumerate(reversed(text.split(':')))))
    raise ValueError('give a duration with its unit, such as 90s, 30m, 12h or 1-12:00:00')


def parse_size(text: str) -> int:
    """Return the bytes in `64G`, `64GB` or `64GiB`. As in Slurm, every unit is a power of 1024."""
    match = re.fullmatch(rf'({_NUMBER}) ?(?:([kmgt])i?)?b?', text.strip().lower())
    size = int(float(match[1]) * 1024 ** ' kmgt'.index(match[2] or ' ')) if match else 0
    if size < 64 * MIB:
        raise ValueError('give a size of at least 64M with its unit, such as 512M or 64G')
    return size


def parse_count(text: str) -> int:
    if not re.fullmatch(r'[0-9]{1,6}', text.strip()) or int(text) < 1:
        raise ValueError('give a whole number, 1 or more')
    return int(text)


def parse_days(text: str) -> float:
    if not re.fullmatch(rf'{_NUMBER} ?d?', text.strip()):
        raise ValueError('give a number of days, such as 90')
    return float(text.strip().rstrip('d'))


def parse_gpus(text: str) -> tuple[int, int]:
    """Return the number of GPUs and the bytes of each, from `4x80G` or `0`."""
    if text.strip() == '0':
        return 0, 0
    match = re.fullmatch(r'([1-9][0-9]?) ?x ?([0-9]{1,4}(?:\.[0-9]+)?) ?gi?b?', text.strip().lower())
    if not match or float(match[2]) < 4:
        raise ValueError('give a number of GPUs and the memory of each, at least 4G, such as 4x80G; or 0')
    return int(match[1]), int(float(match[2]) * GIB)


def parse_percentage(text: str) -> float:
    if not re.fullmatch(rf'{_NUMBER} ?%', text.strip()):
        raise ValueError('give a percentage, such as 10%')
    return float(text.strip()[:-1]) / 100


def duration(seconds: float | None, signed: bool = False) -> str:
    if seconds is None:
        return '-'
    size = abs(seconds)
    sign = '' if size < 0.05 else '-' if seconds < 0 else '+' if signed else ''
    if size < 59.95:
        return f'{sign}{size:.1f} s'
    if size < 3599.5:
        return '{}{} min {:02} s'.format(sign, *divmod(round(size), 60))
    return '{}{} h {:02} min'.format(sign, *divmod(round(size / 60), 60))


def rounded(seconds: float, direction: Callable[[float], int]) -> int:
    """Return a duration in whole steps, which are the coarser the longer it is."""
    step = 60 if seconds < 600 else 600 if seconds < 3600 else 3600 if seconds < 20 * 3600 else 5 * 3600
    return max(1, direction(seconds / step)) * step


def span(least: float, most: float) -> str:
    """Return a range of durations, rounded outwards. If both ends are equal, it is just that duration."""
    if least == most:
        return duration(least)
    low, high = (f'{end // 3600} h' if end >= 3600 else f'{end // 60} min'
                 for end in (rounded(least, math.floor), rounded(most, math.ceil)))
    return f'{low} to {high}'


def size(count: float | None) -> str:
    if count is None:
        return '-'
    return f'{count / GIB:.1f} GiB' if count >= GIB else f'{count / MIB:.0f} MiB'


def slurm_time(seconds: float) -> str:
    hours, minutes = divmod(math.ceil(seconds / 60), 60)
    return f'{hours // 24}-{hours % 24:02}:{minutes:02}:00'


def plural(count: int, noun: str) -> str:
    return f'{count} {noun}' if count == 1 else f'{count} {noun}s'


def some_of(names: Iterable[str], limit: int = 5) -> str:
    names = list(names)
    return ', '.join(names[:limit]) + (f' and {len(names) - limit} more' if len(names) > limit else '')


def changed_entries(before: Mapping[str, str], after: Mapping[str, str]) -> list[str]:
    return [f'{name} from {before.get(name, "none")} to {after.get(name, "none")}'
            for name in sorted({*before, *after}) if before.get(name) != after.get(name)]


def headline(text: str, most: int = 300) -> str:
    """Return the first line of the text, cut between two words if it is longer than `most` characters."""
    line = next(iter(text.strip().splitlines()), '')
    return line if len(line) <= most else f'{line[:most].rpartition(" ")[0] or line[:most]} ...'


def last_error(output: str) -> str:
    """Return the last Python error in a program's output, or else its last line."""
    lines = output.strip().splitlines()
    errors = [line for line in lines if re.match(r'[\w.]+(Error|Exception)\b', line)]
    return headline(''.join((errors or lines)[-1:]))


def last_complaint(output: str, otherwise: str) -> str:
    """Return the last line of eb's output that speaks of an error, or else the last line of `otherwise`."""
    lines = re.findall(r'(?im)^.*\berror\b.*', output) or otherwise.splitlines()
    return headline(''.join(lines[-1:]), 500)


def printable(text: str) -> str:
    """Escape what is not printable, so that the text cannot move the cursor or start a line of its own."""
    return text if text.isprintable() else ''.join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
