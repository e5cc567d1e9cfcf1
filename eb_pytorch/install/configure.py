"""The configure step: decide the budget, the runner and the fast library, and tell the user."""
from __future__ import annotations

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

from eb_pytorch.compiling import ninja, options
from eb_pytorch.errors import UserError
from eb_pytorch.install import fast_library, test_command
from eb_pytorch.install.values import Outputs, Request, Settled
from eb_pytorch.machine import gpus, limits, nvidia
from eb_pytorch.machine.gpus import Gpus
from eb_pytorch.machine.limits import Limits
from eb_pytorch.planning import decisions
from eb_pytorch.records import model
from eb_pytorch.settings import Settings
from eb_pytorch.torchtests import exclusions


class Node(NamedTuple):
    """What the probes have found out about the machine."""
    limits: Limits
    gpus: Gpus | None = None
    """None unless the build is for GPUs."""
    build_filesystem: str | None = None
    has_ninja: bool = True


def probe(request: Request, settings: Settings, environment: Mapping[str, str]) -> Node:
    """Look at the machine. This is the only I/O that the decisions rest on."""
    if 'CUDA' in request.dependencies or environment.get('EBROOTCUDA'):
        own: Gpus | None = gpus.probe(environment, settings.gpus)
    else:
        own = gpus.FOR_ROCM if is_for_rocm(request) else None
    found = limits.without_gpu_memory(limits.probe(environment), nvidia.devices() or ())
    return Node(found, own, mount_of(request.build_folder)[1], bool(shutil.which('ninja')))


def mount_of(folder: Path) -> tuple[str, str | None]:
    """Return the mount point and the type of the file system that holds `folder`."""
    real = folder.resolve()
    holding = [mount for mount in psutil.disk_partitions(all=True) if real.is_relative_to(mount.mountpoint)]
    # Of two mounts on one point, the later hides the earlier.
    mount = max(reversed(holding), key=lambda mount: len(mount.mountpoint), default=None)
    return (mount.mountpoint, mount.fstype) if mount else ('/', None)


def settle(request: Request, settings: Settings, node: Node, user_environment: Mapping[str, str]) -> Settled:
    """Decide how the install will go, or raise UserError. `user_environment` is from before any module was loaded."""
    situation = decisions.Situation(
        settings, node.limits, request.parallelism, user_environment, request.max_jobs, node.gpus,
        compiles_one_by_one=_passes_the_launcher_in_full(request, node),
        build_folder_in_memory=node.build_filesystem == 'tmpfs',
        why_no_shim=test_command.why_no_shim(request.commands.get('runtest')))
    return Settled(request, decisions.decide(situation), fast_library.choose(request, settings))


def without_the_launcher(settled: Settled) -> Settled:
    """Return the decisions for a build whose compiles nobody admits: MAX_JOBS must then allow for the largest."""
    decided = settled.decisions
    return settled._replace(decisions=decided._replace(budget=decided.budget._replace(one_by_one=False)))


def custom_opts(request: Request, settled: Settled) -> list[str]:
    """Return the request's custom_opts with MAX_JOBS and the flags for ACL or MKL."""
    with_max_jobs = options.merge(request.custom_opts, [f'MAX_JOBS={settled.decisions.budget.max_jobs.amount}'])
    return fast_library.with_flags(with_max_jobs, settled)


def check_excluded_tests(request: Request) -> None:
    check_names(request, request.excluded_tests if passes_exclusions_on(request) else (), 'excluded_tests')


def check_names(request: Request, names: Sequence[str], origin: str) -> None:
    """Raise UserError for a name of a suite that the runner would refuse, hours from now."""
    if request.runs_tests and names and (found := exclusions.complaints(
            exclusions.in_folder(request.source_folder), request.version, names, commands_before_the_tests(request),
            origin)):
        raise UserError(' '.join(found))


def passes_exclusions_on(request: Request) -> bool:
    """Return whether the names in excluded_tests reach PyTorch's runner."""
    return ('%(excluded_tests)s' in request.command_text('runtest', 'testopts')
            and not test_command.why_no_shim(request.commands.get('runtest')))


def commands_before_the_tests(request: Request) -> str:
    return request.command_text('prebuildopts', 'pretestopts', 'runtest')


def announce(settled: Settled, out: Outputs) -> None:
    """Tell the user what was decided, and why."""
    settings, budget, mode, why_this_mode = settled.decisions
    is_parallel = mode == model.PARALLEL
    for line in filter(None, (budget.announcement(is_parallel), *budget.about_the_gpus(is_parallel), why_this_mode)):
        out.say(line)
    for warning in filter(None, (*budget.ignored, settled.fast.warning)):
        out.warn(warning)
    if settled.fast.note:
        out.say(settled.fast.note)
    merged = options.by_name(settled.request.custom_opts)
    if any(option.partition('=')[0] not in merged for option in settings.custom_opts):
        out.warn('EB_PYTORCH_CUSTOM_OPTS has no effect without --hooks=$(eb-pytorch path hooks).')


def is_for_rocm(request: Request) -> bool:
    """Return whether the compile will be for AMD's GPUs. Once torch is built, the test step asks it instead."""
    return options.is_for_rocm(request.variables, [request.toolchain.partition('/')[0], *request.dependencies])


def _passes_the_launcher_in_full(request: Request, node: Node) -> bool:
    """Return whether every compile will. Not so without Ninja, for HIP files, or where PyTorch builds its own NCCL."""
    variables, names = request.variables, request.dependencies
    without_nccl = any(options.is_off(variables.get(name, '')) for name in ('USE_NCCL', 'USE_DISTRIBUTED'))
    own_nccl = 'CUDA' in names and not ('NCCL' in names or 'USE_SYSTEM_NCCL' in variables or without_nccl)
    return (ninja.is_the_generator(variables, found='Ninja' in names or node.has_ninja)
            and not own_nccl and not is_for_rocm(request))
