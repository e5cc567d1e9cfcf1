"""Run generated suites through real `eb`, with the plugin and without, and compare the verdict and each case.

usage: python benchmarks/generated_suites.py [--suites N] [--seeds SEED...] [--release COMMIT] [--shrink]

Exit status 1: there is a difference. A shrunk scenario can be pasted into tests/e2e/test_judge.py.
"""
import argparse
import shutil
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / 'tests/support'))
import judge
import rig
from judge import scenarios


def seeds_for(suites, first):
    for seed in count(first):
        if suites <= 0:
            return
        suites -= len(scenarios.draw(seed).suites)
        yield seed


def main(arguments, folder):
    plugin = rig.released_plugin(arguments.release) if arguments.release else rig.PLUGIN

    def try_one(seed):
        def judged(scenario):
            return judge.judge(scenario, folder / str(seed), plugin, arguments.stock_results)

        scenario = scenarios.draw(seed)
        verdict, found = judged(scenario)
        if found:
            print(f'seed {seed}:', '; '.join(found), flush=True)
        else:
            shutil.rmtree(folder / str(seed))
        if found and arguments.shrink:
            print(f'seed {seed}, shrunk:', judge.shrink(scenario, lambda one: judged(one)[1]), flush=True)
        return verdict, bool(found), len(scenario.suites)

    seeds = arguments.seeds or seeds_for(arguments.suites, arguments.first)
    with ThreadPoolExecutor(arguments.at_once) as pool:
        verdicts, differing, suites = zip(*pool.map(try_one, seeds))
    print(f'{sum(suites)} suites in {len(verdicts)} installs, of which {sum(differing)} differ. Under stock:',
          ', '.join(f'{number} {verdict}' for verdict, number in Counter(verdicts).most_common()))
    return int(any(differing))


if __name__ == '__main__':
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument('--suites', type=int, default=1000)
    parser.add_argument('--first', type=int, default=0, help='the seed to begin with')
    parser.add_argument('--seeds', type=int, nargs='+', help='only these scenarios')
    parser.add_argument('--release', metavar='COMMIT', help='judge this earlier release')
    parser.add_argument('--shrink', action='store_true', help='make each scenario that differs as small as it can be')
    parser.add_argument('--at-once', type=int, default=4)
    parser.add_argument('--folder', type=Path, help='keep the installs that differ here')
    parser.add_argument('--stock-results', type=Path, metavar='FOLDER', help="keep and reuse stock's results")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(main(given, (given.folder or Path(temporary)).resolve()))
