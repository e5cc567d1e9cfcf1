import json

import pytest
import samples
from hypothesis import given
from hypothesis import strategies as st

from eb_pytorch.planning import estimate, schedule
from eb_pytorch.planning.estimate import Estimate, Estimator
from eb_pytorch.planning.schedule import Capacity
from eb_pytorch.torchtests import rules
from eb_pytorch.units import GIB

NAMES = st.sampled_from([*(name for rule in rules.RULES for name in rule.suites.split()),
                         *(f'{folder}test_{number}' for folder in ('', 'distributed/') for number in range(40))])
NEEDS = st.builds(Estimate, st.floats(0, 9000), st.floats(0, 6), st.integers(0, 20 * GIB), st.just(estimate.HERE),
                  st.sampled_from([0, 0, 0, 30]))
CAPACITIES = st.builds(Capacity, st.integers(1, 64), st.integers(GIB, 200 * GIB))


@given(st.dictionaries(NAMES, NEEDS, max_size=40), CAPACITIES)
def test_a_plan_runs_every_shard_once_and_keeps_every_limit(needs, capacity):
    plan = schedule.plan(list(map(schedule.assumed_choice, needs)), needs.get, capacity)
    for name in needs:
        shards = [(job.shard, job.shards) for job, _, _ in plan.slots if job.suite == name and job.tests != 'serial']
        assert sorted(shards) == [(number + 1, len(shards)) for number in range(shards[0][1])]
        assert len(shards) == 1 or not (rules.has_own_handler(name) or rules.rule_for(name).one_at_a_time)
    for slot in plan.slots:
        running = [other.job for other in plan.slots if other.start <= slot.start < other.end]
        groups = [job.group for job in running if job.group]
        assert sum(job.cpus for job in running) <= capacity.cpus
        assert sum(job.memory_bytes for job in running) <= capacity.memory_bytes
        assert len(groups) == len(set(groups))
        assert len(running) <= 1 or not any(job.alone for job in running)
    assert plan.predicted_seconds >= plan.lower_bound_seconds - 1e-6


@given(st.lists(st.floats(1, 7000), min_size=100, max_size=200), st.integers(2, 32))
def test_a_plan_is_close_to_its_lower_bound(times, cpus):
    needs = {f'test_{n}': Estimate(seconds, 1, 0, estimate.HERE) for n, seconds in enumerate(times)}
    plan = schedule.plan(list(map(schedule.assumed_choice, needs)), needs.get, Capacity(cpus))
    assert plan.predicted_seconds <= 4 / 3 * plan.lower_bound_seconds + schedule.SHORTEST_SHARD_SECONDS


@pytest.mark.parametrize('wrap', [lambda times: times, lambda times: {'job': {'default': times, 'slow': {'x': 9e4}}}])
def test_plan_from_times(command, tmp_path, wrap):
    (tmp_path / 'times').write_text(json.dumps(wrap({'distributed/a': 50, 'distributed/b': 50, 'test_c': 20})))
    plan = command('plan', '--times', tmp_path / 'times', '--cpus=2', '--format=json').json
    assert (plan['predicted_seconds'], plan['stock_seconds'], plan['lower_bound_seconds']) == (70, 124, 60)
    assert [job['start'] for job in plan['jobs']] == [0, 0, 50]


@pytest.mark.parametrize('text', ['', '[]', '{}', '{"a": "slow"}', '{"a": -1}', '{"a": NaN}', '{"a": {"b": {}}}',
                                  '{"a": {}}', '{"a": {"b": 1}, "c": 2}'])
def test_bad_times_are_refused(command, tmp_path, text):
    (tmp_path / 'times').write_text(text)
    result = command('plan', '--times', tmp_path / 'times')
    assert result.status == 2 and '{suite: seconds}' in result.err


def test_memory_limits_a_plan(command, tmp_path):
    samples.stored(tmp_path, samples.run(dict.fromkeys('abcd', {'wall_seconds': 50, 'peak_memory_bytes': 10 * GIB})))
    predicted = [command('plan', '--cpus=4', f'--memory={size}', '--format=json').json['predicted_seconds']
                 for size in ('64G', '24G')]
    assert predicted == [50, 100]


def test_estimates_prefer_this_machine_then_another_scaled_then_the_table():
    estimator = Estimator([samples.run({'a': 10, 'b': 30}, cpu_model='Model B'), samples.run({'a': 20})], 'Model A',
                          None, pytest.fail)
    assert [(estimator(name).seconds, estimator(name).source) for name in ('a', 'b', 'test_ops')] == [
        (20, estimate.HERE), (60, estimate.ELSEWHERE), (3600, estimate.ROUGH)]


@pytest.mark.parametrize('body, seconds, complaint', [
    ('return {"seconds": default["seconds"] * 2}', 40, ''), ('return None', 20, ''), ('1 / 0', 20, 'ZeroDivision'),
    ('return {"seconds": -1}', 20, 'must be a number'), ('return {"hours": 1}', 20, 'hours')])
def test_the_estimator_of_a_site(command, tmp_path, monkeypatch, body, seconds, complaint):
    samples.stored(tmp_path, samples.run({'a': 20}))
    (tmp_path / 'own.py').write_text(f'def estimate(suite, default):\n    {body}\n')
    monkeypatch.setenv('EB_PYTORCH_ESTIMATOR', str(tmp_path / 'own.py'))
    result = command('plan', '--format=json')
    assert result.json['predicted_seconds'] == seconds
    assert complaint in result.err and bool(result.err) == bool(complaint)
