"""The file in which our easyblock answers the command, which has started eb for that."""
from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from eb_pytorch.records.model import Check

# The first names the file. The second asks for the checks too.
FILE_VARIABLE, CHECKS_VARIABLE = 'EBPYTORCH_ANSWER', 'EBPYTORCH_ANSWER_WITH_CHECKS'


class Answer(NamedTuple):
    """What eb makes of an easyconfig, after a site's hooks."""
    name: str
    is_gpu_build: bool
    excluded: Sequence[str]
    checks: Sequence[Check] = ()


def write(answer: Answer, file: Path) -> None:
    file.write_text(json.dumps(answer._asdict()))


def read(file: Path) -> Answer:
    fields = json.loads(file.read_text())
    return Answer(**{**fields, 'checks': [Check(*one) for one in fields['checks']]})
