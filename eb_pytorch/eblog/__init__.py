"""Read runs from what a site already has: EasyBuild logs, install folders, Slurm output and bare runner output."""
from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from eb_pytorch.eblog import builds, folders, stream
from eb_pytorch.eblog.builds import ImportedRun
from eb_pytorch.errors import Say, UserError
from eb_pytorch.records import attachments, store
from eb_pytorch.records.model import Run

__all__ = ['ImportedRun', 'completed', 'read']


def read(path: Path, warn: Say) -> Iterator[ImportedRun]:
    """Return every run in a log, a record file or a folder."""
    return _read_folder(path, warn) if path.is_dir() else _read_file(path, warn, follow=True)


def completed(recorded: Run, from_its_log: Run) -> Run:
    """Return the recorded run, with the findings of its log if it has none, as in a record of an earlier release."""
    return recorded if attachments.findings(recorded) else recorded._replace(findings=from_its_log.findings)


def _read_folder(folder: Path, warn: Say) -> Iterator[ImportedRun]:
    """Yield the runs below a folder, oldest first. A bad file is skipped, with a warning if named for PyTorch."""
    runs, refusals = {}, []
    for file in folders.candidates(folder, warn):
        try:
            runs.update({found.run.header.id: found for found in _read_file(file, warn, follow=True)})
        except UserError as refusal:
            refusals += [str(refusal)] * folders.is_named_for_pytorch(file)
    if not runs:
        raise UserError(' '.join(refusals) or f'{folder} has no log of PyTorch, such as easybuild-PyTorch-*.log, in it '
                        'or below it. Give an install folder of PyTorch, or a log.')
    for text in refusals:
        warn(text)
    yield from sorted(runs.values(), key=lambda found: found.run.header.started or 0)


def _read_file(path: Path, warn: Say, follow: bool) -> Iterator[ImportedRun]:
    try:
        yield from [ImportedRun(store.read(path))] if _is_record(path) else _read_log(path, warn, follow)
    except OSError as error:
        raise UserError(f'Cannot read {error.filename or path}: {error.strerror or error}.') from None


def _read_log(path: Path, warn: Say, follow: bool) -> Iterator[ImportedRun]:
    try:
        for found in builds.read(stream.chunks(path, lambda text: warn(f'{path} {text}')), str(path.resolve())):
            yield _best_evidence(found, path, warn, follow)
    except UserError as refusal:  # the readers' messages leave out the file's name
        raise UserError(f'{path} {refusal}.') from None


def _log_named_in(output: Path, name: str) -> Path | None:
    """Find the log that eb's output names, as named or beside the output. It may have been compressed since."""
    places = (f'{place}{suffix}' for place in (name, output.parent / name) for suffix in ('', '.gz', '.bz2', '.xz'))
    return next(map(Path, filter(os.path.isfile, places)), None)


def _is_record(path: Path) -> bool:
    """Tell whether the path is a record file. A pipe is taken for a log, because it can be read only once."""
    return path.is_file() and (path.suffix == store.SUFFIX or store.is_a_record(path))


def _best_evidence(found: ImportedRun, path: Path, warn: Say, follow: bool) -> ImportedRun:
    """Return the fullest account of a run: a record beside the log, the log that it names, or else `found`."""
    beside = path.parent / f'{store.COPY_PREFIX}{found.recorded_as}{store.SUFFIX}'
    try:
        if found.recorded_as and beside.is_file():
            found = ImportedRun(completed(store.read(beside), found.run))
        elif follow and not found.run.suites and found.log_file and (log := _log_named_in(path, found.log_file)):
            # Slurm's output has the steps only, and names the log that has the suites.
            found = list(_read_file(log, warn, follow=False))[-1]
        elif not found.run.suites and any(step.name == 'test' for step in found.run.steps):
            warn(f'{path} has no start of a PyTorch suite in it, so the run has no suites. '
                 "eb writes the tests' output to its own log only, and only when the test step ends.")
    except (UserError, OSError) as error:
        warn(f'{error} {path} itself is used instead.')
    return found
