"""The one table of settings. Each is the variable EB_PYTORCH_<NAME>, and most are easyconfig parameters too."""
from __future__ import annotations

import os
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Callable, NamedTuple

from eb_pytorch import units
from eb_pytorch.errors import UserError

PREFIX = 'EB_PYTORCH_'
# The value of a variable or an option with such a name is never written down.
SECRET = re.compile(r'TOKEN|SECRET|PASSW|CREDENTIAL|_KEY$')


class Settings(NamedTuple):
    """The value of every setting, parsed or at its default. TABLE says what each means."""
    store: Path
    cpus: int | None = None
    memory: int | None = None
    max_jobs: int | None = None
    custom_opts: tuple[str, ...] = ()
    acl: str = 'auto'
    mkl: bool | None = None
    """None is off too, but with advice on what MKL would gain."""
    reference: str = ''
    downstream: str = 'auto'
    runner: str = 'auto'
    idle_timeout: float = 30 * 60
    time_limit: float | None = None
    resume: bool = False
    estimator: Path | None = None
    ccache: str | Path = 'auto'
    requeue: int = 0
    gpus: tuple[int, int] | None = None
    check: str = 'warn'
    skip: Path | None = None
    resume_ignores: tuple[str, ...] = ()
    core_files: Path | None = None

    @property
    def insists_on_ccache(self) -> bool:
        return self.ccache not in ('auto', 'off')


def _one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.strip().lower() not in choices:
            raise ValueError(f'give one of {", ".join(choices)}')
        return text.strip().lower()
    return parse


def _switch(text: str) -> bool:
    return _one_of('1', '0', 'on', 'off', 'true', 'false', 'yes', 'no')(text) in ('1', 'on', 'true', 'yes')


def _positive_duration(text: str) -> float:
    seconds = units.parse_duration(text)
    if seconds <= 0:
        raise ValueError('give a duration above zero')
    return seconds


def _duration_or_off(text: str) -> float:
    return float('inf') if text.strip().lower() == 'off' else _positive_duration(text)


def _times(text: str) -> int:
    if not re.fullmatch(r'[0-9]{1,4}', text.strip()):
        raise ValueError('give a number of times, such as 3, or 0')
    return int(text)


def _path(text: str) -> Path:
    try:
        return Path(os.path.abspath(os.path.expanduser(text)))  # absolute, as eb changes its working folder
    except FileNotFoundError:
        raise ValueError('the working folder is gone; change to another, or give a whole path') from None


def _ccache(text: str) -> str | Path:
    if '/' in text:
        return _path(text)
    try:
        return 'auto' if text.strip().lower() == 'auto' else 'on' if _switch(text) else 'off'
    except ValueError:
        raise ValueError('give auto, on, off, or a folder with a / in its name') from None


def _python_file(text: str) -> Path:
    if not os.path.isfile(_path(text)):
        raise ValueError('give the path of a Python file that defines estimate(suite, default)')
    return _path(text)


def _list_of_cases(text: str) -> Path:
    if not (os.path.isfile(_path(text)) and os.access(_path(text), os.R_OK)):
        raise ValueError("give the path of a file of cases, such as 'eb-pytorch failures --format skip' writes")
    return _path(text)


def _options(text: str) -> tuple[str, ...]:
    advice = 'give NAME=VALUE options with spaces between them, quoted as in a shell'
    try:
        options = tuple(shlex.split(text))
    except ValueError:
        raise ValueError(f'a quote is not closed; {advice}') from None
    for option in options:
        if not re.match(r'[A-Za-z_][A-Za-z0-9_]*=', option):
            raise ValueError(f'{option!r} is no option; {advice}')
    return options


def _names_of_variables(text: str) -> tuple[str, ...]:
    if not re.fullmatch(r'[\w\s,]*', text):
        raise ValueError('give the whole names of variables, with spaces or commas between them')
    return tuple(re.findall(r'\w+', text))


