"""Run the stock easyblock and ours on the same suites through real `eb`: their speed, and whether they agree.

usage: python benchmarks/side_by_side.py [SUITES_FILE] [OPTIONS]

SUITES_FILE has one suite on a line; the default is 20 short ones. Exit status 1: a test case or the verdict differs.
"""
import argparse
import json
import re
import shutil
import signal
import sys
import tempfile
from datetime import datetime
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / 'tests/support'))
import rig

CASES_BEFORE_A_KILL = 50
SHORT_SUITES = """
    distributed/test_fake_pg dynamo/test_nops dynamo/test_view export/test_verifier functorch/test_rearrange
    inductor/test_config nn/test_dropout nn/test_lazy_modules test_autocast test_comparison_utils test_complex
    test_cpp_extensions_stream_and_event test_futures test_pytree test_shape_ops test_show_pickle test_subclass
    test_type_info test_type_promotion torch_np/test_basic
"""


def install(site, suites, **env):
    """The seconds of the test step, the exit status of eb, and its count of failed tests."""
    status = site.eb('--stop=test', '--ignore-locks', suites=' '.join(suites), timeout=None, PLANTED_ON_TORCH='1',
                     **env)
    log = site.log_file.read_text(errors='replace')
    step = log[log.index('INFO Starting test step') - 60:]
    start, end = (datetime.strptime(re.search(rf'== (\S+ \S+) \S+ INFO {text}', step)[1], '%Y-%m-%d %H:%M:%S,%f')
                  for text in ('Starting test step', r'\.\.\. \(took'))
    return {'seconds': (end - start).total_seconds(), 'verdict': [status, re.findall(r'Detected \d+ failed.*', log)]}


def run_stock(world, folder, suites, described):
    """Its result is kept in the folder, because it takes long."""
    site, kept = rig.Site(world, folder / 'stock', None), folder / 'stock.json'
    if not kept.exists() or json.loads(kept.read_text())['input'] != described:
        kept.write_text(json.dumps({'input': described, **install(site, suites)}))
    return json.loads(kept.read_text()), site.test_cases()


def one_round(arguments, world, folder):
    """Stock's seconds, ours, the floor, and whether the two disagree."""
    suites = (arguments.suites.read_text() if arguments.suites else SHORT_SUITES).split()
    stock, theirs = run_stock(world, folder, suites, [arguments.torch, suites])
    print(f'stock: {stock["seconds"]:.1f} s, verdict {stock["verdict"]}', flush=True)

    shutil.rmtree(folder / 'ours', ignore_errors=True)
    site, env = rig.Site(world, folder / 'ours', rig.PLUGIN), {}
    if arguments.split:
        env['EB_PYTORCH_ESTIMATOR'] = str(folder / 'estimator.py')
        (folder / 'estimator.py').write_text(
            f'def estimate(suite, default):\n    return {{"seconds": 1e5}} if suite in {arguments.split} else None\n')
    for _ in range(arguments.kills):
        site.kill_in_mid_suite('--stop=test', '--ignore-locks', stop=signal.SIGKILL, after_cases=CASES_BEFORE_A_KILL,
                               suites=' '.join(suites), PLANTED_ON_TORCH='1', **env)
        print('killed in', *(name for name, suite in site.suites().items() if suite['status'] == 'unfinished'))
    ours = install(site, suites, EB_PYTORCH_RESUME=str(bool(arguments.kills)), **env)
    report = site.command('report')
    floor = sum(suite['cpu_seconds'] for suite in report['suites']) / report['facts']['cpus']
    print(f'ours:  {ours["seconds"]:.1f} s, verdict {ours["verdict"]}, with an empty store')
    print(f"floor: {floor:.1f} s, the suites' CPU time divided by the CPUs")

    mine = site.test_cases()
    different = sorted(case for case in theirs.keys() | mine.keys() if theirs.get(case) != mine.get(case))
    print(f'{len(suites)} suites, {len(theirs)} test cases, {len(different)} different', flush=True)
    for case in different:
        print(f'  {case}: stock {theirs.get(case)}, ours {mine.get(case)}')

    if arguments.again:
        predicted = site.command('plan')['predicted_seconds']
        measured = install(site, suites, **env)['seconds']
        print(f'plan predicted {predicted:.1f} s; the next run took {measured:.1f} s ({predicted / measured - 1:+.1%})')
    return stock['seconds'], ours['seconds'], floor, bool(different) or stock['verdict'] != ours['verdict']


def main(arguments, folder):
    shutil.rmtree(folder / 'world', ignore_errors=True)
    world = rig.make_world(folder / 'world', arguments.torch)
    *times, disagreements = zip(*(one_round(arguments, world, folder / str(n)) for n in range(arguments.runs)))
    stock, ours, floor = map(median, times)
    print(f'median of {arguments.runs}: stock {stock:.1f} s, ours {ours:.1f} s ({stock / ours:.2f} times faster), '
          f'floor {floor:.1f} s')
    return int(any(disagreements))


if __name__ == '__main__':
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument('suites', type=Path, nargs='?')
    parser.add_argument('--torch', default='2.8.0', choices=rig.RUNNER_PATCHES)
    parser.add_argument('--runs', type=int, default=1, help='how often to run both; the medians are given')
    parser.add_argument('--again', action='store_true', help='also check the prediction of plan against a next run')
    parser.add_argument('--split', nargs='+', default=[], metavar='SUITE', help='make our run shard these suites')
    parser.add_argument('--kills', type=int, default=0, help='kill and resume our run so often, which spoils its time')
    parser.add_argument('--folder', type=Path, help="keep the builds here; stock's run is then reused")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(main(given, (given.folder or Path(temporary)).resolve()))
