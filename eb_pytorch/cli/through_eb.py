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

from eb_pytorch import paths, units
from eb_pytorch.checks import answer
from eb_pytorch.checks.answer import Answer
from eb_pytorch.errors import UserError

WITH_OURS = (f'--include-easyblocks={paths.EASYBLOCK}',)
DRY_RUN = ('--extended-dry-run', '--stop=fetch', '--ignore-locks', '--disable-job')


class Asked(NamedTuple):
    answer: Answer
    is_plugin_active: bool
    """Whether eb used our easyblock without being told to by us."""


def file_name(easyconfig: str) -> str:
    """Return what eb takes for an easyconfig that is given by its file, its name or its module."""
    return easyconfig if easyconfig.endswith('.eb') else f'{easyconfig.replace("/", "-")}.eb'


def ask(easyconfig: str, eb_options: Sequence[str], with_checks: bool = False) -> Asked:
    """Have eb make a dry run, in which our easyblock answers. Nothing is fetched, built or submitted."""
    if not shutil.which('eb'):
        raise UserError(f'Only eb can tell about {easyconfig}, and there is no eb in PATH. Load EasyBuild.')
    with tempfile.TemporaryDirectory(prefix='eb-pytorch-') as folder:
        file = Path(folder, 'answer.json')
        environment = {**os.environ, answer.FILE_VARIABLE: str(file), answer.CHECKS_VARIABLE: 'yes' * with_checks}
        for ours in ((), WITH_OURS):
            ended = subprocess.run(
                ['eb', file_name(easyconfig), *eb_options, *ours, *DRY_RUN], text=True,
                errors='replace', env=environment, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT)
            if file.exists():
                return Asked(answer.read(file), is_plugin_active=not ours)
    if not ended.returncode:
        raise UserError(f'{easyconfig} does not build PyTorch from source. Name an easyconfig that does.')
    errors = re.findall(r'(?im)^.*\berror\b.*', ended.stdout) or ended.stdout.strip().splitlines()
    raise UserError(f'eb stops at {easyconfig}: {units.headline("".join(errors[-1:]), 500)}')
