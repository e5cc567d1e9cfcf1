"""Test steps that are modelled on the timings of PyTorch's CI, for the tests and the benchmarks."""
import ast
import math
import random
import re
from itertools import zip_longest
from typing import NamedTuple

import rig
from simulated_node import PROCESSES, TRIES, Node, Suite

from eb_pytorch import units
from eb_pytorch.machine import gpus as machine_gpus
from eb_pytorch.planning import estimate, forecast, jobs, schedule
from eb_pytorch.runner import events, rule
from eb_pytorch.torch_side.eb_pytorch_protocol import SUBPROCESS
from eb_pytorch.torchtests import ci_times, rules

CUDA_EASYCONFIG = 'PyTorch-2.9.1-foss-2024a-CUDA-12.6.0.eb'
OPINFO, OPINFO_SECONDS, OPINFO_CASES = 'inductor/test_torchinductor_opinfo', 6 * 3600, 3609
FAILURES, CASES_IN_A_CLASS = 10, 50
# For the last job to unpack and patch the source, with no wait in the queue.
JOB_START_SECONDS = 120


class Modelled(NamedTuple):
    suites: int
    cases: int
    stock: float
    ours: float
    bound: float
    longest_case: float


class WithFailures(Node):
    failing = frozenset()

    def fails(self, worker, case):
        return (worker.job.suite, case) in self.failing


def times_of(file, is_for_gpus):
    """Of the suites that the stock easyconfig does not exclude. Names match by their start, as in the runner."""
    easyconfig = rig.STOCK_EASYCONFIGS / 'p/PyTorch' / (CUDA_EASYCONFIG if is_for_gpus else rig.EASYCONFIG)
    listed = ast.literal_eval(re.search(r'(?ms)^excluded_tests = (\{.*?^\})', easyconfig.read_text())[1])['']
    return {suite: seconds for suite, seconds in {**ci_times.read(file), OPINFO: OPINFO_SECONDS}.items()
            if not suite.startswith(tuple(map(str.strip, listed)))}


def made_up_cases(name, seconds, chance):
    """The timings have no cases. These differ a lot in their time, and so do their classes."""
    mean = 5 if rules.is_distributed(name) or name.startswith('inductor/') else 0.2
    number = OPINFO_CASES if name == OPINFO else max(1, round(seconds / mean))
    classes = [chance.lognormvariate(0, 1) for _ in range(0, number, CASES_IN_A_CLASS)]
    weights = [classes[n // CASES_IN_A_CLASS] * chance.lognormvariate(0, 1) for n in range(number)]
    scale = seconds / sum(weights)
    return Suite({f'Test{n // CASES_IN_A_CLASS}::test_{n}': weight * scale for n, weight in enumerate(weights)})


def first_install(file, cpus, gpus=None, seed=0, nodes=1):
    """The scheduler has an empty store. Stock and the bound have the true times, with PyTorch's retries."""
    chance, times = random.Random(seed), times_of(file, bool(gpus))
    suites = {name: made_up_cases(name, seconds, chance) for name, seconds in times.items()}
    selected = list(map(jobs.assumed_selection, suites))
    capacity = forecast.capacity_for(cpus, None, gpus and machine_gpus.declared(*units.parse_gpus(gpus)))
    # A suite with --subprocess would end at its failure.
    longest = sorted((one.suite for one in selected if one.handler != SUBPROCESS), key=times.get)[-FAILURES:]
    failing = {(name, chance.choice(list(suites[name].seconds))) for name in longest}
    for name, case in failing:
        times[name] += (TRIES * PROCESSES - 1) * suites[name].seconds[case] + PROCESSES * jobs.START_SECONDS

    def node_for(some, **options):
        (node := WithFailures(some, capacity, tick=1.0, **{'allowed': FAILURES, **options})).failing = failing
        return node

    seconds = node_for(suites).run().now if nodes == 1 else in_jobs(node_for, suites, nodes)
    true = estimate.from_times({name: seconds + jobs.START_SECONDS for name, seconds in times.items()})
    plan = schedule.plan(selected, true.get, capacity)
    return Modelled(len(suites), sum(len(suite.seconds) for suite in suites.values()), plan.stock_seconds, seconds,
                    plan.lower_bound_seconds, max(max(suite.seconds.values()) for suite in suites.values()))


def in_jobs(node_for, suites, nodes):
    """The time of helpers that start together, and of a last job that finds nothing missing."""
    taken = set()
    helpers = [node_for(suites, allowed=math.inf, claims=lambda suite: suite not in taken and not taken.add(suite),
                        place=(place, nodes)) for place in range(nodes)]
    for _ in zip_longest(*(helper.ticks() for helper in helpers)):
        pass
    published = [order for helper in helpers for order in helper.published.values()]
    assert sorted(order.suite for order in published) == sorted(suites)
    standings = {order.suite: order.standing for order in published}
    assert not rule.files_to_run_whole(standings, events.Allowed(FAILURES), are_all_in=True)
    return max(helper.now for helper in helpers) + JOB_START_SECONDS
