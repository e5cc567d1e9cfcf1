"""Describe a build: for its record, and to tell whether a later run is the same build."""
from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

from easybuild.tools.config import build_option
from easybuild.tools.module_naming_scheme.utilities import det_full_ec_version
from easybuild.tools.version import VERSION as EASYBUILD_VERSION

import eb_pytorch
from eb_pytorch.compiling import options
from eb_pytorch.machine import cgroups, host
from eb_pytorch.machine.budget import Budget
from eb_pytorch.records.model import Facts
from eb_pytorch.runner import kept

# The whole environment would hold tokens and passwords.
RECORDED_VARIABLES = ('MAX_JOBS', 'OMP_NUM_THREADS', 'OMP_WAIT_POLICY', 'TORCHINDUCTOR_COMPILE_THREADS',
                      'CUDA_VISIBLE_DEVICES', 'SLURM_JOB_PARTITION', 'SLURM_JOB_CONSTRAINTS')
_BUILD_PARAMETERS = ('prebuildopts', 'buildcmd', 'buildopts', 'preinstallopts', 'installopts', 'build_type')
_TEST_PARAMETERS = ('pretestopts', 'runtest', 'testopts', 'excluded_tests')
_SECRET = re.compile(r'TOKEN|SECRET|PASSW|CREDENTIAL|_KEY$')


def name(block: Any) -> str:
    return f'{block.name}-{det_full_ec_version(block.cfg)}'


def is_gpu_build(block: Any) -> bool:
    return bool({'CUDA', 'ROCm'} & set(block.cfg.dependency_names()) or os.environ.get('EBROOTCUDA'))


def build_filesystem(block: Any) -> str | None:
    return cgroups.filesystem(Path(block.builddir))


def facts(block: Any, budget: Budget, acl: str) -> Facts:
    shown = {key: '(hidden)' if _SECRET.search(key) else value for key, value in _options(block).items()}
    return Facts(
        easybuild=str(EASYBUILD_VERSION), plugin=eb_pytorch.__version__, pytorch=block.version,
        toolchain=_toolchain(block), dependencies=_dependencies(block), options=shown,
        environment={key: os.environ[key] for key in RECORDED_VARIABLES if key in os.environ},
        acl=acl, gpu_build=is_gpu_build(block), cpu_model=host.cpu_model(), gpu=host.gpus(),
        build_filesystem=build_filesystem(block), job_id=host.job_id(os.environ), visible_cpus=budget.visible_cpus,
        cpus=budget.cpus.amount, memory_bytes=budget.memory.amount, parallel=budget.parallel,
        max_jobs=budget.max_jobs.amount)


def fingerprint(block: Any, acl: str) -> kept.Fingerprint:
    """Call before the configure step adds to the options. Templates stay unresolved: the build folder may move."""
    cfg = block.cfg
    switches = {key: value for key, value in os.environ.items() if key.startswith(('USE_', 'BUILD_'))
                and value.upper() in ('0', '1', 'ON', 'OFF')}
    chosen = {**switches, **_options(block), **{key: str(cfg.get_ref(key)) for key in _BUILD_PARAMETERS}, 'ACL': acl}
    test_settings = {key: value for key, value in os.environ.items()
                     if key.startswith(('PYTORCH_TEST', 'PYTEST_ADDOPTS'))}
    described = {
        'sources': {source['name']: kept.sha256(source['path']) for source in block.src},
        'patches': {patch['name']: kept.sha256(patch['path']) for patch in block.patches},
        'toolchain': {'toolchain': _toolchain(block)},
        'dependencies': _dependencies(block),
        'options': chosen,
        'test command': {**test_settings, **{key: str(cfg.get_ref(key)) for key in _TEST_PARAMETERS}},
        'hardware': {'CPU type': host.cpu_model(), 'GPU': host.gpus() or 'none'},
    }
    # Only equality matters, and a command may hold a secret.
    return {topic: {key: kept.digest(value) for key, value in values.items()} for topic, values in described.items()}


def _toolchain(block: Any) -> str:
    return '{name}/{version}'.format(**block.cfg['toolchain'])


def _dependencies(block: Any) -> dict[str, str]:
    return {str(dep['name'] or dep['full_mod_name']): str(dep['full_mod_name']).rpartition('/')[2]
            for dep in block.cfg.dependencies()}


def _options(block: Any) -> dict[str, str]:
    """What shapes the result. MAX_JOBS does not."""
    cfg = block.cfg
    found = {
        **options.by_name(cfg.get_ref('custom_opts')),
        **{f'toolchainopts.{key}': value for key, value in (cfg.get_ref('toolchainopts') or {}).items()},
        'optarch': build_option('optarch'),
        'cuda_compute_capabilities': build_option('cuda_compute_capabilities') or cfg['cuda_compute_capabilities'],
    }
    return {key: str(value) for key, value in found.items() if value not in (None, []) and key != 'MAX_JOBS'}
