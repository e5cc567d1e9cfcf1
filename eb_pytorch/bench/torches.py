"""Find the Python of a torch that the user has named by a module, an easyconfig or a path."""
from __future__ import annotations

import os
import re
import shutil
import subprocess
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from eb_pytorch import units
from eb_pytorch.errors import UserError
from eb_pytorch.machine import host

_WHERE_TORCH_IS = 'import importlib.util; print("\\n" + importlib.util.find_spec("torch").origin)'
# With these, a Python finds only its own packages, and not those of loaded modules or of `pip install --user`.
_ON_ITS_OWN = {'PYTHONPATH': '', 'EBPYTHONPREFIXES': '', 'PYTHONNOUSERSITE': '1'}
# The modules that are loaded may conflict with this one. In a hierarchy, however, it is only found while they are.
_LOAD = ('load() { commands=$("$0" bash load "$1") && eval "$commands" >&2 && env -0; }; '
         '(eval "$("$0" bash purge)" >&2; load "$1") || load "$1"')
_WHAT_TO_GIVE = 'Give the name of a module, an easyconfig whose module is installed, or the path of a Python.'


class Torch(NamedTuple):
    """A torch, by the command and the environment in which Python imports it."""
    name: str
    python: Sequence[str]
    environment: Mapping[str, str]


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

    def _checked(self, torch: Torch) -> Torch:
        if not self._folder_with_torch(torch.python, torch.environment):
            raise UserError(f'{torch.name} has no torch: {torch.python[0]} does not find one. {_WHAT_TO_GIVE}')
        return torch

    def _folder_with_torch(self, python: Sequence[str], environment: Mapping[str, str]) -> str | None:
        ended = self._run([*python, '-c', _WHERE_TORCH_IS], environment, '/')
        found = re.search(r'(?m)^(/.*)/torch(/__init__)?\.py$', ended.stdout)
        return found and found[1]

    def _of_python(self, name: str, python: str) -> Torch:
        """Its own torch comes first. The rest of the search paths stay, as that torch may need what is in them."""
        environment = dict(self._environment)
        if not (own := self._folder_with_torch([python], {**environment, **_ON_ITS_OWN})):
            return self._checked(Torch(name, [python], environment))
        # A PyTorch module is in both.
        for variable, folder in (('PYTHONPATH', own), ('LD_LIBRARY_PATH', f'{own}/torch/lib')):
            environment[variable] = os.pathsep.join(filter(None, (folder, environment.get(variable))))
        return Torch(name, [python], environment)

    def _of_module(self, module: str, environment: Mapping[str, str]) -> Torch:
        tools = (environment.get('LMOD_CMD'), environment.get('MODULES_CMD'), 'lmod', 'modulecmd')
        tool = next(filter(None, (shutil.which(one, path=environment.get('PATH')) for one in tools if one)), None)
        if not tool:
            raise UserError(f'{module} is not a Python, and there is no modules tool to load it. {_WHAT_TO_GIVE}')
        ended = self._run(['bash', '-c', _LOAD, tool, module], environment, self._folder)
        if ended.returncode:
            raise UserError(f"The module {module} cannot be loaded; 'module load {module}' shows why. {_WHAT_TO_GIVE}")
        loaded = host.variables_in(ended.stdout)
        python = shutil.which('python', path=loaded.get('PATH')) or 'python3'
        return self._checked(Torch(module, [python, '-s'], loaded))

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
            return subprocess.run(command, env=environment, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True,
                                  text=True, errors='surrogateescape', timeout=self._give_up - time.monotonic())
        except OSError as error:
            raise UserError(f'{command[0]} cannot be started: {error.strerror}. {_WHAT_TO_GIVE}') from None
        except subprocess.TimeoutExpired:
            raise UserError(f'{command[0]} gave no answer in time. Try it by hand.') from None
