"""Describe a build: for its record, and for the decisions."""
from __future__ import annotations

import os
import re
import shlex
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import psutil
from easybuild.tools.config import build_option
from easybuild.tools.module_naming_scheme.utilities import det_full_ec_version
from easybuild.tools.version import VERSION as EASYBUILD_VERSION

import eb_pytorch
from eb_pytorch.compiling import options
from eb_pytorch.glue import given, stock, test_command
from eb_pytorch.machine import gpus, host, limits
from eb_pytorch.machine.budget import Budget, Parallelism
from eb_pytorch.machine.gpus import Gpus
from eb_pytorch.planning.decisions import Situation
from eb_pytorch.records import model
from eb_pytorch.records.model import Facts
from eb_pytorch.resume import identity
from eb_pytorch.settings import Settings

# The whole environment would hold tokens and passwords.
RECORDED_VARIABLES = ('MAX_JOBS', 'OMP_NUM_THREADS', 'OMP_WAIT_POLICY', 'TORCHINDUCTOR_COMPILE_THREADS',
                      'CUDA_VISIBLE_DEVICES', 'SLURM_JOB_PARTITION', 'SLURM_JOB_CONSTRAINTS')


def name(block: Any) -> str:
    return f'{block.name}-{det_full_ec_version(block.cfg)}'


def is_for_rocm(block: Any) -> bool:
    """Return whether the compile will be. Once torch is built, the test step asks it instead."""
    return options.is_for_rocm(given.texts(block.cfg), [block.cfg['toolchain']['name'], *block.cfg.dependency_names()])


def _gpus(block: Any, settings: Settings) -> Gpus | None:
    if 'CUDA' in block.cfg.dependency_names() or os.environ.get('EBROOTCUDA'):
        return gpus.probe(os.environ, settings.gpus)
    return gpus.FOR_ROCM if is_for_rocm(block) else None


def build_filesystem(block: Any) -> str | None:
    folder = Path(block.builddir).resolve()
    holding = [mount for mount in psutil.disk_partitions(all=True) if folder.is_relative_to(mount.mountpoint)]
    # Of two mounts on one point, the later hides the earlier.
    return max(reversed(holding), key=lambda mount: len(mount.mountpoint)).fstype if holding else None


def facts(block: Any, budget: Budget, acl: str) -> Facts:
    shown = {key: '(hidden)' if identity.SECRET.search(key) else value for key, value in build_options(block).items()}
    own = budget.gpus
    return model.gpu_facts(own)._replace(
        easybuild=str(EASYBUILD_VERSION), plugin=eb_pytorch.__version__, pytorch=block.version,
        toolchain=toolchain(block), dependencies=dependencies(block), options=shown,
        environment={key: os.environ[key] for key in RECORDED_VARIABLES if key in os.environ},
        acl=acl, cpu_model=host.cpu_model(),
        gpu=gpus.kinds_in_the_node() or (str(own) if own and own.amount else None),
        build_filesystem=build_filesystem(block), job_id=host.job_id(os.environ), visible_cpus=budget.visible_cpus,
        cpus=budget.cpus.amount, memory_bytes=budget.memory.amount, parallel=budget.parallelism.actual,
        max_jobs=budget.max_jobs.amount)


def terms_of_the_verdict(block: Any) -> Facts:
    """And what it takes to try again."""
    words = [word.partition('=')[0] + '=(hidden)' if any(map(identity.SECRET.search, word.split('=')[:-1]))
             else word for word in sys.argv[1:]]
    return Facts(command=shlex.join(['eb', *words]), easyconfig=os.path.basename(block.cfg.path),
                 max_failed_tests=int(block.cfg['max_failed_tests']),
                 has_excluded_tests=bool(re.search(r'(?m)^excluded_tests\s*=', block.cfg.rawtxt)))


def situation(block: Any, environment: Mapping[str, str], compiles_one_by_one: bool) -> Situation:
    """`environment` is the user's, from before any module was loaded."""
    parallel, settings = build_option('parallel'), stock.settings_for(block.cfg)
    written = options.by_name(block.cfg.get_ref('custom_opts')).get('MAX_JOBS', '')
    return Situation(
        settings, limits.probe(os.environ),
        Parallelism(block.cfg.parallel, parallel and int(parallel), int(build_option('max_parallel'))),
        environment, max_jobs_in_custom_opts=given.expanded(block.cfg, written), gpus=_gpus(block, settings),
        compiles_one_by_one=compiles_one_by_one, build_folder_in_memory=build_filesystem(block) == 'tmpfs',
        why_no_shim=test_command.why_no_shim(block))


def toolchain(block: Any) -> str:
    return '{name}/{version}'.format(**block.cfg['toolchain'])


def dependencies(block: Any) -> dict[str, str]:
    return {str(dep['name'] or dep['full_mod_name']): str(dep['full_mod_name']).rpartition('/')[2]
            for dep in block.cfg.dependencies()}


def build_options(block: Any) -> dict[str, str]:
    """What shapes the result. MAX_JOBS does not."""
    cfg = block.cfg
    found = {
        **options.by_name(cfg.get_ref('custom_opts')),
        **{f'toolchainopts.{key}': value for key, value in (cfg.get_ref('toolchainopts') or {}).items()},
        'optarch': build_option('optarch'),
        'cuda_compute_capabilities': build_option('cuda_compute_capabilities') or cfg['cuda_compute_capabilities'],
    }
    return {key: str(value) for key, value in found.items() if value not in (None, []) and key != 'MAX_JOBS'}
