"""Run one compile through ccache, under a key that holds all that went into it.

ccache itself hashes the preprocessed text; its direct mode, which trusts a list of the headers that were read last
time, is off. This adds what that text does not show. It is part of the launcher.
"""
from __future__ import annotations

import os

from eb_pytorch.compiling.launcher import NVCC_THREADS, process

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from eb_pytorch.compiling.launcher import nvcc

HERE = os.path.dirname(os.path.abspath(__file__))
CONFIGURATION = 'ccache.conf'
# Raise it when entries that were made so far may be wrong: none of them hits after that.
KEY_VERSION = '3'
# What a site may tell ccache to overlook. A build with precompiled headers needs both, and the key makes up for them.
HARMLESS_SLOPPINESS = ('pch_defines', 'time_macros')
# Sources are always newly unpacked or generated, and the language of a warning does not matter.
OUR_SLOPPINESS = ('include_file_ctime', 'include_file_mtime', 'locale')
# The text shows all that these do, and their folders may be new in every run.
SEARCH_OPTIONS = ('-I', '-isystem', '-iquote', '-idirafter', '-L')
OPTION_FILES = ('--options-file', '-optf')
# ccache knows only the short forms, so it would not keep the dependency file.
SHORT_FORMS = {'--generate-dependencies-with-compile': '-MD', '--dependency-output': '-MF'}
# One of these is in the name of a compiler. Behind env, nice or time, the real one could change unnoticed.
IN_NAMES_OF_COMPILERS = ('cc', 'CC', '++', 'cxx', 'clang', 'icx', 'icp')
# With these, a comment can decide whether the compile fails.
READ_COMMENTS = ('-Werror', '-Werror=extra', '-Werror=implicit-fallthrough')
# The assembler reads the files that these directives name, so the preprocessed text does not show them. ccache knows
# only one way to write one of them. Both grep and Python read this pattern.
READS_A_FILE = 'incbin|[.]include[ \t]*(["\\\\]|/[*]|[)]")'
# ccache starts the preprocessor through this script. If that fails, it runs the compiler and keeps nothing.
TEXT_CHECK, TEXT_CHECK_SCRIPT = 'eb-pytorch-check-text', f'''#!/bin/sh
"$@" || exit
text=/proc/$$/fd/1 before=
for word; do [ "$before" = -o ] && text=$word; before=$word; done
[ -f "$text" ] || exit
LC_ALL=C grep -iqE '{READS_A_FILE}' "$text"
[ $? = 1 ]
'''
# ccache does not preprocess such files, so their text would not be checked.
NOT_PREPROCESSED = ('.s', '.i', '.ii', 'assembler', 'cpp-output')
# These may differ between two commands that are sure to start the same programs.
VOLATILE = ('TMPDIR', 'PWD', 'OLDPWD', '_', 'SHLVL', 'MAKEFLAGS', 'MFLAGS', 'MAKELEVEL')


class Uncacheable(Exception):
    """What goes into this compile cannot be shown."""


