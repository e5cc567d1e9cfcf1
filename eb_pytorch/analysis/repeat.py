"""Commands that do a run again, or one case of it, from any folder."""
from __future__ import annotations

import glob
import os
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from typing import Callable

from eb_pytorch.records import model
from eb_pytorch.records.model import Finding, Run
from eb_pytorch.settings import SECRET
from eb_pytorch.torchtests import case_lists

# eb's options that say how far to go, what to test or where to report. `eb-pytorch test` has its own.
_OF_THAT_RUN = re.compile(r'-f|--(rebuild|force|stop=.*|job(-.*=.*)?|ignore-locks|ignore-test-failure|skip-test-step'
                          r'|(dump|upload)-test-report(=.*)?)')


def from_any_folder(arguments: Sequence[str], folder: str) -> Iterator[str]:
    """Yield eb's arguments with whole paths. A bare word is a path only after an option that takes one."""
    def whole(part: str, option: str) -> str:
        may_be_a_path = re.search('path|dir|prefix|robot|^-r$', option) or re.search('[./]', part)
        is_there = part and may_be_a_path and glob.glob(os.path.join(glob.escape(folder), part))
        return os.path.normpath(os.path.join(folder, part)) if is_there else part

    for before, word in zip(['', *arguments], arguments):
        option, equals, value = word.partition('=') if word.startswith('-') else ('', '', word)
        owner = option or ('' if '=' in before else before)
        yield option + equals + ''.join(whole(part, owner) for part in re.split('([,:])', value))


def without_secrets(arguments: Iterable[str]) -> list[str]:
    return [word.partition('=')[0] + '=(hidden)' if any(map(SECRET.search, word.split('=')[:-1])) else word
            for word in arguments]


def for_one_case(run: Run) -> Callable[[str, Finding], str]:
    """Return a function that gives the command for one case of a run, or for one suite.

    The command compiles only if the run has left no module.
    """
    easyconfig, *options = _eb_arguments(run)
    has_a_module = run.facts.tests_a_module or (
        run.header.kind == model.INSTALL and run.end.status == model.SUCCESS and not run.was_stopped)
    before = shlex.join(['eb-pytorch', 'test', easyconfig, *['--build'] * (not has_a_module)])
    after = f' -- {shlex.join(options)}' if options else ''

    def command(suite: str, finding: Finding) -> str:
        case, in_order = finding.own_case, ' --in-order' * (finding.note == model.ONLY_AFTER_OTHERS)
        chosen = f'--case {shlex.quote(case_lists.id_of(suite, case))}' if case else f'--suites {shlex.quote(suite)}'
        return f'{before} {chosen}{in_order}{after}'
    return command


def _eb_arguments(run: Run) -> list[str]:
    """Return the run's easyconfig, and the options of eb that decide what is built."""
    words = run.facts.eb_arguments or shlex.split(run.facts.command or 'eb')[1:]
    files = [word for word in words if word.endswith('.eb') and not word.startswith('-')]
    own = next((file for file in files if 'PyTorch' in os.path.basename(file)), None) if len(files) != 1 else files[0]
    return [own or f'{run.header.name}.eb', *(word for word in words
                                              if word not in files and not _OF_THAT_RUN.fullmatch(word))]
