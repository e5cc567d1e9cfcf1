"""
The hooks file of easybuild-pytorch: EB_PYTORCH_CUSTOM_OPTS, and the Arm Compute Library on aarch64.

    eb PyTorch-2.9.1-foss-2024a.eb --hooks=<this file>

A site with a hooks file of its own calls `adjust_pytorch(ec)` from its parse_hook.
"""
import sys
from pathlib import Path
from typing import Any

# eb runs this file by its path, so the package around it need not be installed.
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
try:
    from eb_pytorch.glue import stock
finally:
    del sys.path[0]

stock.check_requirements()

from eb_pytorch.glue.parse_hook import adjust_pytorch  # noqa: E402 (only now is EasyBuild known to be new enough)

__all__ = ['adjust_pytorch', 'parse_hook']


def parse_hook(ec: Any, *args: Any, **kwargs: Any) -> None:
    adjust_pytorch(ec)
