"""eb --job on a real Slurm of one node.

Slurm runs as root and signals whole process trees, so it gets process ids of its own as well as a network.
"""
import os
import re
import shlex
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import rig

from eb_pytorch import cli, paths
from eb_pytorch.cli import through_eb
from eb_pytorch.exchange import Answer
from eb_pytorch.records.store import Store

pytestmark = pytest.mark.first
CONFIGURATION = """ClusterName=test
SlurmctldHost=node(127.0.0.2)
AuthType=auth/none
CredType=cred/none
AuthInfo=cred_expire=5
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
DefMemPerCPU=3000
SlurmUser=root
KillWait=5
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
GresTypes=gpu
NodeName=node NodeAddr=127.0.0.2 CPUs=2 RealMemory=8000 Gres=gpu:4
PartitionName=gpu Nodes=node MaxTime=INFINITE State=UP
PartitionName=all Nodes=node Default=YES MaxTime=INFINITE State=UP
"""
NAMESPACES = ('--net', '--uts', '--pid', '--mount')
KILL_TREE = '''import psutil, sys
for process in [top := psutil.Process(int(sys.argv[1])), *top.children(recursive=True)]:
    process.kill()
'''
START = ('hostname node && ip link set lo up && ip addr add 127.0.0.2/8 dev lo && '
         '{ slurmctld -D & slurmd -D -N node & wait; }')


@pytest.fixture
def cluster(site, needs):
    """The command that enters the cluster's namespaces."""
    needs('root, Slurm and iproute2', os.geteuid() == 0 and all(
        shutil.which(name, path=site.env['PATH']) for name in ('slurmctld', 'slurmd', 'sbatch', 'ip')))
    (folder := site.folder / 'slurm').mkdir()
    (folder / 'slurm.conf').write_text(CONFIGURATION.format(folder=folder))
    for number in range(4):  # to Slurm, any device is a GPU; these are copies of /dev/null
        os.mknod(folder / f'gpu{number}', stat.S_IFCHR | 0o666, os.makedev(1, 3))
    (folder / 'gres.conf').write_text(f'Name=gpu File={folder}/gpu[0-3]\n')
    site.env['SLURM_CONF'] = str(folder / 'slurm.conf')
    with (folder / 'log').open('w') as log:
        holder = psutil.Popen(['unshare', *NAMESPACES, '--mount-proc', '--kill-child', 'sh', '-c', START],
                              env=site.env, stdout=log, stderr=log, start_new_session=True)
    try:
        (first,) = rig.wait_for(holder.children, 60)
        enter = ['nsenter', f'--target={first.pid}', *NAMESPACES, f'--wd={site.folder}']
        rig.wait_for(lambda: len(first.children()) == 2 and 'idle' in subprocess.run(
            [*enter, 'sinfo'], env=site.env, capture_output=True, text=True).stdout, 60)
        yield enter
    finally:
        holder.kill()  # which ends the namespace's first process, and with it all the others
        holder.wait()


def test_a_job_killed_at_its_time_limit_is_resumed_by_the_next(site, cluster):
    def submit(**env):
        assert site.eb('--job', '--job-backend=Slurm', '--job-cores=1', '--job-max-walltime=1', launcher=cluster,
                       EB_PYTORCH_CUSTOM_OPTS='USE_MKLDNN_CBLAS=ON', EB_PYTORCH_ESTIMATOR=str(estimator), **env) == 0

    def state(job):
        return rig.check(*cluster, 'squeue', '-h', '--states=all', f'--jobs={job}', '--format=%T', env=site.env).strip()

    stock = (site.world.folder / 'easyconfigs' / rig.EASYCONFIG).read_text()
    (site.folder / rig.EASYCONFIG).write_text(stock + "testopts = '-i test_planted_pass test_planted_hang'\n")
    (estimator := site.folder / 'order.py').write_text("estimate = lambda suite, default: {'seconds': len(suite) + "
                                                       "('pass' in suite)}\n")
    submit()
    assert 'If the job runs on aarch64, it needs ArmComputeLibrary 25.02' in site.output
    rig.wait_for(site.hung_processes)
    (status,) = site.command('status')
    assert (status['host'], status['done'], status['running']) == ('node', 1, ['test_planted_hang'])
    facts = site.command('report')['facts']
    assert (facts['job_id'], facts['cpus'], facts['memory_bytes'], facts['max_jobs']) == ('1', 1, 3000 * 2**20, 1)
    assert facts['options']['USE_MKLDNN_CBLAS'] == 'ON' and facts['deadline'] == pytest.approx(3600 - 180, abs=60)

    # eb --job cannot ask for less than an hour, and we would stop before the end of a limit that we know of.
    rig.check(*cluster, 'scontrol', 'update', 'JobId=1', 'TimeLimit=1', env=site.env)
    rig.wait_for(lambda: state(1) == 'TIMEOUT')
    rig.wait_for(lambda: site.command('report')['status'] == 'interrupted', 30)  # Slurm says so before eb has ended
    assert site.suites()['test_planted_pass']['status'] == 'passed'

    submit(EB_PYTORCH_RESUME='1')
    rig.wait_for(lambda: state(2) in ('COMPLETED', 'FAILED'))
    assert [run['status'] for run in site.command('list')] == ['interrupted', 'success']
    assert site.suites()['test_planted_pass']['reused_from'] and len(site.notes()['pass']) == 1


