"""Where the files that `eb` loads are, in a wheel and in a plain clone."""
from __future__ import annotations

from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
_TOP = PACKAGE if (PACKAGE / 'easyblocks').is_dir() else PACKAGE.parent

EASYBLOCK = _TOP / 'easyblocks' / 'pytorch.py'
EASYCONFIGS = _TOP / 'easyconfigs'
HOOKS = PACKAGE / 'hooks.py'
TORCH_SIDE = PACKAGE / 'torch_side'
SHIM = 'eb_pytorch_shim.py'
# In eb's build folder: all that the plugin writes there.
OWN_FOLDER = '.eb-pytorch'
