"""Judge the first use of a torch that has been built, from what torch_side/eb_pytorch_first_use.py has printed."""
from __future__ import annotations

import json
import re
import shlex
import signal
from typing import NamedTuple

from eb_pytorch import units
from eb_pytorch.records import model
from eb_pytorch.records.model import Check
from eb_pytorch.torch_side import eb_pytorch_first_use as program

BEFORE, AFTER = 'torch', 'torch after the suites'
# The shell adds this and the program's exit status.
STATUS = 'exit status '
HUNG = 128 + signal.SIGALRM
IS_DONE = program.MARK + program.DONE
_REMEDIES = {
    program.IMPORT: 'Every suite will fail. Look for that library or symbol in the log of the build.',
    program.GPUS: 'The CUDA tests will be skipped. Check the driver and CUDA_VISIBLE_DEVICES.',
    program.KERNEL: "Check --cuda-compute-capabilities and --optarch against this node's GPU and CPU.",
    program.BLAS: 'Check the BLAS library, or the CUDA module, against this node.',
    program.CUDNN: 'Check that the cuDNN module fits the CUDA module and this GPU.',
    program.ONEDNN: 'Check the version of the Arm Compute Library against this CPU, or set EB_PYTORCH_ACL=off.'}


class Use(NamedTuple):
    check: Check
    ran_a_kernel: bool | None
    """Whether it did on every device. None if that is not known."""
    features: dict[str, str] | None = None


def command(python: str, gpus: int, library: str | None) -> str:
    return shlex.join([python, '-s', program.__file__, str(gpus), *([library] if library else [])])


def has(library: str) -> str:
    """Return what the program prints if the library is compiled in."""
    return library + program.COMPILED_IN


def lacks(library: str) -> str:
    return library + program.LEFT_OUT


def proves(library: str, output: str) -> bool:
    return has(library) in output and lacks(library) not in output


def judge(name: str, output: str, gpus: int) -> Use | None:
    """Return what the output shows of a torch that is to have this many GPUs, or None if the program has not ended."""
    if not (ended := re.search(rf'{STATUS}(\d+)\n\Z', output)):
        return None
    status, steps = int(ended[1]), re.findall(rf'(?m)^{program.MARK}(.*)', output)
    step = steps[-1] if steps else None
    has_run = program.BLAS in steps
    if step == program.DONE:
        where = f'sees {units.plural(gpus, "GPU")}, ' if gpus else ''
        what = 'a kernel, a BLAS call and a cuDNN convolution' if program.CUDNN in steps else 'a kernel and a BLAS call'
        features = re.search(rf'(?m)^{program.FEATURES}(.*}})$', output)
        return Use(Check(name, model.OK, f'torch imports, {where}and runs {what}.'), True,
                   json.loads(features[1]) if features else None)
    if status == HUNG:
        return Use(Check(name, model.UNKNOWN, f'torch hung while it tried to {step}.'), has_run or None)
    said = units.last_error(output[:ended.start()].rpartition(f'{program.MARK}{step}')[2])
    why = f'signal {status - 128}' if status > 128 else said or f'{STATUS}{status}'
    if step not in _REMEDIES:
        return Use(Check(name, model.UNKNOWN, f'torch could not be tried ({why}).'), None)
    return Use(Check(name, model.WARNING, f'torch cannot {step} ({why}). {_REMEDIES[step]}'), has_run)
