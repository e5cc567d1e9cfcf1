"""Each check, on plain data."""
import threading

import pytest

from eb_pytorch.checks import cuda, first_use, running, space
from eb_pytorch.checks.space import Folder, Need
from eb_pytorch.install import answer
from eb_pytorch.machine import disks, gpus, limits
from eb_pytorch.machine.disks import Room
from eb_pytorch.machine.nvidia import Device
from eb_pytorch.records.model import Check, Space
from eb_pytorch.units import GIB, MIB


def folder(name=disks.BUILD, needs=10, free=50, **changes):
    return Folder(name, '/scratch', Need(Room(needs * GIB, 1000), False), Room(free * GIB, 5000))._replace(**changes)


@pytest.mark.parametrize('changes, said', [
    ({}, None), ({'free': 9}, 'has 9.0 GiB free, and the install needs about 10.0 GiB (a rough figure)'),
    ({'quota': Room(GIB)}, '1.0 GiB left of your quota'), ({'quota': Room(inodes=10)}, '10 inodes left of your quota')])
def test_space_quota_and_inodes(changes, said):
    one = folder(**changes)
    found = space.of_folder(one, [one])
    assert (found.status == 'ok') if not said else (said in found.text and '--buildpath' in found.text)


@pytest.mark.parametrize('device, statuses', [(0, ['warning', 'ok']), (1, ['ok', 'ok'])])
def test_folders_on_one_disk_need_their_sum_and_only_the_largest_warns(device, statuses):
    folders = [folder(free=12), folder(disks.TEMPORARY, needs=4, free=12, device=device)]
    assert [space.of_folder(one, folders).status for one in folders] == statuses


@pytest.mark.parametrize('name, taken, expected', [
    (disks.BUILD, [], (10, False)), (disks.BUILD, [20, 30], (33, True)), (disks.TEMPORARY, [1], (2, False))])
def test_the_need_is_what_the_build_took_before(name, taken, expected):
    need = space.need_of(name, False, [Space(name, size * GIB, 5) for size in taken])
    assert (round(need.room.bytes / GIB), need.is_measured) == expected


@pytest.mark.parametrize('text, left', [
    ('Disk quotas for user a (uid 1000): \n Filesystem blocks quota limit grace files quota limit grace\n'
     '/dev/sdb1 1000 2000 3048 0 10 0 0 0\nDisk quotas for group b (gid 7): \n/dev/sdb1 5000* 0 0 0 90 100 0 0\n',
     Room(2 * MIB, 10)),
    ('/lustre/scratch/of/a/long/name\n   4096*  0  1024  -  7  0  0  -\n', Room(0)), ('Disk quotas: none', Room())])
def test_what_quota_and_lfs_say(text, left):
    assert disks.parse_quota(text) == left


@pytest.mark.parametrize('grace, left', [
    ('1700000000', 0), ('none', 0), ('expired', 0), ('3h10m', 0), ('6d23h59m', 6), ('9999999999', 6), ('-', 6)])
def test_over_a_soft_quota_nothing_is_left_once_its_grace_is_over(grace, left):
    assert disks.parse_quota(f'/home 3* 2 9 {grace} 3* 2 9 {grace}') == Room(left * 1024, left)


@pytest.mark.parametrize('memory, is_in_memory, said', [
    (16, False, None), (32, True, None), (16, True, 'tmpfs: build folder'), (1, False, 'one compiler')])
def test_a_folder_on_tmpfs_counts_against_the_memory(memory, is_in_memory, said):
    found = space.of_memory([folder(is_in_memory=is_in_memory)], memory * GIB, 'Slurm', int(1.5 * GIB))
    assert found.status == ('warning' if said else 'ok') and (said or '') in found.text


@pytest.mark.parametrize('name, memory', [('NVIDIA GH200 480GB', 480), ('NVIDIA H200', 576)])
def test_the_memory_of_a_gh200_is_not_the_machines(name, memory):
    found = limits.Limits(72, [], [limits.Limit(576 * GIB, limits.MACHINE), limits.Limit(GIB, 'Slurm')], [])
    assert [one.amount for one in limits.without_gpu_memory(found, [Device('0', 'a', name, 96 * GIB)]).memory] == [
        memory * GIB, GIB]


@pytest.mark.parametrize('at_first, now, is_full', [
    (Room(GIB), Room(MIB), True), (Room(GIB), Room(GIB, 0), True), (Room(10 * MIB), Room(5 * MIB), False)])
def test_when_a_disk_has_filled(at_first, now, is_full):
    assert disks.has_filled(at_first, now) == is_full


