"""Use the torch that this Python imports for a moment, on each GPU if it is to have some.

usage: eb_pytorch_first_use.py GPUS

It prints a line as each step begins, so the last one names the step that failed, crashed or hung.
"""
from __future__ import annotations

import importlib
import signal
import sys
from collections.abc import Iterator

MARK = 'FIRST-USE: '
IMPORT, GPUS, KERNEL, BLAS, CUDNN, DONE = (
    'import', 'see the GPUs', 'run a kernel', 'make a BLAS call', 'run a cuDNN convolution', 'done')
LONGEST_SECONDS = 180  # code for a newer GPU is compiled from PTX at its first use


def steps(gpus: int) -> Iterator[str]:
    """Yield the name of each step, and then take it."""
    yield IMPORT
    torch = importlib.import_module('torch')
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
    yield DONE


def _expect(result: float, expected: int) -> None:
    if abs(float(result) - expected) > expected / 1000:
        raise ArithmeticError(f'it gives {float(result)} in place of {expected}')


if __name__ == '__main__':
    signal.alarm(LONGEST_SECONDS)
    for step in steps(int(sys.argv[1])):
        print(f'\n{MARK}{step}', flush=True)
