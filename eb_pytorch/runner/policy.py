"""What follows from an attempt. Each of these rules can change a verdict, and each is a pure function.

An extra attempt is only for a test that ran under conditions of our making. Each one takes away such a condition for
good (too many at once, a split file, a small share of a GPU, company). Only the last attempt counts.
"""
from __future__ import annotations

from typing import NamedTuple

from eb_pytorch import units
from eb_pytorch.machine.gpus import STOCK_POOL_SIZE
from eb_pytorch.planning import jobs
from eb_pytorch.planning.jobs import GpuUse, Job
from eb_pytorch.records import model
from eb_pytorch.runner.events import Outcome
from eb_pytorch.torch_side.eb_pytorch_protocol import Selected, SelectedSuite

# The sharing of GPUs is narrowed when this many suites, and this share of the cases, had to run again.
OFTEN_SUITES, OFTEN_SHARE = 3, 0.01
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

    @property
    def shared(self) -> bool:
        return self.most_at_once > 1


class Again(NamedTuple):
    job: Job
    reason: str
    fewer_at_once: bool = False
    by_case: bool = False
    """Whether the other cases of the attempt still count."""

    def replacing(self, part: model.Part) -> model.Part:
        return part._replace(run_again_because=self.reason, alone_again=self.job.needs.alone)

    def __str__(self) -> str:
        how = ("under stock's conditions" if self.job.checks_our_sharing else 'alone' if self.job.needs.alone else
               'among fewer' if self.fewer_at_once else 'whole')
        return f'{self.job} will run again, {how}: {self.reason}'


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


def second_attempt(job: Job, selected: SelectedSuite, outcome: Outcome, conditions: Conditions) -> Again | None:
    """Return what runs in place of this attempt, if anything does."""
    again = job._replace(earlier_attempts=job.earlier_attempts + 1)
    may_go_on = again.earlier_attempts < MOST_ATTEMPTS
    found = _without_our_conditions(job, again, selected, outcome, conditions) if may_go_on else None
    # Their first results were set aside for this attempt. A case's id can differ from process to process.
    if not found and job.tests.cases and (lost := job.tests.cases - outcome.cases_with_a_result):
        return Again(again._replace(tests=job.tests._replace(cases=None)),
                     f'{units.some_of(sorted(lost))} got no result apart from the other cases')
    return found


def _without_our_conditions(job: Job, again: Job, selected: SelectedSuite, outcome: Outcome,
                            conditions: Conditions) -> Again | None:
    less_gpu = _had_less_gpu(job, selected, conditions)
    lacked_memory = bool(outcome.short_of_memory) and (less_gpu or _was_crowded(job, selected, conditions))
    if not outcome.failure:
        return _under_stocks_conditions(again, selected, outcome) if lacked_memory else None
    shared = conditions.shared
    if conditions.evicted:
        reason = f'we stopped it at {units.size(outcome.peak_memory_bytes)} to keep within the memory budget'
        return Again(_alone(again, selected), reason)
    if shared and outcome.was_signalled and outcome.oom_killer_struck:
        return Again(_alone(again, selected), 'the OOM killer stopped it')
    if shared and outcome.lacked_resources:
        return Again(_alone(again, selected) if job.is_second_attempt else again,
                     'it ran out of processes or open files beside other suites', fewer_at_once=True)
    memory_explains_it = lacked_memory and outcome.settled is not None and outcome.failed <= outcome.short_of_memory
    if job.is_our_shard and not memory_explains_it:
        whole = again._replace(seconds=job.seconds * job.tests.shards, checks_our_sharing=False, is_our_shard=False,
                               tests=jobs.Tests(marker=job.tests.marker))
        return Again(_alone(whole, selected) if outcome.hangs or selected.stock_alone else whole,
                     'it failed after we had split it')
    if less_gpu or lacked_memory:
        return _under_stocks_conditions(again, selected, outcome)
    # PyTorch's own retry needs a test to have started.
    if outcome.hangs and (shared or (outcome.serial_cases is None and not job.is_second_attempt)):
        return Again(_alone(again, selected), 'it hung, and we stopped it')
    if shared and selected.stock_alone:
        return Again(_alone(again, selected), 'it failed beside other suites, and stock runs it alone')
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


def _under_stocks_conditions(job: Job, selected: SelectedSuite, outcome: Outcome) -> Again:
    cases = outcome.failed | outcome.short_of_memory
    by_case = bool(cases) and outcome.settled is not None and not selected.own_handler
    if by_case:
        job = job._replace(tests=job.tests._replace(cases=cases))
    job = (job._replace(needs=jobs.in_stocks_pool(job.needs)) if job.needs.gpu_use and not selected.stock_alone
           else _alone(job, selected))
    return Again(job._replace(checks_our_sharing=True), model.had_less_than_in_stock(sorted(cases)), by_case=by_case)


def _alone(job: Job, selected: SelectedSuite) -> Job:
    """Return the job as one that has the machine to itself.

    What stock runs alone, it runs in one process with its `serial` tests.
    """
    as_in_stock = selected.stock_alone and job.tests.shards == 1 and job.tests.marker == model.OTHER_TESTS
    return job._replace(needs=jobs.on_its_own(job.needs),
                        tests=job.tests._replace(marker=model.ALL_TESTS) if as_in_stock else job.tests)


def needed_stocks_conditions(job: Job, outcome: Outcome) -> bool:
    """Return whether a second attempt shows that the suite needs stock's conditions.

    Cases that fail or skip there too do not show it. A whole job always does, or the next run would run it twice again.
    """
    return job.checks_our_sharing and (job.tests.cases is None or model.PASSED in (outcome.settled or {}).values())


def is_often(suites_run_again: int, cases_run_again: int, cases_run: int) -> bool:
    """Return whether so much has run again that fewer suites should share a GPU.

    Some large tests skip under any share, stock's too, and they alone are no reason.
    """
    return suites_run_again >= OFTEN_SUITES and cases_run_again >= OFTEN_SHARE * cases_run


def serial_pass(job: Job, selected: SelectedSuite, outcome: Outcome) -> Job | None:
    """Return the job for the `serial` tests that this one left out, if there may be any."""
    if job.tests.marker != model.OTHER_TESTS:
        return None
    if outcome.serial_cases is None:  # a file that passes without pytest has no markers; one that crashed may have
        is_needed = bool(outcome.failure) and not selected.stock_alone
    else:
        is_needed = outcome.serial_cases > 0
    return jobs.serial_job(job.suite, 0.0) if is_needed else None
