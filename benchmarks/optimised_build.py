"""Install an optimised PyTorch with MKL from source, and time it against the official wheel of the same release.

source_install.py --optimised calls this. It may be stopped at any time: the next call goes on from the cache.
conda-forge's build with OpenBLAS is timed against the same wheel.
"""
import json
import subprocess
import sys
from pathlib import Path

from eb_pytorch.demo import prebuilt

HERE = Path(__file__).resolve().parent
NAME, VERSION, GOAL = 'PyTorch-2.6.0-optimised', '2.6.0', 0.95
WHEEL, OPENBLAS = '/opt/wheel', '/opt/openblas'


def command(folder, *arguments):
    return json.loads(subprocess.check_output(
        [folder / 'run', 'PYTHONPATH=/site/plugin', 'python', '-m', 'eb_pytorch', *arguments, '--format=json']))


def fetch_the_others(folder):
    root = folder / 'root'
    subprocess.run([folder / 'run', 'python3', '-m', 'venv', '--clear', '--without-pip', WHEEL], check=True)
    subprocess.run([sys.executable, '-m', 'pip', 'install', '-q', '--python-version=3.13', '--only-binary=:all:',
                    '--no-compile', f'--target={root}{WHEEL}/lib/python3.13/site-packages', f'torch=={VERSION}',
                    'numpy'], check=True)
    subprocess.run([folder / 'run', f'{WHEEL}/bin/python', '-c', 'import torch'], check=True)  # writes its .pyc files
    # EasyBuild's OpenBLAS runs on OpenMP. The default one of conda-forge has threads of its own, and is far slower.
    prebuilt.install_conda_packages([f'pytorch =={VERSION} {prebuilt.BUILDS[VERSION]}', 'libopenblas * openmp_*'],
                                    Path(f'{root}{OPENBLAS}'), folder / 'packages')
    (folder / 'others-ready').touch()


def show_the_compile(folder):
    """The compile may have been spread over several runs, so each file counts from the last one that compiled it."""
    reports = [command(folder, 'report', run['id']) for run in command(folder, 'list') if run['name'] == NAME]
    compiled = {file['output']: file for report in reports if report['compile'] for file in report['compile']['files']
                if file['status'] == 'compiled'}
    print(f'{len(compiled)} files were compiled in {len(reports)} runs, in '
          f'{sum(file["cpu_seconds"] for file in compiled.values()):.0f} s of CPU time; the largest needed '
          f'{max(file["peak_memory_bytes"] for file in compiled.values()) / 2**30:.1f} GiB')
    print('features:', reports[-1]['features'])
    print('warnings:', [check['text'] for check in reports[-1]['checks'] if check['status'] == 'warning'])


def main(folder, eb_options):
    """Return whether the build has reached the goal."""
    if not (folder / 'optimised-ready').exists():
        subprocess.run([HERE / 'optimised_root.sh', folder], check=True)
    if not (folder / 'others-ready').exists():
        fetch_the_others(folder)
    if not (folder / f'root/site/prefix/modules/all/PyTorch/{VERSION}-optimised.lua').exists():
        subprocess.run([folder / 'eb', 'EB_PYTORCH_MKL=on', 'EB_PYTORCH_RESUME=1', f'EB_PYTORCH_REFERENCE={WHEEL}',
                        f'/site/{NAME}.eb', *eb_options], check=True)
    show_the_compile(folder)
    ours, openblas = (command(folder, 'bench', torch, '--against', WHEEL) for torch in (f'/site/{NAME}.eb', OPENBLAS))
    print(f'{"workload":28} threads   MKL  OpenBLAS')
    of_openblas = {(one['name'], one['threads']): one['ratio'] for one in openblas['workloads']}
    for one in ours['workloads']:
        print(f'{one["name"]:28} {one["threads"]:7} {one["ratio"] or 0:5.2f} '
              f'{of_openblas.get((one["name"], one["threads"])) or 0:9.2f}')
    print(f'{"all":36} {ours["ratio"]:5.2f} {openblas["ratio"]:9.2f}', *filter(None, (ours['note'], openblas['note'])))
    return ours['ratio'] >= GOAL
