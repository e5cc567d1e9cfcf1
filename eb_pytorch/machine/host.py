"""Probes of the machine: who it is, what it has, and whether a process lives."""
from __future__ import annotations

import os
import re
import resource
import sys
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from eb_pytorch.machine.kernel_files import read

# Allowances. A suite is three processes, with threads for OpenMP, BLAS and autograd. eb follows two of its logs.
TASKS_FOR_A_SUITE, FILES_FOR_A_SUITE = 16, 4


def name() -> str:
    return os.uname().nodename


def user() -> str:
    import pwd
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return str(os.getuid())


def operating_system() -> str | None:
    named = re.search(r'(?m)^PRETTY_NAME="?([^"\n]+)', read(Path('/etc/os-release')) or '')
    return named[1] if named else None


def pid_space() -> str | None:
    """Return a name for this boot and this pid namespace, in which a pid has its meaning.

    The host name will not do, as containers can share one.
    """
    try:
        return f'{read(Path("/proc/sys/kernel/random/boot_id"))} {os.readlink("/proc/self/ns/pid")}'
    except OSError:
        return None


def process_start(pid: int) -> int | None:
    """Return the clock tick at which a living process began. With it, a reused pid is not taken for the old one.

    Records hold this number. psutil's create_time() moves when the clock is set.
    """
    fields = (read(Path(f'/proc/{pid}/stat')) or '').rpartition(') ')[2].split()
    return int(fields[19]) if len(fields) > 19 and fields[0] not in 'ZX' else None


def cpu_model() -> str:
    text = read(Path('/proc/cpuinfo')) or ''
    if named := re.search(r'(?m)^(?:model name|cpu)\s*: (.+)', text):
        return ' '.join(named[1].split())
    # Arm kernels give numbers only.
    return ' '.join([os.uname().machine, *re.findall(r'(?m)^CPU (?:implementer|part)\s*: (.+)', text)[:2]])


def cpu_type() -> str:
    """Return a text that is the same on nodes with equal CPUs.

    It is finer than the model, which a virtual machine may give as just "AMD EPYC".
    """
    text = read(Path('/proc/cpuinfo')) or ''
    fields = re.findall(r'(?m)^(?:vendor_id|cpu family|model|model name|cpu|CPU implementer|CPU part)\s*: .+', text)
    return ' '.join([cpu_model(), *sorted(set(fields))])


@cache
def initial_environment() -> dict[str, str]:
    """Return the variables that this process was started with, whatever a hook or a module has done to them since."""
    return variables_in(read(Path('/proc/self/environ')) or '') or dict(os.environ)


def variables_in(text: str) -> dict[str, str]:
    """Return the variables in a text such as `env -0` prints."""
    return dict(entry.split('=', 1) for entry in text.split('\0') if '=' in entry)


def job_id(environ: Mapping[str, str]) -> str | None:
    return next(filter(None, map(environ.get, ('SLURM_JOB_ID', 'PBS_JOBID', 'LSB_JOBID'))), None)


def output_of(*command: str, timeout: float = 20, environment: Mapping[str, str] | None = None,
              must_succeed: bool = True) -> str | None:
    """Return what a command prints, or None if it fails."""
    import subprocess
    try:
        return subprocess.run(command, capture_output=True, text=True, errors='replace', timeout=timeout,
                              check=must_succeed, stdin=subprocess.DEVNULL, env=environment).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return None


def suites_that_ulimits_allow() -> int:
    """Return how many suites can run at once within the ulimits, but never fewer than in stock's pool."""
    tasks, files = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_NPROC, resource.RLIMIT_NOFILE))
    allowed = [limit // each for limit, each in ((tasks, TASKS_FOR_A_SUITE), (files, FILES_FOR_A_SUITE)) if limit > 0]
    return max(3, min(allowed, default=sys.maxsize))
