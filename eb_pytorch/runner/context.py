"""What the runner gets from the install."""
from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from eb_pytorch.errors import Say
from eb_pytorch.machine.budget import Budget
from eb_pytorch.machine.deadline import Deadline
from eb_pytorch.planning.estimate import Estimates
from eb_pytorch.recording.recorder import Recorder
from eb_pytorch.runner.kept import KeptPasses
from eb_pytorch.settings import Settings

# Our scheduler; stock's order under our supervision; PyTorch's own loop.
PARALLEL, STOCK_ORDER, STOCK = 'parallel', 'stock-order', 'stock'


class Context(NamedTuple):
    mode: str
    settings: Settings
    budget: Budget
    deadline: Deadline
    estimates: Estimates
    kept: KeptPasses | None
    recorder: Recorder
    user_environment: Mapping[str, str]
    say: Say
    warn: Say


def compile_variables(max_jobs: int, user_environment: Mapping[str, str]) -> dict[str, str]:
    """Inductor ignores MAX_JOBS, and would start up to 32 workers in each test process."""
    threads = user_environment.get('TORCHINDUCTOR_COMPILE_THREADS') or str(min(32, max_jobs))
    return {'MAX_JOBS': str(max_jobs), 'TORCHINDUCTOR_COMPILE_THREADS': threads}
