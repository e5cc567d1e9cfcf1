"""Ask Slurm about the job that this process runs in, and have it queued again."""
from __future__ import annotations

import math
import re
from collections.abc import Mapping
from functools import cache

from eb_pytorch import units
from eb_pytorch.machine import host

_OF_THE_JOB = re.compile(r'(SLURM|PBS|LSB)_\w+|NCPUS')


@cache
def job_variables() -> dict[str, str]:
    """Return the batch system's variables as this process was started with them. A site's hook may unset them."""
    found = {name: value for name, value in host.initial_environment().items() if _OF_THE_JOB.fullmatch(name)}
    if restarts(found) and job(found) and ' Restarts=0 ' in (_ask('scontrol', 'show', 'job', job(found) or '') or ''):
        del found['SLURM_RESTART_COUNT']  # it is inherited from the job that submitted this one
    return found


def with_job_variables(environ: Mapping[str, str]) -> dict[str, str]:
    """Return the environment with `job_variables` in place of what it has for the batch system."""
    return {**{name: value for name, value in environ.items() if not _OF_THE_JOB.fullmatch(name)}, **job_variables()}


def job(environ: Mapping[str, str]) -> str | None:
    """Return the name by which Slurm's commands know this job, or None outside one.

    One task of an array has the id of the whole array as its own, and Slurm would take that for all of them. For any
    other job, the array's variables may be inherited from the job that submitted it.
    """
    own, task = environ.get('SLURM_JOB_ID'), environ.get('SLURM_ARRAY_TASK_ID')
    return f'{own}_{task}' if own and task and own == environ.get('SLURM_ARRAY_JOB_ID') else own or None


def restarts(environ: Mapping[str, str]) -> int:
    count = environ.get('SLURM_RESTART_COUNT', '')
    return int(count) if count.isdecimal() else 0


def seconds_left(job_id: str) -> float | None:
    """Return the time that Slurm gives the job, or None if it does not tell.

    A heterogeneous job has a line for each part, and ends with the first of them.
    """
    lines = (_ask('squeue', '--noheader', f'--jobs={job_id}', '--format=%L') or '').split()
    try:
        return min(math.inf if line == 'UNLIMITED' else units.parse_duration(line) for line in lines)
    except ValueError:
        return None


def allow_requeue(job_id: str) -> bool:
    """Allow the job to be requeued, which a site can have off by default.

    Return whether it can be: one without a batch script cannot.
    """
    shown = _ask('scontrol', 'show', 'job', job_id) or ''
    return 'BatchFlag=0' not in shown and (
        'Requeue=0' not in shown or _ask('scontrol', 'update', f'JobId={job_id}', 'Requeue=1') is not None)


def place_in_the_array(environ: Mapping[str, str]) -> tuple[int, int]:
    """Return this task's place in its array, from 0, and the number of tasks."""
    count = int(environ.get('SLURM_ARRAY_TASK_COUNT') or 1)
    return int(environ.get('SLURM_ARRAY_TASK_ID') or 0) % count, count


def cancel_waiting_tasks(environ: Mapping[str, str]) -> None:
    """Cancel the tasks of this job's array that have not started."""
    if array := environ.get('SLURM_ARRAY_JOB_ID'):
        _ask('scancel', '--state=PENDING', array)


def requeue(job_id: str) -> bool:
    """Queue the job again, and return whether that worked. Slurm then sends SIGTERM to all of the job."""
    return _ask('scontrol', 'requeue', job_id, timeout=60) is not None


def _ask(*command: str, timeout: float = 20) -> str | None:
    """Run a command of Slurm in the job's own environment: a hook may have unset SLURM_CONF, or changed PATH."""
    return host.output_of(*command, timeout=timeout, environment=host.initial_environment())