class Compile:
    """One command of a compiler. `base` is the build folder, if its place is no part of the key."""

    def __init__(self, command: list[str], base: str) -> None:
        # ccache takes the path in -ccbin=PATH for a flag, and under --rpath that is new in every run.
        self.command = [SHORT_FORMS.get(part, part) for word in _with_host_options_joined(command)
                        for part in (word.split('=', 1) if word.startswith('-ccbin=') else [word])]
        self._base, self._is_nvcc = base, 'nvcc' in os.path.basename(command[0])
        self._plan: nvcc.Plan | None = None
        self._words_of_variables: list[str] = []
        if self._is_nvcc:
            from eb_pytorch.compiling.launcher.nvcc import with_threads, words_of_variables
            self.command = with_threads(self.command)
            self._words_of_variables = [word for words in words_of_variables(os.environ) for word in words]

    @property
    def is_for_gpus(self) -> bool:
        """Whether the compiler reads the file once for the host and again for each GPU."""
        return (self._is_nvcc or 'hipcc' in os.path.basename(self.command[0])
                or value_of('-x', self.command) in ('cu', 'cuda', 'hip')
                or any(word.endswith(('.cu', '.hip')) or word.startswith('--offload-arch') for word in self.command))

    def tools(self) -> str:
        """Return the digest of the programs that make the object file."""
        plan = self._nvcc_plan() if self._is_nvcc else None
        if plan:
            return _identity([plan.host_compiler()], [_which(self.command[0]), *plan.toolkit_files()])
        return _identity(self.command[:1], [])

    def through_ccache(self, own_launcher: list[str], cache: dict[str, Any]) -> process.Result:
        program = os.path.basename(self.command[0])
        words = [*self.command, *self._words_from_files()]
        if (not any(part in program for part in IN_NAMES_OF_COMPILERS)
                or any(word.endswith(NOT_PREPROCESSED) for word in words)):
            raise Uncacheable
        has_comments = not self.is_for_gpus and any(word.rstrip('=12345') in READ_COMMENTS for word in words)
        statistics = f'{HERE}/statistics-{os.getpid()}'
        given = os.environ.get('CCACHE_SLOPPINESS', '').replace(',', ' ').split()
        parts = ([KEY_VERSION, cache['salt']], [self.tools(), _identity([], list(map(_which, own_launcher)))],
                 self._options(words))
        key = [*parts, self._hidden_text()]
        environment = {
            **{name: value for name, value in os.environ.items() if name not in cache['unset']}, **cache['variables'],
            'CCACHE_CONFIGPATH': f'{HERE}/{CONFIGURATION}', 'CCACHE_STATSLOG': statistics,
            # By name, because ccache would split a path at its spaces.
            'CCACHE_PREFIX_CPP': TEXT_CHECK, 'PATH': os.pathsep.join([*os.get_exec_path(), HERE]),
            'CCACHE_COMPILERCHECK': f'string:{key!r}'.replace('$', '<dollar>'),
            'CCACHE_SLOPPINESS': ','.join([*OUR_SLOPPINESS, *(word for word in given if word in HARMLESS_SLOPPINESS)]),
            **({'CCACHE_IGNOREOPTIONS': f'{NVCC_THREADS}*'} if self._is_nvcc else {}),
            **({'CCACHE_COMMENTS': '1'} if has_comments else {}),
            **({'CCACHE_PREFIX': own_launcher[0]} if own_launcher else {})}
        result = process.run([cache['program'], *self.command], environment)
        result.key = ' '.join(map(_checksum, parts))
        if os.path.exists(statistics):
            with open(statistics, 'rb') as file:
                result.cached = b'preprocessed_cache_hit' in file.read().split()
            os.unlink(statistics)
        return result

    def _words_from_files(self) -> list[str]:
        """Return what the files of options hold. ccache reads only some kinds of them."""
        words: list[str] = []
        for name in _option_files([*self.command, *self._words_of_variables]):
            with open(name, 'rb') as file:
                text = os.fsdecode(file.read())
            # With quotes, the spaces may matter.
            words += [*(word.strip('\'"') for word in text.split()), *([text] if '"' in text or "'" in text else [])]
        if _option_files(words):
            raise Uncacheable
        return words

    def _options(self, command: list[str]) -> list[str]:
        """Return the options. ccache leaves some out of its own key, such as -D and -fmacro-prefix-map."""
        left_out = (*SEARCH_OPTIONS, NVCC_THREADS) if self._is_nvcc else SEARCH_OPTIONS
        words = [word for before, word in zip(command, command[1:])
                 if not word.startswith(left_out) and before not in (*SEARCH_OPTIONS, '-ccbin')]
        return [word.replace(self._base, '<build>') for word in words] if self._base else words

    def _hidden_text(self) -> str:
        """Return a digest of the input that one plain run of the preprocessor does not show, if there is any."""
        if self.is_for_gpus:
            plan = self._nvcc_plan()
            environment = {**os.environ, **plan.variables}
            texts = (process.output_of(['/bin/sh', '-c', one], environment) for one in plan.passes())
            return ' '.join([*plan.architectures(), *map(_digest_if_complete, texts)])
        if (value_of('-x', self.command) or '').endswith('-header'):  # a precompiled header holds its macros too
            command = [*self._relative(leave_out='-o'), '-E', '-dD']
            return _digest_if_complete(process.output_of(command, dict(os.environ)))
        return ''

    def _nvcc_plan(self) -> nvcc.Plan:
        from eb_pytorch.compiling.launcher import nvcc
        if not self._plan:
            dry_run = process.run([*self._relative(), '--dryrun'], dict(os.environ))
            if dry_run.killed:
                raise process.Failed(dry_run)
            try:
                self._plan = nvcc.read_plan('' if dry_run.status else os.fsdecode(dry_run.output))
            except ValueError:
                raise Uncacheable from None
        return self._plan

    def _relative(self, leave_out: str = '') -> list[str]:
        """Return the command with relative paths, as ccache runs it. `leave_out` is an option that takes a value."""
        words = [word for before, word in zip(self.command, self.command[1:])
                 if not (leave_out and leave_out in (before, word))]
        if self._base:
            base = os.path.relpath(self._base)
            words = [word if word.startswith('-D') else word.replace(f'{self._base}/', f'{base}/') for word in words]
        return [self.command[0], *words]


