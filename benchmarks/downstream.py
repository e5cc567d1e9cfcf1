"""Compile real software that depends on PyTorch through real `eb`, against a prebuilt PyTorch 2.6.0.

usage: python benchmarks/downstream.py torchvision | flash-attention  [--folder FOLDER]      (on Debian)

torchvision: the unchanged stock easyconfig, without its tests and its sanity check, as the other dependencies are
placeholders. Exit status 1: a C++ operator does not run, the second install takes under 95% of its files from the
cache or over a fifth of the CPU time, or the first costs over 5% more than without the plugin, apart from its look-ups
in the cache.

flash-attention (as root): six of its CUDA files, under a cgroup's memory limit. Exit status 1: the build without the
plugin is not OOM-killed, or ours fails, or compiles a file again after it has been killed half way.
"""
import argparse
import os
import re
import shutil
import signal
import sys
import tempfile
import urllib.request
from pathlib import Path

from eb_pytorch.demo import prebuilt
from eb_pytorch.demo.sandbox import Sandbox
from eb_pytorch.records import attachments
from eb_pytorch.records.store import Store

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / 'tests/support'))
import machine
import rig

TORCHVISION = rig.STOCK_EASYCONFIGS / 't/torchvision/torchvision-0.21.0-foss-2024a.eb'
FLASH_ATTENTION = Path(__file__).resolve().with_name('flash-attention-2.6.3-six.eb')
OPTIONS = ('--rpath', '--skip-test-step', '--skip-sanity-check', '--ignore-locks')
RUNS_AN_OPERATOR = """import torch, torchvision
boxes = torch.tensor([[0., 0, 10, 10], [1, 1, 10, 10], [20, 20, 30, 30]])
print(torch.ops.torchvision.nms(boxes, torch.tensor([.9, .8, .7]), .5).tolist())"""
MEMORY_LIMIT = 6 * 2**30


def download(url, target):
    if not target.exists():
        shutil.move(urllib.request.urlretrieve(url)[0], target)


def download_from_pypi(project, file, folder):
    """pip would run the setup.py."""
    page = urllib.request.urlopen(f'https://pypi.org/simple/{project}/').read().decode()
    download(re.search(rf'href="([^"]*/{re.escape(file)})#', page)[1], folder / file)


def add_to_module(world, name, *lines):
    (module,) = world.folder.glob(f'modules/{name}/*.lua')
    module.write_text('\n'.join([module.read_text(), *lines]))


def site_in(world, folder, plugin):
    shutil.rmtree(folder, ignore_errors=True)
    site = rig.Site(world, folder, plugin)
    del site.env['EASYBUILD_DISABLE_RPATH'], site.env['EASYBUILD_IGNORE_CHECKSUMS']
    return site


def cpu_seconds_of(process, site):
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(site.output)
    return usage.ru_utime + usage.ru_stime


def compile_of(site, easyconfig):
    state = site.command('report', easyconfig.name)['compile']
    return state, sum(file['cpu_seconds'] for file in state['files'])


