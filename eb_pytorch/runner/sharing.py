"""Let fewer suites share the GPUs when too much has to run again under stock's conditions."""
from __future__ import annotations

from dataclasses import dataclass, field

from eb_pytorch.machine.gpus import STOCK_POOL_SIZE
from eb_pytorch.planning.jobs import Capacity, GpuUse, Job

# Some large tests skip under any share, stock's too. So it takes this many suites, and this share of the cases.
OFTEN_SUITES, OFTEN_SHARE = 3, 0.01


@dataclass
class _Tally:
    suites_run_again: set[str] = field(default_factory=set)
    cases_run_again: int = 0
    cases_run: int = 0

    @property
    def is_often(self) -> bool:
        return len(self.suites_run_again) >= OFTEN_SUITES and self.cases_run_again >= OFTEN_SHARE * self.cases_run


class Sharing:
    """How the GPUs are shared now, and how that has gone: for suites on one GPU, and for those on all."""

    def __init__(self, capacity: Capacity) -> None:
        self.capacity = capacity
        self._tallies = {GpuUse.SHARED: _Tally(), GpuUse.EVERY: _Tally()}

    def review(self, job: Job, began_with: Capacity, cases_run: int, cases_run_again: int) -> str | None:
        """Count an attempt that has ended. If that narrows the sharing, return the words for it."""
        use, now = job.needs.gpu_use, self.capacity
        if use not in self._tallies or _at_once(use, began_with) != _at_once(use, now):
            return None
        tally = self._tallies[use]
        tally.cases_run += cases_run
        tally.cases_run_again += cases_run_again
        tally.suites_run_again.update([job.suite] if cases_run_again else [])
        before = _at_once(use, now)
        after = max(STOCK_POOL_SIZE if use is GpuUse.SHARED else 1, before // 2)
        if not tally.is_often or after >= before:
            return None
        self._tallies[use] = _Tally()
        self.capacity = now._replace(gpu_width=after) if use is GpuUse.SHARED else now._replace(most_on_every_gpu=after)
        what = 'suites share a GPU' if use is GpuUse.SHARED else 'distributed suites run at once'
        return f'from now on at most {after} {what}: with {before}, too many cases had to run again'


def _at_once(use: GpuUse, capacity: Capacity) -> int:
    return int(min(capacity.gpu_width, capacity.most_on_every_gpu)) if use is GpuUse.EVERY else capacity.gpu_width
