import re

import pytest

from eb_pytorch.machine.budget import Parallelism
from eb_pytorch.units import GIB

V2 = {'proc/self/cgroup': '0::/a/b\n', 'proc/self/mountinfo': '1 0 0:1 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw\n'}
V1 = {'proc/self/cgroup': '4:cpu,cpuacct:/box/job\n3:memory:/box/job\n0::/a\n',
      'proc/self/mountinfo': '1 0 0:1 /box /sys/my\\040cpu rw shared:1 - cgroup cgroup rw,cpu,cpuacct\n'
                             '2 0 0:2 / /sys/memory rw - cgroup cgroup rw,memory\n'
                             '3 0 0:3 / /sys/unified rw - cgroup2 cgroup2 rw\n'}
CASES = {
    'no limit': ({}, {}, 64, 256),
    'v2 quota, rounded down': ({**V2, 'sys/fs/cgroup/a/b/cpu.max': '1190000 100000'}, {}, 11, 256),
    'v2 ancestors': ({**V2, 'sys/fs/cgroup/a/b/cpu.max': 'max 100000', 'sys/fs/cgroup/a/cpu.max': '150000 50000',
                      'sys/fs/cgroup/a/b/memory.max': str(9 * GIB), 'sys/fs/cgroup/memory.high': str(7 * GIB)},
                     {}, 3, 7),
    'half a CPU': ({**V2, 'sys/fs/cgroup/a/b/cpu.max': '50000 100000'}, {}, 1, 256),
    'v1 wins, under a mount root and an escape': (
        {**V1, 'sys/my cpu/job/cpu.cfs_quota_us': '600000', 'sys/my cpu/job/cpu.cfs_period_us': '100000',
         'sys/unified/a/cpu.max': '100000 100000', 'sys/memory/box/job/memory.limit_in_bytes': '9223372036854771712',
         'sys/memory/box/job/memory.stat': f'cache 1\nhierarchical_memory_limit {5 * GIB}\n'}, {}, 6, 5),
    'outside the namespace': ({**V2, 'proc/self/cgroup': '0::/../other\n', 'sys/fs/cgroup/cpu.max': '100000 100000',
                               'sys/fs/other/cpu.max': '100000 100000'}, {}, 64, 256),
    'mounted from above the namespace': (
        {'proc/self/cgroup': '0::/\n', 'proc/self/mountinfo': '1 0 0:1 /.. /sys/cg rw - cgroup2 cgroup2 rw\n',
         'sys/cg/cpu.max': '500000 100000'}, {}, 5, 256),
    'affinity': ({'proc/self/status': 'Cpus_allowed_list:\t0-3,8,10-11\n'}, {}, 7, 256),
    'Slurm, memory for each CPU': ({}, {'SLURM_CPUS_ON_NODE': '6', 'SLURM_MEM_PER_CPU': '2048'}, 6, 12),
    'Slurm, all the memory': ({}, {'SLURM_CPUS_ON_NODE': '6', 'SLURM_MEM_PER_NODE': '0'}, 6, 256),
    'PBS': ({}, {'PBS_JOBID': '1.x', 'NCPUS': '5'}, 5, 256),
    'NCPUS outside PBS': ({}, {'NCPUS': '5'}, 64, 256),
    'LSF on one host': ({}, {'LSB_DJOB_NUMPROC': '9', 'LSB_MCPU_HOSTS': 'a 9'}, 9, 256),
    'LSF on two hosts': ({}, {'LSB_DJOB_NUMPROC': '9', 'LSB_MCPU_HOSTS': 'a 4 b 5'}, 64, 256),
    'our settings': ({}, {'EB_PYTORCH_CPUS': '100', 'EB_PYTORCH_MEMORY': '1t'}, 100, 1024),
}


@pytest.fixture
def budget(command, tmp_path, monkeypatch):
    def run(files=(), environment=(), *arguments):
        machine = {'proc/self/status': 'Cpus_allowed_list:\t0-63\n', 'proc/meminfo': f'MemTotal: {256 * 2**20} kB\n'}
        for name, text in {**machine, **dict(files)}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        for name, value in dict(environment).items():
            monkeypatch.setenv(name, value)
        return command('budget', '--root', tmp_path, '--format=json', *arguments)
    return run


@pytest.mark.parametrize('files, environment, cpus, gibibytes', CASES.values(), ids=CASES)
def test_the_least_limit_wins(budget, files, environment, cpus, gibibytes):
    result = budget(files, environment)
    assert (result.json['cpus'], result.json['memory_bytes'], result.err) == (cpus, gibibytes * GIB, '')


