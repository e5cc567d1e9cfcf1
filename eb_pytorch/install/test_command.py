"""Put our shim, a copy of the output and the proof of ACL into the easyconfig's test command."""
from __future__ import annotations

import re
import shlex
import tempfile
from pathlib import Path
from typing import NamedTuple

from eb_pytorch import paths
from eb_pytorch.install.values import Request

FOLDER_VARIABLE = 'EBPYTORCH_RUN_FOLDER'
SCRIPT = 'before-the-tests.sh'
_RUNNER = re.compile(r'(?<!\S)(?:%\(python\)s|python3?)(?: +-[uBbs]+)*(?= +(?:\S*/)?run_test\.py(?:\s|$))')


class Files(NamedTuple):
    """The folder with our script and the shim, and with what the test command writes for us."""
    folder: Path

    @property
    def output(self) -> Path:
        """A copy of what the command prints."""
        return self.folder / 'output.log'

    @property
    def proof(self) -> Path:
        return self.folder / 'acl-proof.txt'


class Changes(NamedTuple):
    """The parameters of the easyconfig and the variables that have other values while the test command runs."""
    parameters: dict[str, str] = {}
    variables: dict[str, str] = {}


def why_no_shim(runtest: object) -> str | None:
    """Return why the shim cannot be put in front of PyTorch's runner in this command, or None if it can."""
    if not isinstance(runtest, str) or len(_RUNNER.findall(runtest)) != 1 or runtest.count('run_test.py') != 1:
        return "runtest is not one call of 'python run_test.py'"
    return None


def keeps_going(request: Request) -> bool:
    """Return whether the runner is told to go on after a suite has failed."""
    return bool({'--continue-through-error', '--keep-going'} & set(request.command_text('runtest', 'testopts').split()))


def write_files(build_folder: Path, proof_command: str | None) -> Files:
    """Make the folder, with the script that the test command's shell reads first.

    It is in the build folder because tmp may have room for eb's log only, and a cleaner may empty it.
    """
    (own := build_folder / paths.OWN_FOLDER).mkdir(exist_ok=True)
    files = Files(Path(tempfile.mkdtemp(prefix='tests-', dir=own)))
    proof = f'{proof_command} > {shlex.quote(str(files.proof))} 2>&1 || exit 1\n' if proof_command else ''
    # eb shows nothing until the command has ended. tee goes on if the copy cannot be written.
    copy = f'exec > >(exec tee -a {shlex.quote(str(files.output))} 2>/dev/null) 2>&1\n'
    (files.folder / SCRIPT).write_text(proof + copy, errors='surrogateescape')
    return files


def changes(request: Request, files: Files, with_shim: bool) -> Changes:
    """Return what makes the test command read our script, and start the runner through the shim."""
    parameters = {'pretestopts': f'. "${FOLDER_VARIABLE}/{SCRIPT}" && {request.commands["pretestopts"]}'}
    if with_shim:
        parameters['runtest'] = _RUNNER.sub(rf'\g<0> "${FOLDER_VARIABLE}/{paths.SHIM}"', request.commands['runtest'])
    return Changes(parameters, {FOLDER_VARIABLE: str(files.folder)})
