"""Use the torch that this Python imports for a moment, on each GPU if it is to have some.

usage: eb_pytorch_first_use.py GPUS [ACL | MKL]

It prints a line as each step begins, so the last one names the step that failed, crashed or hung. Then it prints
torch's features. Given a library, it prints whether that is compiled in. With ACL, oneDNN also prints what it hands a
linear layer to.
"""
from __future__ import annotations

import importlib
import importlib.util
import json
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

MARK = 'FIRST-USE: '
IMPORT, GPUS, KERNEL, BLAS, CUDNN, ONEDNN, DONE = (
    'import', 'see the GPUs', 'run a kernel', 'make a BLAS call', 'run a cuDNN convolution',
    'run a linear layer with oneDNN', 'done')
FEATURES = 'FEATURES: '
# These follow the name of a library. Both the header and torch are asked, and either may not know.
COMPILED_IN, LEFT_OUT = ': compiled in', ': left out'
_MACROS = {'ACL': 'AT_MKLDNN_ACL_ENABLED', 'MKL': 'AT_MKL_ENABLED'}
LONGEST_SECONDS = 180  # code for a newer GPU is compiled from PTX at its first use


def steps(gpus: int, library: str) -> Iterator[str]:
    """Yield the name of each step, and then take it."""
    if library == 'ACL':
        os.environ['ONEDNN_VERBOSE'] = '1'
    if library:
        _ask_the_header_for(library)
    yield IMPORT
    torch, features = importlib.import_module('torch'), importlib.import_module('eb_pytorch_features')
    if library:
        with suppress(AttributeError, RuntimeError):  # before PyTorch 2.3, it cannot say whether it has ACL
            _tell(library, features.has_acl(torch) if library == 'ACL' else torch.backends.mkl.is_available())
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
    if library == 'ACL':
        yield ONEDNN
        torch.nn.functional.linear(torch.randn(64, 256).to_mkldnn(), torch.randn(128, 256).to_mkldnn())
    yield DONE
    print(f'\n{FEATURES}{json.dumps(features.of_torch(torch, bool(gpus)))}', flush=True)


def is_in_the_header(library: str, package: Path) -> bool | None:
    """Return whether the torch in this folder was compiled with the library, or None if it has no header to tell."""
    header = package / 'include/ATen/Config.h'
    return f'\n#define {_MACROS[library]}() 1'.encode() in header.read_bytes() if header.is_file() else None


def _ask_the_header_for(library: str) -> None:
    spec = importlib.util.find_spec('torch')
    if spec and spec.origin and (answer := is_in_the_header(library, Path(spec.origin).parent)) is not None:
        _tell(library, answer)


def _tell(library: str, is_compiled_in: bool) -> None:
    print(f'\n{library}{COMPILED_IN if is_compiled_in else LEFT_OUT}', flush=True)


def _expect(result: float, expected: int) -> None:
    if abs(float(result) - expected) > expected / 1000:
        raise ArithmeticError(f'it gives {float(result)} in place of {expected}')


if __name__ == '__main__':
    signal.alarm(LONGEST_SECONDS)
    sys.path.append(os.path.dirname(__file__))  # which PYTHONSAFEPATH leaves out
    for step in steps(int(sys.argv[1]), ''.join(sys.argv[2:])):
        print(f'\n{MARK}{step}', flush=True)
