"""
The hooks file of easybuild-pytorch: EB_PYTORCH_CUSTOM_OPTS, ACL or MKL, and the software that depends on PyTorch.

    eb PyTorch-2.9.1-foss-2024a.eb --hooks=<this file>

A site with a hooks file of its own calls `adjust_pytorch(ec)` from its parse_hook, and `accompany(block)` from its
pre_easyblock_hook.
"""
import sys
from pathlib import Path
from typing import Any

# eb runs this file by its path, so the package around it need not be installed.
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
try:
    from eb_pytorch.install.eb import requirements
finally:
    del sys.path[0]

requirements.start()

if requirements.can_run():
    from eb_pytorch.install import downstream
    from eb_pytorch.install.eb.parse_hook import adjust, require_the_licences

__all__ = ['accompany', 'adjust_pytorch', 'parse_hook']


def adjust_pytorch(ec: Any) -> None:
    """Adjust an easyconfig that builds PyTorch from source, and leave any other alone. Call it from a parse_hook."""
    if ec.get_ref('name') != 'PyTorch' or 'excluded_tests' not in ec:  # the -whl ones have another easyblock
        return
    if requirements.can_run():
        adjust(ec)
    else:
        requirements.warn_that_it_is_off()


def parse_hook(ec: Any, *args: Any, **kwargs: Any) -> None:
    adjust_pytorch(ec)


def accompany(block: Any) -> None:
    """Size, cache and record the compile of software that depends on PyTorch. Call it from a pre_easyblock_hook."""
    if block.name != 'PyTorch' and requirements.can_run():
        downstream.accompany(block)


if requirements.can_run():  # an old eb refuses a file with a hook that it does not know, whatever it is to install
    __all__ += ['pre_build_and_install_loop_hook', 'pre_easyblock_hook']

    def pre_build_and_install_loop_hook(to_install: Any, *args: Any, **kwargs: Any) -> None:
        require_the_licences(to_install)

    def pre_easyblock_hook(block: Any, *args: Any, **kwargs: Any) -> None:
        accompany(block)
