"""Read what eb is asked to do, and give it as plain values."""
from __future__ import annotations

import os
import shlex
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from easybuild.framework.easyconfig.easyconfig import resolve_template
from easybuild.framework.easyconfig.templates import template_constant_dict
from easybuild.tools import systemtools
from easybuild.tools.build_log import EasyBuildError
from easybuild.tools.config import build_option, install_path, log_path
from easybuild.tools.module_naming_scheme.utilities import det_full_ec_version
from easybuild.tools.run import run_shell_cmd
from easybuild.tools.version import VERSION as EASYBUILD_VERSION

from eb_pytorch import exchange
from eb_pytorch import settings as our_settings
from eb_pytorch.compiling import libraries, options
from eb_pytorch.install.eb import requirements
from eb_pytorch.install.values import Request, Software
from eb_pytorch.machine import slurm
from eb_pytorch.machine.budget import Parallelism

COMMANDS = ('prebuildopts', 'buildcmd', 'buildopts', 'preinstallopts', 'installopts', 'pretestopts', 'runtest',
            'testopts')
# What prebuildopts sets for BLAS or CMAKE_BUILD_TYPE is overruled by the stock easyblock. What these set is not.
BEHIND_STOCKS_OPTIONS = ('custom_opts', 'buildcmd')
BEFORE_THE_TESTS = ('fetch', 'ready', 'source', 'extract', 'patch', 'prepare', 'configure', 'build')
added_libraries: set[tuple[str, str]] = set()
"""The text of each easyconfig to which our hooks have added a library, and the name of that library."""


def software(block: Any) -> Software:
    """Return what any easyblock can tell."""
    cfg, parallel = block.cfg, build_option('parallel')
    with cfg.allow_unresolved_templates():
        versions = {str(one['name'] or one['full_mod_name']): str(one['full_mod_name']).rpartition('/')[2]
                    for one in cfg.dependencies()}
        actual = cfg.parallel if cfg.is_parallel_set else 1
        return Software(f'{block.name}-{det_full_ec_version(cfg)}', toolchain(cfg), versions, Path(block.builddir),
                        Parallelism(actual, parallel and int(parallel), int(build_option('max_parallel'))),
                        _options(cfg), str(EASYBUILD_VERSION))


def request(block: Any) -> Request:
    """Return what the easyblock is asked to do, as it stands now."""
    cfg, common = block.cfg, software(block)
    with cfg.allow_unresolved_templates():  # some are only known in a later step
        dependencies, given, build_type = cfg.dependencies(), variables(cfg), _build_type(cfg)
        fast = {library.module: one['version'] for one in dependencies for library in libraries.ALL
                if library.module in (one['name'], str(one['full_mod_name']).split('/')[0])}
        is_asked = exchange.ANSWER_VARIABLE in os.environ  # its --stop is then ours
        skips_tests = build_option('skip_test_step') or 'test' in cfg['skipsteps']
        return Request(
            name=common.name, version=block.version, toolchain=common.toolchain, dependencies=common.dependencies,
            build_folder=common.build_folder, source_folder=Path(cfg['start_dir'] or block.builddir),
            install_folder=block.installdir, architecture=systemtools.get_cpu_architecture(),
            parallelism=common.parallelism,
            variables=given, custom_opts=list(cfg.get_ref('custom_opts')), commands=commands(cfg),
            options=common.options,
            max_jobs=_expanded(cfg, options.by_name(cfg.get_ref('custom_opts')).get('MAX_JOBS')),
            ccache_folder=_value(cfg, 'CCACHE_DIR'), ccache_is_disabled=bool(_value(cfg, 'CCACHE_DISABLE')),
            libraries=fast, added_libraries=[name for name in fast if (cfg.rawtxt, name) in added_libraries],
            stock_sets_acl_flags=requirements.sets_acl_flags(),
            excluded_tests=[] if skips_tests else _excluded_tests(cfg), max_failed_tests=cfg['max_failed_tests'],
            ignores_failures=bool(build_option('ignore_test_failure')),
            allows_missing_suites=bool(cfg.get('allow_missing_failures') and not build_option('ignore_test_failure')),
            python=block.python_cmd or 'python', easyconfig_file=cfg.path, easyconfig_text=cfg.rawtxt,
            easybuild=common.easybuild, arguments=sys.argv[1:], stop=cfg['stop'] or None,
            is_dry_run=bool(block.dry_run),
            builds=not (block.dry_run or cfg['stop'] == 'fetch' or cfg['module_only'] or build_option('module_only')
                        or build_option('sanity_check_only')),
            keeps_the_installation=keeps_the_installation(),
            skips_tests=bool(skips_tests or (cfg['stop'] in BEFORE_THE_TESTS and not is_asked)),
            is_debug='debug' in build_type.lower(),
            is_debug_unasked=bool(block.toolchain.options.get('debug')) and not build_type,
            working_folder=block.orig_workdir, compute_capabilities=list(_compute_capabilities(cfg) or ()))


