"""From the times of a benchmark to what is said of them."""
import random

import pytest
import samples

from eb_pytorch.bench import causes, load, results
from eb_pytorch.records.model import Speed, Timing
from eb_pytorch.report import of_speed

OPENBLAS = {'folder': '/a', 'MKL': 'no', 'vector instructions': 'AVX2', 'OpenMP runtimes': '/a/libgomp.so'}
MKL = {**OPENBLAS, 'folder': '/b', 'MKL': '2024.2', 'OpenMP runtimes': '/b/libgomp.so'}


def result_of(speeds, features=(OPENBLAS, MKL)):
    """`speeds` has, for each workload, the speed in each turn of each session."""
    turns = {(name, 2): [[[1.0, speed] for speed in session] for session in sessions]
             for name, sessions in speeds.items()}
    return results.summed_up(['ours', 'wheel'], features, turns, 'machine', None)


@pytest.mark.parametrize('sessions, is_slower', [
    ([[0.7] * 4, [0.7, 0.7, 0.7, 2]], True), ([[0.85] * 8] * 2, False), ([[0.5] * 8, [0.85] * 8], False),
    ([[0.5, 0.5, 0.5, 1, 1]] * 2, False), ([[0.5] * 8, []], False), ([[0.5], [0.5]], False), ([[0.1], [0.1]], True)])
def test_a_workload_is_only_slower_if_it_stays_so_in_new_processes(sessions, is_slower):
    assert [one.is_slower for one in result_of({'FFT': sessions}).timings] == [is_slower]


@pytest.mark.parametrize('seed', range(20))
def test_noise_is_no_slowness_and_hides_none(seed):
    chance = random.Random(seed)

    def noisy(speed):
        return [[speed * luck * chance.lognormvariate(0, 0.15) for _ in range(8)]
                for luck in (chance.lognormvariate(0, 0.05), chance.lognormvariate(0, 0.05))]

    result = result_of({**{str(number): noisy(1) for number in range(31)}, 'slow': noisy(0.5)})
    assert [one.name for one in result.slower] == ['slow'] and not result.is_clearly_slower
    assert result.speed.ratio == pytest.approx(0.5 ** (1 / 32), rel=0.05)


def test_the_report_opens_with_the_ratio_then_the_slower_workloads_then_the_cause():
    result = result_of({'FFT': [[0.25] * 4] * 2, 'attention': [[1.0] * 4] * 2})
    ratio, slower, cause = of_speed.document(result).sentences
    assert (ratio, slower) == ('ours has 0.50 times the speed of wheel.', 'Clearly slower: FFT (0.25 with 2 threads).')
    assert cause.startswith('Likely cause: it lacks MKL') and result.is_clearly_slower


def test_a_workload_that_one_torch_cannot_run_is_named_and_has_no_part_in_the_ratio():
    turns = {('svd', 1): [[['no LAPACK', 1.0]]], ('FFT', 1): [[[1.0, 'no FFT']]], ('add', 1): [[[1.0, 2.0]]]}
    result = results.summed_up(['ours', 'wheel'], [OPENBLAS, MKL], turns, 'machine', None)
    assert list(of_speed.sentences(result))[-2:] == ['ours could not run svd (no LAPACK).',
                                                     'wheel could not run FFT (no FFT).']
    data = of_speed.data(result)
    assert [(one['seconds'], one['ratio']) for one in data['workloads']] == [(None, None), (1, None), (1, 2)]
    assert data['ratio'] == pytest.approx(2) and result.speed.mean_microseconds is None


def test_only_what_differs_is_a_cause():
    slow = {**OPENBLAS, 'vector instructions': 'DEFAULT', 'best of the CPU': 'AVX2'}
    assert [cause[:17] for cause in causes.likely(slow, OPENBLAS)] == ['it uses no vector']
    assert causes.likely(slow, slow) == [] == causes.likely(MKL, OPENBLAS)
    assert causes.differences(OPENBLAS, MKL) == [('MKL', 'no', '2024.2')]


@pytest.mark.parametrize('cpus, others, visible, threads', [
    (2, 0.1, 2, 2), (2, 1, 2, 1), (64, 0.5, 64, 64), (64, 10, 64, 49), (8, 10, 64, 8), (8, 64, 64, 1)])
def test_no_more_threads_are_timed_than_there_are_free_cpus(cpus, others, visible, threads):
    assert load.threads_with_room(cpus, others, visible) == threads


def timed(microseconds, machine='A', features=OPENBLAS, **speed):
    return samples.run({'test_a': 10}, features=features)._replace(
        speed=Speed(machine, microseconds, **speed), timings=[Timing('<b>FFT', 1, microseconds, speed.get('ratio'))])


def test_speeds_are_compared_only_between_like_machines(command, tmp_path):
    first, elsewhere, last = samples.stored(tmp_path, timed(200), timed(50, 'B'), timed(100, features=MKL))
    assert [run['speed'] for run in command('history', '--format=json').json] == [0.5, None, 1]
    assert 'speed' in command('history').out
    compared = command('compare', first, last, '--format=json').json
    assert (compared['speed'], compared['features']) == (2, [{'name': 'MKL', 'old': 'no', 'new': '2024.2'}])
    assert 'MKL from no to 2024.2' in (text := command('compare', first, last).out) and '2.00 times the speed' in text
    assert command('compare', elsewhere, last, '--format=json').json['speed'] is None
    assert 'not compared' in command('compare', elsewhere, last).out


def test_the_report_has_the_features_and_the_speed(command, tmp_path):
    samples.stored(tmp_path, timed(80.0, reference='wheel', reference_features=MKL, ratio=0.75))
    data = command('report', '--format=json').json
    assert (data['features'], data['speed']['workloads'][0]['seconds']) == (OPENBLAS, 80e-6)
    assert 'has 0.75 times the speed of wheel' in command('report').out
    assert 'aria-label="speeds"' in (page := command('report', '--format=html').out) and '<b>FFT' not in page


@pytest.mark.parametrize('of_the_others, is_slower', [(1.0, True), (1.1, False)])
def test_a_torch_is_clearly_slower_once_it_is_further_behind_than_the_noise_explains(of_the_others, is_slower):
    speeds = {'FFT': 0.4, **dict.fromkeys('abcdefghi', of_the_others)}
    assert result_of({name: [[speed] * 4] * 2 for name, speed in speeds.items()}).is_clearly_slower is is_slower
