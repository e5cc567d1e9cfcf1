"""What the hooks file does to a PyTorch easyconfig as eb parses it."""
from __future__ import annotations

import os
from functools import cache
from typing import Any

from easybuild.tools import systemtools
from easybuild.tools.config import build_option

from eb_pytorch import paths
from eb_pytorch.compiling import acl, options
from eb_pytorch.errors import UserError
from eb_pytorch.glue import acl_build, ccache, dependencies, easyblocks, stock
from eb_pytorch.glue.console import Console, as_easybuild_errors


def adjust_pytorch(ec: Any) -> None:
    """Call this from a parse_hook, for every easyconfig. It leaves all but source builds of PyTorch alone."""
    if ec.get_ref('name') != 'PyTorch' or 'excluded_tests' not in ec:  # the -whl ones have another easyblock
        return
    if not stock.has_psutil():
        stock.warn_of_psutil()
        return
    _see_to_our_easyblock()
    with as_easybuild_errors():
        settings = stock.settings_for(ec)
        if settings.custom_opts:
            ec['custom_opts'] = options.merge(ec.get_ref('custom_opts'), map(options.quoted, settings.custom_opts))
        _add_acl(ec, settings.acl)
        if settings.insists_on_ccache and (version := ccache.add_build_dependency(ec)):
            _note(f'ccache {version} is added to the build dependencies of PyTorch {ec.get_ref("version")}')


@cache  # eb parses an easyconfig several times
def _note(text: str) -> None:
    Console().say(text)


@cache
def _warn(text: str) -> None:
    Console().warn(text)


def _see_to_our_easyblock() -> None:
    if easyblocks.is_ours_in_use():
        return
    if easyblocks.was_ours_given():
        _warn(f'eb has dropped the easyblock of easybuild-pytorch for {easyblocks.put_ours_on_top()}, so the hooks put '
              'ours on top of that one. To do without them, name ours first in --include-easyblocks.')
    else:
        _warn('eb does not use the easyblock of easybuild-pytorch, so PyTorch gets only our hooks, and tests that are '
              f'known to fail under ACL are not skipped. Add {paths.EASYBLOCK} to --include-easyblocks; a list on '
              'the command line replaces the configured one.')


def _add_acl(ec: Any, setting: str) -> None:
    pytorch, here = ec.get_ref('version'), systemtools.get_cpu_architecture()
    # The node of a job is not known here. Its eb parses the easyconfig again, and checks again.
    submitting = '--job' in (build_option('command_line') or ())
    obstacle = acl.obstacle(setting, acl.AARCH64 if submitting else here, acl_build.given_options(ec))
    if obstacle:
        if here == acl.AARCH64:
            _note(f'{acl.NAME} is not added to PyTorch {pytorch}: {obstacle}')
        return
    if present := dependencies.written(ec, acl.NAME):
        # Before --robot spends hours on the other dependencies.
        written = present.get('version') if isinstance(present, dict) else present[1]
        if here == acl.AARCH64 and isinstance(written, str) and not dependencies.is_filtered(ec, acl.NAME, written):
            acl.check_version(pytorch, written)
        return
    version = acl.choose(pytorch, (found.version for found in dependencies.easyconfigs_of(ec, acl.NAME)))
    if submitting and setting == 'auto' and here != acl.AARCH64:
        if version:
            _note(f'If the job runs on aarch64, it needs {acl.NAME} {version}. To have --robot submit that too, '
                  'set EB_PYTORCH_ACL=on. To build without it, set EB_PYTORCH_ACL=off.')
    elif dependencies.is_filtered(ec, acl.NAME, version or '0'):
        _note(f'{acl.NAME} is not added to PyTorch {pytorch}: it is in --filter-deps')
    elif version:
        ec['dependencies'] = [*ec.get_ref('dependencies'), (acl.NAME, version)]
        acl_build.added_to.add(ec.rawtxt)
        _note(f'{acl.NAME} {version} is added to the dependencies of PyTorch {pytorch}. Set EB_PYTORCH_ACL=off '
              + ('if the job does not run on aarch64.' if submitting else 'to build without it.'))
    elif not os.environ.get('ACL_ROOT_DIR'):
        fit, toolchain = acl.fit_for(pytorch), '{name}/{version}'.format(**ec.get_ref('toolchain'))
        problem = (f'PyTorch {pytorch} needs {acl.NAME} {fit}, and no easyconfig of that for {toolchain} is in the '
                   'robot path' if fit else f'It is not known which {acl.NAME} PyTorch {pytorch} can use')
        if setting == 'on':
            raise UserError(f'EB_PYTORCH_ACL=on cannot be met. {problem}. Add '
                            f'{"one" if fit else "the dependency yourself"}, or set EB_PYTORCH_ACL=auto.')
        _note(f'{problem}, so it is built without ACL.')
