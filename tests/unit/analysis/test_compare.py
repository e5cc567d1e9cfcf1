import pytest
import samples
from hypothesis import given
from hypothesis import strategies as st
from samples import run

from eb_pytorch.analysis import compare

BASE = {'test_a': 600, 'test_b': 600, 'test_c': 300}
WAITING = {name: {'wall_seconds': 2 * seconds, 'cpu_seconds': 1.1 * seconds} for name, seconds in BASE.items()}
TIMES = st.dictionaries(st.sampled_from('abcdefgh'), st.floats(0, 5000))


@pytest.fixture
def compared(command, tmp_path):
    def between(*runs):
        samples.stored(tmp_path, *runs)
        return command('compare', '--format=json').json
    return between


@given(TIMES, TIMES, st.integers(1, 4), st.integers(1, 4), st.floats(1, 500))
def test_the_steps_account_for_the_whole_difference_of_runs_with_no_gap_between_them(
        old, new, old_lanes, new_lanes, build):
    result = compare.compare(run(old, old_lanes), run(new, new_lanes, build))
    named = [seconds for name, seconds in result.shares.items() if name != compare.BETWEEN]
    assert sum(named) == pytest.approx(result.total.delta_seconds, abs=0.01)


@pytest.mark.parametrize('new, kind', [
    (lambda: run({**BASE, 'test_a': 1200}, 2), 'work'),
    (lambda: run({**BASE, 'test_a': WAITING['test_a']}, 2), 'waiting'),
    (lambda: run(BASE, 2, build=900), 'work'),
    (lambda: run(WAITING, 2, sample={'other_cpus': 2}), 'load'),
    (lambda: run(WAITING, 2, sample={'throttled': 0.5}), 'throttling'),
    (lambda: run(WAITING, 2, sample={'io_pressure': 0.5}), 'io_pressure'),
    (lambda: run(WAITING, 2, sample={'memory_pressure': 0.5}), 'memory_pressure'),
    (lambda: run(BASE, 1, cpus=1), 'budget'),
    (lambda: run(BASE, 1, runner='stock'), 'runner'),
    (lambda: run({**BASE, 'test_new': 900}, 2), 'suites_added'),
    (lambda: run({**BASE, 'test_a': {'wall_seconds': 2400, 'hangs': 1}}, 2), 'retries'),
    (lambda: run(BASE, 2, build_filesystem='lustre'), 'filesystem'),
    (lambda: run(BASE, 2, cpu_model='Model B'), 'cpu_model'),
    (lambda: run(BASE, 2, acl='25.02'), 'acl'),
    (lambda: run(BASE, 2, options={'USE_MKLDNN': '0'}), 'option'),
    (lambda: run(BASE, 2, dependencies={'Python': '3.13'}), 'dependency'),
], ids=lambda value: value if isinstance(value, str) else '')
def test_the_right_cause_comes_first(compared, new, kind):
    assert compared(run(BASE, 2), new())['causes'][0]['kind'] == kind


def test_other_load_on_idle_cpus_is_no_cause(compared):
    new = run(WAITING, 2, visible_cpus=64, sample={'other_cpus': 20})
    assert [cause['kind'] for cause in compared(run(BASE, 2, visible_cpus=64), new)['causes']] == ['waiting']


def test_without_cpu_times_it_says_that_the_evidence_does_not_tell(compared):
    result = compared(*(run({'test_a': {'wall_seconds': wall, 'cpu_seconds': None}}) for wall in (600, 900)))
    assert 'The records do not show why' in result['summary']
    assert [cause['kind'] for cause in result['causes']] == ['unknown']


def test_new_missing_and_newly_failing_suites_are_set_apart(compared):
    result = compared(run(BASE), run({'test_a': 700, 'test_b': {'wall_seconds': 1, 'status': 'killed'}, 'test_d': 5}))
    expected = {'suites': ['test_a'], 'added': ['test_d'], 'missing': ['test_c'], 'newly_failing': ['test_b']}
    assert {group: [suite['name'] for suite in result[group]] for group in expected} == expected
    assert result['missing'][0]['delta_seconds'] is None and 'no speed-up' in result['summary']


@pytest.mark.parametrize('earlier, new, significant', [
    ([], 680, False), ([], 700, True), ([601, 599, 600, 602, 598], 660, True), ([400, 800, 500, 700], 800, False)])
def test_noise_is_judged_by_earlier_runs_or_else_by_the_threshold(compared, earlier, new, significant):
    result = compared(*(run({'test_a': seconds}) for seconds in (*earlier, 600, new)))
    assert result['suites'][0]['significant'] is significant


def test_no_change_is_finer_than_the_precision(compared):
    result = compared(*(run({'a': {'wall_seconds': wall, 'precision': 'minutes', 'error_seconds': 30}})
                        for wall in (60, 120)))
    assert not result['suites'][0]['significant']


def test_the_default_is_the_last_two_runs_of_one_easyconfig(compared):
    runs = run(BASE), run(BASE, name='other'), run(BASE)
    result = compared(*runs)
    assert (result['old'], result['new'], result['causes']) == (runs[0].header.id, runs[2].header.id, [])


@pytest.mark.parametrize('seconds, status, exit_status', [(980, 'success', 0), (1020, 'success', 1), (9, 'failed', 1)])
def test_fail_if_slower(command, tmp_path, seconds, status, exit_status):
    samples.stored(tmp_path, run({'a': 900}), run({'a': seconds}, status=status))
    assert command('compare', '--fail-if-slower', '10%').status == exit_status


def test_history_of_an_easyconfig_and_of_a_suite(command, tmp_path):
    samples.stored(tmp_path, run(BASE), run({'test_a': 5}, name='other'), run({'test_b': 7}))
    assert [entry['suites'] for entry in command('history', '--format=json').json] == [3, 1]
    assert [entry['wall_seconds'] for entry in command('history', 'test_a', '--format=json').json] == [600, 5]
    assert [e['wall_seconds'] for e in command('history', 'other.eb', '--suite=test_a', '--format=json').json] == [5]
    assert "Did you mean 'test_" in command('history', 'test_x').err
