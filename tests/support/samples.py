"""Made-up runs and logs for the tests that need no eb."""
from datetime import datetime, timedelta
from itertools import count

from eb_pytorch.records import attachments, model, record
from eb_pytorch.records.model import (
    Compile,
    CompiledFile,
    End,
    Facts,
    Finding,
    Header,
    Part,
    Run,
    Sample,
    Step,
    SuiteFindings,
)
from eb_pytorch.records.store import Store

NAME = 'PyTorch-2.9.1-foss-2024a'
FACTS = Facts(cpus=4, parallel=4, visible_cpus=4, max_jobs=4, memory_bytes=2**35, cpu_model='Model A',
              runner='parallel', build_filesystem='ext4', acl='off', options={}, dependencies={'Python': '3.12.3'})
_numbers = count()


def run(suites, lanes=1, build=100.0, status=model.SUCCESS, name=NAME, sample=None, **facts):
    """`suites` maps a name to seconds, or to fields of its part. CPU time equals wall time unless it is given."""
    number, free, parts = next(_numbers), [build] * lanes, []
    for suite, fields in suites.items():
        fields = fields if isinstance(fields, dict) else {'wall_seconds': fields}
        lane = free.index(min(free))
        parts.append(Part(len(parts), suite, **{'status': model.PASSED, 'start': free[lane], 'peak_memory_bytes': 2**29,
                                                'cpu_seconds': fields['wall_seconds'], **fields}))
        free[lane] += fields['wall_seconds']
    wall = max(free)
    steps = [Step(0, 'build', model.SUCCESS, 0.0, build, 4 * build), Step(1, 'test', status, build, wall - build)]
    quiet = {'cpus': lanes, 'memory_bytes': 2**30, 'other_cpus': 0.0, 'throttled': 0.0, 'io_pressure': 0.0,
             'memory_pressure': 0.0, 'oom_kills': 0}
    return Run(Header(f'run{number:05}', name, 1.7e9 + 1000 * number), End(status, wall), FACTS._replace(**facts),
               steps, model.gather_suites(parts, dict.fromkeys(suites), live=False),
               [Sample(wall, wall, **{**quiet, **(sample or {})})], dict.fromkeys(suites, False))


def with_files(folder, one, files, lanes=1):
    """The run with a compile. `files` maps a name to seconds, or to fields. CPU time equals wall time by default."""
    free, compiled = [0.0] * lanes, []
    for name, fields in files.items():
        fields = fields if isinstance(fields, dict) else {'wall_seconds': fields}
        lane = free.index(min(free))
        compiled.append(CompiledFile(name, f'{name}.o', **{'status': model.COMPILED, 'start': free[lane],
                                                           'cpu_seconds': fields['wall_seconds'], **fields}))
        free[lane] += fields['wall_seconds']
    path = folder / f'{one.header.id}.jsonl'
    attachments.folder_of(path).mkdir()
    (attachments.folder_of(path) / attachments.COMPILED_FILES).write_bytes(b''.join(map(record.line_of, compiled)))
    hits = sum(file.status == model.CACHED for file in compiled)
    return one._replace(compile=Compile(max(free), len(files), len(files), hits, cache='/cache'), path=str(path))


def with_failures(one, failures):
    """`failures` maps a suite to its findings, each a Finding or a case that has failed. The suites have ended."""
    found = {suite: [Finding(case, model.FAILED) if isinstance(case, str) else case for case in failures.get(suite, ())]
             for suite in one.suites}
    suites = {name: suite._replace(status=model.FAILED, parts=[suite.parts[0]._replace(status=model.FAILED)])
              if any(finding.status != model.FLAKY for finding in found[name]) else suite
              for name, suite in one.suites.items()}
    return one._replace(suites=suites, findings={name: SuiteFindings(name, own, True) for name, own in found.items()})


def stored(folder, *runs):
    for one in runs:
        Store(folder / 'store', print).add(one)
    return [one.header.id for one in runs]


def runner_text(suites, start=datetime(2026, 1, 15, 10), failing=()):
    """The output of a recent run_test.py that runs `suites`, {name: seconds}, one at a time."""
    lines, now = ['Name: tests to run (est. time: 0.0min)', f'  Serial tests ({len(suites)}):',
                  *(f'    {name} 1/1' for name in suites), '  Parallel tests (0):', 'Name: excluded'], start
    for name, seconds in suites.items():
        lines += [f'Running {name} 1/1 ... [{now}][1.0]', f'{name}.py::TestIt::test_it PASSED [0.1s]']
        now += timedelta(seconds=seconds)
        lines.append(f'Finished {name} 1/1 ... [{now}][2.0], took {seconds / 60:.2f}min')
        lines += [f'{name} 1/1 failed!'] * (name in failing)
    return '\n'.join([*lines, "Running test batch 'tests to run' cost 1 seconds", ''])


def easybuild_text(suites, start=datetime(2026, 1, 15, 10), name='PyTorch', ending='Build stats: OrderedDict([])'):
    def logged(seconds, text):
        return f'== {start + timedelta(seconds=seconds):%Y-%m-%d %H:%M:%S},000 easyblock.py:1 INFO {text}\n'

    tests = sum(suites.values()) + 110
    return ''.join([
        logged(0, 'This is EasyBuild 5.4.1 (framework: 5.4.1, easyblocks: 5.4.1) on host node1.'),
        logged(0, f'building and installing {name}/2.9.1-foss-2024a...'), logged(0, 'Starting build step'),
        logged(100, 'Starting test step'), logged(tests, 'Shell command completed successfully'),
        'Output (stdout + stderr):\n', runner_text(suites, start + timedelta(seconds=105)) if suites else '',
        logged(tests, '... (took 1 secs)'), logged(tests + 1, ending) if ending else '',
        logged(tests + 1, f'Closing log for application name {name} version 2.9.1')])
