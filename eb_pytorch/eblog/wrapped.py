"""Join the messages that eb has wrapped, as it does at 80 columns when its output goes to a file."""
from __future__ import annotations

import re

# How each message that can be long begins, and how it ends.
_ENDINGS = {
    'processing EasyBuild easyconfig': r'\.eb$',
    'building and installing': r'\.\.\.$',
    'Temporary log file': r'\.log$',
    'Results of the build': r'\.log(\.\w+)?$',
    'eb-pytorch records': r' as \S',
    'COMPLETED: ': r'\(took .*\)$',
    'FAILED: ': r'\(took .*\)$',
}
MOST_LINES = 20
_NARROWEST = 40


class Message:
    """One message of eb, put together from the lines into which it was wrapped."""

    def __init__(self, first_line: str) -> None:
        self.text = first_line
        self._lines = [first_line]
        self._ending = next((ending for start, ending in _ENDINGS.items() if first_line.startswith(start)), '')

    @property
    def is_whole(self) -> bool:
        return len(self._lines) >= MOST_LINES or bool(re.search(self._ending, self.text))

    def add(self, line: str) -> None:
        """Append the next line, after a space unless the last line was one long word, which eb may have broken."""
        in_mid_word = len(self._lines[-1]) >= _NARROWEST and ' ' not in self._lines[-1]
        self.text += line if in_mid_word else f' {line}'
        self._lines.append(line)
