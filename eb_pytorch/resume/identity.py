"""Tell whether two runs made the same build and tested it in the same way, so that passes of one count for the other.

A list of the variables that matter would never be complete. So everything counts, but for what is known to change
from job to job without effect. What we have not thought of makes the suites run again, never the other way.
"""
from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from eb_pytorch import units
from eb_pytorch.settings import SECRET

Fingerprint = Mapping[str, Mapping[str, str]]
"""Digests by topic and name. Only equality matters, and a value may be a secret."""

# A fingerprint has FORMAT under this topic. Raise it when the results that were kept so far may be stale.
FORMAT_TOPIC, FORMAT = 'release', {'format': '3'}
VARIABLES_TOPIC = 'environment'

WITHOUT_EFFECT = re.compile('|'.join([
    # batch systems and MPI launchers
    r'(SLURM|SLURMD|SBATCH|SRUN|SALLOC|PBS|LSB|LSF|SGE|PMI|PMIX|HYDRA|I_MPI_HYDRA)_.*',
    r'ENVIRONMENT|NCPUS|JOB_(ID|NAME)|(OMPI|PRTE)_MCA_plm_slurm_args',
    # the login and the shell
    r'(SSH|SUDO|XDG_SESSION|DBUS|TMUX|TERM|HIST|KRB5).*|XDG_RUNTIME_DIR|_|PWD|OLDPWD|SHLVL|HOST|HOSTNAME|DISPLAY',
    r'STY|WINDOW|WINDOWID|COLORTERM|COLUMNS|LINES|LS_COLORS|PS1|PROMPT_COMMAND|MAIL|INVOCATION_ID|JOURNAL_STREAM',
    r'TMP|TEMP|TMPDIR',
    # the books of the modules tool; what the modules set counts
    r'_ModuleTable.*|__LMOD_.*|__MODULES_.*',
    # settings whose effect shows in the commands and in other variables
    r'(EASYBUILD|EB_PYTORCH|EBPYTORCH|CCACHE)_.*',
    # how much runs at once, and which GPUs: their kinds count instead
    r'MAX_JOBS|OMP_NUM_THREADS|TORCHINDUCTOR_COMPILE_THREADS|CUDA_VISIBLE_DEVICES',
]))
# Slurm sets these to the same as CUDA_VISIBLE_DEVICES.
OTHER_GPU_LISTS = ('GPU_DEVICE_ORDINAL', 'ROCR_VISIBLE_DEVICES', 'ZE_AFFINITY_MASK')
SEARCH_PATHS = ('PATH', 'LD_LIBRARY_PATH', 'LIBRARY_PATH', 'PYTHONPATH')
_CHOICE_OF_SUITES = re.compile(r'\s(?:-i|--include|-x|--exclude)(?:\s+\w[\w/-]*(?!\S))+')


class Command(NamedTuple):
    text: str
    environment: Mapping[str, str]


class Places(NamedTuple):
    """What is named differently in each run."""
    build_folders: Sequence[str]
    """eb's build folder, with its links resolved and as it is given."""
    temporary_folder: str
    job_id: str | None

    def removed_from(self, text: str) -> str:
        for folder in self.build_folders:
            text = text.replace(folder, '<build>')
        text = re.sub(rf'''{re.escape(self.temporary_folder)}(/[^/:;\s'"]+)?''', '<tmp>', text)
        if self.job_id and len(self.job_id) > 3 and '/' in text:  # a site's scratch folder
            text = re.sub(rf'(?<!\d){re.escape(self.job_id)}(?!\d)', '<job>', text)
        return text


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors='surrogateescape')).hexdigest()[:20]


def fingerprint(described: Mapping[str, Mapping[str, str]]) -> Fingerprint:
    return {topic: {name: digest(value) for name, value in values.items()} for topic, values in described.items()}


def without_variables(whole: Fingerprint, ignored: Collection[str]) -> Fingerprint:
    return {topic: {name: value for name, value in values.items() if topic != VARIABLES_TOPIC or name not in ignored}
            for topic, values in whole.items()}


def of_commands(commands: Iterable[Command], places: Places) -> tuple[str, dict[str, str]]:
    """Return the text of the commands, and the values that each variable had for them."""
    texts, values = [], dict[str, list[str]]()
    for number, command in enumerate(commands):
        texts.append(' '.join(re.sub(r'\bMAX_JOBS=\S*', '', places.removed_from(command.text)).split()))
        gpus = command.environment.get('CUDA_VISIBLE_DEVICES')
        for name, value in command.environment.items():
            repeats_the_gpus = name in OTHER_GPU_LISTS and value == gpus
            if not (WITHOUT_EFFECT.fullmatch(name) or SECRET.search(name) or repeats_the_gpus):
                values.setdefault(name, []).append(f'{number}: {places.removed_from(value)}')
    return '\n'.join(texts), {name: '\n'.join(seen) for name, seen in values.items()}


def without_the_choice_of_suites(test_command: str) -> str:
    """Return the command without its -i and -x: a suite's result does not depend on which others run."""
    before, runner, arguments = test_command.rpartition('run_test.py')
    return before + runner + _CHOICE_OF_SUITES.sub('', arguments) if runner else test_command


def chosen_suites(test_command: str) -> list[str]:
    """Return the names after each -i of the command."""
    choices = map(str.split, _CHOICE_OF_SUITES.findall(test_command.rpartition('run_test.py')[2]))
    return [' '.join(sorted(names)) for option, *names in choices if option in ('-i', '--include')]


def folders_of_modules(environment: Mapping[str, str], before: Mapping[str, str], places: Places) -> dict[str, str]:
    """Return the folders that the loaded modules provide, by a name for each. `before` is without those modules."""
    roots = {name.removeprefix('EBROOT'): folder for name, folder in environment.items() if name.startswith('EBROOT')}
    # A module that EasyBuild did not make may only add to the search paths.
    added = {folder: folder for name in SEARCH_PATHS for folder in environment.get(name, '').split(os.pathsep)
             if folder not in before.get(name, '').split(os.pathsep)
             and not f'{folder}/'.startswith(tuple(f'{root}/' for root in roots.values()))}
    return {name: folder for name, folder in {**roots, **added}.items()
            if os.path.isabs(folder) and folder != '/' and not places.removed_from(folder).startswith('<')}


def joined(*descriptions: Mapping[str, Mapping[str, str]]) -> dict[str, dict[str, str]]:
    """Return one description of a build with the values of all, for what was looked at more than once."""
    result: dict[str, dict[str, str]] = {}
    for topic, values in (item for description in descriptions for item in description.items()):
        own = result.setdefault(topic, {})
        own.update({name: f'{own.get(name, "")}\n{value}' for name, value in values.items()})
    return result


def differences(earlier: Fingerprint, now: Fingerprint) -> str:
    found = []
    for topic, values in now.items():
        before = earlier.get(topic, {})
        if changed := sorted(name for name in {*values, *before} if values.get(name) != before.get(name)):
            found.append(f'{topic} ({units.some_of(changed)})')
    return ', '.join(found)
