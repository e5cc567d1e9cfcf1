"""What a command has to say, before it gets a format: the answer first, and tables after it."""
from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, Callable, NamedTuple, Union

from eb_pytorch import units
from eb_pytorch.records import model


class Amount(NamedTuple):
    """A cell that is aligned to the right, and sorts by its value."""
    text: str
    value: float | None


class Foldout(NamedTuple):
    """A cell that a page can open, to show its details."""
    text: str
    details: Sequence[tuple[str, str]]
    """The details, as pairs of a heading and the text below it."""


class Snippet(str):
    """A sentence that is to be pasted, so it stands alone and as it is."""


Cell = Union[str, Amount, Foldout]
# The statuses that are shown in a warning colour.
ALARMS = frozenset({*model.BAD_ENDS, model.INTERRUPTED})


class Rows(Sequence[Sequence[Cell]]):
    """The rows of a table, each made from its item only when it is shown: a terminal shows 20 of 700."""

    def __init__(self, row_of: Callable[[Any], Sequence[Cell]], items: Sequence[Any]) -> None:
        self._row_of, self._items = row_of, items

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[Sequence[Cell]]:
        return map(self._row_of, self._items)

    def __getitem__(self, index: int | slice) -> Any:
        chosen = self._items[index]
        return Rows(self._row_of, chosen) if isinstance(index, slice) else self._row_of(chosen)


class Table(NamedTuple):
    """A table of a document. A terminal shows only its first `rows_on_a_terminal` rows, if that is set."""
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    """The rows, with the most important first, because a short format leaves out the last ones."""
    rows_on_a_terminal: int | None = None

    def what_is_left_out(self) -> str:
        left_out = len(self.rows) - len(self.rows[:self.rows_on_a_terminal])
        return f'... and {left_out} more, which --all shows' if left_out else ''


class Entry(NamedTuple):
    """An item of a list: a heading and its lines."""
    heading: str
    lines: Sequence[str]
    section: str = ''
    details: Sequence[tuple[str, str]] = ()
    """What a page can unfold, as pairs of a heading and the text below it."""


class Document(NamedTuple):
    """A command's result, in no format yet: sentences, entries, tables and footnotes, shown in that order."""
    title: str
    sentences: Sequence[str]
    tables: Sequence[Table] = ()
    footnotes: Sequence[str] = ()
    entries: Sequence[Entry] = ()
    lead: Sequence[str] = ()
    """The sentences with which Markdown opens. If there are any, the entries follow them, before the others."""
    has_failed: bool = False


def with_top(document: Document, rows: int) -> Document:
    """Return the document with each table that a terminal cuts short set to show that many rows."""
    return document._replace(tables=[table if table.rows_on_a_terminal is None else
                                     table._replace(rows_on_a_terminal=rows) for table in document.tables])


def paragraphs(document: Document) -> list[list[str]]:
    """Split the sentences into paragraphs, so that each snippet is a paragraph of its own."""
    return [list(own) for _, own in groupby(document.sentences, lambda one: one if isinstance(one, Snippet) else None)]


def text_of(cell: Cell) -> str:
    return units.printable(cell if isinstance(cell, str) else cell.text)


def seconds(value: float | None, signed: bool = False) -> Amount:
    return Amount(units.duration(value, signed), value)


def marked(value: float | None, precision: str, signed: bool = False) -> Amount:
    """Return a cell of seconds, with a ~ in front if they were not measured."""
    cell = seconds(value, signed)
    return cell if precision == model.MEASURED or value is None else cell._replace(text=f'~{cell.text}')


def size(value: float | None) -> Amount:
    return Amount(units.size(value), value)


def count(value: int | None) -> Amount:
    return Amount('-' if value is None else str(value), value)


def ratio(value: float | None) -> Amount:
    return Amount('-' if value is None else f'{value:.2f}', value)


def date(moment: float | None) -> str:
    return '-' if moment is None else time.strftime('%Y-%m-%d %H:%M', time.localtime(moment))


def iso_date(moment: float | None) -> str | None:
    return None if moment is None else time.strftime('%Y-%m-%dT%H:%M:%S+00:00', time.gmtime(moment))
