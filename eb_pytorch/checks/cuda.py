"""Checks that the GPU, its driver, nvcc and the compute capabilities of a CUDA build fit together."""
from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from eb_pytorch.machine.gpus import Gpus
from eb_pytorch.planning.decisions import NO_GPU
from eb_pytorch.records import model
from eb_pytorch.records.model import Check

GPU, CAPABILITIES, NVCC, DRIVER = 'GPU', 'compute capabilities', 'nvcc', 'driver'
OPTION = '--cuda-compute-capabilities'
# From NVIDIA's release notes. The oldest driver that runs each major release of CUDA:
OLDEST_DRIVER = {11: 450, 12: 525, 13: 580}
# The oldest and the newest capability that nvcc compiles for, from each release on:
NVCC_RANGES = {(11, 0): (35, 80), (11, 1): (35, 86), (11, 4): (35, 87), (11, 8): (35, 90), (12, 0): (50, 90),
               (12, 8): (50, 120), (12, 9): (50, 121), (13, 0): (75, 121)}
# Up to this release, PyTorch's CMake refuses a family of GPUs, such as 10.0f.
LAST_WITHOUT_FAMILIES = (2, 9)
_CAPABILITY = re.compile(r'(\d+)\.(\d)([af]?)(\+PTX)?')


class Capability(NamedTuple):
    number: int
    """As in sm_86."""
    is_exact: bool
    """Whether its code runs only on that very capability, as with 9.0a."""
    has_ptx: bool

    def runs_on(self, gpu: Capability) -> bool:
        is_compatible = self.number <= gpu.number and (self.has_ptx or self.number // 10 == gpu.number // 10)
        return self.number == gpu.number or (is_compatible and not self.is_exact)


def parse(text: str) -> Capability:
    if not (found := _CAPABILITY.fullmatch(text.strip())):
        raise ValueError(f'{text!r} is no compute capability')
    return Capability(int(found[1] + found[2]), found[3] == 'a', bool(found[4]))


def of_the_gpus(own: Gpus, runs_tests: bool) -> Check:
    if own.amount:
        return Check(GPU, model.OK, f'The job has {own}.')
    if not runs_tests:
        return Check(GPU, model.OK, 'No test runs, so no GPU is needed.')
    return Check(GPU, model.WARNING, NO_GPU) if own.are_missing else Check(GPU, model.UNKNOWN, f'{own.obstacle}.')


def against_the_gpus(built_for: Sequence[str], of_the_node: Sequence[str]) -> Check:
    """Check that the build has code for each GPU's compute capability."""
    if not of_the_node:
        return Check(CAPABILITIES, model.UNKNOWN, 'nvidia-smi shows no compute capability.')
    unserved = sorted({gpu for gpu in of_the_node if not any(parse(one).runs_on(parse(gpu)) for one in built_for)})
    if unserved:
        return Check(CAPABILITIES, model.WARNING, (
            f'The build is for {", ".join(built_for) or "no compute capability"}, and the GPU has '
            f'{", ".join(unserved)}, so no kernel would run on it. Pass {OPTION}={",".join([*built_for, *unserved])}.'))
    return Check(CAPABILITIES, model.OK, f'{", ".join(built_for)} runs on {", ".join(sorted(set(of_the_node)))}.')


def against_nvcc(built_for: Sequence[str], listed: str | None, cuda: str | None, pytorch: str) -> Check:
    """Check that PyTorch's CMake and nvcc both accept each capability.

    `listed` is the output of `nvcc --list-gpu-code`. Without it, the CUDA version tells what nvcc accepts.
    """
    if not built_for:
        return Check(NVCC, model.WARNING, f'A CUDA build must name its compute capabilities. Pass {OPTION}, as in '
                                          f'{OPTION}=8.0,9.0.')
    has_families = (_release(pytorch) or (0, 0)) > LAST_WITHOUT_FAMILIES
    refused = [one for one in built_for if not _CAPABILITY.fullmatch(one.strip()) or ('f' in one and not has_families)]
    if refused:
        return Check(NVCC, model.WARNING, (
            f'PyTorch {pytorch} refuses the compute capability {", ".join(refused)}, so the build would fail. Give '
            f'{OPTION} values such as 10.0, 10.0a or 10.0+PTX.'))
    known = [int(number) for number in re.findall(r'\bsm_(\d+)', listed or '')]
    if not known and (release := _release(cuda)) and release[0] in OLDEST_DRIVER:
        oldest, newest = NVCC_RANGES[max(one for one in NVCC_RANGES if one <= release)]
        known = list(range(oldest, newest + 1))
    if not known:
        return Check(NVCC, model.UNKNOWN, 'nvcc was not found.')
    if unknown := [one for one in built_for if parse(one).number not in known]:
        return Check(NVCC, model.WARNING, (
            f'The nvcc of CUDA {cuda or "in PATH"} cannot compile for {", ".join(unknown)}: it knows {min(known) / 10} '
            f'to {max(known) / 10}. Change {OPTION}, or take an easyconfig with another CUDA.'))
    return Check(NVCC, model.OK, f'nvcc can compile for {", ".join(built_for)}.')


def of_the_driver(driver: str | None, cuda: str | None, has_compatibility_libraries: bool) -> Check:
    has, release = _release(driver), _release(cuda)
    if not has:
        return Check(DRIVER, model.UNKNOWN, 'nvidia-smi shows no driver.')
    if not (release and release[0] in OLDEST_DRIVER):
        return Check(DRIVER, model.UNKNOWN, f'It is not known which driver CUDA {cuda or "of this build"} needs.')
    if has[0] < OLDEST_DRIVER[release[0]] and not has_compatibility_libraries:
        return Check(DRIVER, model.WARNING, (
            f'The driver is {driver}, and CUDA {cuda} needs {OLDEST_DRIVER[release[0]]} or later, so torch would see '
            'no GPU. Update the driver, load a CUDAcompat module, or take an easyconfig with an older CUDA.'))
    return Check(DRIVER, model.OK, f'The driver {driver} runs CUDA {cuda}.')


def _release(version: str | None) -> tuple[int, int] | None:
    found = re.match(r'(\d+)\.(\d+)', version or '')
    return (int(found[1]), int(found[2])) if found else None
