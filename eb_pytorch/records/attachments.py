"""Bulk data of a run. It lies in a folder beside the record, and is read only by the commands that show it."""
from __future__ import annotations

import shutil
from contextlib import suppress
from pathlib import Path

from eb_pytorch.records import record
from eb_pytorch.records.model import CompiledFile, Run

COMPILED_FILES = 'compile.jsonl'


def folder_of(record_path: Path) -> Path:
    return record_path.with_suffix('.d')


def compiled_files(run: Run) -> list[CompiledFile]:
    """Every try at every file, in the order in which they ended. What is missing or damaged is left out."""
    files = []
    if run.compile and run.path:
        with suppress(OSError), (folder_of(Path(run.path)) / COMPILED_FILES).open('rb') as lines:
            for line in lines:
                with suppress(record.BadRecord):
                    files.append(record.parse_line(CompiledFile, line))
    return files


def copy(record_path: Path, copy_of_record: Path) -> list[Path]:
    """Returns the copies. They do not take over permissions: the original may lie in a read-only install."""
    copies = []
    for file in folder_of(record_path).glob('*.*'):
        folder_of(copy_of_record).mkdir(parents=True, exist_ok=True)
        copies.append(shutil.copyfile(file, folder_of(copy_of_record) / file.name))
    return copies
