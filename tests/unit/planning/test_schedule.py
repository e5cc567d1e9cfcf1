import json

import pytest
import samples
from hypothesis import given, settings
from hypothesis import strategies as st

from eb_pytorch.planning import estimate, jobs, schedule
from eb_pytorch.planning.estimate import Estimate, Estimator
from eb_pytorch.planning.jobs import Capacity
from eb_pytorch.records import model, upgrade
from eb_pytorch.records.model import Part
from eb_pytorch.units import GIB

# Written out, so that a rule that is dropped or broken shows here.
NEVER_TOGETHER = [
    {f'distributed/{name}' for name in (
        'test_store test_backends test_c10d_common rpc/test_share_memory elastic/test_control_plane '
        'tensor/test_dtensor _composable/fsdp/test_fully_shard_logging test_dist2 test_dynamo_distributed '
        'test_inductor_collectives test_compute_comm_reordering test_aten_comm_compute_reordering '
        'test_device_mesh').split()} | {'dynamo/test_repros'},
    {'test_cpp_extensions_aot_ninja', 'test_cpp_extensions_aot_no_ninja', 'test_autoload_enable'},
    {'test_transformers_privateuse1', 'test_cpp_extensions_open_device_registration'}, {'test_jit', 'test_jit_legacy'}]
LOCKED, ALONE = set().union(*NEVER_TOGETHER), {'test_openreg', 'inductor/test_compiler_bisector'}
OTHERS = {f'{folder}test_{number}' for folder in ('', 'distributed/') for number in range(20)}
NAMES = st.sampled_from(sorted(LOCKED | ALONE | OTHERS))
NEEDS = st.builds(Estimate, st.floats(0, 9000), st.floats(0, 6), st.integers(0, 20 * GIB), st.just(estimate.HERE),
                  st.sampled_from([0, 0, 0, 30]), st.just(True), st.booleans())
CAPACITIES = st.builds(Capacity, st.integers(1, 64), st.integers(GIB, 200 * GIB),
                       st.sampled_from([0, 0, 1, 4]), st.integers(3, 12), st.integers(1, 12))


def plan_of(seconds, capacity, **fields):
    return schedule.plan(list(map(jobs.assumed_selection, seconds)),
                         lambda name: Estimate(seconds[name], 1, 0, estimate.HERE, **fields), capacity)


@settings(max_examples=50)
@given(st.dictionaries(NAMES, NEEDS, max_size=40), CAPACITIES)
def test_a_plan_runs_all_the_work_once_and_keeps_every_limit(needs, capacity):
    plan = schedule.plan(list(map(jobs.assumed_selection, needs)), needs.get, capacity)
    for name in needs:
        pieces = [job for job, *_ in plan.bookings if job.suite == name and job.tests.marker != 'serial']
        assert sum(job.seconds for job in pieces) == pytest.approx(
            needs[name].seconds + (len(pieces) - 1) * jobs.START_SECONDS)
        assert len(pieces) == 1 or name not in LOCKED | ALONE
    for booking in plan.bookings:
        running = [other.job for other in plan.bookings if other.start <= booking.start < other.end]
        assert sum(job.needs.cpus for job in running) <= capacity.cpus
        assert sum(job.needs.memory_bytes for job in running) <= capacity.memory_bytes
        assert all(sum(job.suite in group for job in running) <= 1 for group in NEVER_TOGETHER)
        assert len(running) <= 1 or not any(job.suite in ALONE or job.tests.marker == 'serial' for job in running)
    assert plan.predicted_seconds >= plan.lower_bound_seconds - 1e-6


@pytest.mark.parametrize('suites', [*NEVER_TOGETHER, ALONE | {'test_a'}], ids=min)
def test_suites_that_cannot_share_run_one_after_another(suites):
    assert plan_of(dict.fromkeys(suites, 20), Capacity(64)).predicted_seconds == 20 * len(suites)


def test_a_port_that_only_the_tests_for_gpus_open_holds_nothing_up_on_cpus():
    seconds = {'test_quantization': 20, 'distributed/test_store': 20}
    assert [plan_of(seconds, Capacity(8, gpus=gpus)).predicted_seconds for gpus in (0, 1)] == [20, 40]


def test_a_suite_whose_lock_is_for_one_class_is_split_and_still_keeps_others_out():
    first, *pieces = plan_of({'test_quantization': 900, 'distributed/test_store': 20}, Capacity(8, gpus=1)).bookings
    assert len(pieces) >= 3 and first.end == min(one.start for one in pieces)


@pytest.mark.parametrize('suite, seconds, fields, shards', [
    ('test_a', 6000, {}, 8), ('test_a', 30, {}, 2), ('test_a', 20, {}, 1), ('test_a', 6000, {'may_split': False}, 1),
    ('distributed/rpc/test_faulty_agent', 6000, {}, 8), ('distributed/test_distributed_spawn', 6000, {}, 1),
    ('dynamo/test_repros', 6000, {}, 1)])
def test_which_files_are_split(suite, seconds, fields, shards):
    assert len(plan_of({suite: seconds}, Capacity(8), **fields).bookings) == shards


def test_the_longest_starts_first():
    assert plan_of({'test_a': 10, 'test_b': 10, 'test_c': 20}, Capacity(2)).predicted_seconds == 20


