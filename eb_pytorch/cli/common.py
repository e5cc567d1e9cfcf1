"""What the subcommands share: the store, finding a run, and writing a result."""
from __future__ import annotations

import json
import os
import sys
from argparse import Namespace
from pathlib import Path
from typing import Callable

from eb_pytorch import settings
from eb_pytorch.analysis import groups
from eb_pytorch.cli import output
from eb_pytorch.errors import UserError
from eb_pytorch.records.model import Run
from eb_pytorch.records.store import Store, is_a_record
from eb_pytorch.report import text
from eb_pytorch.report.document import Document, with_top


def warn(message: str) -> None:
    output.complain(f'warning: {message}')


def open_store() -> Store:
    return Store(settings.load(os.environ).store, warn)


def find_run(store: Store, given: str | None) -> Run:
    """Return the run that a RUN argument names (an id, an easyconfig or a path), or the latest if there is none."""
    if not given:
        return groups.as_one(store, store.latest())
    is_a_path = os.path.exists(given) and not given.endswith('.eb')
    runs = runs_at(store, given) if is_a_path else [store.find(given)]
    if len(runs) > 1:
        warn(f"{given} holds {len(runs)} builds, and the last is used. 'eb-pytorch import' reads them all.")
    return groups.as_one(store, runs[-1])


def runs_at(store: Store, path: str) -> list[Run]:
    """Return the runs in a file or folder. A log gives way to the store's record of its run, which knows more."""
    from eb_pytorch import eblog
    return [eblog.completed(store.find(found.recorded_as), found.run)
            if found.recorded_as and store.path(found.recorded_as).exists() else found.run
            for found in eblog.read(Path(path), warn)]


def is_on_screen(arguments: Namespace) -> bool:
    return arguments.format == 'table' and not arguments.output and sys.stdout is not None and sys.stdout.isatty()


def show(arguments: Namespace, data: Callable[[], object], document: Callable[[], Document],
         **other_formats: Callable[[], str]) -> None:
    """Write a result in the format and to the place that the user chose. Only that format's function is called."""
    def cut() -> Document:
        return with_top(document(), arguments.top) if arguments.top else document()

    formats = {'json': lambda: json.dumps(data()) + '\n', 'table': lambda: text.plain(cut()),
               'markdown': lambda: text.markdown(document()), **other_formats}
    if is_on_screen(arguments):
        from eb_pytorch.report import screen
        output.write('')  # sets the error handling of stdout, which rich then uses
        screen.show(cut())
    elif arguments.output:
        check_the_output(arguments)
        output.save(Path(arguments.output), formats[arguments.format]())
    else:  # a table is for this terminal, and the other formats are for files
        output.write(formats[arguments.format](), encoding=None if arguments.format == 'table' else 'utf-8')


def check_the_output(arguments: Namespace) -> None:
    """Raise UserError if the file of --output is in no folder, or must not be overwritten."""
    if not arguments.output:
        return
    target, inputs = Path(arguments.output), (getattr(arguments, name, None) for name in ('run', 'old', 'new'))
    if not os.path.isdir(target.parent):
        raise UserError(f'Cannot write {target}: there is no folder {target.parent}. Give another --output.')
    if os.path.isfile(target) and (is_a_record(target) or any(
            given and os.path.exists(given) and target.samefile(given) for given in inputs)):
        raise UserError(f'{target} is a record or a log of a run, and is not overwritten. Give another --output.')
