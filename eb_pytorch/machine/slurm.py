"""Ask Slurm about the job that this process runs in, and have it queued again."""
from __future__ import annotations

import math
from collections.abc import Mapping

from eb_pytorch import units
from eb_pytorch.errors import UserError
from eb_pytorch.machine import host


def job(environ: Mapping[str, str]) -> str | None:
    """Return the name by which Slurm's commands know this job, or None outside one.

    One task of an array has the id of the whole array as its own, and Slurm would take that for all of them.
    """
    array, task = environ.get('SLURM_ARRAY_JOB_ID'), environ.get('SLURM_ARRAY_TASK_ID')
    return environ.get('SLURM_JOB_ID') and (f'{array}_{task}' if array and task else environ['SLURM_JOB_ID']) or None


def restarts(environ: Mapping[str, str]) -> int:
    count = environ.get('SLURM_RESTART_COUNT', '')
    return int(count) if count.isdecimal() else 0


def seconds_left(job_id: str) -> float | None:
    """Return the time that Slurm gives the job, or None if it does not tell.

    A heterogeneous job has a line for each part, and ends with the first of them.
    """
    lines = (host.output_of('squeue', '--noheader', f'--jobs={job_id}', '--format=%L') or '').split()
    try:
        return min(math.inf if line == 'UNLIMITED' else units.parse_duration(line) for line in lines)
    except ValueError:
        return None


def allow_requeue(job_id: str) -> bool:
    """Allow the job to be requeued, which a site can have off by default.

    Return whether it can be: one without a batch script cannot.
    """
    shown = host.output_of('scontrol', 'show', 'job', job_id) or ''
    return 'BatchFlag=0' not in shown and (
        'Requeue=0' not in shown or host.output_of('scontrol', 'update', f'JobId={job_id}', 'Requeue=1') is not None)


def submit(*options: str) -> str:
    """Submit a job, and return its id."""
    import subprocess
    try:
        ended = subprocess.run(['sbatch', '--parsable', *options], capture_output=True, text=True, errors='replace')
    except FileNotFoundError:
        raise UserError('There is no sbatch in PATH. Run this on a node that can submit Slurm jobs.') from None
    if ended.returncode:
        raise UserError(f'Slurm refuses the job: {" ".join(ended.stderr.split())}. Change what --sbatch asks for.')
    return ended.stdout.strip().partition(';')[0]


def place_in_the_array(environ: Mapping[str, str]) -> tuple[int, int]:
    """Return this task's place in its array, from 0, and the number of tasks."""
    count = int(environ.get('SLURM_ARRAY_TASK_COUNT') or 1)
    return int(environ.get('SLURM_ARRAY_TASK_ID') or 0) % count, count


def cancel_waiting_tasks(environ: Mapping[str, str]) -> None:
    """Cancel the tasks of this job's array that have not started."""
    if array := environ.get('SLURM_ARRAY_JOB_ID'):
        host.output_of('scancel', '--state=PENDING', array)


def requeue(job_id: str) -> bool:
    """Queue the job again, and return whether that worked. Slurm then sends SIGTERM to all of the job."""
    return host.output_of('scontrol', 'requeue', job_id, timeout=60) is not None
