"""What the subcommands share: the store, finding a run, and writing a result."""
from __future__ import annotations

import json
import os
import sys
from argparse import Namespace
from pathlib import Path
from typing import Callable

from eb_pytorch import settings, units
from eb_pytorch.errors import UserError
from eb_pytorch.records.model import Run
from eb_pytorch.records.store import Store
from eb_pytorch.report import text
from eb_pytorch.report.document import Document


def warn(message: str) -> None:
    print(f'eb-pytorch: warning: {units.printable(message)}', file=sys.stderr)


def open_store() -> Store:
    return Store(settings.load(os.environ).store, warn)


def find_run(store: Store, given: str | None) -> Run:
    if not given:
        return store.latest()
    runs = runs_at(store, given) if os.path.exists(given) else [store.find(given)]
    if len(runs) > 1:
        warn(f"{given} holds {len(runs)} builds, and the last is used. 'eb-pytorch import' reads them all.")
    return runs[-1]


def runs_at(store: Store, path: str) -> list[Run]:
    """The log of a run that the plugin recorded stands for that record, which knows more."""
    from eb_pytorch import eblog
    return [eblog.completed(store.find(found.recorded_as), found.run)
            if found.recorded_as and store.path(found.recorded_as).exists() else found.run
            for found in eblog.read(Path(path), warn)]


def is_on_screen(arguments: Namespace) -> bool:
    return arguments.format == 'table' and not arguments.output and sys.stdout.isatty()


def show(arguments: Namespace, data: Callable[[], object], document: Callable[[], Document],
         **other_formats: Callable[[], str]) -> None:
    formats = {'json': lambda: json.dumps(data()) + '\n', 'table': lambda: text.plain(document()),
               'markdown': lambda: text.markdown(document()), **other_formats}
    # A table is for this terminal, and the other formats are for files.
    sys.stdout.reconfigure(encoding=None if arguments.format == 'table' else 'utf-8',  # type: ignore[union-attr]
                           errors='backslashreplace')
    if is_on_screen(arguments):
        from eb_pytorch.report import screen
        screen.show(document())
        return
    result = formats[arguments.format]()
    if not arguments.output:
        sys.stdout.write(result)
        return
    try:
        Path(arguments.output).write_text(result, encoding='utf-8', errors='backslashreplace')
    except OSError as error:
        raise UserError(f'Cannot write {arguments.output}: {error.strerror}. Give another --output.') from None
