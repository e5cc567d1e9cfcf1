"""What follows from an attempt. Each of these rules can change a verdict, and each is a pure function.

An extra attempt is only for a failure under conditions of our making. Each one takes away such a condition for good
(too many at once, a split file, company), so there are at most three, and only the last counts.
"""
from __future__ import annotations

from typing import NamedTuple

from eb_pytorch import units
from eb_pytorch.planning import jobs
from eb_pytorch.planning.jobs import Job
from eb_pytorch.records import model
from eb_pytorch.runner.events import Outcome
from eb_pytorch.torch_side.eb_pytorch_protocol import Selected, SelectedSuite


class Conditions(NamedTuple):
    """What we did to an attempt that stock would not have."""
    shared: bool = False
    """Other suites ran beside it, by our choice."""
    evicted: bool = False
    """We stopped it for its memory."""


class Again(NamedTuple):
    job: Job
    reason: str
    fewer_at_once: bool = False

    def replacing(self, part: model.Part) -> model.Part:
        return part._replace(run_again_because=self.reason, alone_again=self.job.needs.alone)

    def __str__(self) -> str:
        how = 'alone' if self.job.needs.alone else 'among fewer' if self.fewer_at_once else 'whole'
        return f'{self.job} will run again, {how}: {self.reason}'


def why_stock_order(selection: Selected) -> str | None:
    """Why the suites cannot be reordered, if so."""
    if selection.all_alone:
        return 'run_test.py is set to run every suite alone'
    return 'the test command has its own -m' if selection.own_marker else None


def status_of(outcome: Outcome) -> str:
    if not outcome.failure:
        return model.PASSED
    if outcome.hangs:
        return model.TIMEOUT
    return model.KILLED if outcome.was_signalled else model.FAILED


def second_attempt(job: Job, selected: SelectedSuite, outcome: Outcome, conditions: Conditions) -> Again | None:
    if not outcome.failure:
        return None
    shared, again = conditions.shared, job._replace(is_second_attempt=True)
    if conditions.evicted:
        reason = f'we stopped it at {units.size(outcome.peak_memory_bytes)} to keep within the memory budget'
        return Again(_alone(again, selected), reason)
    if shared and outcome.was_signalled and outcome.oom_killer_struck:
        return Again(_alone(again, selected), 'the OOM killer stopped it')
    if shared and outcome.lacked_resources:
        return Again(_alone(again, selected) if job.is_second_attempt else again,
                     'it ran out of processes or open files beside other suites', fewer_at_once=True)
    if job.tests.shards != selected.shards:
        whole = again._replace(seconds=job.seconds * job.tests.shards, tests=job.tests._replace(shard=1, shards=1))
        return Again(_alone(whole, selected) if outcome.hangs or selected.stock_alone else whole,
                     'it failed after we had split it')
    # PyTorch's own retry needs a test to have started.
    if outcome.hangs and (shared or (outcome.serial_cases is None and not job.is_second_attempt)):
        return Again(_alone(again, selected), 'it hung, and we stopped it')
    if shared and selected.stock_alone:
        return Again(_alone(again, selected), 'it failed beside other suites, and stock runs it alone')
    return None


def _alone(job: Job, selected: SelectedSuite) -> Job:
    """What stock runs alone, it runs in one process with its `serial` tests."""
    as_in_stock = selected.stock_alone and job.tests.shards == 1 and job.tests.marker == model.OTHER_TESTS
    return job._replace(needs=job.needs._replace(alone=True),
                        tests=job.tests._replace(marker=model.ALL_TESTS) if as_in_stock else job.tests)


def serial_pass(job: Job, selected: SelectedSuite, outcome: Outcome) -> Job | None:
    """The job for the `serial` tests that this one left out, if there may be any."""
    if job.tests.marker != model.OTHER_TESTS:
        return None
    if outcome.serial_cases is None:  # a file that passes without pytest has no markers; one that crashed may have
        is_needed = bool(outcome.failure) and not selected.stock_alone
    else:
        is_needed = outcome.serial_cases > 0
    if not is_needed:
        return None
    serial = jobs.serial_job(job.suite, 0.0)
    return serial._replace(tests=serial.tests._replace(cases=job.tests.cases))
