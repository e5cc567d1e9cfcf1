"""A document as plain text for a pipe or a file, and as Markdown for a GitHub comment."""
from __future__ import annotations

import re
from collections.abc import Iterator

from eb_pytorch.report.document import Amount, Document, Snippet, Table, paragraphs, text_of

GITHUB_COMMENT_LIMIT = 65_536
_MARKDOWN_ROWS, _MARKDOWN_CELL = 40, 400
# An underscore inside a word means nothing to Markdown, and suite names are full of them.
_MARKUP = re.compile(r'[\\`*\[\]|~#$!]|(?<![^\W_])_|_(?![^\W_])')
_LINK = re.compile(r'(?i):(?=//)|www(?=\.)|\bGH(?=-\d)')
# A whole path may follow a compiler's option, an escaped line break or a colour code.
_FOLDERS = re.compile(r'''((?<![\w./~*-])(?!(?<=\w:)//)|\\[nt]|\[[\d;]*[Km]|(?<!\w)-[A-Za-z]+|file:)'''
                      r'''(?!/dev/\w+(?![\w/]))(?:~|\.\.)?/+(?:[^\s/'":,;()]+/+)+''')
_ENTITIES = str.maketrans({'&': '&amp;', '<': '&lt;', '>': '&gt;', '@': '@&#8203;'})


def plain(document: Document) -> str:
    """Return the document as plain text, with one line for each row however long, so that a script can read it.

    rich would wrap the rows, and take ten times as long.
    """
    entries = ([entry.heading, *(f'    {line}' for line in entry.lines)] for entry in document.entries)
    blocks = [[document.title] if document.title else [], *paragraphs(document), *entries,
              *(list(_aligned(table)) for table in document.tables if table.rows), document.footnotes]
    return '\n\n'.join('\n'.join(map(text_of, block)) for block in blocks if block) + '\n'


def _aligned(table: Table) -> Iterator[str]:
    shown = table.rows[:table.rows_on_a_terminal]
    rows = [list(table.columns), *([text_of(cell) for cell in row] for row in shown)]
    widths = [max(map(len, column)) for column in zip(*rows)]
    layout = '  '.join(f'{{:{">" if isinstance(cell, Amount) else "<"}{width}}}'
                       for cell, width in zip(shown[0], widths))
    if table.title:
        yield f'{table.title}:'
    for row in rows:
        yield layout.format(*row).rstrip()
    if left_out := table.what_is_left_out():
        yield left_out


def markdown(document: Document) -> str:
    """Return the document as Markdown, with tables and lists cut short until it fits in a GitHub comment."""
    rows = _MARKDOWN_ROWS
    while len(text := '\n'.join(_markdown_lines(document, rows))) > GITHUB_COMMENT_LIMIT and rows:
        rows //= 2
    return text


def _markdown_lines(document: Document, most_rows: int) -> Iterator[str]:
    yield f'### {_inert(document.title)}\n'
    sentences = [f'    {_without_folders(text_of(own[0]))}\n' if isinstance(own[0], Snippet) else
                 ' '.join(map(_inert, own)) + '\n' for own in paragraphs(document)]
    yield from [' '.join(map(_inert, document.lead)) + '\n'] if document.lead else sentences
    for heading, lines, *_ in document.entries[:most_rows]:
        yield f'- {_inert(heading)}'
        yield from (f'  - {_inert(line)}' for line in lines[:5 * most_rows])
        yield from [f'  - ... and {len(lines) - 5 * most_rows} more'] * (len(lines) > 5 * most_rows)
    if document.entries:
        yield f'\n... and {len(document.entries) - most_rows} more.\n' if len(document.entries) > most_rows else ''
    yield from sentences if document.lead else ()
    for table in document.tables:
        if table.rows:
            yield f'**{table.title}**\n'
            yield f'| {" | ".join(table.columns)} |'
            yield f'|{"|".join("--:" if isinstance(cell, Amount) else "---" for cell in table.rows[0])}|'
            for row in table.rows[:most_rows]:
                yield f'| {" | ".join(_inert(text_of(cell)) for cell in row)} |'
            yield f'\n... and {len(table.rows) - most_rows} more.\n' if len(table.rows) > most_rows else ''
    for note in document.footnotes:
        yield f'{_inert(note)}\n'


def _without_folders(text: str) -> str:
    """Cut each whole path down to its last name. Markdown is for those who work on another machine."""
    return _FOLDERS.sub(r'\1.../', text)


def _inert(text: str) -> str:
    """Shorten and escape the text, so that it makes no markup, link or mention."""
    text = _without_folders(text)
    text = text_of(text if len(text) <= _MARKDOWN_CELL else f'{text[:_MARKDOWN_CELL]}...')
    return _LINK.sub(r'\g<0>&#8203;', _MARKUP.sub(r'\\\g<0>', text).translate(_ENTITIES))