@settings(max_examples=20)
@given(st.lists(st.floats(1, 7000), min_size=100, max_size=200), st.integers(2, 32))
def test_a_plan_is_close_to_its_lower_bound(times, cpus):
    needs = {f'test_{n}': Estimate(seconds, 1, 0, estimate.HERE) for n, seconds in enumerate(times)}
    plan = schedule.plan(list(map(jobs.assumed_selection, needs)), needs.get, Capacity(cpus))
    assert plan.predicted_seconds <= 1.1 * plan.lower_bound_seconds + 30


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
    runs = [samples.run({'a': 10, 'b': 30}, cpu_model='Model B'), samples.run({'a': 20})]
    estimator = Estimator(estimate.from_runs(runs, samples.FACTS), None, pytest.fail)
    assert [(estimator(name).seconds, estimator(name).source) for name in ('a', 'b', 'test_ops')] == [
        (20, estimate.HERE), (60, estimate.ELSEWHERE), (3600, estimate.ROUGH)]


@pytest.mark.parametrize('body, seconds, complaint', [
    ('return {"seconds": default["seconds"] * 2}', 40, ''), ('return None', 20, ''), ('1 / 0', 20, 'ZeroDivision'),
    ('return {"seconds": -1}', 20, 'must be a number'), ('return {"hours": 1}', 20, 'hours'),
    ('return {"seconds": __import__("decimal").Decimal("12.5")}', 12.5, ''),
    ('return {"seconds": __import__("fractions").Fraction(25, 2), "memory_bytes": 1e9}', 12.5, ''),
    ('return {"seconds": 1e308}', 20, 'must be a number'), ('return {"cpus": "2"}', 20, 'TypeError')])
def test_the_estimator_of_a_site(command, tmp_path, monkeypatch, body, seconds, complaint):
    samples.stored(tmp_path, samples.run({'a': 20}))
    (tmp_path / 'own.py').write_text(f'def estimate(suite, default):\n    {body}\n')
    monkeypatch.setenv('EB_PYTORCH_ESTIMATOR', str(tmp_path / 'own.py'))
    result = command('plan', '--cpus=1', '--format=json')
    assert result.json['predicted_seconds'] == seconds
    assert complaint in result.err and bool(result.err) == bool(complaint)


def test_a_key_error_while_an_estimator_loads_is_named(command, tmp_path, monkeypatch):
    (tmp_path / 'own.py').write_text('{}["speed"]')
    monkeypatch.setenv('EB_PYTORCH_ESTIMATOR', str(tmp_path / 'own.py'))
    assert "fails to load (KeyError('speed'))" in command('advise').err


@pytest.mark.parametrize('failed_after, earlier, expected', [
    (4, [6480], 6480), (4, [], 3600), (900, [6480], 6480), (9000, [6480], 9000), (900, [], 900)])
def test_a_failure_never_lowers_a_measured_time(failed_after, earlier, expected):
    runs = [samples.run({'test_ops': {'wall_seconds': failed_after, 'status': 'failed'}}),
            *(samples.run({'test_ops': seconds}) for seconds in earlier)]
    assert Estimator(estimate.from_runs(runs, samples.FACTS), None, pytest.fail)('test_ops').seconds == expected


@pytest.mark.parametrize('first, whole, may_split', [
    ({}, {'status': 'passed', 'needed_its_whole_file': True}, False), ({}, {'status': 'failed'}, True),
    ({'shards': 2}, {'status': 'passed'}, False), ({'shards': 2}, {'status': 'failed'}, True),
], ids=['a difference', 'none', 'a difference, in an earlier release', 'none, in an earlier release'])
def test_a_file_is_no_longer_split_only_if_running_it_whole_made_a_difference(first, whole, may_split):
    parts = [Part(0, 'a', status='failed', wall_seconds=9, run_again_because='it was split', **first),
             Part(1, 'a', wall_seconds=9000, **whole)]
    run = samples.run({})._replace(suites=model.gather_suites(upgrade.parts(parts), {'a': None}, live=False))
    known = estimate.from_runs([samples.run({'a': 9000, 'b': 9000}), run], samples.FACTS)
    assert (known['a'].may_split, known['b'].may_split) == (may_split, True)


A100 = {'gpu_build': True, 'gpu': '1 x NVIDIA A100', 'gpus': 1}


@pytest.mark.parametrize('then, source', [
    (A100, estimate.HERE), ({}, estimate.ELSEWHERE), ({**A100, 'gpu': '1 x NVIDIA T4'}, estimate.ELSEWHERE),
    ({**A100, 'gpus': 0}, estimate.ELSEWHERE)], ids=['the same', 'a CPU build', 'another GPU', 'no GPU in the job'])
def test_only_the_same_kind_of_build_on_the_same_gpu_counts_as_measured_here(then, source):
    assert estimate.from_runs([samples.run({'a': 20}, **then)], samples.FACTS._replace(**A100))['a'].source == source


def test_a_cuda_build_elsewhere_tells_more_than_a_cpu_build_here():
    runs = [samples.run({'a': 20}), samples.run({'a': 900}, cpu_model='Model B', **A100)]
    assert estimate.from_runs(runs, samples.FACTS._replace(**A100))['a'].seconds == 900