def keeps_the_installation() -> bool:
    """Return whether eb is to check, extend or write the module of an installation that is there already."""
    return any(map(build_option, ('module_only', 'sanity_check_only', 'skip')))


def installed_torch(ec: Any) -> Path | None:
    """Return the package that an earlier install of an easyconfig has made. eb may still be parsing that."""
    version = resolve_template(det_full_ec_version(ec), template_constant_dict(ec), expect_resolved=False)
    return next(Path(install_path(), ec.get_ref('name'), version).glob('lib*/python*/site-packages/torch'), None)


def environment() -> dict[str, str]:
    """Return the environment as it is now, but with the batch system's variables as eb was started with them."""
    return slurm.with_job_variables(os.environ)


def settings(cfg: Any, first_folder: str = '') -> our_settings.Settings:
    """Return the settings for this easyconfig. One that is parsed for the stock easyblock lacks our parameters."""
    return our_settings.load(os.environ, {name: cfg.get_ref(name) for name in requirements.easyconfig_parameters()
                                          if name in cfg}, first_folder)


def toolchain(cfg: Any) -> str:
    return '{name}/{version}'.format(**cfg.get_ref('toolchain'))


def commands(cfg: Any) -> dict[str, Any]:
    return {name: cfg.get_ref(name) for name in COMMANDS}


def variables(cfg: Any) -> dict[str, str]:
    """Return the variables that the build command will see. Those from the easyconfig are still shell text."""
    return {**os.environ, **_written(cfg), 'BLAS': _written(cfg, BEHIND_STOCKS_OPTIONS).get('BLAS', '')}


def custom_option(cfg: Any, name: str) -> str | None:
    """Return the shell text of one of custom_opts, with eb's templates filled in."""
    return options.by_name(cfg['custom_opts']).get(name)


def log_folder(block: Any) -> Path:
    """Return the folder of the installation in which eb leaves its log."""
    return Path(block.installdir, log_path(ec=block.cfg))


def downloaded_source(block: Any) -> tuple[Path | None, list[Path]]:
    """Return PyTorch's archive if eb has it already, and the patches that it finds."""
    with block.cfg.allow_unresolved_templates():
        sources, patches = ([downloaded(block, entry) for entry in block.cfg[name]] for name in ('sources', 'patches'))
    return next(iter(sources), None), list(filter(None, patches))


def downloaded(block: Any, entry: Any, other_software: str | None = None) -> Path | None:
    """Return the file of a source or a patch, if eb finds it without a download."""
    name = entry if isinstance(entry, str) else entry[0] if isinstance(entry, (list, tuple)) else (
        entry.get('filename') or entry['name'])
    with suppress(EasyBuildError):
        path = block.obtain_file(name, no_download=True, warning_only=True, alt_location=other_software)
        return Path(path) if path and os.path.isfile(path) else None
    return None


def _written(cfg: Any, places: Iterable[str] = ('prebuildopts', *BEHIND_STOCKS_OPTIONS)) -> dict[str, str]:
    """Return the variables that the easyconfig sets in these parts of the build command. The last one wins."""
    return options.by_name(entry for place in places for entry in options.as_list(cfg.get_ref(place) or ()))


def _value(cfg: Any, name: str) -> str:
    written = _written(cfg)
    return _expanded(cfg, written[name].rstrip(';')) if name in written else os.environ.get(name, '')


def _expanded(cfg: Any, text: str | None) -> str:
    """Return what eb's templates and the shell make of `text`."""
    if text and '%' in text:
        cfg.generate_template_values()
        text = cfg.resolve_template(text)
    if text and shlex.quote(text) != text:
        text = run_shell_cmd(f'echo {text}', hidden=True, in_dry_run=True, fail_on_error=False).output.strip()
    return text or ''


def _options(cfg: Any) -> dict[str, str]:
    found = {
        **{f'toolchainopts.{key}': value for key, value in (cfg.get_ref('toolchainopts') or {}).items()},
        'optarch': build_option('optarch'), 'cuda_compute_capabilities': _compute_capabilities(cfg)}
    return {key: str(value) for key, value in found.items() if value not in (None, [])}


def _build_type(cfg: Any) -> str:
    """Return the build type that the easyconfig chooses, or '' if it leaves that to the stock easyblock."""
    by_toolchain = 'Debug' if (cfg.get_ref('toolchainopts') or {}).get('debug') else ''
    return _written(cfg, BEHIND_STOCKS_OPTIONS).get('CMAKE_BUILD_TYPE') or cfg.get('build_type') or by_toolchain


def _compute_capabilities(cfg: Any) -> Any:
    return build_option('cuda_compute_capabilities') or cfg['cuda_compute_capabilities']


def _excluded_tests(cfg: Any) -> list[str]:
    architectures = ('', None, systemtools.get_cpu_architecture())
    return [name for arch, listed in cfg['excluded_tests'].items() if arch in architectures for name in listed]
