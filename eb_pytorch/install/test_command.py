"""Put our shim, a copy of the output and a first use of torch into the easyconfig's test command."""
from __future__ import annotations

import json
import re
import shlex
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

from eb_pytorch import paths
from eb_pytorch.checks import first_use
from eb_pytorch.install.values import Request
from eb_pytorch.records import model
from eb_pytorch.torch_side import eb_pytorch_choice
from eb_pytorch.torch_side.eb_pytorch_choice import Choice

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

    def first_use(self, check: str) -> Path:
        """What the program for this check of torch has printed."""
        return self.folder / f'{check}.txt'


class FirstUse(NamedTuple):
    """How the built torch is tried before the suites."""
    python: str
    gpus: int
    must_work: bool
    library: str | None = None
    """The library that must be compiled in."""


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


def chooses_tests(request: Request) -> bool:
    """Return whether the runner is told to leave out more than excluded_tests."""
    return bool(model.CHOICE_OF_TESTS.search(request.command_text('runtest', 'testopts').partition('run_test.py')[2]))


def write_files(build_folder: Path, use: FirstUse | None, choice: Choice, with_shim: bool,
                with_core_files: bool = False) -> Files:
    """Make the folder, with the script that the test command's shell reads first.

    It is in the build folder because tmp may have room for eb's log only, and a cleaner may empty it.
    """
    (own := build_folder / paths.OWN_FOLDER).mkdir(exist_ok=True)
    files = Files(Path(tempfile.mkdtemp(prefix='tests-', dir=own)))
    # eb shows nothing until the command has ended. tee goes on if the copy cannot be written.
    copy = f'exec > >(exec tee -a {shlex.quote(str(files.output))} 2>/dev/null) 2>&1\n'
    # Some tests abort their workers on purpose, and the core files of those can fill the disk.
    script = [f'ulimit -S -c {"hard" if with_core_files else 0} || :\n', _trying(use, files) if use else '',
              _choosing(choice, files, with_shim) if choice.skips or choice.only else '', copy]
    (files.folder / SCRIPT).write_text(''.join(script), errors='surrogateescape')
    return files


def _choosing(choice: Choice, files: Files, with_shim: bool) -> str:
    """Write the choice of cases, and return the lines of shell that put it into effect.

    The shim loads the plugin itself, so that a list is no part of the environment by which a build is known.
    """
    (files.folder / 'choice.json').write_text(json.dumps(choice._asdict()))
    shutil.copy(eb_pytorch_choice.__file__, files.folder)
    loading = (f'export PYTEST_PLUGINS="${{PYTEST_PLUGINS:+$PYTEST_PLUGINS,}}eb_pytorch_choice" '
               f'PYTHONPATH="${{PYTHONPATH:+$PYTHONPATH:}}${FOLDER_VARIABLE}"\n')
    return f'export {eb_pytorch_choice.VARIABLE}="${FOLDER_VARIABLE}/choice.json"\n' + loading * (not with_shim)


def _trying(use: FirstUse, files: Files) -> str:
    """Return the lines of shell that try torch now and, on GPUs, again when the runner has ended."""
    def once(check: str) -> str:
        program = first_use.command(use.python, use.gpus, use.library)
        file = shlex.quote(str(files.first_use(check)))
        return f'{{ tried=0; {program} || tried=$?; echo "{first_use.STATUS}$tried"; }} > {file} 2>&1 < /dev/null || :'

    if not (use.gpus or use.must_work or use.library):
        # Nothing waits for its answer or its GPU, so it runs while the runner starts.
        return f'{{ {once(first_use.BEFORE)}; }} &\ntrap "wait $! || :" EXIT\n'
    lines = [once(first_use.BEFORE)]
    file = shlex.quote(str(files.first_use(first_use.BEFORE)))
    if use.library:
        has, lacks = first_use.has(use.library), first_use.lacks(use.library)
        lines.append(f"grep -q '{has}' {file} && ! grep -q '{lacks}' {file} || exit 1")
    if use.must_work:
        lines.append(f"grep -q '{first_use.IS_DONE}' {file} || [ $tried = {first_use.HUNG} ] || exit 1")
    if use.gpus:
        lines.append(f'trap {shlex.quote(once(first_use.AFTER))} EXIT')
    return '\n'.join([*lines, ''])


def changes(request: Request, files: Files, with_shim: bool) -> Changes:
    """Return what makes the test command read our script, and start the runner through the shim."""
    parameters = {'pretestopts': f'. "${FOLDER_VARIABLE}/{SCRIPT}" && {request.commands["pretestopts"]}'}
    if with_shim:
        parameters['runtest'] = _RUNNER.sub(rf'\g<0> "${FOLDER_VARIABLE}/{paths.SHIM}"', request.commands['runtest'])
    return Changes(parameters, {FOLDER_VARIABLE: str(files.folder)})
