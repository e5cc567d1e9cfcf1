"""The checks through real eb: on a sound node, on small real disks, and with a scripted GPU that torch cannot use."""
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import machine
import pytest
import rig

from eb_pytorch.checks import space
from eb_pytorch.records.store import Store

NVIDIA_SMI = """#!/bin/sh
case $1 in *=index*) echo '0, GPU-a, 81920, Default, H100';; *compute_cap*) echo 'GPU-a, 9.0';;
*driver_version*) echo 550.54.15;; esac
"""
LEAVES_A_FILE = """import tempfile
from planted import TestCase, run_tests
class TestPlanted(TestCase):
    def test_it(self):
        with tempfile.NamedTemporaryFile(delete=False) as file:
            file.write(bytes(25 * 2**20))
run_tests()
"""
FILLS_THE_DISK = """import tempfile, time
from planted import TestCase, run_tests
class TestPlanted(TestCase):
    def test_it(self):
        with self.assertRaises(OSError), tempfile.TemporaryFile(buffering=0) as file:
            try:
                while True:
                    file.write(bytes(2**20))
            finally:
                time.sleep(2)
run_tests()
"""
CUDA_EASYCONFIG = 'PyTorch-2.9.1-foss-2024a-CUDA-12.6.0.eb'


@pytest.fixture(scope='module')
def world(tmp_path_factory):
    return rig.make_world(tmp_path_factory.mktemp('checks'), extra_files={
        'test/test_leaves_1.py': LEAVES_A_FILE, 'test/test_leaves_2.py': LEAVES_A_FILE,
        'test/test_makes_it_full.py': FILLS_THE_DISK})


@pytest.fixture
def site(site):
    site.switch_the_checks_on()
    site.env.update(rig.AS_THE_PREBUILT_TORCH)
    return site


def checks(site):
    return {check['check']: check for check in site.command('report')['checks']}


def warned_of(site):
    return {name for name, check in checks(site).items() if check['status'] == 'warning'}


def test_a_sound_node_gets_no_warning_and_a_failed_sanity_check_offers_a_resume_from_any_folder(site, tmp_path):
    (tmp_path / 'own').mkdir()
    (tmp_path / 'own' / rig.EASYCONFIG).write_text(
        (site.world.folder / 'easyconfigs' / rig.EASYCONFIG).read_text()
        + f"\ntestopts = '-i test_planted_pass'\nsanity_check_commands = ['test -e {tmp_path}/mended']\n")
    assert site.eb(easyconfig=f'own/{rig.EASYCONFIG}') != 0
    assert checks(site)['torch']['status'] == 'ok' and not warned_of(site), site.output
    assert site.command('report')['features']['LAPACK'] == 'yes'
    (offered,) = re.findall(r'(?m)^EB_PYTORCH_RESUME=1 eb .*', site.output)
    (tmp_path / 'mended').touch()
    assert subprocess.run(offered, shell=True, cwd='/', env=site.env).returncode == 0
    assert len(site.notes()['pass']) == 1 and site.command('list')[-1]['tests'] == 'some'
    assert len(site.command('report')['speed']['workloads']) >= 16 and not warned_of(site)
    assert {one.folder for one in Store(site.store, pytest.fail).latest().space} >= {'build folder', 'install folder'}


def test_small_disks_are_named_at_once_and_one_that_fills_once_and_leftovers_fail_no_suite(site, needs):
    needs('root', os.geteuid() == 0)
    (build := site.folder / 'small').mkdir()
    small = [*machine.with_mount('-t', 'tmpfs', '-o', 'size=200M', 'none', build),
             *machine.with_mount('-t', 'tmpfs', '-o', 'size=40M', 'none', site.env['TMPDIR'])]
    given = {'suites': 'test_leaves_1 test_leaves_2 test_makes_it_full', 'launcher': small, 'EB_PYTORCH_CPUS': '1',
             'EB_PYTORCH_RESUMEE': '1'}
    assert site.eb('--stop=test', f'--buildpath={build}', **given) == 0, site.output
    assert warned_of(site) == {'build folder', 'TMPDIR', 'settings', 'full TMPDIR'}
    assert site.output.index('Did you mean EB_PYTORCH_RESUME?') < site.output.index('== unpacking')
    assert site.output.count('is full') == 1 and 'test failure' not in site.output

    assert site.eb(f'--buildpath={build}', EB_PYTORCH_CHECK='stop', **given) != 0
    assert 'EB_PYTORCH_CHECK=stop ends the install' in site.output and '== unpacking' not in site.output


