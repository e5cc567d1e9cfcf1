"""Model a full test step on the timings of PyTorch's CI, without the suites that the stock easyconfig excludes.

usage: python benchmarks/modelled.py CPU_TIMES.json CUDA_TIMES.json      docs/figures.rst tells where they are from.
"""
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / 'tests/support'))
import reference

SIZES = [(4, None), (16, None), (64, None), (12, '1x80G'), (12, '1x40G'), (24, '2x80G'), (48, '4x80G')]

if __name__ == '__main__':
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    for cpus, gpus in SIZES:
        plan = reference.plan(Path(sys.argv[2 if gpus else 1]), cpus, gpus)
        stock, ours, bound = (plan[f'{name}_seconds'] / 3600 for name in ('stock', 'predicted', 'lower_bound'))
        print(f'{cpus} CPUs, {gpus or "no GPU"}, {len({job["suite"] for job in plan["jobs"]})} suites: '
              f'stock {stock:.1f} h, ours {ours:.2f} h, lower bound {bound:.2f} h, {stock / ours:.1f} times faster')
