"""Test steps that are modelled on the timings of PyTorch's CI, for the tests and the benchmarks."""
import ast
import random
import re
from typing import NamedTuple

import rig
from simulated_node import PROCESSES, TRIES, Node, Suite

from eb_pytorch import units
from eb_pytorch.machine import gpus as machine_gpus
from eb_pytorch.planning import estimate, forecast, jobs, schedule
from eb_pytorch.torch_side.eb_pytorch_protocol import SUBPROCESS
from eb_pytorch.torchtests import ci_times, rules

CUDA_EASYCONFIG = 'PyTorch-2.9.1-foss-2024a-CUDA-12.6.0.eb'
OPINFO, OPINFO_SECONDS, OPINFO_CASES = 'inductor/test_torchinductor_opinfo', 6 * 3600, 3609
FAILURES, CASES_IN_A_CLASS = 10, 50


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


def first_install(file, cpus, gpus=None, seed=0):
    """The scheduler has an empty store. Stock and the bound have the true times, with PyTorch's retries."""
    chance, times = random.Random(seed), times_of(file, bool(gpus))
    suites = {name: made_up_cases(name, seconds, chance) for name, seconds in times.items()}
    capacity = forecast.capacity_for(cpus, None, gpus and machine_gpus.declared(*units.parse_gpus(gpus)))
    node = WithFailures(suites, capacity, allowed=FAILURES, tick=1.0)
    # A suite with --subprocess would end at its failure.
    longest = sorted((name for name in times if node.selected[name].handler != SUBPROCESS), key=times.get)[-FAILURES:]
    node.failing = {(name, chance.choice(list(suites[name].seconds))) for name in longest}
    for name, case in node.failing:
        times[name] += (TRIES * PROCESSES - 1) * suites[name].seconds[case] + PROCESSES * jobs.START_SECONDS
    node.run()
    assert all(len(node.results(name)) == len(suite.seconds) for name, suite in suites.items())
    true = estimate.from_times({name: seconds + jobs.START_SECONDS for name, seconds in times.items()})
    plan = schedule.plan(list(node.selected.values()), true.get, capacity)
    return Modelled(len(suites), sum(len(suite.seconds) for suite in suites.values()), plan.stock_seconds, node.now,
                    plan.lower_bound_seconds, max(max(suite.seconds.values()) for suite in suites.values()))
