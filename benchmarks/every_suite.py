"""Run every suite that the stock easyconfig selects, with the plugin and without, on a seeded sample of its cases.

usage: python benchmarks/every_suite.py FOLDER [--by stock ours] [--batches N...]

The suites run through real `eb`, in batches. FOLDER keeps each batch that has ended, so the command can be stopped and
given again. With an empty --by, it only compares. Exit status 1: a case's outcome or a batch's verdict differs.
"""
import argparse
import json
import random
import re
import resource
import shutil
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import psutil
import side_by_side

from eb_pytorch.demo import prebuilt
from eb_pytorch.demo.sandbox import Sandbox
from eb_pytorch.records.store import Store

rig = side_by_side.rig
VERSION, SEED, SUITES_IN_A_BATCH = '2.8.0', 1, 30
# What the stock easyconfig's dependencies give to the tests, in their versions.
PACKAGES = """
    click networkx==3.4.2 numpy==1.26.4 optree==0.14.1 pandas==2.2.2 pillow==10.4.0 protobuf==5.28.0 pulp==2.8.0
    pyzstd==0.16.2 requests rich scipy==1.13.1 six sympy==1.13.3 tabulate tlparse==0.4.0 urllib3 z3-solver==4.13.0.0
    """.split()
# A source build makes these for the tests, and the prebuilt torch lacks them.
TEST_LIBRARIES = {'torchbind_test': 'cpp/jit/test_custom_class_registrations.cpp',
                  'aoti_custom_ops': 'inductor/custom_ops.cpp'}
# No process with five cases needs the two hours that EasyBuild's patch allows.
SHORTER_TIMEOUT = ('timeout = 60 * 120', 'timeout = 60 * 10')
SAMPLING = f"""

class Sample:
    \"\"\"Keeps five cases of a file, and one `serial` case if it has any, before anything else chooses.\"\"\"

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items):
        import hashlib
        drawn = sorted(items, key=lambda item: hashlib.sha256(f'{SEED} {{item.nodeid}}'.encode()).digest())
        kept = set(drawn[:5] + [item for item in drawn if item.get_closest_marker('serial')][:1])
        items[:] = [item for item in items if item in kept]
        yield


def pytest_sessionstart(session):
    session.config.pluginmanager.register(Sample())
"""
# The suites get no network but their own loopback, and end with this command.
APART = ['unshare', '--map-root-user', '--net', '--pid', '--fork', '--mount-proc', '--kill-child',
         'sh', '-c', 'ip link set lo up && "$@"; exit $?', 'sh']


def apply_if_it_fits(torch, patch):
    """Apply the parts of a patch for the tests and for torch's Python files, if all of those fit."""
    parts = []
    for part in re.split(r'(?m)^(?=--- \S+.*\n\+\+\+ )', patch)[1:]:
        name = re.search(r'(?m)^\+\+\+ [^/]+/(\S+)', part)[1]
        folder = torch.site_packages if name.startswith('torch/') else torch.tree
        if name.endswith(('.py', '.json')) and (folder / name).exists():
            parts.append((['patch', '-p1', '--forward', '--no-backup-if-mismatch', '-d', folder], part))
    fits = parts and not any(subprocess.run([*command, '--dry-run'], input=part, text=True,
                                            capture_output=True).returncode for command, part in parts)
    for command, part in parts if fits else ():
        rig.check(*command, input=part)
    return bool(fits)


def build_test_library(torch, name, source):
    package = torch.site_packages / 'torch'
    includes = (torch.tree, package / 'include', package / 'include/torch/csrc/api/include', torch.env / 'include')
    rig.check('g++', '-std=c++17', '-shared', '-fPIC', *(f'-I{folder}' for folder in includes),
              torch.tree / 'test' / source, f'-L{torch.env}/lib', '-ltorch_cpu', '-lc10',
              '-o', package / f'lib/lib{name}.so')


def complete_torch():
    """The prebuilt torch with the stock easyconfig's Python packages and with its patches that fit."""
    torch = prebuilt.fetch(VERSION, rig.CACHE / f'torch-{VERSION}-complete', packages=PACKAGES)
    if not (torch.folder / 'patches').exists():
        folder = rig.STOCK_EASYCONFIGS / 'p/PyTorch'
        names = dict.fromkeys(re.findall(r"'(\S+\.patch)'", (folder / rig.EASYCONFIG).read_text()))
        applied = [name for name in names if apply_if_it_fits(torch, (folder / name).read_text())]
        for name, source in TEST_LIBRARIES.items():
            build_test_library(torch, name, source)
        (torch.folder / 'patches').write_text('\n'.join(applied))
        print(f'{len(applied)} of the {len(names)} stock patches fit')
    return torch


