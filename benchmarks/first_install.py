"""Time the test step of a first install, through real `eb`: the store is empty, and one planted case fails.

usage: python benchmarks/first_install.py sleepers | opinfo [--folder FOLDER] [--by stock|COMMIT|ours ...]

sleepers  240 cases that sleep for a second, on 8 declared CPUs
opinfo    301 cases of inductor/test_torchinductor_opinfo beside five short suites, on this machine's CPUs

Results stay in FOLDER, so the installs can be run one at a time. Exit status 1: a case's outcome differs from stock's.
"""
import argparse
import json
import shutil
import sys
import tempfile
from pathlib import Path

import side_by_side

rig = side_by_side.rig
OPINFO = 'inductor/test_torchinductor_opinfo'
SHORT_SUITES = ['distributed/test_fake_pg', 'dynamo/test_nops', 'nn/test_dropout', 'test_complex', 'test_type_info']
# Every twelfth case stays. One of those fails, three quarters of the way through.
THINNING = """
names = sorted(name for name in vars(TestInductorOpInfoCPU) if name.startswith('test_'))
for name in set(names) - set(names[::12]):
    delattr(TestInductorOpInfoCPU, name)
setattr(TestInductorOpInfoCPU, names[12 * 225], lambda self: self.fail('planted'))
"""
EIGHT_CPUS = {'EASYBUILD_PARALLEL': '8', 'EASYBUILD_MAX_PARALLEL': '8', 'EB_PYTORCH_CPUS': '8',
              'EB_PYTORCH_MEMORY': '64G'}


def thinned_opinfo():
    text = (rig.torch('2.8.0').tree / f'test/{OPINFO}.py').read_text()
    return {f'test/{OPINFO}.py': text.replace('\nif __name__ ==', f'{THINNING}\nif __name__ ==')}


def install(world, folder, kind, by):
    shutil.rmtree(folder / by, ignore_errors=True)
    site = side_by_side.make_site(world, folder / by, None if by == 'stock' else rig.PLUGIN if by == 'ours'
                                  else rig.released_plugin(by))
    found = (side_by_side.install(site, [OPINFO, *SHORT_SUITES]) if kind == 'opinfo' else
             side_by_side.install(site, ['test_planted_sleepers'], PLANTED_FAILS='1', **EIGHT_CPUS))
    found['cases'] = {'/'.join(case): sorted(outcomes) for case, outcomes in site.test_cases().items()}
    if by != 'stock':
        report = site.command('report')
        found['floor'] = side_by_side.floor_of(report)
        found['pieces'] = max(suite['shards'] for suite in report['suites'])
    return found


def main(arguments, folder):
    shutil.rmtree(folder / 'world', ignore_errors=True)
    world = rig.make_world(folder / 'world', extra_files=thinned_opinfo(), with_all_suites=arguments.kind == 'opinfo')
    for by in arguments.by:
        (folder / f'{by}.json').write_text(json.dumps(install(world, folder, arguments.kind, by)))
    results = {file.stem: json.loads(file.read_text()) for file in sorted(folder.glob('*.json'))}
    theirs, different = results.get('stock', {}).get('cases'), {}
    for by, found in results.items():
        different[by] = theirs and sorted(case for case in {**theirs, **found['cases']}
                                          if theirs.get(case) != found['cases'].get(case))
        print(f'{by}: {found["seconds"]:.1f} s, {len(found["cases"])} cases, verdict {found["verdict"]}')
        if 'floor' in found:
            print(f'  {found["pieces"]} pieces, {found["seconds"] / found["floor"]:.2f} times the floor of '
                  f'{found["floor"]:.1f} s; unlike stock: {"not run" if theirs is None else different[by] or "none"}')
    return int(bool(different.get('ours')))


if __name__ == '__main__':
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument('kind', choices=('sleepers', 'opinfo'))
    parser.add_argument('--folder', type=Path)
    parser.add_argument('--by', nargs='*', default=['stock', 'ours'])
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(main(given, (given.folder or Path(temporary)).resolve()))
