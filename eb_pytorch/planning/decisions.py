"""What an install will do, from plain data. eb and `eb-pytorch budget` both ask here."""
from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from eb_pytorch.compiling import options
from eb_pytorch.machine import budget, slurm
from eb_pytorch.machine.budget import Budget, Parallelism
from eb_pytorch.machine.gpus import Gpus
from eb_pytorch.machine.limits import Limits
from eb_pytorch.records import model
from eb_pytorch.settings import Settings

NO_GPU = ('This is a CUDA build, but the job has no GPU. The CUDA tests will be skipped, so the install can pass '
          "without them. Ask for a GPU ('eb-pytorch advise' shows how), or check CUDA_VISIBLE_DEVICES.")
CANNOT_RESUME = "PyTorch's own test loop cannot resume, so every suite runs"


class Situation(NamedTuple):
    settings: Settings
    limits: Limits
    parallelism: Parallelism
    environment: Mapping[str, str]
    max_jobs_in_custom_opts: str
    gpus: Gpus | None
    compiles_one_by_one: bool
    build_folder_in_memory: bool = False
    why_no_shim: str | None = None


class Decisions(NamedTuple):
    settings: Settings
    budget: Budget
    mode: str
    """The one that we ask for. PyTorch's runner may still turn out to allow less; the record has what ran."""
    why_this_mode: str | None

    @property
    def warnings(self) -> list[str]:
        return [*self.budget.ignored, *self.gpu_warnings]

    @property
    def gpu_warnings(self) -> list[str]:
        return [NO_GPU] if self.budget.gpus and self.budget.gpus.are_missing else []

    def with_gpus(self, own: Gpus) -> Decisions:
        """Return the decisions for a build that has turned out to be for GPUs."""
        mode, why = _our_mode(own) if self.mode == model.PARALLEL else (self.mode, None)
        return Decisions(self.settings, self.budget._replace(gpus=own), mode, why)


def decide(situation: Situation) -> Decisions:
    given = (options.max_jobs_from({'MAX_JOBS': situation.max_jobs_in_custom_opts}, 'custom_opts')
             or options.max_jobs_from(situation.environment, 'the environment'))
    chosen = budget.decide(situation.limits, situation.settings, situation.parallelism,
                           gpus=situation.gpus, build_folder_in_memory=situation.build_folder_in_memory,
                           given_max_jobs=given, one_by_one=situation.compiles_one_by_one)
    settings = situation.settings
    if settings.requeue and slurm.restarts(situation.environment):
        settings = settings._replace(resume=True)
    return Decisions(settings, chosen, *_mode(situation))


def _mode(situation: Situation) -> tuple[str, str | None]:
    settings = situation.settings
    if settings.runner == 'stock':
        return model.STOCK, CANNOT_RESUME if settings.resume else None
    if situation.why_no_shim:
        return model.STOCK, f"PyTorch's own loop runs the tests: {situation.why_no_shim}"
    return _our_mode(situation.gpus)


def _our_mode(own: Gpus | None) -> tuple[str, str | None]:
    if own and own.obstacle:
        return model.STOCK_ORDER, f"the suites keep PyTorch's own order and concurrency: {own.obstacle}"
    return model.PARALLEL, None
