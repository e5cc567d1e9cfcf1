"""What `eb --use-entrypoints` runs beside a site's own hooks. It brings both our easyblock and our hooks."""
from contextlib import suppress
from typing import Any

from easybuild.tools.entrypoints import EntrypointHook

from eb_pytorch.hooks import adjust_pytorch
from eb_pytorch.install.eb import loading


def _use_our_easyblock() -> None:
    if not loading.is_ours_in_use():
        loading.put_ours_on_top()


def eb_pytorch_start() -> None:
    """Put our easyblock in place as eb starts, so that an easyconfig may have our parameters."""
    with suppress(Exception):  # it is raised again if PyTorch is concerned, and is to stop no other software
        _use_our_easyblock()


def eb_pytorch_parse(ec: Any) -> None:
    if ec.get_ref('name') == 'PyTorch':
        _use_our_easyblock()  # for each entry of an easystack, eb includes the easyblocks anew
    adjust_pytorch(ec)


EntrypointHook('start')(eb_pytorch_start)
EntrypointHook('parse')(eb_pytorch_parse)
