"""What follows from an attempt. Each of these rules can change a verdict, and each is a pure function.

An extra attempt is only for a test that ran under conditions of our making. Each one takes away such a condition for
good (too many at once, another piece of its file, a small share of a GPU, company). Only the last attempt counts.
"""
from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from eb_pytorch import units
from eb_pytorch.machine.gpus import STOCK_POOL_SIZE
from eb_pytorch.planning import jobs
from eb_pytorch.planning.jobs import GpuUse, Job
from eb_pytorch.records import model
from eb_pytorch.runner.events import Outcome
from eb_pytorch.runner.ledger import Holding
from eb_pytorch.torch_side.eb_pytorch_protocol import Selected, SelectedSuite

# More than it takes to remove every condition in turn. So a mistake in a rule cannot make a job run without end.
MOST_ATTEMPTS = 8


class Conditions(NamedTuple):
    """What we did to an attempt that stock would not have."""
    most_at_once: int = 1
    """How many suites ran, itself among them, by our choice."""
    evicted: bool = False
    """We stopped it for its memory."""
    unlike_neighbour: bool = False
    """Whether its GPU also had a suite that stock's pool would not have put there."""
    had_sibling: bool = False
    """Whether another piece of its file ran at the same time."""

    @property
    def shared(self) -> bool:
        return self.most_at_once > 1


class Again(NamedTuple):
    """A second attempt."""
    job: Job
    how: str
    reason: str
    cases: Collection[str] = ()
    """The cases that run again, while the others still count. With none, all of the attempt does."""


def why_stock_order(selection: Selected, on_gpus: bool, visible_gpus: str | None) -> str | None:
    """Return why the suites cannot be reordered, or None. `visible_gpus` is eb's own CUDA_VISIBLE_DEVICES."""
    if selection.all_alone:
        return 'run_test.py is set to run every suite alone'
    if on_gpus and selection.variables.get('CUDA_VISIBLE_DEVICES') != visible_gpus:
        return 'the test command chooses its own GPUs'
    if on_gpus and selection.pool_size != STOCK_POOL_SIZE:
        return f'run_test.py is set to a pool of {selection.pool_size}'
    return 'the test command has its own -m' if selection.own_marker else None


def status_of(outcome: Outcome) -> str:
    if not outcome.failure:
        return model.PASSED
    if outcome.hangs:
        return model.TIMEOUT
    return model.KILLED if outcome.was_signalled else model.FAILED


def pool_of(job: Job, selected: SelectedSuite, stock_pool: int) -> int | None:
    """Return the job's NUM_PARALLEL_PROCS, by which PyTorch divides a GPU's memory.

    A job never gets a larger share than stock would give it.
    """
    if job.needs.gpu_use is GpuUse.SHARED:
        return job.needs.gpu_width
    return None if _is_alone_in_stock(job, selected) else stock_pool


def _is_alone_in_stock(job: Job, selected: SelectedSuite) -> bool:
    return selected.stock_alone or job.tests.marker == model.SERIAL_TESTS


def second_attempt(job: Job, selected: SelectedSuite, outcome: Outcome, held: Holding,
                   conditions: Conditions) -> Again | None:
    """Return what runs in place of this attempt, or of some of its cases, if anything does.

    It starts when nothing else of its suite runs, and is not split.
    """
    if job.earlier_attempts + 1 >= MOST_ATTEMPTS:
        return None
    again = _without_our_conditions(job, selected, outcome, held, conditions)
    if not again:
        return None
    # A whole run is for cases that may need their neighbours.
    can_pick = selected.is_divisible and outcome.is_explained and not (job.is_whole_run and outcome.failure)
    picks_some = can_pick and len(again.cases) < len(held.ended) + len(held.left)
    return again._replace(job=again.job._replace(earlier_attempts=job.earlier_attempts + 1, may_split=False),
                          cases=again.cases if picks_some else ())


def _without_our_conditions(job: Job, selected: SelectedSuite, outcome: Outcome, held: Holding,
                            conditions: Conditions) -> Again | None:
    less_gpu, shared = _had_less_gpu(job, selected, conditions), conditions.shared
    lacked_memory = bool(held.short_of_memory) and (less_gpu or _was_crowded(job, selected, conditions))
    cases = held.short_of_memory.union(held.failed if outcome.failure else ())

    def alone(reason: str) -> Again:
        return Again(job._replace(needs=jobs.on_its_own(job.needs)), model.ALONE, reason, cases)

    if outcome.failure:
        if conditions.evicted:
            return alone(f'we stopped it at {units.size(outcome.peak_memory_bytes)} to keep within the memory budget')
        if shared and outcome.was_signalled and outcome.oom_killer_struck:
            return alone('the OOM killer stopped it')
        if shared and outcome.lacked_resources:
            reason = 'it ran out of processes or open files beside other suites'
            return alone(reason) if job.is_second_attempt else Again(job, model.AMONG_FEWER, reason, cases)
    if lacked_memory or (outcome.failure and less_gpu):
        return Again(job._replace(needs=as_in_stock(job, selected), checks_our_sharing=True), model.AS_IN_STOCK,
                     model.HAD_LESS_THAN_IN_STOCK, cases)
    if not outcome.failure:
        return None
    # PyTorch's own retry needs a test to have started.
    if outcome.hangs and (shared or (outcome.serial_cases is None and not job.is_second_attempt)):
        return alone('it hung, and we stopped it')
    if shared and selected.stock_alone:
        return alone('it failed beside other suites, and stock runs it alone')
    after_the_split = [case for case, is_apart in held.failed.items() if is_apart]
    if conditions.had_sibling and (after_the_split or not outcome.is_explained):
        return Again(job, model.BY_ITSELF, 'it failed beside other pieces of its file', after_the_split)
    return None


def _had_less_gpu(job: Job, selected: SelectedSuite, conditions: Conditions) -> bool:
    if job.needs.gpu_use is GpuUse.SHARED:
        return selected.stock_alone or not jobs.is_as_in_stocks_pool(job.needs) or conditions.unlike_neighbour
    return job.needs.gpu_use in (GpuUse.WHOLE, GpuUse.EVERY) and conditions.shared


def _was_crowded(job: Job, selected: SelectedSuite, conditions: Conditions) -> bool:
    """Return whether the job ran beside more others than it would have in stock.

    Tests also skip when the node has too little memory free.
    """
    in_stock = 1 if _is_alone_in_stock(job, selected) else STOCK_POOL_SIZE
    return conditions.most_at_once > in_stock and job.needs.gpu_use is not GpuUse.AS_IN_STOCK


def as_in_stock(job: Job, selected: SelectedSuite) -> jobs.Needs:
    """Return the needs with which the job has at least what stock gives it."""
    in_the_pool = job.needs.gpu_use and not selected.stock_alone
    return jobs.in_stocks_pool(job.needs) if in_the_pool else jobs.on_its_own(job.needs)


def needed_stocks_conditions(job: Job, held: Holding) -> bool:
    """Return whether a second attempt shows that the suite needs stock's conditions.

    Cases that fail or skip there too do not show it. A whole job always does, or the next run would run it twice again.
    """
    return job.checks_our_sharing and (job.tests.cases is None or model.PASSED in held.ended.values())


def may_have_serial_tests(job: Job, selected: SelectedSuite, outcome: Outcome) -> bool:
    """Return whether the job may have left out tests with the `serial` marker."""
    if job.tests.marker != model.OTHER_TESTS:
        return False
    if outcome.serial_cases is None:  # a file that passes without pytest has no markers; one that crashed may have
        return bool(outcome.failure) and not selected.stock_alone
    return outcome.serial_cases > 0
