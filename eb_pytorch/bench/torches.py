"""Find the Python of a torch that the user has named by a module, an easyconfig or a path."""
from __future__ import annotations

import os
import re
import shutil
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from eb_pytorch import units
from eb_pytorch.bench.results import INSTALLED
from eb_pytorch.errors import UserError
from eb_pytorch.machine import host

_WHERE_TORCH_IS = ('import importlib.util, os; '
                   'print("\\n" + os.path.dirname(os.__file__) + ":" + importlib.util.find_spec("torch").origin)')
# With these, a Python finds only its own packages, and not those of loaded modules or of `pip install --user`.
_ON_ITS_OWN = {'PYTHONPATH': '', 'EBPYTHONPREFIXES': '', 'PYTHONNOUSERSITE': '1'}
_MODULE = 'commands=$("$0" bash "$@") && eval "$commands" >&2 && env -0'
_WHAT_TO_GIVE = 'Give the name of a module, an easyconfig whose module is installed, or the path of a Python.'


class Torch(NamedTuple):
    """A torch, by the command and the environment in which Python imports it."""
    name: str
    python: Sequence[str]
    environment: Mapping[str, str]
    folder: str = ''
    """The folder in which the package lies, if it was looked for."""

    @property
    def subject(self) -> str:
        """The words with which a sentence on it begins."""
        return INSTALLED if self.name == INSTALLED else f'The torch of {self.name}'


class NoAnswer(UserError):
    """A program that was to find a torch has not answered in time."""


