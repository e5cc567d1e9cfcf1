"""Model a first install's test step: the real dispatcher on simulated suites, with the timings of PyTorch's CI.

usage: python benchmarks/modelled.py CPU_TIMES.json CUDA_TIMES.json      docs/figures.rst has the assumptions.
"""
import sys
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / 'tests/support'))
import reference

SIZES = [(4, None), (16, None), (64, None), (128, None), (12, '1x40G'), (12, '1x80G'), (24, '2x80G'), (48, '4x80G')]
DRAWS = 5

if __name__ == '__main__':
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    for cpus, gpus in SIZES:
        draws = [reference.first_install(Path(sys.argv[2 if gpus else 1]), cpus, gpus, seed) for seed in range(DRAWS)]
        by_ratio = sorted(draws, key=lambda one: one.ours / one.bound)
        middle, worst = by_ratio[DRAWS // 2], by_ratio[-1]
        stock, ours, bound = (seconds / 3600 for seconds in (middle.stock, middle.ours, middle.bound))
        print(f'{cpus} CPUs, {gpus or "no GPU"}, {middle.suites} suites, {middle.cases} cases: stock {stock:.1f} h, '
              f'ours {ours:.2f} h ({stock / ours:.1f} times faster), bound {bound:.2f} h; ours over the bound '
              f'{ours / bound:.2f}, at worst {worst.ours / worst.bound:.2f}, with a case of {worst.longest_case:.0f} s',
              flush=True)
    for nodes in (2, 4):
        one, several = (median(reference.first_install(Path(sys.argv[2]), *SIZES[-1], seed, count).ours
                               for seed in range(DRAWS)) for count in (1, nodes))
        print(f'{nodes} such nodes: {several / 3600:.2f} h, {one / several:.1f} times faster than one', flush=True)
