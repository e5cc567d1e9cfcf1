"""Read what nvcc would do for one command. It is part of the launcher.

nvcc preprocesses a file once for the host and once for each architecture. `nvcc -E`, which is all that ccache looks
at, shows only one of those passes. `nvcc --dryrun` lists them all.
"""
from __future__ import annotations

import glob
import re
import shlex
import shutil
from collections.abc import Iterable, Mapping
from string import Template
from typing import NamedTuple

from eb_pytorch.compiling.launcher import NVCC_THREADS

# A line of the dry run that is no program: nvcc does these steps itself.
OWN_STEPS = ('rm ', '-- ')
# nvcc adds these to its command.
FLAG_VARIABLES = ('NVCC_PREPEND_FLAGS', 'NVCC_APPEND_FLAGS')


class Plan(NamedTuple):
    """The steps of one compile, as shell commands, and the variables that nvcc sets for them."""
    steps: list[str]
    variables: dict[str, str]

    def passes(self) -> list[str]:
        """Return the commands that preprocess the file, changed to print their result, in a fixed order."""
        return sorted(step.rpartition(' -o "')[0] for step in self.steps if ' -E ' in step)

    def architectures(self) -> list[str]:
        """Return those that the steps name. The command itself may only say -arch=native."""
        return sorted({name for step in self.steps for name in re.findall(r' -arch[= ](\w+)', step)})

    def host_compiler(self) -> str:
        return self._program(self.passes()[0])

    def toolkit_files(self) -> list[str]:
        """Return the programs of the toolkit, and what they read that no pass shows."""
        programs = {self._program(step) for step in self.steps} - {self.host_compiler()}
        here, libdevice = self.variables['_HERE_'], self.variables['NVVMIR_LIBRARY_DIR']
        headers = [word[2:] for word in shlex.split(self.variables.get('INCLUDES', '')) if word.startswith('-I')]
        patterns = [(here, 'nvcc'), (here, 'nvcc.profile'), (libdevice, '*.bc'), *((top, 'crt/*') for top in headers)]
        return [*sorted(programs), *(file for folder, pattern in patterns
                                     for file in sorted(glob.glob(f'{glob.escape(folder)}/{pattern}')))]

    def _program(self, step: str) -> str:
        name = Template(shlex.split(step)[0]).safe_substitute(self.variables)
        return shutil.which(name, path=self.variables.get('PATH')) or name


def read_plan(dry_run: str) -> Plan:
    """Parse the output of `nvcc --dryrun`. Raise ValueError if it shows no pass, as when this is no nvcc."""
    plan = Plan([], {})
    for line in re.findall(r'(?m)^#\$ (.*)', dry_run):
        if assignment := re.fullmatch(r'(\w+)=(.*)', line):
            plan.variables[assignment[1]] = assignment[2]
        elif not line.startswith(OWN_STEPS):
            plan.steps.append(line)
    if not plan.passes() or not all(plan.passes()):
        raise ValueError('the compiler does not tell how it preprocesses the file')
    return plan


def with_threads(words: Iterable[str], threads: int | None = None) -> list[str]:
    """Return the words with each way to write --threads as one word, and set to `threads` if that is given."""
    joined: list[str] = []
    for word in words:
        if joined[-1:] in (['--threads'], ['-t']) and word.isdigit():
            word = joined.pop() + '=' + word
        found = re.fullmatch(r'(?:--threads=|-t=?)(\d+)', word)
        is_a_value = joined and re.fullmatch(r'-X\w+|--\w+-options', joined[-1])
        joined.append(f'{NVCC_THREADS}{threads or found[1]}' if found and not is_a_value else word)
    return joined


def words_of_variables(environment: Mapping[str, str]) -> list[list[str]]:
    """Return the words that nvcc puts before its arguments, and those that it puts after them."""
    return [words_of(environment.get(name, '')) for name in FLAG_VARIABLES]


def words_of(variable: str) -> list[str]:
    """Split the value of a variable into words, and keep their quotes."""
    return re.findall(r'''(?:\\.|"(?:\\.|[^"])*"|'[^']*'|\S)+''', variable)
