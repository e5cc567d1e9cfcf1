"""nvidia-smi is a stand-in here, written from its manual."""
import os

import pytest
import rig
from hypothesis import given
from hypothesis import strategies as st

from eb_pytorch.machine import gpus, nvidia
from eb_pytorch.units import GIB, MIB

A100 = '{0}, GPU-a{0}f, 81920, Default, NVIDIA A100-SXM4-80GB'
FOUR = [A100.format(number) for number in range(4)]
MIG = """GPU 0: NVIDIA A100-SXM4-80GB (UUID: GPU-a0f)
  MIG 3g.40gb     Device  0: (UUID: MIG-b0)
  MIG 1g.10gb     Device  1: (UUID: MIG-b1)"""


@pytest.fixture
def node(tmp_path, monkeypatch):
    def answer(rows, listing='', status=0, use='', programs=''):
        text = '\n'.join(rows)
        rig.write_program(tmp_path / 'nvidia-smi', f'''#!/bin/sh
case $1 in -L) echo "{listing}";; *=index*) echo "{text}";; *apps*) echo "{programs}";; *) echo "{use}";; esac
exit {status}''')
        nvidia.devices.cache_clear()
    monkeypatch.setenv('PATH', str(tmp_path))
    monkeypatch.delenv(gpus.VARIABLE, raising=False)
    monkeypatch.setattr(nvidia.glob, 'glob', lambda pattern: [])
    yield answer
    nvidia.devices.cache_clear()


@pytest.mark.parametrize('has_nvidia_smi', [True, False])
def test_a_job_that_forgot_to_ask_for_a_gpu_has_none_though_it_sees_the_device_files(node, monkeypatch, has_nvidia_smi):
    node(['No devices were found'], status=6)
    monkeypatch.setattr(nvidia.glob, 'glob', lambda pattern: ['/dev/nvidia0'])
    if not has_nvidia_smi:
        monkeypatch.setenv('PATH', '/none')
        monkeypatch.setattr(os, 'access', lambda *_: False)  # as under a device cgroup
    assert seen(None).are_missing


def seen(visible, declared=None, **environ):
    return gpus.probe({**environ, **({} if visible is None else {gpus.VARIABLE: visible})}, declared)


@pytest.mark.parametrize('visible, amount, rotated', [
    (None, 4, '1,2,3,0'), ('2,0', 2, '0,2'), ('GPU-a3f, GPU-a1', 2, 'GPU-a1,GPU-a3f'), ('1,-1,2', 1, '1'),
    ('', 0, ''), ('-1', 0, ''), ('NoDevFiles', 0, '')])
def test_the_gpus_that_the_job_may_use(node, visible, amount, rotated):
    node(FOUR)
    found = seen(visible)
    assert (found.amount, found.rotated(1), found.obstacle, found.are_missing) == (amount, rotated, None, not amount)
    assert found.memory_bytes == (80 * GIB if amount else 0)


@pytest.mark.parametrize('visible, gigabytes', [('MIG-b1', 10), ('MIG-b1,MIG-b0', 10), (None, 40), ('0', 40)])
def test_of_mig_instances_only_the_first_counts(node, visible, gigabytes):
    node(FOUR[:1], MIG)
    assert seen(visible)[:2] == (1, gigabytes * 10**9)


@pytest.mark.parametrize('rows, status, visible, obstacle', [
    ([FOUR[0].replace('Default', 'Exclusive_Process')], 0, None, 'compute mode Exclusive_Process'),
    ([FOUR[0].replace('81920', '[Insufficient Permissions]')], 0, None, 'does not show the memory'),
    ([FOUR[0], '1, GPU-c, 15360, Default, Tesla T4'], 0, '0', 'different kinds'),
    (['Failed to initialize NVML'], 18, None, 'does not show which'), (['?'], 0, None, 'does not show which'),
    (FOUR, 0, 'GPU-unknown', 'does not show which')])
