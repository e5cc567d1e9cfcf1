"""Real limits for a command that a test starts. They need root."""
import os
import shlex
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from eb_pytorch.machine import cgroups


def may_limit(controller):
    found = cgroups.find(controller)
    if os.geteuid() or not found.folders:
        return False
    return found.version == 1 or controller in (found.folders[0] / 'cgroup.subtree_control').read_text().split()


@contextmanager
def cgroup(controller, limit):
    """Yields the words that start a command in a new cgroup below our own."""
    found = cgroups.find(controller)
    folder = found.folders[0] / f'eb-pytorch-test-{os.urandom(4).hex()}'
    folder.mkdir()
    try:
        is_v1_memory = (controller, found.version) == ('memory', 1)
        (folder / ('memory.limit_in_bytes' if is_v1_memory else f'{controller}.max')).write_text(str(limit))
        for no_swap in filter(Path.exists, (folder / 'memory.swappiness', folder / 'memory.swap.max')):
            no_swap.write_text('0')
        yield ['sh', '-c', 'echo $$ > "$0/cgroup.procs" && exec "$@"', folder]
    finally:
        while pids := (folder / 'cgroup.procs').read_text().split():
            for pid in pids:
                with suppress(ProcessLookupError):
                    os.kill(int(pid), 9)
            time.sleep(0.1)
        folder.rmdir()


# Root is then bound by the permissions of files, as any user is.
AS_A_USER = ['setpriv', '--bounding-set=-dac_override,-fowner,-chown']


def with_mount(*arguments):
    """The words that start a command which alone sees this mount."""
    return ['unshare', '--mount', 'sh', '-c', f'mount {shlex.join(map(str, arguments))} && exec "$@"', 'sh']
