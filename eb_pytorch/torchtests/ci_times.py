"""Read suite times from a file: {suite: seconds}, or PyTorch's test-times.json, {job: {config: {suite: seconds}}}."""
from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from eb_pytorch import units
from eb_pytorch.errors import UserError

# Together they are what one call of run_test.py covers. The other configs repeat suites under other settings.
CONFIGS = ('default', 'distributed')
LARGEST_FILE = 64 * units.MIB
_SHAPE = "Give JSON of {suite: seconds}, or PyTorch's test-times.json."


def read(path: Path) -> dict[str, float]:
    try:
        with path.open('rb') as file:
            content = json.loads(file.read(LARGEST_FILE))
    except OSError as error:
        raise UserError(f'Cannot read {path}: {error.strerror}.') from None
    except (ValueError, RecursionError) as error:
        raise UserError(f'{path} is not JSON ({error}). {_SHAPE}') from None
    times = _flatten(content)
    if not isinstance(times, dict) or not times:
        raise UserError(f'{path} has no suite times. {_SHAPE}')
    for suite, seconds in times.items():
        if type(seconds) not in (int, float) or not 0 <= seconds < 1e9:
            raise UserError(f'In {path}, the time of {suite!r} is not a number of seconds. {_SHAPE}')
    return times


def _flatten(content: Any) -> Any:
    if not _holds_only_objects(content):
        return content
    if all(_holds_only_objects(job) or not job for job in content.values()):
        content = content.get('default') or max(content.values(), key=lambda job: sum(map(len, job.values())))
    configs = [content[name] for name in CONFIGS if name in content] or content.values()
    return {suite: seconds for config in configs for suite, seconds in config.items()}


def _holds_only_objects(content: Any) -> bool:
    return isinstance(content, dict) and bool(content) and all(isinstance(value, dict) for value in content.values())
