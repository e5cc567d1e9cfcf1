"""What `eb --use-entrypoints` runs beside a site's own hooks. It brings both our easyblock and our hooks.

eb imports this module for any software, so the rest of the plugin is imported only inside the hooks.
"""
from contextlib import suppress
from typing import Any

from easybuild.tools.entrypoints import EntrypointHook


def _builds_pytorch(ec: Any) -> bool:
    return ec.get_ref('name') == 'PyTorch' and 'excluded_tests' in ec  # the -whl ones have another easyblock


def _use_our_easyblock() -> None:
    from eb_pytorch.install.eb import loading
    if not loading.is_ours_in_use():
        loading.put_ours_on_top()


def eb_pytorch_start() -> None:
    """Put our easyblock in place as eb starts, so that an easyconfig may have our parameters."""
    with suppress(Exception):  # it is raised again if PyTorch is concerned, and is to stop no other software
        _use_our_easyblock()


def eb_pytorch_parse(ec: Any) -> None:
    if _builds_pytorch(ec):
        from eb_pytorch.hooks import adjust_pytorch
        _use_our_easyblock()  # for each entry of an easystack, eb includes the easyblocks anew
        adjust_pytorch(ec)


def eb_pytorch_before_the_installs(to_install: Any) -> None:
    if any(one['ec'] and _builds_pytorch(one['ec']) for one in to_install):
        from eb_pytorch import hooks
        from eb_pytorch.install.eb import requirements
        if requirements.can_run():
            hooks.pre_build_and_install_loop_hook(to_install)


def eb_pytorch_accompany(block: Any) -> None:
    with suppress(Exception):  # a bad setting, which is to stop no other software than PyTorch
        from eb_pytorch.hooks import accompany
        accompany(block)


# eb looks for the second name if the site's hooks file has this hook too, but refuses to register it.
for _step in ('easyblock', 'pre-easyblock'):
    (_hook := EntrypointHook('easyblock', pre_step=True))(eb_pytorch_accompany)
    _hook.step = _step
EntrypointHook('pre_build_and_install_loop')(eb_pytorch_before_the_installs)  # eb runs it by this whole name
EntrypointHook('start')(eb_pytorch_start)
EntrypointHook('parse')(eb_pytorch_parse)