def torchvision(folder):
    world = Sandbox(folder / 'world', rig.torch('2.6.0'))
    rig.add_placeholders(world, TORCHVISION)
    packages, python = world.folder / 'packages', world.prebuilt.env / 'bin/python'
    rig.check(python, '-I', '-m', 'pip', 'install', '--no-deps', '--target', packages, 'pillow', 'setuptools-scm<9')
    add_to_module(world, 'Pillow', f'prepend_path("PYTHONPATH", "{packages}")')
    mirror = rig.check('apt-get', 'indextargets', '--format', '$(REPO_URI)', 'Origin: Debian', 'Label: Debian')
    download(f'{mirror.split()[0]}pool/main/p/pytorch-vision/pytorch-vision_0.21.0.orig.tar.gz',
             world.folder / 'sources/torchvision-0.21.0.tar.gz')
    download_from_pypi('pytest-mock', 'pytest_mock-3.14.1.tar.gz', world.folder / 'sources')

    # Side by side with one compiler each, so that the noise of the machine hits both alike.
    stock, ours = site_in(world, folder / 'stock', None), site_in(world, folder / 'ours', rig.PLUGIN)
    started = [(stock.start(*OPTIONS, easyconfig=TORCHVISION, MAX_JOBS='1'), stock),
               (ours.start(*OPTIONS, easyconfig=TORCHVISION, EB_PYTORCH_CPUS='1'), ours)]
    without, first = (cpu_seconds_of(*one) for one in started)
    cold, cold_seconds = compile_of(ours, TORCHVISION)
    print(f'the whole of eb: {without:.0f} s of CPU time without the plugin, {first:.0f} s with it '
          f'({first / without - 1:+.1%})\nfirst: {cold["compiled"]} files in {cold_seconds:.0f} s; the largest needed '
          f'{max(file["peak_memory_bytes"] for file in cold["files"]) / 2**30:.2f} GiB', flush=True)
    second = cpu_seconds_of(ours.start(*OPTIONS, easyconfig=TORCHVISION), ours)
    warm, warm_seconds = compile_of(ours, TORCHVISION)
    print(f'second: {warm["cached"]} of {len(warm["files"])} from the cache in {warm_seconds:.0f} s; eb {second:.0f} s')
    installed = next(ours.folder.glob('prefix/software/torchvision/*/lib/python*/site-packages'))
    kept = rig.check(python, '-c', RUNS_AN_OPERATOR, env={'PYTHONPATH': f'{installed}:{packages}'}).strip()
    print('nms keeps', kept)
    return (kept == '[0, 2]' and first - warm_seconds <= 1.05 * without
            and warm['cached'] >= 0.95 * len(warm['files']) and warm_seconds <= cold_seconds / 5)


def flash_attention(folder):
    torch, toolkit = rig.torch('2.6.0', cuda=True), rig.CACHE / 'cuda-12.6/env'
    if not toolkit.exists():
        prebuilt.install_conda_packages(['cuda-nvcc-impl=12.6', 'cuda-cudart-dev', 'cuda-cudart-static'], toolkit,
                                        toolkit.with_name('packages'))
    world = Sandbox(folder / 'world', torch)
    for name, version in (('Python', '3.11'), ('PyTorch', '2.6.0'), ('CUDA', '12.6')):
        world.add_module(f'{name}/{version}', version)
    headers = ':'.join(map(str, torch.site_packages.glob('nvidia/cu[bs]*/include')))
    add_to_module(world, 'CUDA', f'setenv("CUDA_HOME", "{toolkit}"); prepend_path("CPATH", "{headers}")')
    download_from_pypi('flash-attn', 'flash_attn-2.6.3.tar.gz', world.folder / 'sources')
    stock, ours = site_in(world, folder / 'stock', None), site_in(world, folder / 'ours', rig.PLUGIN)

    def files():
        return [attachments.compiled_files(run) for store in [Store(ours.store, print)]
                for run in store.runs(store.summaries())]

    with machine.cgroup('memory', MEMORY_LIMIT) as limited:
        status = stock.eb(*OPTIONS, easyconfig=FLASH_ATTENTION, launcher=limited, timeout=None)
        was_killed = bool(status) and 'Killed' in stock.log_file.read_text(errors='replace')
        print(f'without the plugin: exit status {status}, {"" if was_killed else "not "}OOM-killed', flush=True)
        process = ours.start(*OPTIONS, easyconfig=FLASH_ATTENTION, launcher=[*limited, 'setsid'])
        rig.wait_for(lambda: process.poll() is not None
                     or sum(file.status == 'compiled' for run in files() for file in run) >= 3, 4 * 3600)
        os.killpg(process.pid, signal.SIGKILL)
    with machine.cgroup('memory', MEMORY_LIMIT) as limited:
        cpu_seconds_of(ours.start(*OPTIONS, easyconfig=FLASH_ATTENTION, launcher=limited), ours)
    for number, run in enumerate(files(), 1):
        for file in run:
            print(f'run {number}: {Path(file.name).name:45} {file.status:9} {file.cpu_seconds or 0:4.0f} s, '
                  f'{(file.peak_memory_bytes or 0) / 2**30:.1f} GiB, {file.threads} threads')
    compiled = [file.output for run in files() for file in run if file.status == 'compiled']
    return was_killed and len(compiled) == len(set(compiled)) == 6


if __name__ == '__main__':
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument('software', choices=('torchvision', 'flash-attention'))
    parser.add_argument('--folder', type=Path, help='keep the downloads and the installs here')
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        run_it = torchvision if given.software == 'torchvision' else flash_attention
        sys.exit(not run_it((given.folder or Path(temporary)).resolve()))
