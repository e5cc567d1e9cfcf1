"""Bulk data of a run. It lies in a folder beside the record, and is read only by the commands that show it."""
from __future__ import annotations

import os
import shutil
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from eb_pytorch import units
from eb_pytorch.records import model, record
from eb_pytorch.records.model import CompiledFile, Elsewhere, Run, Statuses, SuiteFindings

NAMES = 'compile.jsonl', 'links.jsonl', 'findings.jsonl', 'skipped.jsonl', 'against.jsonl'
COMPILED_FILES, LINKS, FINDINGS, SKIPPED, AGAINST = NAMES


def folder_of(record_path: Path) -> Path:
    return record_path.with_suffix('.d')


def compiled_files(run: Run) -> list[CompiledFile]:
    """Return every try at every file, in the order in which they ended. What is missing or damaged is left out."""
    return _tries(run, COMPILED_FILES)


def links(run: Run) -> list[CompiledFile]:
    """Return every try at every link, as `compiled_files` does."""
    return _tries(run, LINKS)


def _tries(run: Run, name: str) -> list[CompiledFile]:
    files = []
    if run.compile and run.path:
        with suppress(OSError), (folder_of(Path(run.path)) / name).open('rb') as lines:
            for line in lines:
                with suppress(record.BadRecord):
                    files.append(record.parse_line(CompiledFile, line))
    return files


def findings(run: Run) -> Mapping[str, SuiteFindings]:
    """Return a run's findings by suite, with whole paths of logs. A run that was recorded without has none."""
    if run.findings is not None or not run.path:
        return run.findings or {}
    return _parsed(Path(run.path), _lines(Path(run.path)))


def damage_to_the_findings(run: Run) -> str | None:
    """Return what is wrong with the file of a run's findings, if anything is."""
    if run.findings is not None or not run.path:
        return None
    lines = _lines(Path(run.path))
    is_being_written = run.end.status == model.RUNNING
    if bad := sum(not _parsed(Path(run.path), [line]) for line in lines[:-1 if is_being_written else None] if line):
        return f'{units.plural(bad, "line")} cannot be read'
    named = set(map(_prefix, lines))
    lost = [name for name, suite in run.suites.items() if suite.status in model.BAD_ENDS and not is_being_written
            and record.findings_prefix(name) not in named]
    # The first release recorded none, and knew of no limit on failures either.
    return f'those of {units.some_of(lost)} are gone' if lost and run.facts.max_failed_tests is not None else None


def findings_side_by_side(old: Run, new: Run) -> list[Mapping[str, SuiteFindings]]:
    """Return the findings of both runs. For speed, it may leave out the suites that have none in either."""
    if not (old.path and new.path) or old.findings is not None or new.findings is not None:
        return [findings(old), findings(new)]
    paths = Path(old.path), Path(new.path)
    lines = list(map(_lines, paths))
    wanted = {_prefix(line) for own in lines for line in own if line.find(b'"findings":[]') < 0}
    return [_parsed(path, (line for line in own if _prefix(line) in wanted)) for path, own in zip(paths, lines)]


def findings_of_some(record_path: Path, suites: Sequence[str]) -> dict[str, SuiteFindings]:
    wanted = set(map(record.findings_prefix, suites))
    found = _parsed(record_path, (line for line in _lines(record_path) if _prefix(line) in wanted))
    return {suite: found[suite] for suite in suites if suite in found}


def statuses(record_path: Path, suites: Iterable[str]) -> dict[str, Statuses]:
    """Return how the cases of these suites ended in a run.

    It parses only the last whole line of each suite, and not the record, because this is asked of every run in the
    store.
    """
    wanted, found = {record.findings_prefix(suite): suite for suite in suites}, {}
    for line in reversed(_lines(record_path)):
        if (suite := wanted.get(_prefix(line))) and suite not in found:
            with suppress(record.BadRecord):
                found[suite] = record.parse_statuses(line)
    skipped = skipped_cases(record_path, found)
    return {suite: one._replace(skipped=skipped.get(suite, b'')) for suite, one in found.items()}


def skipped_cases(record_path: Path, suites: Iterable[str]) -> dict[str, bytes]:
    """Return a text with the `checksum` of each skipped case, for those of the suites of which that is recorded."""
    wanted = {record.findings_prefix(suite): suite for suite in suites}
    lines = (line.partition(b'"skipped":') for line in _lines(record_path, SKIPPED))
    return {wanted[prefix]: skipped for prefix, _, skipped in lines if prefix in wanted}


def answers(run: Run) -> dict[tuple[str | None, str | None], list[Elsewhere]]:
    """Return the latest answer of each other torch, by suite and case."""
    latest: dict[tuple[str | None, str | None], dict[str, Elsewhere]] = {}
    for line in _lines(Path(run.path), AGAINST) if run.path else ():
        with suppress(record.BadRecord):
            found = record.parse_line(Elsewhere, line)
            latest.setdefault((found.suite, found.case), {})[found.torch] = found
    return {case: list(by_torch.values()) for case, by_torch in latest.items()}


def add_answer(run: Run, found: Elsewhere) -> None:
    if run.path:
        folder_of(Path(run.path)).mkdir(exist_ok=True)
        with (folder_of(Path(run.path)) / AGAINST).open('ab') as file:
            file.write(record.line_of(found))


def _prefix(line: bytes) -> bytes:
    return line[:line.find(b'"findings":')]


def _lines(record_path: Path, name: str = FINDINGS) -> list[bytes]:
    try:
        return (folder_of(record_path) / name).read_bytes().split(b'\n')
    except OSError:
        return []


def _parsed(record_path: Path, lines: Iterable[bytes]) -> dict[str, SuiteFindings]:
    """Return the findings in these lines, by suite. The last line of a suite counts."""
    by_suite, folder = {}, os.path.abspath(folder_of(record_path))
    for line in lines:
        with suppress(record.BadRecord):
            found = record.parse_findings(line, folder)
            by_suite[found.suite] = found
    return by_suite


def copy(record_path: Path, copy_of_record: Path) -> list[Path]:
    """Copy a record's attachments, and return the copies.

    They do not take over permissions, as the original may lie in a read-only install.
    """
    copies = []
    for file in folder_of(record_path).glob('*.*'):
        folder_of(copy_of_record).mkdir(parents=True, exist_ok=True)
        copies.append(shutil.copyfile(file, folder_of(copy_of_record) / file.name))
    return copies
