"""Judge the features of a built torch: against what the easyconfig asked for, and for known causes of slowness."""
from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from eb_pytorch.compiling import options
from eb_pytorch.records import model
from eb_pytorch.records.model import Check
from eb_pytorch.torch_side import eb_pytorch_features as feature

Features = Mapping[str, str]
BLAS = 'BLAS'
# In the order in which the stock easyblock looks for their modules.
_BLAS_OF_MODULE = {'IMKL': 'MKL', 'FLEXIBLAS': 'FlexiBLAS', 'BLIS': 'BLIS', 'OPENBLAS': 'OpenBLAS'}
_MPI_MODULES = ('OPENMPI', 'IMPI', 'MPICH', 'PSMPI')
_OPTIMISED = ('Release', 'RelWithDebInfo', 'RelWithAssert', 'MinSizeRel')
_SEE_THE_LOG = 'Search the log of the build for "{}" to see why CMake left it out.'
DEBUG_UNASKED = Check(
    'debug symbols', model.WARNING,
    'With --keep-debug-symbols, EasyBuild makes a Debug build of PyTorch, which is not optimised. To keep the symbols '
    'in an optimised build, pass --try-amend=build_type=RelWithDebInfo. Or pass --disable-keep-debug-symbols.')


class Asked(NamedTuple):
    """What an easyconfig asks of the build."""
    variables: Mapping[str, str]
    """The easyconfig's own options, and the environment with its modules loaded."""
    is_debug: bool = False
    compute_capabilities: Sequence[str] = ()

    def has_module(self, *names: str) -> bool:
        return any(f'EBROOT{name}' in self.variables for name in names)

    def leaves_on(self, *switches: str) -> bool:
        return not any(options.is_off(self.variables.get(switch, '')) for switch in switches)

    @property
    def blas(self) -> str | None:
        """The name of the BLAS, or None if the easyconfig names one that we cannot recognise in a process."""
        if written := self.variables.get('BLAS', '').strip('\'"').lower():
            return next((name for name in _BLAS_OF_MODULE.values() if name.lower() == written), None)
        return next((name for module, name in _BLAS_OF_MODULE.items() if self.has_module(module)), None)


class Fault(NamedTuple):
    """Something that is wrong with a torch. The problem is a clause that starts with "it"."""
    problem: str
    remedy: str


def judge(features: Features, asked: Asked) -> list[Check]:
    """Return a warning for each feature that is missing, or is known to be slow without having been asked for."""
    faults = {**slowness(features), **dict(_not_as_asked(features, asked))}
    wants_openmp = asked.leaves_on('USE_OPENMP') and asked.variables.get('ATEN_THREADING', 'OMP').strip('\'"') == 'OMP'
    on_purpose = {feature.BUILD_TYPE: asked.is_debug, feature.THREADS: not wants_openmp,
                  BLAS: not asked.leaves_on('USE_BLAS')}
    return [Check(name, model.WARNING, f'torch{fault.problem.removeprefix("it")}. {fault.remedy}')
            for name, fault in faults.items() if not on_purpose.get(name)]


def slowness(features: Features) -> dict[str, Fault]:
    """Return the known causes of slowness, by the name of their feature."""
    found, known = {}, features.get
    if known(feature.BUILD_TYPE, 'Release').lower() not in map(str.lower, _OPTIMISED):
        found[feature.BUILD_TYPE] = Fault(
            f'it is a {known(feature.BUILD_TYPE)} build, which is not optimised',
            "Look for DEBUG and CMAKE_BUILD_TYPE in the environment and in the easyconfig, and for eb's "
            '--keep-debug-symbols. Rebuild without them.')
    if known(feature.BLAS_LOADED) == feature.NONE:
        found[BLAS] = Fault('it has no BLAS, so its matrix products are very slow', _SEE_THE_LOG.format('BLAS'))
    if known(feature.BLAS_LOADED, '').upper() == 'FLEXIBLAS OVER NETLIB':
        found[BLAS] = Fault("it uses FlexiBLAS's NETLIB back end, which is not optimised",
                            "Unset FLEXIBLAS, and choose a back end that 'flexiblas list' shows.")
    if known(feature.VECTORS) in ('DEFAULT', 'NO AVX') and known(feature.VECTORS_OF_THE_CPU):
        found[feature.VECTORS] = Fault(
            f'it uses no vector instructions, although this CPU has {known(feature.VECTORS_OF_THE_CPU)}',
            f'Unset {feature.VECTORS_SETTING}.' if known(feature.VECTORS_SETTING) else _SEE_THE_LOG.format('AVX2'))
    if len(runtimes := known(feature.OPENMP, '').split(feature.SEPARATOR)) > 1:
        found[feature.OPENMP] = Fault(
            f'it loads {len(runtimes)} OpenMP runtimes ({", ".join(Path(file).name for file in runtimes)}), whose '
            'threads compete for the CPUs',
            f"Use ldd to find the library that needs the second one, and check LD_PRELOAD: {' '.join(runtimes)}")
    if known(feature.THREADS, feature.ON_OPENMP) != feature.ON_OPENMP:
        found[feature.THREADS] = Fault(f'it runs its threads on a {known(feature.THREADS)}, and not on OpenMP',
                                       _SEE_THE_LOG.format('OpenMP'))
    elif known(feature.BLAS_THREADS, feature.ON_OPENMP) != feature.ON_OPENMP:
        how = 'with threads of its own, which compete with those of OpenMP' if known(
            feature.BLAS_THREADS) == feature.PTHREADS else 'that has only one thread'
        found[feature.BLAS_THREADS] = Fault(f'it uses an OpenBLAS {how}', 'Use one that is built with USE_OPENMP=1.')
    return found


