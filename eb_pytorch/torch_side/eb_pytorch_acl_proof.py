"""Find out whether the torch that this Python imports has the Arm Compute Library compiled in.

usage: eb_pytorch_acl_proof.py [--operation]

The last line is `ACL-PROOF: {JSON}`. The exit status is 1 if ACL is not compiled in.
"""
from __future__ import annotations

import importlib
import importlib.util
import json
import os
import re
import sys
import tempfile
from pathlib import Path
from typing import Any


def header_says() -> bool | None:
    spec = importlib.util.find_spec('torch')
    header = Path(spec.origin).parent / 'include/ATen/Config.h' if spec and spec.origin else None
    if header and header.is_file():
        return bool(re.search(r'(?m)^#define AT_MKLDNN_ACL_ENABLED\(\) 1', header.read_text(encoding='utf-8')))
    return None


def library_says(torch: Any) -> bool | None:
    """Return whether torch says that it has ACL, or None if it cannot say, as before PyTorch 2.3."""
    if not torch.backends.mkldnn.is_available():
        return False
    try:
        return bool(torch.ops.mkldnn._is_mkldnn_acl_supported())
    except (AttributeError, RuntimeError):
        return None


def implementation_of_linear(torch: Any) -> str:
    """Return what oneDNN hands an inner product to. It says so from C, on the process's standard output."""
    with tempfile.TemporaryFile() as captured:
        sys.stdout.flush()
        real_output = os.dup(1)
        os.dup2(captured.fileno(), 1)
        try:
            torch.nn.functional.linear(torch.randn(64, 256).to_mkldnn(), torch.randn(128, 256).to_mkldnn())
        finally:
            os.dup2(real_output, 1)
        captured.seek(0)
        match = re.search(rb'exec,cpu,inner_product,([^,]+)', captured.read())
    return match[1].decode() if match else 'nothing that it names'


def prove(with_operation: bool) -> dict[str, Any]:
    os.environ['ONEDNN_VERBOSE'] = '1'
    found: dict[str, Any] = {'header': header_says(), 'library': None, 'implementation': None, 'error': None}
    try:
        torch = importlib.import_module('torch')
        found['library'] = library_says(torch)
        if with_operation:
            found['implementation'] = implementation_of_linear(torch)
    except Exception as error:
        found['error'] = repr(error)
    answers = [found[witness] for witness in ('header', 'library') if found[witness] is not None]
    return {**found, 'compiled_in': bool(answers) and all(answers)}


if __name__ == '__main__':
    proof = prove('--operation' in sys.argv)
    print(f'\nACL-PROOF: {json.dumps(proof)}')
    sys.exit(0 if proof['compiled_in'] else 1)
