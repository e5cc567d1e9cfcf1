"""Compile some of PyTorch's CUDA files through eb and the plugin, and check the hits and misses of the cache.

`source_install.py --cuda` runs this. There are three builds, each in an empty build folder: with an empty cache, with
a full one, and with a line added to a header that all the files include, where only nvcc's pass for the host sees it.
"""
import json
import shutil
import subprocess
from pathlib import Path
from statistics import median

from eb_pytorch.compiling import needs
from eb_pytorch.demo import prebuilt
from eb_pytorch.units import GIB

HERE = Path(__file__).resolve().parent
EASYCONFIG, FILES = 'PyTorch-2.6.0-kernels.eb', 'cuda-files.txt'
TOOLKIT = """cuda-nvcc-impl cuda-version=12.6 cuda-cudart-dev cuda-cudart-static cuda-driver-dev cuda-nvrtc-dev
    cuda-nvtx cuda-nvml-dev cuda-profiler-api libcublas-dev libcufft-dev libcurand-dev libcusolver-dev
    libcusparse-dev""".split()
EDIT = '#ifndef __CUDA_ARCH__\nextern int edited;\n#endif\n'
# The third build only has to show the misses. So ccache starts `true` in place of nvcc, and stores nothing. The second
# has the same settings, which shows that they cause no miss.
ONLY_LOOK = ['CCACHE_PREFIX=true', 'CCACHE_READONLY=1', 'EB_PYTORCH_STORE=/site/other-store']


def prepare(folder):
    if not (folder / 'cuda-ready').exists():
        prebuilt.install_conda_packages(TOOLKIT, folder / 'root/opt/cuda', folder / 'packages')
        subprocess.run([HERE / 'cuda_root.sh', folder], check=True)
    for name in (EASYCONFIG, FILES):
        shutil.copy(HERE / name, folder / 'root/site')
    (folder / 'root/site/edit').write_text(EDIT)


def build(folder, eb_options, variables=(), *options):
    """Return the CUDA files of the run's report."""
    variables = ['EB_PYTORCH_CCACHE=/site/cuda-cache', *variables]
    subprocess.run([folder / 'eb', *variables, f'/site/{EASYCONFIG}', '--buildpath=/site/cuda-build', '--stop=build',
                    *eb_options, *options], check=True)
    report = json.loads(subprocess.check_output([folder / 'run', *variables, 'PYTHONPATH=/site/plugin',
                                                 'python', '-m', 'eb_pytorch', 'report', '--format=json']))
    files = [file for file in report['compile']['files'] if file['name'].endswith('.cu')]
    print(f'{sum(file["status"] == "cached" for file in files)} of {len(files)} CUDA files came from the cache. '
          f'They took {sum(file["cpu_seconds"] for file in files):.0f} s of CPU time', flush=True)
    return files


def show_by_kind(files):
    for kind in needs.KINDS:
        if own := [file for file in files if needs.kind_of(file['name']) == kind and file['status'] == 'compiled']:
            seconds, peaks = ([file[key] for file in own] for key in ('cpu_seconds', 'peak_memory_bytes'))
            print(f'{kind.name}: {len(own)} files; CPU time {min(seconds):.0f} to {max(seconds):.0f} s, median '
                  f'{median(seconds):.0f} s; peak memory {min(peaks) / GIB:.2f} to {max(peaks) / GIB:.2f} GiB, median '
                  f'{median(peaks) / GIB:.2f} GiB', flush=True)


def main(folder, eb_options):
    """Return whether every file was a hit in the second build, and none in the third."""
    prepare(folder)
    wanted = len((HERE / FILES).read_text().split())
    show_by_kind(build(folder, eb_options))
    again = build(folder, eb_options, ONLY_LOOK)
    edited = build(folder, eb_options, ONLY_LOOK, '--try-amend=prebuildopts=cat /site/edit >> c10/macros/Macros.h && ')
    return [file['status'] for file in again + edited] == ['cached'] * wanted + ['compiled'] * wanted
