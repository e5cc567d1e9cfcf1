"""The demo: install a prebuilt PyTorch with real `eb`, real Lmod and PyTorch's real runner, and no compile."""
from __future__ import annotations

import os
import shutil
import subprocess
import sys
from pathlib import Path

from eb_pytorch import paths
from eb_pytorch.demo import prebuilt
from eb_pytorch.demo.sandbox import Sandbox
from eb_pytorch.errors import Say, UserError

VERSION, PYTHON = '2.8.0', '3.11'
EASYCONFIG = paths.EASYCONFIGS / f'PyTorch-{VERSION}-demo.eb'
COMMANDS_TO_TRY = ('list', 'history', 'plan --cpus 64', 'advise')


def make_sandbox(folder: Path, torch: prebuilt.Prebuilt, extra_files: dict[str, str]) -> Sandbox:
    """Return a sandbox with the modules and the source archive that the demo's easyconfig needs."""
    sandbox = Sandbox(folder, torch)
    sandbox.add_module(f'Python/{PYTHON}', PYTHON)
    sandbox.add_module('FlexiBLAS/3.4.4', '3.4.4')
    sandbox.add_source(VERSION, PYTHON, extra_files)
    return sandbox


def install_twice(folder: Path, say: Say) -> Path:
    """Install with the stock test order, then with ours. Return the store that holds both records."""
    say(f'The compile is skipped: this installs a prebuilt PyTorch {VERSION} and runs a few of its real suites.')
    say(f'Getting PyTorch and Lmod from conda-forge. Everything is written under {folder}.')
    sandbox = make_sandbox(folder / 'sandbox', prebuilt.fetch(VERSION, folder / 'torch'), {})
    environment = sandbox.environment(folder)
    # eb must find what this process finds. In PYTHONPATH, those folders would reach PyTorch's Python too.
    start_eb = f'import runpy, sys; sys.path[:] = {sys.path!r}; runpy.run_module("easybuild.main", None, "__main__")'
    if 'LD_LIBRARY_PATH' in os.environ:  # a Python from a module needs it to start
        environment['LD_LIBRARY_PATH'] = os.environ['LD_LIBRARY_PATH']
    command = [sys.executable, '-c', start_eb, str(EASYCONFIG), '--rebuild',
               f'--include-easyblocks={paths.EASYBLOCK}', f'--hooks={paths.HOOKS}']
    for runner, title in (('stock', "First install, with PyTorch's own test order."),
                          ('parallel', 'Second install, with the plugin\'s scheduler.')):
        say(title)
        log = folder / f'eb-{runner}.txt'
        with log.open('wb') as output:
            if subprocess.run(command, env={**environment, 'EB_PYTORCH_RUNNER': runner}, cwd=folder, stdout=output,
                              stderr=subprocess.STDOUT).returncode:
                raise UserError(f'eb failed. What it said is in {log}.')
    return Path(environment['EB_PYTORCH_STORE'])


def remove_all_but_the_results(folder: Path) -> None:
    for name in ('torch', 'sandbox', 'prefix', 'tools'):
        shutil.rmtree(folder / name, ignore_errors=True)