class Finder:
    """Looks for torches as a user with this environment and working folder would. It gives up after `seconds`."""

    def __init__(self, environment: Mapping[str, str], folder: str, seconds: float) -> None:
        self._environment, self._folder = environment, folder
        self._give_up = time.monotonic() + seconds

    def find(self, name: str) -> Torch:
        """Return the torch of this name, or raise UserError."""
        path = os.path.join(self._folder, os.path.expanduser(name))
        programs = [path, f'{path}/bin/python', *([name] if re.fullmatch(r'python[\d.]*', name) else [])]
        python = next(filter(None, (shutil.which(one, path=self._environment.get('PATH')) for one in programs)), None)
        if name.endswith('.eb'):
            return self._of_easyconfig(name)
        if python:
            return self._of_python(name, os.path.abspath(python))
        if not name or name.startswith(('/', '.', '~', '-')):
            raise UserError(f'{name!r} is not a Python. {_WHAT_TO_GIVE}')
        return self._of_module(name, self._environment)

    def _imported_by(self, name: str, python: Sequence[str], environment: Mapping[str, str]) -> Torch:
        if not (folders := self._path_to_torch(python, environment)):
            raise UserError(f'{name} has no torch: {python[0]} does not find one. {_WHAT_TO_GIVE}')
        return Torch(name, python, environment, folders[-1])

    def _path_to_torch(self, python: Sequence[str], environment: Mapping[str, str]) -> list[str]:
        """Return the folders of the standard library and of torch, or nothing if this Python finds no torch."""
        ended = self._run([*python, '-c', _WHERE_TORCH_IS], environment, '/')
        found = re.search(r'(?m)^(/.*)/torch(/__init__)?\.py$', ended.stdout)
        return found[1].split(':', 1) if found else []

    def _of_python(self, name: str, python: str) -> Torch:
        """Its own torch comes first. The rest of the search paths stay, as that torch may need what is in them."""
        environment = dict(self._environment)
        if not (own := self._path_to_torch([python], {**environment, **_ON_ITS_OWN})):
            return self._imported_by(name, [python], environment)
        # A PyTorch module is in both. The standard library stays ahead of old backports of it in site-packages.
        first = {'LD_LIBRARY_PATH': [f'{own[-1]}/torch/lib'],
                 **({'PYTHONPATH': own} if self._path_to_torch([python], environment) != own else {})}
        for variable, folders in first.items():
            environment[variable] = os.pathsep.join(filter(None, (*folders, environment.get(variable))))
        return Torch(name, [python], environment, own[-1])

    def _of_module(self, module: str, environment: Mapping[str, str]) -> Torch:
        tools = (environment.get('LMOD_CMD'), environment.get('MODULES_CMD'), 'lmod', 'modulecmd')
        tool = next(filter(None, (shutil.which(one, path=environment.get('PATH')) for one in tools if one)), None)
        if not tool:
            raise UserError(f'{module} is not a Python, and there is no modules tool to load it. {_WHAT_TO_GIVE}')
        # The modules that are loaded may conflict with this one. In a hierarchy, it is only found while they are.
        for before in filter(None, (self._after(tool, environment, 'purge'), environment)):
            if loaded := self._after(tool, before, 'load', module):
                break
        else:
            raise UserError(f"The module {module} cannot be loaded; 'module load {module}' shows why. {_WHAT_TO_GIVE}")
        torch = self._imported_by(module, _python_of(loaded) or ['python3'], loaded)
        # A purge does not undo a sticky module, or one that activates a conda environment.
        was_loaded = any(f'{one}/'.startswith(f'{module}/') for one in environment.get('LOADEDMODULES', '').split(':'))
        python = None if was_loaded else _python_of(before)
        if python and self._path_to_torch(python, before)[-1:] == [torch.folder]:
            raise UserError(f'With {module} loaded, Python finds the torch in {torch.folder}, which it finds without '
                            'that module too. Take that torch out of your environment, or give the path of a Python.')
        return torch

    def _after(self, tool: str, environment: Mapping[str, str], *arguments: str) -> Mapping[str, str] | None:
        """Return the environment after a command of the modules tool, or None if that fails."""
        ended = self._run(['bash', '-c', _MODULE, tool, *arguments], environment, self._folder)
        return None if ended.returncode else host.variables_in(ended.stdout)

    def _of_easyconfig(self, easyconfig: str) -> Torch:
        """Ask eb for the module's name, and for its own folder of modules, which need not be in MODULEPATH."""
        listed = re.findall(r'(?m)^ \* \[(.)\] .* \(module: (.+)\)$', self._eb(easyconfig, '--dry-run'))
        if not listed or listed[-1][0] == ' ':
            raise UserError(f'The module of {easyconfig} is not installed. Install it with eb first.')
        options = dict(re.findall(r'(?m)^(\S+) +\(.\) = (.*)', self._eb('--show-full-config')))
        top = options['installpath-modules']
        if top == 'None':
            top = os.path.join(options['installpath'], options['subdir-modules'])
        search_path = filter(None, (os.path.join(top, options['suffix-modules-path']),
                                    self._environment.get('MODULEPATH')))
        return self._of_module(listed[-1][1].replace(' | ', '/'),
                               {**self._environment, 'MODULEPATH': os.pathsep.join(search_path)})

    def _eb(self, *arguments: str) -> str:
        ended = self._run(['eb', *arguments], self._environment, self._folder)
        if ended.returncode:
            said = units.last_complaint(ended.stdout + ended.stderr, ended.stderr)
            raise UserError(f'eb stops at {arguments[0]}: {said}')
        return ended.stdout

    def _run(self, command: Sequence[str], environment: Mapping[str, str],
             folder: str) -> subprocess.CompletedProcess[str]:
        try:
            process = subprocess.Popen(command, env=environment, cwd=folder, stdin=subprocess.DEVNULL,
                                       stdout=subprocess.PIPE, stderr=subprocess.PIPE, errors='surrogateescape')
        except OSError as error:
            raise UserError(f'{command[0]} cannot be started: {error.strerror}. {_WHAT_TO_GIVE}') from None
        with process:
            try:
                printed = process.communicate(timeout=self._give_up - time.monotonic())
            except subprocess.TimeoutExpired:
                raise NoAnswer(f'{command[0]} gave no answer in time. Try it by hand.') from None
            finally:
                if process.returncode is None:
                    _kill_with_its_children(process)
        return subprocess.CompletedProcess(command, process.returncode, *printed)


def _kill_with_its_children(process: subprocess.Popen[str]) -> None:
    from eb_pytorch.machine import proctree
    if tree := proctree.snapshot(process.pid):
        proctree.send(tree.walk(), signal.SIGKILL)
    process.kill()  # even if it could not be read, as it is waited for next


def _python_of(environment: Mapping[str, str]) -> list[str] | None:
    found = (shutil.which(name, path=environment.get('PATH')) for name in ('python', 'python3'))
    return next(([python, '-s'] for python in found if python), None)
