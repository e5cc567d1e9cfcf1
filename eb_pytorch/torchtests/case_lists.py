"""Lists of cases as users write them: an id or a pattern on each line, and after # the reason."""
from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from eb_pytorch import units
from eb_pytorch.errors import UserError
from eb_pytorch.records import model
from eb_pytorch.torch_side.eb_pytorch_choice import Patterns, name_in_reports
from eb_pytorch.torchtests import junit

NO_REASON = 'no reason given'
# What junit.read adds to the name of a case that has run under one of several backends.
_BACKEND = re.compile(r' \([\w-]+\)$')


class Effect(NamedTuple):
    """What the patterns of a list have met in the reports."""
    skipped: dict[str, list[str]]
    """The ids of the skipped cases that each pattern matches."""
    unmatched: list[str]
    run: set[str]
    """The patterns that match a case that was not skipped."""


def id_of(suite: str, case: str | None) -> str:
    """Return the id of a case as the reports name it, or the pattern for all of a suite."""
    return f"{suite}::{_BACKEND.sub('', case).replace('#', '*') if case else '*'}"


def pattern_of(written: str) -> str:
    """Return the pattern for an id as a user gives it: ours, or pytest's, as in test/test_nn.py::TestNN::test_to."""
    first, separator, rest = written.strip().partition('::')
    names_a_suite = first.endswith('.py') or '::' in rest or not re.fullmatch(r'[A-Z]\w*', first)
    if not (separator and names_a_suite):
        return name_in_reports(written.strip(), '') if separator else first
    suite = first.removesuffix('.py').removeprefix('test/')
    return f'{suite}::{name_in_reports(rest, "") if "::" in rest.partition("[")[0] else rest}'


def suite_of(pattern: str) -> str | None:
    """Return the one suite that a pattern is for, or None if it does not tell."""
    suite, separator, _ = pattern.partition('::')
    return suite if separator and '*' not in suite else None


def read(file: Path) -> dict[str, str]:
    """Return the reason for each pattern in a file."""
    try:
        content = file.read_bytes()
    except OSError as error:
        raise UserError(f'The skip list {file} cannot be read ({error.strerror}). Check that path.') from None
    lines = (line.partition('#') for line in content.decode(json.detect_encoding(content), 'replace').splitlines())
    return {pattern_of(written): reason.strip() or NO_REASON for written, _, reason in lines if written.strip()}


def text_of(reasons: Mapping[str, str]) -> str:
    """Return the content of a file that `read` makes this of."""
    return ''.join(f'{units.printable(pattern)}  # {units.printable(reason)}\n' for pattern, reason in reasons.items())


def effect_of(patterns: Iterable[str], reports: Path) -> Effect:
    skipped: dict[str, list[str]] = {}
    unmatched, run = dict.fromkeys(patterns), set()
    matcher = Patterns(unmatched)
    for suite in sorted({folder.name.replace('.', '/') for folder in reports.glob('*/*/')} if unmatched else ()):
        for name, case in junit.read(junit.of_suite(reports, suite)).items():
            for pattern in matcher.matching(suite, _BACKEND.sub('', name)):
                unmatched.pop(pattern, None)
                if case.outcome == model.SKIPPED:
                    skipped.setdefault(pattern, []).append(f'{suite}::{name}')
                else:
                    run.add(pattern)
    return Effect(skipped, list(unmatched), run)
