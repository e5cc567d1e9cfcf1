"""Measure how the time and the memory of one CUDA file grow with its architectures and with nvcc's --threads.

usage: python benchmarks/cuda_widths.py FOLDER [FILE]      (as root, after `source_install.py FOLDER --cuda`)
"""
import os
import re
import subprocess
import sys
import time
from pathlib import Path

from eb_pytorch.machine import resident
from eb_pytorch.units import GIB

BUILD = '/site/cuda-build/PyTorch/2.6.0/system-system-kernels/pytorch-v2.6.0/build'
ARCHITECTURES = (80, 90, 86, 75)
WIDTHS = ((1, 1), (2, 1), (4, 1), (2, 2), (4, 4))


def command_of(folder, file):
    """Return the command in PyTorch's Ninja files, without our launcher and without its architectures."""
    commands = subprocess.check_output([folder / 'run', 'ninja', '-C', BUILD, '-t', 'commands'], text=True)
    (line,) = (line for line in commands.splitlines() if f'/{file} -o ' in line)
    return re.sub(r' -gencode \S+', '', line.partition(' -- ')[2])


def measure(folder, command):
    """Return the wall time, the CPU time and the peak of the memory of all its processes."""
    start, cpu_before, peak = time.monotonic(), sum(os.times()[2:4]), 0
    with subprocess.Popen([folder / 'run', 'bash', '-c', f'cd {BUILD} && {command}']) as process:
        while process.poll() is None:
            peak = max(peak, resident.Tree(os.getpid()).bytes_below(os.getpid()))
            time.sleep(0.1)
    if process.returncode:
        sys.exit('nvcc failed')
    return time.monotonic() - start, sum(os.times()[2:4]) - cpu_before, peak


def main(folder, file='FractionalMaxPool2d.cu'):
    command = command_of(folder := Path(folder).resolve(), file)
    for count, threads in WIDTHS:
        options = ''.join(f' -gencode arch=compute_{one},code=sm_{one}' for one in ARCHITECTURES[:count])
        wall, cpu, peak = measure(folder, f'{command}{options} --threads {threads}')
        print(f'{count} architectures, {threads} at once: {wall:.0f} s, {cpu:.0f} s of CPU time, {peak / GIB:.2f} GiB',
              flush=True)


if __name__ == '__main__':
    main(*sys.argv[1:]) if 2 <= len(sys.argv) <= 3 else sys.exit(__doc__)
