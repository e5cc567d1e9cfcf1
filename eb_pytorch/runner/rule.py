"""The rule for which results count, so that the verdict is stock's. docs/runner.rst states it in ten lines.

PyTorch's runner retries a failed case in a new process, and the stock verdict lets any pass win. So an earlier case can
make a later one fail in stock only by what outlives a process, while it can make it pass in any way.
"""
from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from enum import Enum
from typing import NamedTuple

from eb_pytorch.machine.gpus import STOCK_POOL_SIZE
from eb_pytorch.planning import jobs
from eb_pytorch.planning.jobs import GpuUse, Job
from eb_pytorch.records import model
from eb_pytorch.runner.events import Allowed, Attempt, Conditions, Outcome, Standing
from eb_pytorch.runner.ledger import FAILURES, Ledger, State
from eb_pytorch.torch_side.eb_pytorch_protocol import SelectedSuite

# More than it takes to remove every condition in turn. So a mistake in a rule cannot make a job run without end.
MOST_ATTEMPTS = 8
ALL_PASSED, SOME_FAILED, INTERRUPTED, NONE_COLLECTED = 0, 1, 2, 5  # pytest's exit statuses


class Reason(Enum):
    """Why results do not count. Each reason has the way in which their cases then run, and words for the user."""
    EVICTED = model.ALONE, 'the plugin stopped it because memory ran short'
    OOM_KILLER = model.ALONE, 'the OOM killer stopped it'
    NO_PROCESSES = model.AMONG_FEWER, 'it ran out of processes or open files beside other suites'
    NO_PROCESSES_AGAIN = model.ALONE, 'it ran out of processes or open files beside other suites'
    LESS_THAN_IN_STOCK = model.AS_IN_STOCK, model.HAD_LESS_THAN_IN_STOCK
    HANG = model.ALONE, 'it hung, and the plugin stopped it'
    COMPANY = model.ALONE, 'it failed beside other suites, and PyTorch normally runs it alone'
    SIBLING = model.BY_ITSELF, 'it failed beside other pieces of its file'
    LEFT_FILES = model.WHOLE, 'its cases leave files or processes behind, which may affect later ones'
    SAME_NAMES = model.WHOLE, 'two of its cases have the same name in the reports'
    NO_RESULT = model.WHOLE, 'some cases got no result when they ran out of order'
    UNCOUNTABLE = model.WHOLE, 'it failed out of order, in a way that EasyBuild cannot count'
    VERDICT = model.WHOLE, 'the verdict depended on cases that had failed out of order'
    DECIDED = model.WHOLE, 'the verdict no longer depends on it'

    def __init__(self, how: str, words: str) -> None:
        self.how, self.words = how, words


class Rerun(NamedTuple):
    """A second attempt, without a condition that our scheduling had brought about."""
    reason: Reason
    job: Job
    is_for_some_cases: bool
    """Whether only the cases that failed or lacked memory run again. The others then still count."""


def is_orderly_exit(status: int, has_failed: bool) -> bool:
    """Return whether a test process has ended as pytest does. Any of its cases can make it abort at the exit."""
    return status in (ALL_PASSED, INTERRUPTED, NONE_COLLECTED) or (status == SOME_FAILED and has_failed)


def is_countable(outcome: Outcome, failed_cases: int) -> bool:
    """Return whether an attempt has failed for nothing but its failed cases, and its reports show each of them."""
    return _has_only_failed_cases(outcome, failed_cases) and outcome.counted == failed_cases


def _has_only_failed_cases(outcome: Outcome, failed_cases: int) -> bool:
    return (outcome.ran_to_its_end and not outcome.died_at_an_exit and outcome.counted is not None
            and outcome.counted <= failed_cases and bool(outcome.failure) == bool(failed_cases))


def why_whole_at_once(attempt: Attempt, selected: SelectedSuite) -> Reason | None:
    """Return why nothing that has run of the attempt's file can count, if so."""
    # Stock runs the other cases among the files that the serial pass has left.
    comes_too_late = is_serial_pass(attempt.job, selected) and not attempt.job.hands_on_its_files
    if attempt.part.left_behind and (comes_too_late or not attempt.is_in_order):
        return Reason.LEFT_FILES
    return Reason.SAME_NAMES if attempt.has_twins and not attempt.is_in_order else None


def confirmed_failures(ledger: Ledger) -> list[str]:
    """Return the failure of a --subprocess suite that stock would count, wherever it has run: the first, if any."""
    ended_well = (State.REUSED, State.PASSED, State.SKIPPED)
    first = next((case for case in ledger if ledger.state_of(case) not in ended_well), None)
    return [first] if first and ledger.state_of(first) in FAILURES else []


def files_to_run_whole(standings: Mapping[str, Standing], allowed: Allowed, are_all_in: bool) -> dict[str, Reason]:
    """Return the suites whose results only a run in stock's order can confirm, as far as the verdict needs that."""
    confirmed = sum(one.confirmed for one in standings.values())
    if confirmed > allowed.failures:
        return {}  # stock would fail it too
    # Stock allows a suite without a count only if it has counted a failure in another.
    needs_one = allowed.missing_suites and not confirmed and any(one.is_missing for one in standings.values())
    too_many = confirmed + sum(one.unconfirmed for one in standings.values()) > allowed.failures
    is_open = are_all_in and (too_many or needs_one)
    reasons = {suite: Reason.NO_RESULT if one.lacks_results
               else Reason.UNCOUNTABLE if one.is_uncountable and allowed.failures < math.inf
               else Reason.VERDICT if one.unconfirmed and is_open else None for suite, one in standings.items()}
    return {suite: reason for suite, reason in reasons.items() if reason}


