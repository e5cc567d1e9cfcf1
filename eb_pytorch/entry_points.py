"""What `eb --use-entrypoints` runs beside a site's own hooks. It brings both our easyblock and our hooks."""
from typing import Any

from easybuild.tools.entrypoints import EntrypointHook

from eb_pytorch.glue import easyblocks
from eb_pytorch.hooks import adjust_pytorch


def eb_pytorch_start() -> None:
    if not easyblocks.is_ours_in_use():
        easyblocks.put_ours_on_top()


def eb_pytorch_parse(ec: Any) -> None:
    if ec.get_ref('name') == 'PyTorch':
        eb_pytorch_start()  # for each entry of an easystack, eb includes the easyblocks anew
    adjust_pytorch(ec)


EntrypointHook('start')(eb_pytorch_start)
EntrypointHook('parse')(eb_pytorch_parse)