def _not_as_asked(features: Features, asked: Asked) -> Iterator[tuple[str, Fault]]:
    loaded = features.get(feature.BLAS_LOADED, feature.NONE)
    if asked.blas and loaded != feature.NONE and loaded.partition(' ')[0] != asked.blas:
        yield BLAS, Fault(
            f'it uses {loaded} ({features.get(feature.BLAS_FILE, "built in")}), and the easyconfig asks for '
            f'{asked.blas}',
            'Search the log of the build for "BLAS" to see what CMake found, and check LD_PRELOAD and LD_LIBRARY_PATH.')
    has_cuda = asked.has_module('CUDA') and asked.leaves_on('USE_CUDA')
    wanted = {
        feature.LAPACK: asked.leaves_on('USE_LAPACK'),
        # Only a torch for x86-64 has it by default.
        feature.ONEDNN: asked.leaves_on('USE_MKLDNN') and (
            feature.VECTORS_OF_THE_CPU in features or 'USE_MKLDNN' in asked.variables),
        feature.CUDA: has_cuda,
        feature.CUDNN: asked.has_module('CUDNN') and asked.leaves_on('USE_CUDNN'),
        feature.NCCL: asked.has_module('NCCL') and asked.leaves_on('USE_NCCL', 'USE_DISTRIBUTED'),
        feature.MAGMA: asked.has_module('MAGMA') and asked.leaves_on('USE_MAGMA'),
        feature.FLASH_ATTENTION: asked.leaves_on('USE_FLASH_ATTENTION') and any(
            number >= 80 for number in _numbers(asked.compute_capabilities)),
        feature.EFFICIENT_ATTENTION: asked.leaves_on('USE_MEM_EFF_ATTENTION')}
    for name, is_wanted in wanted.items():
        if is_wanted and features.get(name) == feature.NO:
            word = {feature.ONEDNN: 'MKLDNN', feature.FLASH_ATTENTION: 'FLASH_ATTENTION',
                    feature.EFFICIENT_ATTENTION: 'MEM_EFF_ATTENTION'}.get(name, name)
            yield name, Fault(f'it was built without {name}', _SEE_THE_LOG.format(word))
    if lacking := _lacking_back_ends(features, asked):
        yield feature.DISTRIBUTED, Fault(f'it lacks these back ends of torch.distributed: {", ".join(lacking)}',
                                         _SEE_THE_LOG.format(f'USE_{lacking[0].upper()}'))
    built = _numbers(features.get(feature.ARCHITECTURES, '').split(feature.SEPARATOR))
    if built and (absent := [one for one in asked.compute_capabilities if not _numbers([one]) <= built]):
        yield feature.ARCHITECTURES, Fault(f'it has no code for these compute capabilities: {", ".join(absent)}',
                                           'Look for a TORCH_CUDA_ARCH_LIST in the easyconfig or in a hook.')


def _lacking_back_ends(features: Features, asked: Asked) -> list[str]:
    wanted = {'gloo': asked.leaves_on('USE_GLOO'),
              'mpi': asked.has_module(*_MPI_MODULES) and asked.leaves_on('USE_MPI')}
    if feature.DISTRIBUTED not in features or not asked.leaves_on('USE_DISTRIBUTED'):
        return []
    return [name for name, is_wanted in wanted.items() if is_wanted and name not in features[feature.DISTRIBUTED]]


def _numbers(capabilities: Sequence[str]) -> set[int]:
    """Return 90 for each of 9.0, 9.0a, 9.0+PTX and sm_90."""
    return {int(digits) for one in capabilities if (digits := re.sub(r'\D', '', one))}
