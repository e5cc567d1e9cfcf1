"""The decisions for software that is built on PyTorch: its budget, its variables and its record."""
from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from eb_pytorch import units
from eb_pytorch.compiling import cache, options
from eb_pytorch.compiling.session import Folders, Session
from eb_pytorch.compiling.setuptools_side import eb_pytorch_setuptools as for_setuptools
from eb_pytorch.exchange import Answer
from eb_pytorch.install import answer, build, configure, record
from eb_pytorch.install.checks import of_the_settings
from eb_pytorch.install.values import Compilation, Software
from eb_pytorch.machine import budget, host, limits
from eb_pytorch.machine.budget import Budget
from eb_pytorch.machine.gpus import Gpus
from eb_pytorch.records import model
from eb_pytorch.records.model import Check, Facts
from eb_pytorch.settings import Settings

JOB_COUNTS = ('MAX_JOBS', 'CMAKE_BUILD_PARALLEL_LEVEL')


def budget_for(software: Software, settings: Settings, environment: Mapping[str, str]) -> Budget:
    """Return the job's budget. Its build folder is far smaller than PyTorch's, so no memory is set aside for it."""
    given = environment.get('MAX_JOBS', '')
    is_for_gpus = 'CUDA' in software.dependencies or 'EBROOTCUDA' in environment
    return budget.decide(limits.probe(environment), settings, software.parallelism, Gpus() if is_for_gpus else None,
                         given_max_jobs=options.max_jobs_from({'MAX_JOBS': given}, 'the environment'), one_by_one=True)


def compilation_of(software: Software, settings: Settings, own_folder: Path,
                   environment: Mapping[str, str]) -> Compilation:
    top = software.build_folder.resolve()
    folders = Folders(top, top, own_folder, may_move=False)  # its tests may find their data by __FILE__
    return Compilation(software.name, software.toolchain, folders, settings,
                       budget_for(software, settings, environment), environment.get('CCACHE_DIR', ''),
                       bool(environment.get('CCACHE_DISABLE')))


def facts_of(software: Software, decided: Budget, environment: Mapping[str, str]) -> Facts:
    own = Facts(pytorch=environment.get('EBVERSIONPYTORCH'), options=dict(software.options),
                gpu_build=decided.is_gpu_build, cpu_model=host.cpu_model(),
                build_filesystem=configure.mount_of(software.build_folder)[1])
    return record.with_the_common_facts(own, software, decided, environment)


def announcement(decided: Budget) -> str:
    shared = f'; compiles share {units.size(decided.usable_memory)} of memory' if not decided.given_max_jobs else ''
    return (f'this software depends on PyTorch, so it is compiled with MAX_JOBS={decided.max_jobs.amount} '
            f'({decided.max_jobs.reason}{shared}), unless its easyconfig sets that')


def variables_for(command: str, decided: Budget, session: Session | None, build_folder: Path,
                  environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that one of eb's commands gets in addition to `environment`."""
    # Some software prefers one of the two, so either would overrule the other.
    is_set = any(environment.get(name) or re.search(rf'\b{name}=', command) for name in JOB_COUNTS)
    is_set |= bool(re.search(r'MAKEFLAGS=[^;&]*-j', f'{command};MAKEFLAGS={environment.get("MAKEFLAGS")}'))
    variables = {} if is_set else dict.fromkeys(JOB_COUNTS, str(decided.max_jobs.amount))
    if not session:
        return variables
    # Never a list: projects pass the value on to other builds, unquoted.
    variables.update((name, str(session.launcher_as_one_word)) for name in build.CMAKE_LAUNCHERS
                     if not environment.get(name))
    search_path = filter(None, (str(session.python_path), environment.get('PYTHONPATH')))
    return {**variables, 'PYTHONPATH': os.pathsep.join(search_path), for_setuptools.LAUNCHER: str(session.launcher),
            for_setuptools.BUILD_FOLDER: str(build_folder.resolve())}


def answer_about(software: Software, settings: Settings, ccache: cache.Program | None,
                 environment: Mapping[str, str]) -> Answer:
    """Return what `check` and `advise` are told."""
    compilation = compilation_of(software, settings, Path(), environment)
    checks: Sequence[Check] = [
        answer.of_ccache(compilation.wants_a_cache, ccache, software.dependencies),
        of_the_settings(environment),
        Check('downstream', model.WARNING, 'EB_PYTORCH_DOWNSTREAM=off, so the plugin leaves this software alone.')
        if settings.downstream == 'off' else
        Check('downstream', model.OK, 'It depends on PyTorch, so the plugin sizes, caches and records its compile.')]
    return Answer(software.name, compilation.budget.is_gpu_build, [], str(settings.store), None, checks=checks,
                  kind=model.DOWNSTREAM)