class Setting(NamedTuple):
    """The definition of one setting. If it is `per_build`, an easyconfig can set it too."""
    name: str
    parse: Callable[[str], Any]
    meaning: str
    per_build: bool = True

    @property
    def variable(self) -> str:
        return PREFIX + self.name.upper()

    @property
    def parameter(self) -> str:
        return self.variable.lower()

    def is_path(self, given: object) -> bool:
        return self.parse in (_path, _python_file, _list_of_cases) or (self.parse is _ccache and '/' in str(given))


TABLE = (
    Setting('store', _path, 'Folder of run records', per_build=False),
    Setting('cpus', units.parse_count, 'CPUs that the job has, in place of those detected'),
    Setting('memory', units.parse_size, 'Memory that the job has, in place of what is detected'),
    Setting('gpus', units.parse_gpus, 'GPUs that the job has, in place of those detected: 4x80G, or 0'),
    Setting('max_jobs', units.parse_count, 'MAX_JOBS for the build and for every suite'),
    Setting('custom_opts', _options, 'Options that the hooks file merges into custom_opts', per_build=False),
    Setting('acl', _one_of('auto', 'on', 'off'), 'Build with the Arm Compute Library: auto, on or off'),
    Setting('mkl', _switch, "Build with Intel's MKL on x86-64: on or off"),
    Setting('reference', str.strip, 'Module, easyconfig or Python whose torch each install is timed against'),
    Setting('ccache', _ccache, 'Cache the compile: auto, on, off, or the folder of the cache'),
    Setting('downstream', _one_of('auto', 'off'), 'Size and cache the compile of software that depends on PyTorch',
            per_build=False),
    Setting('check', _one_of('warn', 'stop', 'off'), 'What a failed check of the node does: warn, stop or off'),
    Setting('runner', _one_of('auto', 'parallel', 'stock'), 'What schedules the test suites: auto, parallel or stock'),
    Setting('skip', _list_of_cases, 'File of the cases to skip, each with its reason'),
    Setting('core_files', _path, 'Folder for the core files of crashed tests; without one, none are written'),
    Setting('idle_timeout', _duration_or_off, 'Time after which an idle test process is stopped, or off'),
    Setting('time_limit', _duration_or_off, "Time that eb may run, in place of the job's limit, or off"),
    Setting('resume', _switch, 'Reuse the tests that passed in an unfinished run of the same build'),
    Setting('resume_ignores', _names_of_variables, 'Variables that may differ between a run and its resume'),
    Setting('requeue', _times, 'How many times a Slurm job may queue itself again at its time limit'),
    Setting('estimator', _python_file, "Python file with the site's own estimates of suites", per_build=False),
)


def load(environ: Mapping[str, str], parameters: Mapping[str, object] | None = None, folder: str = '') -> Settings:
    """Read the settings from variables and easyconfig parameters. A variable wins, and an empty value is ignored.

    A relative path starts from `folder`, or else from the working folder.
    """
    state = environ.get('XDG_STATE_HOME', '')
    values: dict[str, Any] = {'store': _path(state if os.path.isabs(state) else '~/.local/state') / 'eb-pytorch'}
    for setting in TABLE:
        for origin, given in ((setting.parameter, (parameters or {}).get(setting.parameter)),
                              (setting.variable, environ.get(setting.variable))):
            if given is not None and str(given).strip():
                text = os.path.join(folder, os.path.expanduser(str(given))) if setting.is_path(given) else str(given)
                values[setting.name] = parse_named(origin, text, setting.parse)
    return Settings(**values)


def parse_named(origin: str, text: str, parse: Callable[[str], Any]) -> Any:
    try:
        return parse(text)
    except ValueError as error:
        raise UserError(f'{origin}={text!r} is not valid: {error}.') from None


def misspellings(environ: Mapping[str, str]) -> list[str]:
    """Return a warning for each variable that has our prefix and is not a setting."""
    known = [setting.variable for setting in TABLE]
    unknown = sorted(name for name in environ if name.startswith(PREFIX) and name not in known)
    if not unknown:
        return []
    from difflib import get_close_matches
    return [f'{name} is not a setting, and is ignored. Did you mean {get_close_matches(name, known, 1, 0)[0]}?'
            for name in unknown]
