"""A document on a terminal: fitted to its width, with what went wrong in colour."""
from __future__ import annotations

from rich import box
from rich.console import Console
from rich.table import Column
from rich.table import Table as Grid
from rich.text import Text

from eb_pytorch.report.document import ALARMS, Amount, Cell, Document, Snippet, Table, paragraphs, text_of


def show(document: Document) -> None:
    """Print the document on the terminal. All of it is passed as Text, so that rich reads no name as markup."""
    console = Console()
    if document.title:
        console.print(Text(text_of(document.title), 'bold'), end='\n\n')
    # A command or a path must stay one line, to be pasted.
    console.print(Text('\n\n').join(Text('\n'.join(map(text_of, own)), 'cyan' if isinstance(own[0], Snippet) else '')
                                    for own in paragraphs(document)), soft_wrap=True)
    for heading, lines, *_ in document.entries:
        console.print(Text.assemble('\n', (text_of(heading), 'bold'), *(f'\n    {text_of(line)}' for line in lines)),
                      soft_wrap=True)
    for table in document.tables:
        if table.rows:
            console.line()
            console.print(_grid(table))
    for note in document.footnotes:
        console.line()
        console.print(Text(text_of(note), 'dim'))


def clear() -> None:
    Console().clear()


def _grid(table: Table) -> Grid:
    columns = (Column(Text(name), justify='right', no_wrap=True) if isinstance(cell, Amount) else
               Column(Text(name), overflow='fold') for name, cell in zip(table.columns, table.rows[0]))
    grid = Grid(*columns, title=Text(text_of(table.title), 'bold'), caption=Text(table.what_is_left_out(), 'dim'),
                title_justify='left', caption_justify='left', box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False,
                collapse_padding=True)
    for row in table.rows[:table.rows_on_a_terminal]:
        grid.add_row(*map(_cell, row))
    return grid


def _cell(cell: Cell) -> Text:
    return Text(text_of(cell), 'red' if text_of(cell) in ALARMS else '')
