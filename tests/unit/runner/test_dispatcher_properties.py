"""The dispatcher through random endings, kills and faults. What must hold is worked out here, not read off the jobs."""
import random
from collections import Counter

import pytest
from fake_executor import FAILED, KILLED, PASSED, Bench, WithCases

from eb_pytorch.planning.estimate import HERE, Estimate
from eb_pytorch.runner import events, result
from eb_pytorch.runner.dispatcher import CannotStart
from eb_pytorch.runner.events import Usage
from eb_pytorch.runner.result import Ending, StepResult
from eb_pytorch.units import GIB

NEVER_TOGETHER = [{'distributed/test_store', 'distributed/test_dist2', 'dynamo/test_repros'},
                  {'test_jit', 'test_jit_legacy'}, {'test_autoload_enable', 'test_cpp_extensions_aot_ninja'}]
ALONE = {'test_openreg', 'inductor/test_compiler_bisector'}
NAMES = sorted({*ALONE, *(f'{folder}test_{n}' for folder in ('', 'distributed/') for n in range(6))}.union(
    *NEVER_TOGETHER))
ENDINGS = [PASSED] * 12 + [FAILED, FAILED, KILLED, KILLED._replace(oom_killer_struck=True), FAILED._replace(hangs=3),
                           FAILED._replace(lacked_resources=True), FAILED._replace(hangs=1, has_collected=False)]


def cases_run_by(job, cases):
    """`cases` has, for each, whether it is serial."""
    wanted = {'all': (True, False), 'serial': (True,), 'not serial': (False,)}[job.tests.marker]
    return [number for number, is_serial in enumerate(cases) if is_serial in wanted]


def check_locks_and_budget(bench):
    running = [order.job for order in bench.running.values()]
    for group in NEVER_TOGETHER:
        assert sum(job.suite in group for job in running) <= 1
    if len(running) > 1:
        assert not any(job.suite in ALONE or job.tests.marker == 'serial' or job.needs.alone for job in running)
        assert sum(job.needs.cpus for job in running) <= bench.capacity.cpus
        assert sum(job.needs.memory_bytes for job in running) <= bench.capacity.memory_bytes


def drive(chance, keep_going):
    suites = {name: Estimate(chance.choice([5, 50, 5000]), chance.uniform(0, 3), chance.randrange(6 * GIB), HERE)
              for name in chance.sample(NAMES, chance.randint(1, 12))}
    cases = {name: [chance.random() < 0.03 for _ in range(16)] for name in suites}
    bench = Bench(suites, chance.randint(1, 8), chance.randint(4, 32) * GIB, keep_going=keep_going)
    ours = set()  # the attempts that had company
    while not bench.is_finished:
        check_locks_and_budget(bench)
        ours.update(bench.running if len(bench.running) > 1 else ())
        number, roll = chance.choice(sorted(bench.running)), chance.random()
        if roll < 0.1:
            bench.tell(events.Sampled({one: Usage(chance.randrange(8 * GIB)) for one in bench.running}))
        elif roll < 0.13:
            bench.refuse(number)
        else:
            outcome = chance.choice([KILLED, KILLED, PASSED] if number in bench.stopped else ENDINGS)
            bench.end(number, WithCases(outcome, has_serial_cases=any(cases[bench.running[number].job.suite])))
    return bench, cases, ours


@pytest.mark.parametrize('keep_going', [True, False])
def test_every_test_is_accounted_for_once_and_no_lock_or_budget_is_broken(keep_going):
    seen = Counter()
    for seed in range(600):
        try:
            bench, cases, ours = drive(random.Random(seed), keep_going)
        except CannotStart:
            seen['handed over'] += 1
            continue
        assert not keep_going or bench.published.keys() == cases.keys(), seed
        for suite, published in bench.published.items():
            counted = published.attempts
            times_run = Counter(case for attempt in counted for case in cases_run_by(attempt.job, cases[suite]))
            assert set(times_run.values()) <= {1}, seed
            collected = all(attempt.outcome.has_collected for attempt in counted)
            if published.is_whole:
                assert all(attempt.outcome.ran_to_its_end for attempt in counted), seed
                assert len(times_run) == len(cases[suite]) or not collected, seed
            assert [bench.parts[part.number] for part in published.parts] == published.parts, seed
            for part in published.parts:
                if part.run_again_because:
                    assert part.status != 'passed' and (part.number in ours or part.hangs), seed
                    seen[part.run_again_because[:12]] += 1
        whole = {suite: published.is_whole for suite, published in bench.published.items()}
        is_complete = result.shortfall(StepResult(Ending.FINISHED, list(cases), whole), None) is None
        assert is_complete == all(whole.get(suite) for suite in cases), seed
        seen[is_complete] += 1
    assert len(seen) == 8 and min(seen.values()) > 5, seen  # five reasons, and three ways to end
