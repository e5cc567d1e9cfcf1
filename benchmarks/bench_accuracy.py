"""Whether `eb-pytorch bench` can be trusted: a torch against itself, and an OpenBLAS build against its MKL twin.

usage: python benchmarks/bench_accuracy.py [--parts idle hog twins] [--runs N]

Exit status 1: over a tenth of the runs of a torch against itself are off by more than 5%, or call a workload slower;
or the OpenBLAS build is not called slower for its lack of MKL.
"""
import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

from eb_pytorch.demo import prebuilt

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / 'tests/support'))
import rig

TWINS = {'openblas': 'cpu_generic_py311_hf9f9d95_5', 'mkl': 'cpu_mkl_py311_hc95397b_105'}


def twin(name):
    folder = rig.CACHE / f'twin-{name}'
    if not (folder / 'finished').exists():
        prebuilt.install_conda_packages([f'pytorch ==2.9.1 {TWINS[name]}'], folder / 'env', folder / 'packages')
        rig.check(folder / 'env/bin/python', '-Ic', 'import torch')  # writes its .pyc files
        (folder / 'finished').touch()
    return folder / 'env'


def bench(torch, other):
    began = time.monotonic()
    result = json.loads(rig.check(sys.executable, '-m', 'eb_pytorch', 'bench', torch, '--against', other,
                                  '--format=json'))
    ratios = [one['ratio'] for one in result['workloads']]
    result['slower'] = [f'{one["name"]} ({one["threads"]}): {one["ratio"]:.2f}' for one in result['workloads']
                        if one['is_slower']]
    print(f'  {result["ratio"]:.3f} in {time.monotonic() - began:.0f} s; {len(ratios)} workloads from '
          f'{min(ratios):.2f} to {max(ratios):.2f}; slower: {", ".join(result["slower"]) or "none"}', flush=True)
    return result


def is_steady(runs):
    results = [bench(twin('mkl'), twin('mkl')) for _ in range(runs)]
    good = sum(abs(result['ratio'] - 1) <= 0.05 and not result['slower'] for result in results)
    print(f'  {good} of {runs} are within 5%, with no workload called slower')
    return good >= 0.9 * runs


def is_steady_beside_a_hog(runs):
    with subprocess.Popen([sys.executable, '-c', 'while True: pass']) as hog:
        try:
            return is_steady(runs)
        finally:
            hog.kill()


def tells_the_twins_apart(_):
    result = bench(twin('openblas'), twin('mkl'))
    print('  causes:', *result['causes'])
    return result['is_slower'] and any('lacks MKL' in cause for cause in result['causes'])


PARTS = {'idle': is_steady, 'hog': is_steady_beside_a_hog, 'twins': tells_the_twins_apart}

if __name__ == '__main__':
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument('--parts', nargs='+', choices=PARTS, default=list(PARTS))
    parser.add_argument('--runs', type=int, default=10)
    given, failed = parser.parse_args(), False
    for part in given.parts:
        print(f'{part}:', flush=True)
        failed |= not PARTS[part](given.runs)
    sys.exit(failed)
