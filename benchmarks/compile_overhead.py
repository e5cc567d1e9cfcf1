"""What the launcher and the gate add to a compile, ccache aside, and what share of a real build's CPU time that is.

usage: python benchmarks/compile_overhead.py [RUN]

RUN is a record of a build with an empty cache, as source_install.py leaves one. Exit status 1: the share is over 1%.
"""
import math
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from eb_pytorch.cli import common
from eb_pytorch.compiling import launcher_copy
from eb_pytorch.compiling.admission import Admission
from eb_pytorch.compiling.gate import Gate
from eb_pytorch.compiling.inputs import Inputs
from eb_pytorch.compiling.misses import Misses
from eb_pytorch.compiling.needs import Needs
from eb_pytorch.compiling.progress import Progress
from eb_pytorch.compiling.tasks import Task
from eb_pytorch.compiling.tracker import Tracker
from eb_pytorch.errors import Guard
from eb_pytorch.machine.disks import BUILD, TEMPORARY, Watch
from eb_pytorch.records.model import Facts
from eb_pytorch.records.recorder import Recorder
from eb_pytorch.units import GIB

FILES, SECONDS = 500, 30


def cpu_seconds_of(work):
    """Of this process, which has the gate, and of all that it starts."""
    before = sum(os.times()[:4])
    work()
    return sum(os.times()[:4]) - before


def measure(folder):
    """CPU seconds for each file, and for each second that two compiles run. `env` stands in for ccache."""
    guard = Guard(sys.exit)
    recorder = Recorder(guard)
    recorder.begin(folder / 'store', 'benchmark')
    tracker = Tracker(Progress({}), Misses([], Facts(), 0), None, Watch({BUILD: folder, TEMPORARY: folder}), recorder,
                      say=len)
    tracker.planned(Task(f'{number}.c', f'{number}.o') for number in range(FILES))
    gate = Gate(folder, Admission(8 * GIB, Needs({})), tracker, Inputs(folder / 'unseen'), recorder.now, guard)
    launcher = launcher_copy.install(folder / 'launcher', launcher_copy.LauncherSettings(
        gate.address, 2, str(folder), {'program': 'env', 'salt': '', 'variables': {}, 'unset': []}))
    flags = [f'-DOPTION_{number}' for number in range(100)]

    def compile_all(*prefix):
        for number in range(FILES):
            subprocess.run([*prefix, 'true', *flags, '-o', f'{number}.o', '-c', f'{number}.c'], cwd=folder, check=True)

    def wait_for_two(*prefix):
        for process in [subprocess.Popen([*prefix, 'sh', '-c', f'sleep {SECONDS}'], cwd=folder) for _ in range(2)]:
            process.wait()

    each_file, each_second = (cpu_seconds_of(partial(work, launcher, '--')) - cpu_seconds_of(partial(work, 'env'))
                              for work in (compile_all, wait_for_two))
    gate.close()
    recorder.end('success')
    return each_file / FILES, each_second / SECONDS


def main(run):
    with tempfile.TemporaryDirectory() as folder:
        each_file, each_second = measure(Path(folder))
    print(f'{each_file * 1000:.0f} ms of CPU time for each file, and {each_second:.2%} of a core while compiles run')
    if not run:
        return 0
    (step,) = (step for step in run.steps if step.name == 'build')
    added = each_file * run.compile.done + each_second * step.wall_seconds
    share = added / (step.cpu_seconds or math.nan)
    print(f'for {run.compile.done} files in {step.wall_seconds:.0f} s that is {added:.0f} s, '
          f"{share:.2%} of that build's {step.cpu_seconds:.0f} s of CPU time")
    return int(not share < 0.01)


if __name__ == '__main__':
    sys.exit(main(common.find_run(common.open_store(), sys.argv[1]) if sys.argv[1:] else None))
