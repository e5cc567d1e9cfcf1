"""Run the stock easyblock and ours on the same suites through real `eb`: their speed, and whether they agree.

usage: python benchmarks/side_by_side.py [SUITES_FILE] [OPTIONS]

SUITES_FILE has one suite on a line; the default is 20 short ones, or with --gpu 16 that use one.
Exit status 1: a test case or the verdict differs.
"""
import argparse
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from datetime import datetime
from itertools import cycle, islice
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
# Pooled ones, some with tests of large tensors or `serial` tests, those that stock runs alone, and distributed ones.
GPU_SUITES = """
    distributed/test_c10d_logger distributed/test_fake_pg nn/test_dropout nn/test_embedding nn/test_multihead_attention
    nn/test_pooling test_autocast test_complex test_cuda_primary_ctx test_indexing test_scatter_gather_ops
    test_shape_ops test_sort_and_select test_tensor_creation_ops test_type_promotion test_view_ops
"""
OPTIONS = ('--stop=test', '--ignore-locks')


def install(site, suites, **env):
    """The seconds of the test step, the exit status of eb, and its count of failed tests."""
    status = site.eb(*OPTIONS, suites=' '.join(suites), timeout=None, **env)
    log = site.log_file.read_text(errors='replace')
    step = log[log.index('INFO Starting test step') - 60:]
    start, end = (datetime.strptime(re.search(rf'== (\S+ \S+) \S+ INFO {text}', step)[1], '%Y-%m-%d %H:%M:%S,%f')
                  for text in ('Starting test step', r'\.\.\. \(took'))
    return {'seconds': (end - start).total_seconds(), 'verdict': [status, re.findall(r'Detected \d+ failed.*', log)]}


def make_site(world, folder, plugin):
    site = rig.Site(world, folder, plugin)
    for_the_gpu = {name: os.environ[name] for name in ('CUDA_VISIBLE_DEVICES', 'LD_LIBRARY_PATH') if name in os.environ}
    site.env.update(for_the_gpu, PLANTED_ON_TORCH='1', PLANTED_PAUSE='1', EB_PYTORCH_CHECK='warn',
                    EASYBUILD_MAX_PARALLEL=str(os.cpu_count()),
                    EASYBUILD_CUDA_COMPUTE_CAPABILITIES='8.0')  # which a CUDA build must name, though nothing compiles
    if nvidia_smi := shutil.which('nvidia-smi'):
        site.env['PATH'] += f':{Path(nvidia_smi).parent}'
    return site


def run_stock(world, folder, suites, described):
    """Its result is kept in the folder, because it takes long."""
    site, kept = make_site(world, folder / 'stock', None), folder / 'stock.json'
    if not kept.exists() or json.loads(kept.read_text())['input'] != described:
        kept.write_text(json.dumps({'input': described, **install(site, suites)}))
    return json.loads(kept.read_text()), site.test_cases()


def floor_of(report):
    return sum(suite['cpu_seconds'] for suite in report['suites']) / report['facts']['cpus']


def run_release(world, folder, suites, commit):
    shutil.rmtree(folder / commit, ignore_errors=True)
    site = make_site(world, folder / commit, rig.released_plugin(commit))
    seconds = install(site, suites)['seconds']
    print(f'{commit}: {seconds:.1f} s, with a floor of {floor_of(site.command("report")):.1f} s', flush=True)
    return seconds


