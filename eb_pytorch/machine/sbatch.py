"""Submit Slurm jobs with the options that a user has given, and those that the jobs need."""
from __future__ import annotations

import argparse
import re
import subprocess
from collections.abc import Mapping, Sequence

from eb_pytorch.errors import UserError

# Slurm sets these only in some jobs, so a job would else keep those of the one that has submitted it.
_OF_THIS_JOB = re.compile(r'SLURM_(ARRAY_\w+|MEM_PER_\w+|RESTART_COUNT|CPUS_PER_TASK)')
_GPU_OPTIONS = ('--gpus', '--gpus-per-node', '--gpus-per-socket', '--gpus-per-task')


def with_what_is_needed(options: Sequence[str], environ: Mapping[str, str], needs_a_gpu: bool) -> list[str]:
    """Return the options so that the job gets this whole environment, and a GPU if it needs one."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument('-G', *_GPU_OPTIONS, dest='gpus', nargs='?')
    parser.add_argument('--gres', nargs='?', default=environ.get('SBATCH_GRES'))
    for name in ('--tres-per-task', '--export'):
        parser.add_argument(name, nargs='?')
    given = parser.parse_known_args(options)[0]
    exported = [word for word in (given.export or '').split(',') if word.upper() not in ('', 'ALL')]
    if {'NONE', 'NIL'} & {word.upper() for word in exported}:
        raise UserError(f'The jobs need the environment of this command. Remove --export={given.export} from --sbatch.')
    has_gpus = (given.gpus or any(name.startswith('SBATCH_GPUS') for name in environ) or given.gres == 'none'
                or re.search(r'(^|[,/:])(gpu|mps|shard)\b', f'{given.gres or ""},{given.tres_per_task or ""}'))
    added = [f'--export={",".join(["ALL", *exported])}']
    if needs_a_gpu and not has_gpus:
        added.append(f'--gres={",".join(filter(None, [given.gres, "gpu:1"]))}')
    return [*options, *added]


def submit(options: Sequence[str], environ: Mapping[str, str]) -> tuple[str, list[str]]:
    """Submit a job. Return its id, and the options that send another job to the same cluster."""
    try:
        ended = subprocess.run(['sbatch', '--parsable', *options], capture_output=True, text=True, errors='replace',
                               env={name: value for name, value in environ.items() if not _OF_THIS_JOB.fullmatch(name)})
    except FileNotFoundError:
        raise UserError('There is no sbatch in PATH. Run this on a node that can submit Slurm jobs.') from None
    job, _, cluster = ended.stdout.strip().rpartition('\n')[2].partition(';')
    if not job:
        raise UserError(f'Slurm refuses the job: {" ".join(ended.stderr.split())}. Change what --sbatch asks for.')
    return job, [f'--clusters={cluster}'] if cluster else []
