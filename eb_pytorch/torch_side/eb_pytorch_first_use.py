"""Use the torch that this Python imports for a moment, on each GPU if it is to have some.

usage: eb_pytorch_first_use.py GPUS [--acl]

It prints a line as each step begins, so the last one names the step that failed, crashed or hung. With --acl, it also
prints whether the Arm Compute Library is compiled in, and has oneDNN print what it hands a linear layer to.
"""
from __future__ import annotations

import importlib
import importlib.util
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

MARK = 'FIRST-USE: '
IMPORT, GPUS, KERNEL, BLAS, CUDNN, ONEDNN, DONE = (
    'import', 'see the GPUs', 'run a kernel', 'make a BLAS call', 'run a cuDNN convolution',
    'run a linear layer with oneDNN', 'done')
# Both the header and the library are asked, and either may not know.
HAS_ACL, LACKS_ACL = 'ACL: compiled in', 'ACL: left out'
LONGEST_SECONDS = 180  # code for a newer GPU is compiled from PTX at its first use


def steps(gpus: int, with_acl: bool) -> Iterator[str]:
    """Yield the name of each step, and then take it."""
    if with_acl:
        os.environ['ONEDNN_VERBOSE'] = '1'
        _ask_the_header_for_acl()
    yield IMPORT
    torch = importlib.import_module('torch')
    if with_acl:
        _ask_the_library_for_acl(torch)
    yield GPUS
    if gpus and not torch.cuda.is_available():
        torch.cuda.init()  # its error says why
    if gpus and (seen := torch.cuda.device_count() * torch.cuda.is_available()) < gpus:
        raise RuntimeError(f'it sees {seen}, and the job has {gpus}')
    devices = [f'cuda:{number}' for number in range(gpus)] or ['cpu']
    yield KERNEL
    for device in devices:
        _expect((torch.ones(64, device=device) * 2).sum(), 128)
    yield BLAS
    square = torch.ones(64, 64, device=devices[0])
    _expect((square @ square).sum(), 64**3)
    if gpus and torch.backends.cudnn.is_available():
        yield CUDNN
        _expect(torch.nn.functional.conv2d(square[None, None], square[None, None, :3, :3]).sum(), 9 * 62**2)
    if with_acl:
        yield ONEDNN
        torch.nn.functional.linear(torch.randn(64, 256).to_mkldnn(), torch.randn(128, 256).to_mkldnn())
    yield DONE


def _ask_the_header_for_acl() -> None:
    spec = importlib.util.find_spec('torch')
    if spec and spec.origin and (header := Path(spec.origin).parent / 'include/ATen/Config.h').is_file():
        _tell_of_acl(b'\n#define AT_MKLDNN_ACL_ENABLED() 1' in header.read_bytes())


def _ask_the_library_for_acl(torch: Any) -> None:
    with suppress(AttributeError, RuntimeError):  # before PyTorch 2.3, it cannot say
        _tell_of_acl(torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_acl_supported())


def _tell_of_acl(is_compiled_in: bool) -> None:
    print(f'\n{HAS_ACL if is_compiled_in else LACKS_ACL}', flush=True)


def _expect(result: float, expected: int) -> None:
    if abs(float(result) - expected) > expected / 1000:
        raise ArithmeticError(f'it gives {float(result)} in place of {expected}')


if __name__ == '__main__':
    signal.alarm(LONGEST_SECONDS)
    for step in steps(int(sys.argv[1]), '--acl' in sys.argv):
        print(f'\n{MARK}{step}', flush=True)
