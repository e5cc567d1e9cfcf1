"""A site's own hooks file that adds ours. Use it with our easyblock, which makes eb_pytorch importable."""
from typing import Any

from eb_pytorch.hooks import accompany, adjust_pytorch


def parse_hook(ec: Any, *args: Any, **kwargs: Any) -> None:
    adjust_pytorch(ec)


def pre_easyblock_hook(block: Any, *args: Any, **kwargs: Any) -> None:
    accompany(block)