def one_round(arguments, world, folder):
    """The seconds of each run and of the floor, and whether ours disagrees with stock."""
    default = GPU_SUITES if arguments.gpu else SHORT_SUITES
    suites = (arguments.suites.read_text() if arguments.suites else default).split()
    stock, theirs = run_stock(world, folder, suites,
                              [str(arguments.prebuilt or arguments.torch), arguments.gpu, suites])
    print(f'stock: {stock["seconds"]:.1f} s, verdict {stock["verdict"]}', flush=True)
    of_releases = {commit: run_release(world, folder, suites, commit) for commit in arguments.beside}

    shutil.rmtree(folder / 'ours', ignore_errors=True)
    site, env = make_site(world, folder / 'ours', rig.PLUGIN), {}
    if arguments.split:
        env['EB_PYTORCH_ESTIMATOR'] = rig.as_if_long(folder, arguments.split)
    for stop in islice(cycle([signal.SIGKILL, signal.SIGTERM]), arguments.kills):
        site.kill_in_mid_suite(*OPTIONS, stop=stop, after_cases=CASES_BEFORE_A_KILL, suites=' '.join(suites), **env)
        print('killed in', *(name for name, suite in site.suites().items() if suite['status'] == 'unfinished'))
    ours = install(site, suites, EB_PYTORCH_RESUME=str(bool(arguments.kills)), **env)
    report = site.command('report')
    floor = floor_of(report)
    print(f'ours:  {ours["seconds"]:.1f} s, verdict {ours["verdict"]}, with an empty store')
    print(f"floor: {floor:.1f} s, the suites' CPU time divided by the CPUs")

    mine = site.test_cases()
    different = sorted(case for case in theirs.keys() | mine.keys() if theirs.get(case) != mine.get(case))
    print(f'{len(suites)} suites, {len(theirs)} test cases, {len(different)} different', flush=True)
    if arguments.gpu:
        used = sum('CUDA' in (case[1] or '') and 'passed' in outcomes for case, outcomes in theirs.items())
        again = sum(len(suite['cases_run_again'] or ()) for suite in report['suites'])
        print(f'{report["facts"]["gpu"]}: {used} CUDA cases passed under stock; {again} ran again under its conditions')
    for case in different:
        print(f'  {case}: stock {theirs.get(case)}, ours {mine.get(case)}')

    if arguments.again:
        predicted = site.command('plan', report['id'])['predicted_seconds']
        measured = install(site, suites, **env)['seconds']
        print(f'plan predicted {predicted:.1f} s; the next run took {measured:.1f} s ({predicted / measured - 1:+.1%})')
    times = {'stock': stock['seconds'], **of_releases, 'ours': ours['seconds'], 'floor': floor}
    return times, bool(different) or stock['verdict'] != ours['verdict']


def main(arguments, folder):
    shutil.rmtree(folder / 'world', ignore_errors=True)
    world = rig.make_world(folder / 'world', arguments.torch, cuda=arguments.gpu, with_all_suites=True,
                           around=arguments.prebuilt and rig.prebuilt.Prebuilt(arguments.prebuilt.resolve()))
    if arguments.gpu and not arguments.without_a_device:
        sees_one = [world.prebuilt.env / 'bin/python', '-Ic', 'import torch; exit(not torch.cuda.is_available())']
        if subprocess.run(sees_one).returncode:
            sys.exit('PyTorch sees no GPU, so no test would use one. Check nvidia-smi and CUDA_VISIBLE_DEVICES.')
    rounds, disagreements = zip(*(one_round(arguments, world, folder / str(n)) for n in range(arguments.runs)))
    medians = {name: median(times[name] for times in rounds) for name in rounds[0]}
    print(f'median of {arguments.runs}:', *(f'{name} {seconds:.1f} s,' for name, seconds in medians.items()),
          f'so ours is {medians["stock"] / medians["ours"]:.2f} times faster')
    return int(any(disagreements))


if __name__ == '__main__':
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument('suites', type=Path, nargs='?')
    parser.add_argument('--torch', default='2.8.0', choices=rig.VERSIONS)
    parser.add_argument('--gpu', action='store_true', help="a CUDA build, with PyPI's torch (a download of 4 GB)")
    parser.add_argument('--prebuilt', type=Path, help="in place of a download: a folder like those in the rig's cache")
    parser.add_argument('--without-a-device', action='store_true', help='go on with --gpu where there is none')
    parser.add_argument('--runs', type=int, default=1, help='how often to run both; the medians are given')
    parser.add_argument('--beside', nargs='+', default=[], metavar='COMMIT', help='also time these earlier releases')
    parser.add_argument('--again', action='store_true', help='also check the prediction of plan against a next run')
    parser.add_argument('--split', nargs='+', default=[], metavar='SUITE', help='make our run split these suites')
    parser.add_argument('--kills', type=int, default=0, help='kill and resume our run so often, which spoils its time')
    parser.add_argument('--folder', type=Path, help="keep the builds here; stock's run is then reused")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(main(given, (given.folder or Path(temporary)).resolve()))
