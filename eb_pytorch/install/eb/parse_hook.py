"""What the hooks file does to a PyTorch easyconfig as eb parses it."""
from __future__ import annotations

from collections.abc import Iterable
from functools import cache, partial
from typing import Any

from easybuild.tools import systemtools
from easybuild.tools.build_log import EasyBuildError
from easybuild.tools.config import build_option

from eb_pytorch import paths
from eb_pytorch.compiling import libraries, options
from eb_pytorch.compiling.libraries import Library
from eb_pytorch.errors import UserError
from eb_pytorch.install import fast_library
from eb_pytorch.install.eb import ccache, console, dependencies, loading, read, requirements
from eb_pytorch.torch_side.eb_pytorch_first_use import is_in_the_header

lacking_licences: dict[str, str] = {}
"""Why eb cannot install a library that we have added, by the text of the easyconfig that needs it."""
# eb parses an easyconfig several times.
_say_once, _warn_once = cache(console.say), cache(console.warn)


def adjust(ec: Any) -> None:
    """Add our custom_opts, ACL or MKL, and ccache to the easyconfig of a source build of PyTorch."""
    _see_to_our_easyblock()
    try:
        _add_our_options(ec)
    except UserError as error:
        if requirements.is_pytorch_named():
            raise EasyBuildError('%s', str(error)) from None
        # eb also parses a PyTorch that is installed already, and must then go on with the software that needs it.
        _warn_once(f'PyTorch {ec.get_ref("version")} cannot be installed with these settings: {error}')


def require_the_licences(to_install: Iterable[Any]) -> None:
    """Stop eb before its first install if a later one must fail. As it parses, eb does not know yet what it skips."""
    lacking = next(filter(None, (lacking_licences.get(one['ec'].rawtxt) for one in to_install if one['ec'])), None)
    if lacking and not (any(map(build_option, ('extended_dry_run', 'keep_going'))) or build_option('stop') == 'fetch'):
        raise EasyBuildError('%s', lacking)


def _add_our_options(ec: Any) -> None:
    settings = read.settings(ec)
    if settings.custom_opts:
        ec['custom_opts'] = options.merge(ec.get_ref('custom_opts'), map(options.quoted, settings.custom_opts))
    lacking_licences.pop(ec.rawtxt, None)  # each entry of an easystack has options of its own
    kept = read.keeps_the_installation() and read.installed_torch(ec)
    for library in libraries.ALL:
        if not kept or is_in_the_header(library.short, kept) is not False:
            _add_library(ec, library, fast_library.setting_of(library, settings))
    if settings.insists_on_ccache and (version := ccache.add_build_dependency(ec)):
        _say_once(f'ccache {version} is added to the build dependencies of PyTorch {ec.get_ref("version")}')


def _see_to_our_easyblock() -> None:
    if loading.is_ours_in_use():
        return
    if loading.was_ours_given():
        _warn_once(f'eb has chosen {loading.put_ours_on_top()} over the easyblock of easybuild-pytorch, so the '
                   "plugin's hooks now extend that one. To avoid this, put the plugin first in --include-easyblocks.")
    else:
        _warn_once('eb does not use the easyblock of easybuild-pytorch, so PyTorch gets only its hooks, and tests that '
                   f'are known to fail under ACL are not skipped. Add {paths.EASYBLOCK} to --include-easyblocks; a '
                   'list on the command line replaces the configured one.')


def _add_library(ec: Any, library: Library, setting: str) -> None:
    name = library.module
    present = dependencies.written(ec, name)
    written = present and (present.get('version') if isinstance(present, dict) else present[1])
    parsed = fast_library.Parsed(
        ec.get_ref('version'), read.toolchain(ec), systemtools.get_cpu_architecture(), read.variables(ec),
        bool(present), written if isinstance(written, str) else None,
        is_submitting='--job' in (build_option('command_line') or ()))
    # imkl is not compiled, so the system toolchain has it.
    is_system = library is libraries.MKL
    version, note = fast_library.to_add(library, parsed, setting, dependencies.versions_of(ec, name, is_system),
                                        partial(dependencies.is_filtered, ec, name))
    if version:
        if not read.keeps_the_installation() and (lacking := fast_library.lacking_licence(
                library, version, build_option('accept_eula_for') or (),
                partial(dependencies.needs_no_licence, name, version))):
            lacking_licences[ec.rawtxt] = lacking
            _warn_once(lacking)
        ec['dependencies'] = [*ec.get_ref('dependencies'), dependencies.entry(name, version, is_system)]
        read.added_libraries.add((ec.rawtxt, name))
    if note:
        _say_once(note)
