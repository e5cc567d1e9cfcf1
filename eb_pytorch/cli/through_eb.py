"""Ask the `eb` in PATH about an easyconfig, so that the answer is that of the user's own set-up."""
from __future__ import annotations

import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from eb_pytorch import exchange, paths, units
from eb_pytorch.errors import UserError
from eb_pytorch.exchange import Answer

WITH_OURS = (f'--include-easyblocks={paths.EASYBLOCK}',)
# Our easyblock answers in its first step. These keep eb from doing anything else before that.
HARMLESS = ('--rebuild', '--stop=fetch', '--ignore-locks', '--disable-job', '--disable-robot', '--disable-fetch')
_TRY_WITH_A_VALUE = re.compile(r'--try-(amend|software|toolchain)[\w-]*')


class Asked(NamedTuple):
    answer: Answer
    is_plugin_active: bool
    """Whether eb used our easyblock without being told to by us."""


def file_name(easyconfig: str) -> str:
    """Return what eb takes for an easyconfig that is given by its file, its name or its module."""
    return easyconfig if easyconfig.endswith('.eb') else f'{easyconfig.replace("/", "-")}.eb'


def private_paths(folder: Path) -> list[str]:
    """Return the options that give eb an installation folder of its own, whatever its configuration says."""
    return [f'--installpath={folder}', f'--installpath-software={folder}/software',
            f'--installpath-modules={folder}/modules', f'--repositorypath={folder}/easyconfigs']


def ask(easyconfig: str, eb_options: Sequence[str], with_checks: bool = False) -> Asked:
    """Start eb so that our easyblock answers, and does no more. Nothing is fetched, built or submitted."""
    if not shutil.which('eb'):
        raise UserError(f'This command needs eb to read {easyconfig}, and there is no eb in PATH. Load EasyBuild.')
    with tempfile.TemporaryDirectory(prefix='eb-pytorch-') as name:
        folder, robot = Path(name), _robot_paths(eb_options) if with_checks else None
        checks = exchange.WITH_ROBOT if robot else 'yes' * with_checks
        eb_options = [*eb_options, *([f'--robot-paths={robot}'] if robot else [])]  # --disable-robot drops them
        # Only our easyblock, which changes nothing, may see the real installation. Dry runs show whether eb uses it.
        # eb cannot combine one with its --try options, and its fetch step would ask PyPI even then.
        dry = [*(word for before, word in zip(['', *eb_options], eb_options)
                 if not (word.startswith('--try-') or _TRY_WITH_A_VALUE.fullmatch(before))),
               '--extended-dry-run', '--sanity-check-only', *private_paths(folder)]
        # Our hooks answer for other software than PyTorch. They replace the site's, so they are the last resort.
        for ours in ((), WITH_OURS, (f'--hooks={paths.HOOKS}',)):
            ended = _eb(easyconfig, [*dry, *ours], trial := folder / 'trial.json')
            if trial.exists():
                ended = _eb(easyconfig, [*eb_options, *ours, f'--repositorypath={folder}'],
                            file := folder / 'answer.json', checks)
                if file.exists():
                    return Asked(exchange.read_answer(file), is_plugin_active=not ours)
                break
    if not ended.returncode:
        raise UserError(f'{easyconfig} neither builds PyTorch from source, nor depends on PyTorch. Name an '
                        'easyconfig that does.')
    raise UserError(f'eb stops at {easyconfig}: {units.last_complaint(ended.stdout, ended.stdout.strip())}')


def _robot_paths(eb_options: Sequence[str]) -> str | None:
    """Return the folders that --robot searches, or None unless an option, a variable or a file switches it on."""
    shown = subprocess.run(['eb', *eb_options, '--show-config'], text=True, errors='replace', capture_output=True,
                           stdin=subprocess.DEVNULL).stdout
    found = re.search(r'(?m)^robot +\([^D]\) = (?!None$|False$)(.+)', shown)
    return os.pathsep.join(found[1].split(', ')) if found else None


def _eb(easyconfig: str, options: Sequence[str], answer: Path, checks: str = '') -> subprocess.CompletedProcess[str]:
    environment = {**os.environ, exchange.ANSWER_VARIABLE: str(answer), exchange.CHECKS_VARIABLE: checks}
    return subprocess.run(['eb', file_name(easyconfig), *options, *HARMLESS], env=environment, text=True,
                          errors='replace', stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
