"""Read runs from what a site already has: EasyBuild logs, install folders, Slurm output and bare runner output."""
from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from eb_pytorch.eblog import builds, stream
from eb_pytorch.eblog.builds import ImportedRun
from eb_pytorch.errors import Say, UserError
from eb_pytorch.records import attachments, record, store
from eb_pytorch.records.model import Run

__all__ = ['ImportedRun', 'completed', 'read']


def read(path: Path, warn: Say) -> Iterator[ImportedRun]:
    """Every run in a log, a record file or an install folder, oldest first."""
    try:
        for file in _files_in(path) if path.is_dir() else [path]:
            yield from _read_file(file, warn, follow=True)
    except OSError as error:
        raise UserError(f'Cannot read {error.filename or path}: {error.strerror or error}.') from None


def completed(recorded: Run, from_its_log: Run) -> Run:
    """A record of an earlier release has no names of failed cases, and the log may."""
    return recorded if attachments.findings(recorded) else recorded._replace(findings=from_its_log.findings)


def _files_in(folder: Path) -> list[Path]:
    """A record knows more than the log beside it, which then stands for that record."""
    for place in (folder / 'easybuild', folder):
        logs = [log for log in sorted(place.glob('easybuild-PyTorch-*.log*')) if log.is_file()]
        if files := logs or sorted(place.glob(f'{store.COPY_PREFIX}*{store.SUFFIX}')):
            return files
    raise UserError(f'{folder} has no easybuild/easybuild-PyTorch-*.log. Give an install folder of PyTorch, or a log.')


def _read_file(path: Path, warn: Say, follow: bool) -> Iterator[ImportedRun]:
    if _is_record(path):
        yield ImportedRun(store.read(path))
        return
    try:
        for found in builds.read(stream.chunks(path, lambda text: warn(f'{path} {text}')), str(path.resolve())):
            yield _best_evidence(found, path, warn, follow)
    except UserError as refusal:  # from below, a message lacks its subject
        raise UserError(f'{path} {refusal}.') from None


def _is_record(path: Path) -> bool:
    if not path.is_file():  # a pipe can be read only once
        return False
    with path.open('rb') as file:
        return path.suffix == store.SUFFIX or record.MAGIC in file.read(30)


def _best_evidence(found: ImportedRun, path: Path, warn: Say, follow: bool) -> ImportedRun:
    beside = path.parent / f'{store.COPY_PREFIX}{found.recorded_as}{store.SUFFIX}'
    try:
        if found.recorded_as and beside.is_file():
            found = ImportedRun(completed(store.read(beside), found.run))
        elif follow and not found.run.suites and found.log_file and Path(found.log_file).is_file():
            # Slurm's output has the steps only, and names the log that has the suites.
            found = list(_read_file(Path(found.log_file), warn, follow=False))[-1]
        elif not found.run.suites:
            warn(f'{path} has no start of a PyTorch suite in it, so the run has no suites. '
                 "eb writes the tests' output to its own log only, and only when the test step ends.")
    except (UserError, OSError) as error:
        warn(f'{error} What {path} tells is used instead.')
    return found
