"""Compile and test PyTorch from source through the plugin. Then, with the build folder gone, resume and install it.

Last, with the build folder gone again, `eb-pytorch test` tests the module.

usage: python benchmarks/source_install.py FOLDER [--cuda | --optimised]      (as root, on Debian)

It makes a Debian 13 root in FOLDER. The first compile takes hours of CPU time. The cache and the records stay in
FOLDER, so a later call starts warm. Exit status 1: eb failed, the module does not import torch, the second run
compiled over 1% of the files or ran a suite again, or the module's tests have other outcomes than the install's.

With --cuda it compiles some CUDA files instead, as cuda_kernels.py tells. Exit status 1: the cache was wrong.
With --optimised it does what optimised_build.py tells. Exit status 1: torch has under 0.95 of the wheel's speed.
"""
import argparse
import json
import shutil
import subprocess
import sys
from pathlib import Path

import cuda_kernels
import optimised_build

HERE = Path(__file__).resolve().parent
EASYCONFIG = 'PyTorch-2.6.0-source.eb'
SOURCE = 'site/prefix/build/PyTorch/2.6.0/system-system-source/pytorch-v2.6.0'
EB_OPTIONS = ['--rebuild', '--rpath', '--disable-trace', '--ignore-locks',
              '--include-easyblocks=/site/plugin/easyblocks/pytorch.py', '--hooks=/site/plugin/eb_pytorch/hooks.py']
IMPORT = ('eval "$(MODULEPATH=/site/prefix/modules/all:/site/modules /usr/share/lmod/lmod/libexec/lmod bash load '
          'PyTorch)" && cd / && python -c "import torch; print(torch.__file__, torch.ones(2).sum())"')


def run_eb(folder, *options, variables=()):
    """Run eb with no build folder, and return the report of the run."""
    shutil.rmtree(folder / 'root/site/prefix/build', ignore_errors=True)
    subprocess.run([folder / 'eb', *variables, f'/site/{EASYCONFIG}', '--disable-cleanup-builddir', *EB_OPTIONS,
                    *options], check=True)
    return last_report(folder)


def test_the_module(folder):
    """Run eb-pytorch test with no build folder, and return the report of the run."""
    shutil.rmtree(folder / 'root/site/prefix/build', ignore_errors=True)
    subprocess.run([folder / 'run', 'PYTHONPATH=/site/plugin', 'python', '-m', 'eb_pytorch', 'test',
                    f'/site/{EASYCONFIG}', '--', '--rpath', '--disable-trace'], check=True)
    return last_report(folder)


def outcomes(report):
    return {suite['name']: [suite[key] for key in ('status', 'tests', 'failed_tests', 'skipped_tests')]
            for suite in report['suites']}


def last_report(folder):
    return json.loads(subprocess.check_output(
        [folder / 'run', 'PYTHONPATH=/site/plugin', 'python', '-m', 'eb_pytorch', 'report', '--format=json']))


def ninja_commands(folder):
    """(start, end, first output) of each command, in seconds from Ninja's start."""
    commands = {}
    for line in (folder / 'root' / SOURCE / 'build/.ninja_log').read_text().splitlines()[1:]:
        start, end, _, output, command = line.split('\t')
        commands.setdefault(command, (int(start) / 1000, int(end) / 1000, output))
    return list(commands.values())


def show_where_the_time_went(build_seconds, files, commands):
    compiled = {file['output'] for file in files}
    in_ninja = max(end for _, end, _ in commands)
    print(f'Ninja ran for {in_ninja:.0f} s, and CMake and setup.py for the other {build_seconds - in_ninja:.0f} s')
    others = sorted(((end - start, Path(output).name) for start, end, output in commands
                     if f'build/{output}' not in compiled), reverse=True)
    print(f"Ninja's commands that are no compile took {sum(seconds for seconds, _ in others):.0f} s:",
          ', '.join(f'{name} {seconds:.0f} s' for seconds, name in others[:5]))


def show(folder, report):
    steps = {step['name']: step for step in report['steps']}
    for name, step in steps.items():
        if step['wall_seconds'] >= 5:
            print(f'{name} step: {step["wall_seconds"]:.0f} s, {step["cpu_seconds"]:.0f} s of CPU time')
    files = report['compile']['files']
    misses = [file['name'] for file in files if file['status'] != 'cached']
    print(f'{report["compile"]["cached"]} of {len(files)} files came from the cache. Together they took '
          f'{sum(file["wall_seconds"] for file in files):.0f} s, and the largest '
          f'{max(file["peak_memory_bytes"] for file in files) / 2**30:.2f} GiB')
    print('costliest misses:', ', '.join(misses[:3]) or 'none')
    show_where_the_time_went(steps['build']['wall_seconds'], files, ninja_commands(folder))
    print('suites:', ', '.join(f'{suite["name"]} {"reused" if suite["reused_from"] else suite["status"]}'
                               for suite in report['suites']), flush=True)


def main(folder, cuda, optimised):
    if not (folder / 'ready').exists():
        subprocess.run([HERE / 'source_root.sh', folder], check=True)
    shutil.rmtree(folder / 'root/site/plugin', ignore_errors=True)
    for name in ('eb_pytorch', 'easyblocks'):
        shutil.copytree(HERE.parent / name, folder / 'root/site/plugin' / name)
    if cuda:
        sys.exit(not cuda_kernels.main(folder, EB_OPTIONS))
    if optimised:
        sys.exit(not optimised_build.main(folder, EB_OPTIONS))
    show(folder, run_eb(folder, '--stop=test'))
    show(folder, resumed := run_eb(folder, variables=['EB_PYTORCH_RESUME=1']))
    subprocess.run([folder / 'run', 'bash', '-c', IMPORT], check=True)
    if resumed['compile']['cached'] < 0.99 * len(resumed['compile']['files']):
        sys.exit('the second run took under 99% of its files from the cache')
    if not resumed['suites'] or not all(suite['reused_from'] for suite in resumed['suites']):
        sys.exit('the second run did not reuse every suite')
    if (tested := outcomes(test_the_module(folder))) != outcomes(resumed):
        sys.exit(f'the tests of the module gave {tested}, and those of the install {outcomes(resumed)}')


if __name__ == '__main__':
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument('folder', type=Path)
    parser.add_argument('--cuda', action='store_true')
    parser.add_argument('--optimised', action='store_true')
    given = parser.parse_args()
    try:
        main(given.folder.resolve(), given.cuda, given.optimised)
    except subprocess.CalledProcessError as error:
        sys.exit(str(error))