def test_a_build_for_another_gpu_whose_torch_sees_none_says_so_everywhere(tmp_path):
    rig.depend_on_cuda(world := rig.make_world(tmp_path / 'cuda'))
    site = rig.Site(world, tmp_path, rig.PLUGIN)
    site.switch_the_checks_on()
    rig.write_program(site.folder / 'tools/nvidia-smi', NVIDIA_SMI)
    assert site.eb('--stop=test', '--cuda-compute-capabilities=7.5', '--dump-test-report=report.md',
                   suites='test_planted_pass') == 0, site.output
    # A CUDA build may well need more room than this machine has.
    assert warned_of(site) - set(space.ROUGH[True]) == {'compute capabilities', 'torch'}
    assert checks(site)['driver']['status'] == 'ok'
    assert 'the GPU has 9.0' in site.output and 'torch cannot see the GPUs' in site.output
    assert site.command('report')['tested_on_gpu'] is False
    for text in (site.output, site.command_text('list'), site.command_text('report'),
                 (site.folder / 'report.md').read_text()):
        assert 'not tested on a GPU' in text


def test_ignored_failures_are_marked(site):
    site.allow_no_failure()
    assert site.eb('--stop=test', '--ignore-test-failure', suites='test_planted_fail', EB_PYTORCH_CHECK='off') == 0
    assert [(run['status'], run['tests']) for run in site.command('list')] == [('success', 'ignored')]


def check(site, *arguments):
    ended = subprocess.run([sys.executable, '-m', 'eb_pytorch', 'check', '--format=json', *arguments], env=site.env,
                           cwd=site.folder, capture_output=True, text=True)
    assert ended.returncode in (0, 1), ended.stderr
    found = {one['check']: one for one in json.loads(ended.stdout)}
    assert ended.returncode == any(one['status'] == 'warning' for one in found.values())
    return found


def test_check_answers_for_easyconfigs_that_have_never_run_and_builds_nothing(site):
    ours = f'--include-easyblocks={rig.PLUGIN[0]}'
    found = check(site, rig.EASYCONFIG, '--', ours)
    assert 'EB_PYTORCH_MKL=on' in found['MKL']['text']
    assert [found[name]['status'] for name in ('plugin', 'excluded_tests', 'build folder')] == ['ok', 'ok', 'unknown']
    assert found['Slurm']['text'].startswith('sbatch ') and 'Every test would run' in found['resume']['text']

    found = check(site, CUDA_EASYCONFIG, '--', '--cuda-compute-capabilities=12.0')
    assert {name for name, one in found.items() if one['status'] == 'warning'} >= {'plugin', 'nvcc'}
    assert '--gres=gpu:1' in found['Slurm']['text'] and 'only be checked on the compute node' in found['GPU']['text']

    (site.folder / 'wrong.eb').write_text((site.world.folder / 'easyconfigs' / rig.EASYCONFIG).read_text()
                                          + "\nexcluded_tests = {'': ['test_type_infoo']}\n")
    assert "Did you mean 'test_type_info'?" in check(site, 'wrong.eb', '--', ours)['excluded_tests']['text']
    assert site.command('advise', CUDA_EASYCONFIG)['gpus'] == 1
    site.env.update(EB_PYTORCH_MKL='on', EB_PYTORCH_CUSTOM_OPTS='')
    assert '--accept-eula-for' in check(site, rig.EASYCONFIG, '--', ours, f'--hooks={rig.PLUGIN[1]}')['licence']['text']
    assert not site.store.exists() and not any(map(Path.is_file, site.folder.glob('prefix/**/*')))