def make_world(folder):
    torch = complete_torch()
    if not (folder / 'suites').exists():
        shutil.rmtree(folder, ignore_errors=True)
        runner, conftest = ((torch.tree / 'test' / name).read_text() for name in ('run_test.py', 'conftest.py'))
        rig.make_world(folder, around=torch, extra_files={'test/run_test.py': runner.replace(*SHORTER_TIMEOUT),
                                                          'test/conftest.py': conftest + SAMPLING})
        site = rig.Site(Sandbox(folder, torch), folder / 'listing', None)
        site.eb('--stop=test', '--try-amend=testopts=--dry-run')
        listed = set(re.findall(r'(?m)^    (\S+) 1/1$', site.log_file.read_text()))
        (folder / 'suites').write_text('\n'.join(sorted(name for name in listed if 'planted' not in name)))
    return Sandbox(folder, torch)


def batches_of(suites):
    shuffled = random.Random(SEED).sample(suites, len(suites))
    return [sorted(shuffled[start:start + SUITES_IN_A_BATCH]) for start in range(0, len(suites), SUITES_IN_A_BATCH)]


def cpu_seconds_of_others():
    machine, own = psutil.cpu_times(), resource.getrusage(resource.RUSAGE_CHILDREN)
    return machine.user + machine.nice + machine.system - own.ru_utime - own.ru_stime


def run_batch(world, folder, by, suites):
    """Install with an empty store, and return what came of it. The log, the reports and the store stay in `folder`."""
    shutil.rmtree(folder, ignore_errors=True)
    site = side_by_side.make_site(world, folder, None if by == 'stock' else rig.PLUGIN)
    began, others = time.monotonic(), cpu_seconds_of_others()
    found = side_by_side.install(site, suites, launcher=APART, EASYBUILD_DISABLE_CLEANUP_TMPDIR='1')
    found['other_cpus'] = (cpu_seconds_of_others() - others) / (time.monotonic() - began)
    found['cases'] = site.outcomes()
    shutil.copy(site.log_file, folder / 'eb.log')
    site.reports.rename(folder / 'test-reports')
    return found


def compare(stock, ours):
    """Print the figures of the batches that both have run, and return whether they differ."""
    both = sorted(stock.keys() & ours.keys())
    theirs, mine = ({case: outcome for number in both for case, outcome in results[number]['cases'].items()}
                    for results in (stock, ours))
    different = sorted(case for case in theirs.keys() | mine.keys() if theirs.get(case) != mine.get(case))
    other_verdicts = [number for number in both if stock[number]['verdict'] != ours[number]['verdict']]
    print(f'{len(both)} batches, {len(theirs)} cases {dict(Counter(theirs.values()))}, {len(different)} different')
    for case in different:
        print(f'  {case}: stock {theirs.get(case)}, ours {mine.get(case)}')
    for number in other_verdicts:
        print(f'  batch {number}: stock {stock[number]["verdict"]}, ours {ours[number]["verdict"]}')
    for number in both:
        print(f'batch {number:2}, exit status {stock[number]["verdict"][0]}:', ';'.join(
            f' {by} {results[number]["seconds"]:.0f} s beside {results[number]["other_cpus"]:.2f} CPUs of other work'
            for by, results in (('stock', stock), ('ours', ours))))
    passing = [number for number in both if stock[number]['verdict'][0] == 0]
    for which, numbers in (('all batches', both), ('those that stock passes', passing)):
        print(f'{which}: stock {sum(stock[number]["seconds"] for number in numbers):.0f} s, '
              f'ours {sum(ours[number]["seconds"] for number in numbers):.0f} s')
    return bool(different or other_verdicts)


def show_what_is_left_behind(folder):
    runs = (Store(result.with_suffix('') / 'store', print).latest() for result in folder.glob('ours-*.json'))
    left = {part.suite: part.left_behind for run in runs for suite in run.suites.values() for part in suite.parts
            if part.left_behind}
    print(f'{len(left)} suites leave something behind')
    for suite, names in sorted(left.items()):
        print(f'  {suite}: {names[0]} ({len(names)} in all)')


def main(folder, runners, wanted):
    world = make_world(folder / 'world')
    suites = (world.folder / 'suites').read_text().split()
    batches = batches_of(suites)
    print(f'{len(suites)} suites in {len(batches)} batches', flush=True)
    for number, batch in enumerate(batches):
        for by in runners:
            if number in (wanted or [number]) and not (result := folder / f'{by}-{number}.json').exists():
                found = run_batch(world, result.with_suffix(''), by, batch)
                result.write_text(json.dumps(found))
                print(f'batch {number}, {by}: {found["seconds"]:.0f} s, verdict {found["verdict"]}', flush=True)
    show_what_is_left_behind(folder)
    return int(compare(*({int(file.stem.partition('-')[2]): json.loads(file.read_text())
                          for file in folder.glob(f'{by}-*.json')} for by in ('stock', 'ours'))))


if __name__ == '__main__':
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument('folder', type=Path)
    parser.add_argument('--by', nargs='*', choices=('stock', 'ours'), default=['stock', 'ours'])
    parser.add_argument('--batches', nargs='+', type=int, help='only these, counted from 0')
    given = parser.parse_args()
    sys.exit(main(given.folder.resolve(), given.by, given.batches))
