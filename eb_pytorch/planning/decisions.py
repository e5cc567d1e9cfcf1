"""What an install will do, from plain data. eb and `eb-pytorch budget` both ask here."""
from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from eb_pytorch.compiling import options
from eb_pytorch.machine import budget, slurm
from eb_pytorch.machine.budget import Budget, Parallelism
from eb_pytorch.machine.limits import Limits
from eb_pytorch.records import model
from eb_pytorch.settings import Settings


class Situation(NamedTuple):
    settings: Settings
    limits: Limits
    parallelism: Parallelism
    environment: Mapping[str, str]
    max_jobs_in_custom_opts: str
    is_gpu_build: bool
    compiles_one_by_one: bool
    build_folder_in_memory: bool = False
    why_no_shim: str | None = None


class Decisions(NamedTuple):
    settings: Settings
    budget: Budget
    mode: str
    """The one that we ask for. PyTorch's runner may still turn out to allow less; the record has what ran."""
    why_this_mode: str | None


def decide(situation: Situation) -> Decisions:
    given = (options.max_jobs_from({'MAX_JOBS': situation.max_jobs_in_custom_opts}, 'custom_opts')
             or options.max_jobs_from(situation.environment, 'the environment'))
    chosen = budget.decide(situation.limits, situation.settings, situation.parallelism,
                           gpu_build=situation.is_gpu_build, build_folder_in_memory=situation.build_folder_in_memory,
                           given_max_jobs=given, one_by_one=situation.compiles_one_by_one)
    settings = situation.settings
    if settings.requeue and slurm.restarts(situation.environment):
        settings = settings._replace(resume=True)
    return Decisions(settings, chosen, *_mode(situation))


def _mode(situation: Situation) -> tuple[str, str | None]:
    settings = situation.settings
    if settings.runner == 'stock':
        return model.STOCK, 'the stock runner cannot resume, so every suite runs' if settings.resume else None
    if situation.why_no_shim:
        return model.STOCK, f'the tests run the stock way: {situation.why_no_shim}'
    if settings.runner == 'auto' and situation.is_gpu_build:
        return model.STOCK_ORDER, "the suites keep stock's order and concurrency: this is a GPU build"
    return model.PARALLEL, None