@pytest.mark.parametrize('built_for, node, status', [
    (['7.5'], ['9.0'], 'warning'), (['8.0'], ['8.6'], 'ok'), (['8.6'], ['8.0'], 'warning'),
    (['7.5+PTX'], ['9.0'], 'ok'), (['9.0a'], ['9.0'], 'ok'), (['10.0a'], ['10.3'], 'warning'),
    (['8.0'], ['8.0', '9.0'], 'warning'), (['9.0+PTX'], ['8.0'], 'warning'), (['8.0'], [], 'unknown')])
def test_the_capabilities_against_the_gpus(built_for, node, status):
    assert cuda.against_the_gpus(built_for, node).status == status


@pytest.mark.parametrize('built_for, listed, version, status', [
    (['9.0a'], 'sm_80\nsm_90', None, 'ok'), (['10.0'], 'sm_80\nsm_90', '12.8.0', 'warning'),
    (['10.0'], None, '12.6.0', 'warning'), (['10.0'], None, '12.8.0', 'ok'), (['7.0'], None, '13.0.1', 'warning'),
    (['9.0'], None, '14.0', 'unknown'), ([], None, None, 'warning')])
def test_the_capabilities_against_nvcc(built_for, listed, version, status):
    assert cuda.against_nvcc(built_for, listed, version, '2.9.1').status == status


@pytest.mark.parametrize('written, pytorch, status', [
    ('10.0f', '2.9.1', 'warning'), ('10.0f', '2.13.0', 'ok'), ('100', '2.9.1', 'warning'), ('10.0a', '2.9.1', 'ok')])
def test_a_capability_that_nvcc_knows_and_pytorch_refuses(written, pytorch, status):
    assert cuda.against_nvcc([written], 'sm_100', '12.9.1', pytorch).status == status


@pytest.mark.parametrize('driver, version, has_compatibility, status', [
    ('535.104.05', '12.6.0', False, 'ok'), ('470.82', '12.6.0', False, 'warning'), ('470.82', '12.6.0', True, 'ok'),
    (None, '12.6.0', False, 'unknown'), ('600.1', '14.0', False, 'unknown')])
def test_the_driver_against_cuda(driver, version, has_compatibility, status):
    assert cuda.of_the_driver(driver, version, has_compatibility).status == status


@pytest.mark.parametrize('own, runs_tests, status', [
    (gpus.declared(1, 80 * GIB), True, 'ok'), (gpus.Gpus(), True, 'warning'), (gpus.Gpus(), False, 'ok'),
    (gpus.Gpus(obstacle='nvidia-smi does not tell'), True, 'unknown')])
def test_a_cuda_build_needs_a_gpu_only_for_its_tests(own, runs_tests, status):
    assert cuda.of_the_gpus(own, runs_tests).status == status


STEPS = ['import', 'see the GPUs', 'run a kernel', 'make a BLAS call', 'run a cuDNN convolution', 'done']


@pytest.mark.parametrize('steps, end, status, ran_a_kernel, said', [
    (6, 'exit status 0', 'ok', True, 'sees 2 GPUs'),
    (1, 'ImportError: libx.so\nexit status 1', 'warning', False, 'cannot import (ImportError: libx.so)'),
    (3, 'RuntimeError: no kernel image\nFor debugging\nexit status 1', 'warning', False, 'no kernel image'),
    (3, 'exit status 132', 'warning', False, 'signal 4'), (5, 'exit status 139', 'warning', True, 'cuDNN'),
    (2, 'exit status 142', 'unknown', None, 'hung'),
    (0, 'python: not found\nexit status 127', 'unknown', None, 'found')])
def test_the_first_use_of_torch(steps, end, status, ran_a_kernel, said):
    begun = ''.join(f'\nFIRST-USE: {step}\n' for step in STEPS[:steps])
    use = first_use.judge('torch', f'{begun}{end}\n', 2)
    assert (use.check.status, use.ran_a_kernel) == (status, ran_a_kernel) and said in use.check.text
    assert first_use.judge('torch', begun, 2) is None


def test_a_check_that_fails_or_hangs_is_unknown_and_keeps_nothing_from_the_others():
    found = running.answers({'fine': lambda: 7, 'fails': lambda: 1 / 0, 'hangs': threading.Event().wait}, seconds=1)
    assert (found['fine'], found['fails'].status, found['hangs'].status) == (7, 'unknown', 'unknown')


@pytest.mark.parametrize('name, here, there', [
    (disks.BUILD, 'ok', 'unknown'), (disks.BUILD, 'warning', 'warning'), (cuda.GPU, 'warning', 'unknown'),
    (disks.INSTALL, 'ok', 'ok'), (cuda.NVCC, 'warning', 'warning')])
def test_from_a_login_node_some_checks_must_wait(name, here, there):
    found = answer.for_another_node(Check(name, here, 'So it is.'))
    assert found.status == there and ('only be checked on the compute node' in found.text) == (there == 'unknown')