def test_what_keeps_stocks_order(node, command, monkeypatch, rows, status, visible, obstacle):
    node(rows, status=status)
    monkeypatch.setenv('EB_PYTORCH_RUNNER', 'parallel')
    if visible:
        monkeypatch.setenv(gpus.VARIABLE, visible)
    result = command('budget', '--cuda')
    assert "keep PyTorch's own order" in result.out and obstacle in result.out and not result.err


@pytest.mark.parametrize('status', [6, 9], ids=['no device', 'no driver'])
def test_a_cuda_build_without_a_gpu_gets_a_warning(node, command, status):
    node([], status=status)
    result = command('budget', '--cuda', '--format=json')
    assert result.json['gpus'] == 0 and 'the job has no GPU' in result.err


@pytest.mark.parametrize('visible, declared, amount, rotated', [
    (None, 2, 2, '1,2,3,0'), ('3,1', 4, 2, '1,3'), ('', 4, 0, ''), ('3,1', 0, 0, '1,3')])
def test_declared_gpus_never_change_which_are_visible(node, visible, declared, amount, rotated):
    node(FOUR)
    found = seen(visible, (declared, 24 * GIB))
    assert (found.amount, found.memory_bytes, found.rotated(1)) == (amount, 24 * GIB, rotated)


@pytest.mark.parametrize('given_gpus, cpus, width', [
    ('1x80G', 64, 11), ('1x40G', 64, 5), ('1x16G', 64, 3), ('4x80G', 16, 4), ('4x80G', 2, 3), ('1 x 48 GiB', 64, 7)])
def test_how_many_suites_share_a_gpu(command, monkeypatch, given_gpus, cpus, width):
    for name, value in (('EB_PYTORCH_CPUS', cpus), ('EASYBUILD_PARALLEL', cpus), ('EB_PYTORCH_MEMORY', '1T')):
        monkeypatch.setenv(name, str(value))
    assert command('budget', '--gpus', given_gpus, '--max-parallel=64', '--format=json').json['suites_per_gpu'] == width


@pytest.mark.parametrize('text', ['4', '80G', '4x80', '0x80G', '4x1G', '-1x80G', '4x80G,1x16G'])
def test_a_bad_value_shows_a_good_one(command, text):
    assert 'such as 4x80G' in command('plan', f'--gpus={text}').err


@given(st.integers(4 * 1024, 300 * 1024), st.integers(1, 256), st.integers(1, 8))
def test_the_caps_of_a_gpu_add_up_to_no_more_than_it_has(mebibytes, cpus, amount):
    width, gibibytes = gpus.declared(amount, mebibytes * MIB).width(cpus), mebibytes / 1024
    fraction = round((gibibytes - width * .85) / gibibytes / width, 2)  # as in common_utils.py
    assert 0 < fraction * width <= 1 + 1e-9 and (width == 3 or fraction * gibibytes >= 6)


def test_a_build_is_named_by_the_kinds_of_its_gpus_and_not_their_numbers(node):
    node(['0, GPU-aa, 1, Default, A100', '1, GPU-bb, 1, Default, A100', '2, GPU-cc, 1, Default, T4'])
    kinds = [gpus.kinds_in_sight({gpus.VARIABLE: entries}) for entries in ('0', '1', 'GPU-b', '0,1', '2', '')]
    assert kinds == ['1 x A100'] * 3 + ['2 x A100', '1 x T4', ''] and gpus.kinds_in_sight({}) == '2 x A100, 1 x T4'


def test_only_a_living_process_of_another_job_on_our_gpus_is_other_load(node):
    own, other = os.getpid(), os.getppid()
    node(FOUR, use='GPU-a0f, 50, 300\nGPU-a1f, 100, 900',
         programs=f'GPU-a0f, {own}, 100\nGPU-a0f, {other}, 200\nGPU-a1f, {other}, 900\nGPU-a0f, 999999999, 7')
    assert nvidia.activity(['GPU-a0f'], {own}) == ([0.5], [300 * MIB], 200 * MIB)