def whole_run(first: Job, selected: SelectedSuite, alone: bool, serial_pass_first: bool) -> list[Job]:
    """Return the jobs that run a file as stock does. A serial pass that leaves nothing can follow, as usual."""
    job = first._replace(may_split=False, is_whole_run=True, earlier_attempts=1)
    if alone or serial_pass_first:
        job = _with_needs(job, selected, jobs.on_its_own(job.needs))
    elif job.needs.gpu_use:
        job = _with_needs(job, selected, _as_in_stock(job, selected))
    if not selected.has_serial_pass:
        return [job._replace(tests=jobs.Tests())]
    serial_pass = job._replace(tests=jobs.Tests(marker=model.SERIAL_TESTS), seconds=0.0, hands_on_its_files=True)
    return [serial_pass, job] if serial_pass_first else [job]


def rerun(attempt: Attempt, selected: SelectedSuite, failed: Collection[str], unconfirmed: Collection[str],
          has_others: bool) -> Rerun | None:
    """Return what runs in place of an attempt that has ended, if anything does. Only the last attempt counts.

    `has_others` says whether it had any case besides those that `failed` or lacked memory.
    """
    job, outcome = attempt.job, attempt.outcome
    is_in_doubt = not (attempt.failed_by_itself.issuperset(unconfirmed) and is_countable(outcome, len(failed)))
    reason = _our_fault(attempt, selected, is_in_doubt)
    if not reason or job.earlier_attempts + 1 >= MOST_ATTEMPTS:
        return None
    needs = {model.ALONE: jobs.on_its_own(job.needs), model.AS_IN_STOCK: _as_in_stock(job, selected)}
    again = job._replace(earlier_attempts=job.earlier_attempts + 1, may_split=False,
                         checks_our_sharing=job.checks_our_sharing or reason is Reason.LESS_THAN_IN_STOCK)
    needs_its_order = attempt.needs_its_order or (job.is_whole_run and outcome.failure)
    is_for_some_cases = (has_others and selected.is_divisible and not needs_its_order
                         and _has_only_failed_cases(outcome, len(failed)))
    return Rerun(reason, _with_needs(again, selected, needs.get(reason.how, job.needs)), is_for_some_cases)


def _our_fault(attempt: Attempt, selected: SelectedSuite, is_in_doubt: bool) -> Reason | None:
    job, outcome, conditions = attempt.job, attempt.outcome, attempt.conditions
    had_less_gpu, shared = _had_less_gpu(job, selected, conditions), conditions.most_at_once > 1
    lacked_memory = attempt.short_of_memory and (had_less_gpu or _was_crowded(job, selected, conditions))
    if not outcome.failure:
        return Reason.LESS_THAN_IN_STOCK if lacked_memory else None
    applies = {
        Reason.EVICTED: conditions.evicted,
        Reason.OOM_KILLER: shared and outcome.was_signalled and outcome.oom_killer_struck,
        Reason.NO_PROCESSES: shared and outcome.lacked_resources and not job.is_second_attempt,
        Reason.NO_PROCESSES_AGAIN: shared and outcome.lacked_resources,
        Reason.LESS_THAN_IN_STOCK: lacked_memory or had_less_gpu,
        # PyTorch's own retry needs a test to have started.
        Reason.HANG: outcome.hangs and (shared or not (outcome.has_collected or job.is_second_attempt)),
        Reason.COMPANY: shared and selected.stock_alone,
        Reason.SIBLING: conditions.had_sibling and is_in_doubt}
    return next((reason for reason, is_so in applies.items() if is_so), None)


def is_serial_pass(job: Job, selected: SelectedSuite) -> bool:
    return selected.has_serial_pass and job.tests.marker == model.SERIAL_TESTS


def pool_of(job: Job, selected: SelectedSuite, stock_pool: int) -> int | None:
    """Return the job's NUM_PARALLEL_PROCS, which never gives it a larger share of a GPU's memory than stock does."""
    if job.needs.gpu_use is GpuUse.SHARED:
        return job.needs.gpu_width
    return None if _is_alone_in_stock(job, selected) else stock_pool


def _is_alone_in_stock(job: Job, selected: SelectedSuite) -> bool:
    return selected.stock_alone or is_serial_pass(job, selected)


def _had_less_gpu(job: Job, selected: SelectedSuite, conditions: Conditions) -> bool:
    if job.needs.gpu_use is GpuUse.SHARED:
        return selected.stock_alone or not jobs.is_as_in_stocks_pool(job.needs) or conditions.unlike_neighbour
    return job.needs.gpu_use in (GpuUse.WHOLE, GpuUse.EVERY) and conditions.most_at_once > 1


def _was_crowded(job: Job, selected: SelectedSuite, conditions: Conditions) -> bool:
    """Return whether the job ran beside more others than in stock. Tests also skip if the node has little memory."""
    in_stock = 1 if _is_alone_in_stock(job, selected) else STOCK_POOL_SIZE
    return conditions.most_at_once > in_stock and job.needs.gpu_use is not GpuUse.AS_IN_STOCK


def _as_in_stock(job: Job, selected: SelectedSuite) -> jobs.Needs:
    """Return the needs with which the job has at least what stock gives it."""
    in_the_pool = job.needs.gpu_use and not selected.stock_alone
    return jobs.in_stocks_pool(job.needs) if in_the_pool else jobs.on_its_own(job.needs)


def _with_needs(job: Job, selected: SelectedSuite, needs: jobs.Needs) -> Job:
    """Return the job with these needs. Once it runs alone, it need not leave its `serial` cases to another."""
    takes_all = needs.alone and not selected.has_serial_pass and job.tests.marker == model.OTHER_TESTS
    return job._replace(needs=needs, tests=job.tests._replace(marker=model.ALL_TESTS) if takes_all else job.tests)