def _option_files(words: list[str]) -> list[str]:
    """Return the files from which the compiler, or a program that it starts, reads more options or text."""
    names = []
    # nvcc takes quotes off anywhere in a word, and gcc takes them for part of a name.
    unquoted = [word.replace('"', '').replace("'", '') for word in words]
    words = words if unquoted == words else [*words, *unquoted]
    for before, word in zip(['', *words], words):
        option, *values = word.replace('=', ',').split(',')
        if before in OPTION_FILES or option in (*OPTION_FILES, '-Wa'):
            names += [option, *values]
        names += [part[1:] for value in (option, *values) for part in value.split() if part.startswith('@')]
    return list(filter(os.path.isfile, dict.fromkeys(names)))


def _with_host_options_joined(command: list[str]) -> list[str]:
    """Make one word of nvcc's option for the host compiler and its value. ccache may reorder two."""
    joined: list[str] = []
    for word in command:
        if joined[-1:] in (['-Xcompiler'], ['--compiler-options']):
            joined[-1] += f'={word}'
        else:
            joined.append(word)
    return joined


def _checksum(value: object) -> str:
    from binascii import crc32
    return f'{crc32(os.fsencode(repr(value))):08x}'


def value_of(flag: str, command: list[str]) -> str | None:
    return command[command.index(flag) + 1] if flag in command[:-1] else None


def _digest_if_complete(text: bytes) -> str:
    """Return the digest of preprocessed text. Raise Uncacheable if the assembler would read other files too."""
    import hashlib
    import re
    if re.search(READS_A_FILE.encode(), text, re.IGNORECASE):
        raise Uncacheable
    return hashlib.sha256(text.replace(os.fsencode(f'"{os.getcwd()}//"'), b'')).hexdigest()  # -g names the folder


def _which(program: str) -> str:
    found = [program] if '/' in program else [f'{folder}/{program}' for folder in os.get_exec_path()]
    return next((path for path in found if os.access(path, os.X_OK)), program)


def _identity(compilers: list[str], other_files: list[str]) -> str:
    """Return their digest. It takes a second, so it is worked out once and kept in a file."""
    if not compilers and not other_files:
        return ''
    # Which program a name stands for depends on PATH and more, and the extensions of a bundle may each have their own.
    environment = sorted(item for item in os.environ.items() if item[0] not in VOLATILE)
    names = repr([compilers, other_files, _checksum(environment)])
    memo = f'{HERE}/identity-{_checksum(names)}'
    if os.path.exists(memo):
        with open(memo) as file:
            known, _, digest = file.read().rpartition(' ')
        if known == names:
            return digest
    from eb_pytorch.compiling.launcher import compiler_identity
    with open(f'{memo}.{os.getpid()}', 'w') as draft:
        draft.write(f'{names} {(digest := compiler_identity.digest(compilers, other_files))}')
    os.rename(draft.name, memo)
    return digest
