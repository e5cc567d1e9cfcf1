"""What is said of a built torch, from its features."""
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest

from eb_pytorch.checks import features
from eb_pytorch.checks.features import Asked
from eb_pytorch.torch_side import eb_pytorch_features

SOUND = {'build type': 'Release', 'BLAS loaded': 'FlexiBLAS over OPENBLAS', 'BLAS file': '/sw/libflexiblas.so.3',
         'OpenBLAS threads': 'OpenMP', 'LAPACK': 'yes', 'MKL': 'no', 'oneDNN': '3.7.1', 'vector instructions': 'AVX2',
         'best of the CPU': 'AVX2', 'threads': 'OpenMP', 'OpenMP runtimes': '/sw/libgomp.so.1',
         'distributed back ends': 'gloo, mpi', 'CUDA': 'no'}
FOSS = {'EBROOTFLEXIBLAS': '/sw', 'EBROOTOPENBLAS': '/sw', 'EBROOTOPENMPI': '/sw'}
WITH_CUDA = {**SOUND, 'CUDA': '12.6', 'CUDA architectures': 'sm_80, sm_90a, compute_90', 'cuDNN': '90501',
             'NCCL': '2.26.2', 'MAGMA': 'yes', 'flash attention': 'yes', 'memory-efficient attention': 'yes'}
OF_CUDA = {**FOSS, **dict.fromkeys(('EBROOTCUDA', 'EBROOTCUDNN', 'EBROOTNCCL', 'EBROOTMAGMA'), '/sw')}


def warnings(found, asked):
    return {check.check: check.text for check in features.judge(found, asked)}


@pytest.mark.parametrize('changes, words', [
    ({'LAPACK': 'no'}, 'built without LAPACK'),
    ({'oneDNN': 'no'}, '"MKLDNN"'),
    ({'vector instructions': 'DEFAULT'}, 'although this CPU has AVX2. Search the log'),
    ({'vector instructions': 'NO AVX', 'ATEN_CPU_CAPABILITY': 'default'}, 'Unset ATEN_CPU_CAPABILITY'),
    ({'OpenMP runtimes': '/sw/libgomp.so.1, /llvm/libomp.so'}, '2 OpenMP runtimes (libgomp.so.1, libomp.so)'),
    ({'BLAS loaded': 'OpenBLAS', 'BLAS file': '/usr/libopenblas.so'}, 'OpenBLAS (/usr/libopenblas.so), and the easyc'),
    ({'BLAS loaded': 'none'}, 'has no BLAS'),
    ({'BLAS loaded': 'FlexiBLAS over NETLIB'}, 'not optimised'),
    ({'OpenBLAS threads': 'pthreads'}, 'threads of its own'),
    ({'threads': 'native thread pool'}, 'not on OpenMP'),
    ({'build type': 'Debug'}, 'is a Debug build'),
    ({'distributed back ends': 'gloo'}, 'torch.distributed: mpi')])
def test_each_fault_gets_one_warning(changes, words):
    (text,) = warnings({**SOUND, **changes}, Asked(FOSS)).values()
    assert text.startswith('torch ') and words in text


@pytest.mark.parametrize('changes, asked', [
    ({}, Asked(FOSS)),
    ({'vector instructions': 'AVX2', 'best of the CPU': 'AVX512'}, Asked(FOSS)),
    ({'BLAS loaded': 'MKL'}, Asked({**FOSS, 'EBROOTIMKL': '/sw'})),
    ({'BLAS loaded': 'OpenBLAS'}, Asked({**FOSS, 'BLAS': "'OpenBLAS'"})),
    ({'BLAS loaded': 'libnvpl_blas.so'}, Asked({**FOSS, 'BLAS': 'generic'})),
    ({'build type': 'Debug'}, Asked(FOSS, is_debug=True)),
    ({'BLAS loaded': 'none'}, Asked({**FOSS, 'USE_BLAS': '0'})),
    ({'threads': 'native thread pool'}, Asked({**FOSS, 'ATEN_THREADING': 'NATIVE'})),
    ({'oneDNN': 'no', 'LAPACK': 'no', 'distributed back ends': 'none', 'threads': 'native thread pool'},
     Asked({**FOSS, 'USE_MKLDNN': '0', 'USE_LAPACK': 'OFF', 'USE_DISTRIBUTED': '0', 'USE_OPENMP': '0'}))])
def test_what_was_asked_for_gets_no_warning(changes, asked):
    assert warnings({**SOUND, **changes}, asked) == {}


def test_an_arm_torch_needs_neither_onednn_nor_kernels_of_its_own():
    on_arm = {name: value for name, value in SOUND.items() if name != 'best of the CPU'}
    assert warnings({**on_arm, 'oneDNN': 'no', 'vector instructions': 'DEFAULT'}, Asked(FOSS)) == {}


def test_what_a_torch_cannot_tell_gets_no_warning():
    assert warnings({}, Asked(OF_CUDA, compute_capabilities=['9.0'])) == {}


@pytest.mark.parametrize('name', ['CUDA', 'cuDNN', 'NCCL', 'MAGMA', 'flash attention', 'memory-efficient attention'])
def test_a_part_of_cuda_that_was_left_out(name):
    assert list(warnings({**WITH_CUDA, name: 'no'}, Asked(OF_CUDA, compute_capabilities=['8.0', '9.0a+PTX']))) == [name]


@pytest.mark.parametrize('compiled, so_far, told', [({'_has_magma': False}, False, 'no'), ({}, True, 'yes'),
                                                    ({}, False, None)])
def test_magma_is_not_missed_in_an_old_torch_that_has_used_no_gpu(compiled, so_far, told):
    torch = MagicMock(_C=SimpleNamespace(__file__='/none', **compiled), __config__=SimpleNamespace(show=str))
    torch.cuda.has_magma = so_far
    assert eb_pytorch_features.of_torch(torch, False).get('MAGMA') == told


def test_a_missing_architecture_is_named_and_old_gpus_have_no_flash_attention():
    found = warnings({**WITH_CUDA, 'flash attention': 'no'}, Asked(OF_CUDA, compute_capabilities=['7.0']))
    assert list(found) == ['CUDA architectures'] and 'capabilities: 7.0.' in found['CUDA architectures']
