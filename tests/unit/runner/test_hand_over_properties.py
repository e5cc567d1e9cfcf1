"""Workers that are killed, hang, crash, race ahead or are refused at every point of a hand-over."""
import random
from collections import Counter

from simulated_node import Node, Suite

from eb_pytorch.planning.jobs import Capacity
from eb_pytorch.resume.kept_cases import KeptCases
from eb_pytorch.runner.dispatcher import CannotStart

NAMES = ['test_a', 'test_b', 'distributed/test_c', 'dynamo/test_repros']
FATES = ('killed', 'hung', 'crashed')
POINTS = ('before the take', 'after the take', 'a piece starts', 'a piece runs', 'a donor runs')


class Hostile(Node):
    def __init__(self, chance, mishaps):
        self.chance, self.mishaps, self.seen, self.donors = chance, mishaps, Counter(), set()
        suites = {name: Suite({f'T{n // 7}::{n}': chance.choice([0.1, 3, 20]) for n in range(chance.randint(1, 40))},
                              chance.choice([0.5, 5])) for name in chance.sample(NAMES, chance.randint(1, 3))}
        self.kinds = {(name, case): chance.choice(['always', 'without the first', 'beside a sibling'])
                      for name, suite in suites.items() for case in list(suite.seconds)[1:] if chance.random() < 0.04}
        kept = {name: KeptCases({case: 'passed' for case in suite.seconds
                                 if chance.random() < 0.3 and (name, case) not in self.kinds})
                for name, suite in suites.items() if chance.random() < 0.2}
        self.allowed = chance.choice([0, 1, 10])
        super().__init__(suites, Capacity(chance.randint(2, 8)), self.allowed, kept, tick=2.0)

    def fails(self, worker, case):
        siblings = sum(other.job.suite == worker.job.suite for other in self.running.values()) - 1
        return {'always': True, 'without the first': 'T0::0' not in worker.results, 'beside a sibling': siblings > 0,
                None: False}[self.kinds.get((worker.job.suite, case))]

    def meddle(self, point, worker):
        if point == 'after the take':
            self.donors.add(worker.number)
        if point in ('start', 'tick'):
            point = ('a donor runs' if worker.number in self.donors else None if not worker.job.piece
                     else 'a piece runs' if worker.has_listed else 'a piece starts')
        if point == 'before the take' and self.chance.random() < 0.3:
            worker.busy_until -= self.chance.uniform(0, 100)
            worker.work_until(self.now, self)
            self.seen['raced ahead'] += 1
        if point and self.chance.random() < self.mishaps / (10 if point.endswith('runs') else 1):
            worker.fate = worker.fate or self.chance.choice(FATES)
            self.seen[point, worker.fate] += 1
            return self.chance.random() < 0.5
        return False


def nodes(seeds, mishaps):
    for seed in seeds:
        try:
            yield seed, Hostile(random.Random(seed), mishaps).run()
        except CannotStart:  # PyTorch's own loop takes over
            continue


def test_no_case_is_lost_or_counted_twice():
    seen = Counter()
    for seed, node in nodes(range(250), mishaps=0.15):
        seen += node.seen
        for name, suite in node.suites.items():
            counted = Counter(case for case, _ in node.results(name))
            assert set(counted.values()) <= {1}, seed
            assert not node.published[name].is_whole or counted.keys() == suite.seconds.keys(), seed
            seen[node.published[name].is_whole] += 1
    assert min(seen[point, fate] for point in POINTS for fate in FATES) > 5 and seen['raced ahead'] > 50, seen
    assert seen[True] > 10 * seen[False], seen


def test_the_verdict_is_stocks_whatever_happens_to_the_pieces():
    seen = Counter()
    for seed, node in nodes(range(250, 500), mishaps=0.05):
        split = {worker.job.suite for worker in node.workers.values() if worker.job.piece}
        if any(worker.fate and worker.job.suite not in split for worker in node.workers.values()):
            continue  # that mishap was not of our making
        attempts = [one for order in node.published.values() for one in order.attempts]
        is_countable = all(order.is_whole for order in node.published.values()) and all(
            not node.workers[attempt.part.number].fate for attempt in attempts)
        failed = sum(outcome == 'failed' for name in node.suites for _, outcome in node.results(name))
        stock_passes = list(node.kinds.values()).count('always') <= node.allowed
        assert (is_countable and failed <= node.allowed) == stock_passes, seed
        seen[stock_passes, any(attempt.job.is_whole_run for attempt in attempts)] += 1
    assert len(seen) == 4 and min(seen.values()) > 5, seen