@pytest.mark.parametrize('text', ['', 'two 100000', '200000 0', '-5 100000', '\0\0', '1' * 5000, '²'])
def test_a_garbled_file_is_named_and_skipped(budget, text):
    result = budget({**V2, 'sys/fs/cgroup/a/b/cpu.max': text, 'sys/fs/cgroup/a/cpu.max': '400000 100000'})
    assert result.json['cpus'] == 4
    assert 'a/b/cpu.max is ignored' in result.err


@pytest.mark.parametrize('memory, arguments, max_jobs, bound', [
    ('8G', [], 16, 4), ('32G', ['--cuda'], 16, 6), ('256G', [], 16, 16), ('256G', ['--max-parallel=128'], 64, 64),
    ('512M', [], 16, 1)])
def test_the_build_gets_every_cpu_and_other_compiles_the_compilers_that_fit(budget, memory, arguments, max_jobs, bound):
    found = budget({}, {'EB_PYTORCH_MEMORY': memory}, *arguments).json
    assert (found['max_jobs'], found['bound_max_jobs']) == (max_jobs, bound)


@pytest.mark.parametrize('environment', [
    {'USE_NINJA': '0'}, {'EB_PYTORCH_CUSTOM_OPTS': "CMAKE_GENERATOR='Unix Makefiles'"}])
def test_a_build_without_ninja_keeps_the_bound(budget, environment):
    assert budget({}, {'EB_PYTORCH_MEMORY': '8G', **environment}).json['max_jobs'] == 4


@pytest.mark.parametrize('environment, hint', [
    ({}, '--max-parallel=64'), ({'SLURM_CPUS_ON_NODE': '16'}, None),
    ({'EASYBUILD_PARALLEL': '4', 'EASYBUILD_MAX_PARALLEL': '64'}, '--parallel=64'),
    ({'EASYBUILD_PARALLEL': '4'}, '--parallel=64 --max-parallel=64')])
def test_unused_cpus_get_a_hint_that_works(budget, environment, hint):
    assert re.findall('pass (.*) to use it', budget({}, environment).json['reasons'][0]) == [hint] * bool(hint)


def test_there_is_no_hint_if_a_hook_has_lowered_the_parallelism():
    assert Parallelism(4, None, 16).options_for(64, visible_cpus=64) == []


@pytest.mark.parametrize('environment', [{'MAX_JOBS': '40'}, {'EB_PYTORCH_MAX_JOBS': '40', 'MAX_JOBS': '3'},
                                         {'EB_PYTORCH_CUSTOM_OPTS': 'MAX_JOBS=40', 'MAX_JOBS': '3'}])
def test_a_given_value_wins_and_is_not_divided(budget, environment):
    result = budget({}, {**environment, 'EB_PYTORCH_MEMORY': '4G'}).json
    assert (result['max_jobs'], result['suite_max_jobs']) == (40, 40)


def test_the_stock_pool_shares_the_compilers(budget):
    assert budget({}, {'EB_PYTORCH_RUNNER': 'stock'}).json['suite_max_jobs'] == 5


@pytest.mark.parametrize('name, value', [
    ('EB_PYTORCH_CPUS', 'lots'), ('EB_PYTORCH_CPUS', '0'), ('EB_PYTORCH_MEMORY', '64'), ('EB_PYTORCH_ACL', 'maybe'),
    ('EB_PYTORCH_IDLE_TIMEOUT', '30'), ('EB_PYTORCH_TIME_LIMIT', '0s'), ('EB_PYTORCH_CUSTOM_OPTS', 'A="b'),
    ('EB_PYTORCH_CUSTOM_OPTS', 'A=b; rm x'), ('EB_PYTORCH_ESTIMATOR', '/no/such.py'), ('MAX_JOBS', 'all'),
    ('EB_PYTORCH_CCACHE', 'of')])
def test_a_bad_setting_names_itself_and_the_way_out(budget, name, value):
    result = budget({}, {name: value})
    assert result.status == 2
    assert f'{name}={value!r} is not valid' in result.err and 'give ' in result.err


def test_a_misspelt_setting_gets_a_suggestion(budget):
    assert 'Did you mean EB_PYTORCH_RESUME?' in budget({}, {'EB_PYTORCH_RESUM': '1'}).err


def test_a_build_folder_in_memory_counts_against_it():
    from eb_pytorch import settings
    from eb_pytorch.machine import budget, limits
    found = limits.Limits(8, [limits.Limit(8, '')], [limits.Limit(32 * GIB, '')], [])
    assert budget.decide(found, settings.load({}), Parallelism(8),
                         build_folder_in_memory=True).memory.amount == 22 * GIB
