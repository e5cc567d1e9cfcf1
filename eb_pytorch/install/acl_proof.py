"""Prove that the Arm Compute Library got into a torch: before the suites, and again in the sanity check."""
from __future__ import annotations

import json
import re
import shlex

from eb_pytorch import paths
from eb_pytorch.errors import UserError
from eb_pytorch.install.values import Outputs
from eb_pytorch.records.model import Facts


def command(python: str, with_operation: bool) -> str:
    """Return the shell command that prints the proof. With an operation, it also shows whether oneDNN uses ACL."""
    return shlex.join([python, '-s', str(paths.TORCH_SIDE / 'eb_pytorch_acl_proof.py'),
                       *['--operation'] * with_operation])


def judge(output: str, which: str, out: Outputs) -> None:
    """Tell and record what the command's `output` shows of `which` torch. Raise UserError if ACL is not in it."""
    lines = re.findall(r'(?m)^ACL-PROOF: (\{.*\})$', output)
    proof = json.loads(lines[-1]) if lines else None
    if not (proof and proof['compiled_in']):
        out.recorder.add(Facts(acl_proof='not compiled in'))
        if not proof:
            raise UserError(f'The check for ACL in {which} ended without an answer: {output[-300:].strip()}')
        detail = f' ({proof["error"]})' if proof['error'] else ''
        raise UserError(f'ACL was asked for, but it is not compiled into {which}{detail}. Search the log of the build '
                        'for "ACL" to see why CMake left it out, or set EB_PYTORCH_ACL=off.')
    if proof['implementation'] is None and not proof['error']:
        out.say(f'ACL is compiled into {which}')
        shown = 'compiled in'
    elif 'acl' in (proof['implementation'] or ''):
        out.say(f'ACL is compiled into {which}, and oneDNN hands it a linear layer')
        shown = 'compiled in and used'
    else:
        went = f'oneDNN gave a linear layer to {proof["implementation"]}' if proof['implementation'] else proof['error']
        out.warn(f'ACL is compiled into {which}, but was not seen at work, which can depend on the CPU: {went}')
        shown = 'compiled in, not seen in use'
    out.recorder.add(Facts(acl_proof=shown))
