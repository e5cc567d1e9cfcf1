"""Read a command of the build: what it makes, from what, and how wide it is."""
from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from eb_pytorch.compiling.launcher import NVCC_THREADS, nvcc


class Task(NamedTuple):
    """One compile or link. Its paths start from the top of the source, so they are the same in every run."""
    name: str
    """The source file, or what a link makes."""
    output: str
    architectures: int = 1
    threads: int = 1
    """How many of the architectures nvcc compiles at once."""
    linked_bytes: int | None = None
    """The size of what a link reads. None for a compile."""

    @property
    def is_link(self) -> bool:
        return self.linked_bytes is not None


class Invocation(NamedTuple):
    """A command, with the folder and the variables that it runs with."""
    words: Sequence[str]
    folder: str
    environment: Mapping[str, str] = {}

    def task(self, source_folder: Path) -> Task:
        output = self._name_in(source_folder, self._value_of('-o') or '')
        if source := self._value_of('-c'):
            return Task(self._name_in(source_folder, source), output, *self._width())
        copied = (file for file in self.linked_files() if file.endswith(('.o', '.a')))
        return Task(output, output, linked_bytes=sum(map(os.path.getsize, copied)))

    def files_read(self) -> set[str]:
        """Return what the command has read. Raise OSError without its dependency file, which Ninja soon removes."""
        if '-c' not in self.words:
            return {file for file in self.linked_files() if not file.startswith(f'{self.folder}/')}
        source, rule = self._value_of('-c') or '', ''
        if not source.endswith('.s'):  # plain assembly is not preprocessed
            rule = os.fsdecode(Path(self.folder, self._value_of('-MF') or '').read_bytes())
        names = rule.replace('\\ ', '\0').partition(':')[2].split()
        return {os.path.join(self.folder, name.replace('\0', ' '))
                for name in (*names, source) if name != '\\' and not name.endswith(':')}

    def linked_files(self) -> Iterator[str]:
        """Yield each file that a link names, in a response file too."""
        output = self._value_of('-o')
        parts = (part for word in self._arguments() if not word.startswith('-Wl,--dependency-file')
                 for part in re.split('[,=]', word) if part != output)
        yield from filter(os.path.isfile, (os.path.normpath(os.path.join(self.folder, part)) for part in parts))

    def _arguments(self) -> Iterator[str]:
        for word in self.words[1:]:
            if word.startswith('@') and (listed := Path(self.folder, word[1:])).is_file():
                yield from shlex.split(os.fsdecode(listed.read_bytes()))
            else:
                yield word

    def _name_in(self, source_folder: Path, path: str) -> str:
        return os.path.normpath(os.path.join(self.folder, path)).removeprefix(f'{source_folder}/')

    def _value_of(self, flag: str) -> str | None:
        """Return what follows the last such flag. torch's Ninja files may have -c twice."""
        return dict(zip(self.words, self.words[1:])).get(flag)

    def _width(self) -> tuple[int, int]:
        before, after = nvcc.words_of_variables(self.environment)
        architectures = len(set(re.findall(r'arch=compute_\w+', ' '.join(self.words)))) or 1
        words = nvcc.with_threads([*before, *self.words, *after])
        given = (re.fullmatch(rf'{NVCC_THREADS}(\d+)', word) for word in words)
        threads = [1, *(int(found[1]) for found in given if found)][-1]
        return architectures, min(architectures, threads or architectures)  # 0 means one for each CPU