def test_an_install_that_needs_three_jobs_finishes_from_one_submission(site, cluster):
    command = (f'eb {rig.EASYCONFIG} --include-easyblocks={paths.EASYBLOCK} --hooks={paths.HOOKS} '
               '"--try-amend=testopts=-i test_planted_long"')
    rig.check(*cluster, 'sbatch', '--time=2', '--no-requeue', '--open-mode=append', f'--output={site.output_file}',
              f'--wrap={command}', env={**site.env, 'EB_PYTORCH_REQUEUE': '5'}, cwd=site.folder)
    rig.wait_for(lambda: site.output_file.exists() and re.search('COMPLETED|not queued again', site.output), 600)
    report = site.command('report')
    assert [run['status'] for run in report['chain']] == ['interrupted', 'interrupted', 'success'], site.output
    assert {name: len(notes) for name, notes in site.notes().items()} == {'job 0': 1, 'job 1': 1, 'job 2': 1}
    assert report['suites'][0]['tests'] == 3 and 'This install took 3 Slurm jobs' in site.command_text('report')


@pytest.mark.parametrize('is_one_killed', [pytest.param(False, marks=pytest.mark.slow), True])
def test_three_jobs_share_a_test_step_and_count_each_case_once(site, cluster, is_one_killed):
    """The node has room for two, so the third starts late or never."""
    site.install_without_tests()
    suites = ['test_planted_sleepers', 'test_planted_many', 'test_planted_fail', 'test_planted_serial']
    process = site.start_test('--jobs=3', '--suites', *suites, launcher=cluster, PLANTED_CASES='20',
                              EB_PYTORCH_CPUS='1')
    try:
        rig.wait_for(lambda: 'sleeper 5' in site.notes(), 300)
        (status,) = site.command('status')
        if is_one_killed:
            store = Store(site.store, pytest.fail)
            (run,) = (run for run in store.runs(store.summaries()) if 'test_planted_sleepers' in run.suites)
            subprocess.run([*cluster, sys.executable, '-c', KILL_TREE, str(run.header.pid)])
        assert process.wait(400) == 0, site.output + ''.join(map(Path.read_text, site.folder.glob('slurm-*.out')))
    finally:
        process.kill()
    assert status['total'] == 4 and 'test_planted_sleepers' in status['running']
    assert [run['kind'] for run in site.command('list')] == ['install', 'test']
    assert {name: (suite['tests'], suite['failed_tests']) for name, suite in site.suites().items()} == dict(
        zip(suites, [(20, 0), (20, 0), (3, 1), (2, 0)]))
    assert [one['case'] for one in site.command('failures')] == ['TestPlanted.test_b_fails']
    run_twice = [name for name, notes in site.notes().items() if len(notes) > 1]
    assert bool(run_twice) == is_one_killed and all(name.startswith('sleeper') for name in run_twice)
    assert sum('1 test failure, 0 test errors (out of 45)' in file.read_text()
               for file in site.folder.glob('slurm-*.out')) == 1
    assert len(site.command('report')['chain']) >= 3 and 'Timeline' in site.command_text('report', '--format=html')


def test_helpers_that_cannot_share_run_nothing_and_a_cancelled_last_job_gives_no_verdict(site, cluster):
    """The site has SBATCH_EXPORT=NONE, and the test command makes the runner fall back to PyTorch's own loop."""
    site.install_without_tests()
    (site.folder / rig.EASYCONFIG).write_text(
        (site.world.folder / 'easyconfigs' / rig.EASYCONFIG).read_text()
        + "pretestopts = 'sed -i -E \"s/must_serial([(,])/runs_alone\\\\1/\" test/run_test.py && '\n")
    process = site.start_test('--jobs=2', '--suites', 'test_planted_patient', launcher=cluster, SBATCH_EXPORT='NONE')
    try:
        rig.wait_for(lambda: any(not run.is_a_helper for run in Store(site.store, pytest.fail).running()), 300)
        rig.wait_for(site.suites)
        rig.check(*cluster, 'scancel', '--state=RUNNING', '--user=root', env=site.env)
        assert process.wait(120) == 2 and 'There is no verdict' in site.output, site.output
    finally:
        process.kill()
    helpers = [file.read_text() for file in site.folder.glob('slurm-*_*.out')]
    assert helpers and all('leaves the remaining suites to the last job' in text for text in helpers)


def test_what_the_jobs_ask_slurm_for(site, cluster, monkeypatch):
    """A second cluster needs Slurm's database, so a script around the real sbatch only answers as one would."""
    rig.write_program(site.folder / 'tools/sbatch', f"""#!/bin/bash
echo "$@" >> {site.folder}/asked
shopt -s extglob
echo "$({shlex.join(cluster)} /usr/bin/sbatch --hold "${{@/#--@(wait|clusters=*)/--hold}}");second"
""")
    for name, value in site.env.items():
        monkeypatch.setenv(name, value)
    answer = Answer('PyTorch', True, (), str(site.store), None, is_installed=True)
    monkeypatch.setattr(through_eb, 'ask', lambda *_: (answer, True))
    for options in ('-p gpu', '-G 4'):
        assert cli.main(['test', rig.EASYCONFIG, '--jobs=1', f'--sbatch={options}']) == 2
    queued = rig.check(*cluster, 'squeue', '-h', '--sort=i', '--Format=tres-per-node,tres-per-job', env=site.env)
    assert queued.split() == ['gres:gpu:1', 'N/A'] * 2 + ['N/A', 'gres:gpu:4'] * 2
    assert ['--clusters=second' in line for line in (site.folder / 'asked').open()] == [False, True] * 2
