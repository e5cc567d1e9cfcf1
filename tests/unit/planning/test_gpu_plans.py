import pytest
import samples

from eb_pytorch.units import GIB

SUITES = {f'test_{number}': 3000 for number in range(40)}
ONE_GPU = {'gpu_build': True, 'gpus': 1, 'gpu_memory_bytes': 80 * GIB, 'cpus': 16, 'parallel': 16,
           'memory_bytes': 2**38}


def shown(command, *arguments):
    return command(*arguments, '--format=json').json


@pytest.mark.parametrize('facts, options, gpus, width', [
    (ONE_GPU, [], {0}, 11), (ONE_GPU, ['--gpus=2x40G'], {0, 1}, 5), ({**ONE_GPU, 'gpus': 0}, [], {None}, None),
    ({**ONE_GPU, 'gpus': None, 'gpu': '2 x NVIDIA A100-PCIE-40GB'}, [], {0, 1}, 5),
    ({**ONE_GPU, 'gpus': None}, [], {0}, 3)], ids=['as recorded', 'others', 'none', 'format 1', 'a log'])
def test_a_plan_has_the_gpus_of_the_run(command, tmp_path, facts, options, gpus, width):
    samples.stored(tmp_path, samples.run(SUITES, **facts))
    plan = shown(command, 'plan', *options)
    assert ({job['gpu'] for job in plan['jobs']}, plan['suites_per_gpu']) == (gpus, width)


@pytest.mark.parametrize('obstacle', [None, 'a GPU is in compute mode Exclusive_Process'])
def test_plan_and_advise_model_the_runner_that_the_build_would_get(command, tmp_path, obstacle):
    samples.stored(tmp_path, samples.run(SUITES, **ONE_GPU, gpu_obstacle=obstacle))
    plan, (size,) = shown(command, 'plan'), (one for one in shown(command, 'advise')['sizes'] if one['cpus'] == 16)
    assert plan['predicted_seconds'] == size['test_seconds']
    assert (plan['predicted_seconds'] == plan['stock_seconds']) is bool(obstacle)


@pytest.mark.parametrize('had, options, asked', [(1, [], 1), (0, [], 1), (1, ['--gpus=4x80G'], 4)])
def test_advise_asks_for_gpus_in_both_forms_and_says_what_more_would_buy(command, tmp_path, had, options, asked):
    samples.stored(tmp_path, samples.run(SUITES, **{**ONE_GPU, 'gpus': had}))
    found = shown(command, 'advise', *options)
    assert f' --gres=gpu:{asked} ' in found['sbatch'] and found['eb_job'].startswith(f'SBATCH_GRES=gpu:{asked} ')
    assert [one['gpus'] for one in found['gpu_sizes']] == [1, 2, 4]
    assert found['gpu_sizes'][0]['test_seconds'] > found['gpu_sizes'][1]['test_seconds']
    assert ('had no GPU' in command('advise').out) is ('had no GPU' in command('report').out) is (had == 0)


def test_a_build_for_cpus_is_advised_no_gpu(command, tmp_path):
    samples.stored(tmp_path, samples.run(SUITES))
    assert 'gpu' not in command('advise').out.lower()


def test_compare_names_another_job_on_the_gpu(command, tmp_path):
    use = {'gpus_busy': [1.0], 'gpus_memory_bytes': [70 * GIB]}
    samples.stored(tmp_path, *(samples.run({'a': {'wall_seconds': seconds, 'cpu_seconds': 100}}, **ONE_GPU,
                                           sample={**use, 'other_gpu_memory_bytes': held})
                               for seconds, held in ((100, 0), (300, 30 * GIB))))
    first = shown(command, 'compare')['causes'][0]
    assert first['kind'] == 'gpu_load' and '30.0 GiB' in first['text']
