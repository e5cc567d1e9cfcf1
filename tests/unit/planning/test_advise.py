
import re

import samples

from eb_pytorch.units import GIB

SUITES = {f'test_{number}': 50 for number in range(64)}


def advice(command, *arguments):
    return command('advise', '--format=json', *arguments).json


def test_without_runs_the_advice_says_that_it_is_rough(command):
    found = advice(command, '--cpus=8')
    assert 'suites' in found['sources'] and all('built-in rough' in source for source in found['sources'].values())
    least, most = found['range_seconds']
    assert most == 4 * least <= found['time_limit_seconds'] and found['stock_range_seconds'][0] > least
    assert re.search(r'take \d+ h to \d+ h on 8 CPUs, against \d+ h to \d+ h .*\n.*sbatch .*EB_PYTORCH_REQUEUE',
                     command('advise', '--cpus=8').out)


def test_advice_stops_where_more_cpus_buy_little(command, tmp_path):
    samples.stored(tmp_path, samples.run({**SUITES, 'doctests': 1000}, lanes=4))
    found = advice(command)
    assert found['cpus'] == 4 and found['sources']['suites'] == '65 measured here'
    assert found['sbatch'] == 'sbatch --nodes=1 --ntasks=1 --cpus-per-task=4 --mem=7G --time=0-00:30:00'
    assert '--job-cores=4 --job-max-walltime=1 --max-parallel=4' in found['eb_job']


def test_the_memory_follows_the_usual_file_and_not_the_largest(command, tmp_path):
    files = {**{f'src/{number}.cu': {'wall_seconds': 90, 'peak_memory_bytes': GIB} for number in range(399)},
             'src/flash.cu': {'wall_seconds': 90, 'peak_memory_bytes': 5 * GIB}}
    samples.stored(tmp_path, samples.with_files(tmp_path, samples.run(SUITES, lanes=4, build=9000), files, lanes=4))
    found = advice(command, '--cpus=16', '--memory=32G')
    assert (found['max_jobs'], found['memory_bytes']) == (16, 27 * GIB)
    assert found['sources']['compiler memory'].startswith('1.2 GiB for a typical file, 6.0 GiB at most: measured')


def test_a_cached_compile_is_not_taken_for_the_cost_of_one(command, tmp_path):
    hit = {'a.cpp': {'wall_seconds': 1, 'status': 'cached'}}
    warm = samples.with_files(tmp_path, samples.run(SUITES, build=10), hit)
    samples.stored(tmp_path, samples.run(SUITES, build=9000), warm)
    assert advice(command, '--cpus=4')['sizes'][-1]['build_seconds'] == 9000


def test_after_an_oom_kill(command, tmp_path):
    samples.stored(tmp_path, samples.run(SUITES, status='failed', sample={'oom_kills': 1}))
    found = advice(command)
    assert found['memory_bytes'] >= 48 * GIB and 'ran out of memory' in found['notes'][0]


def test_after_a_time_out(command, tmp_path):
    samples.stored(tmp_path, samples.run(SUITES, status='interrupted', deadline=3300))
    assert 'EB_PYTORCH_RESUME=1' in advice(command)['notes'][-1]
