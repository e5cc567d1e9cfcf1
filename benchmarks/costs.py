"""What the plugin itself costs: the command on a large store, import of a large log, and the recorder inside eb.

usage: python benchmarks/costs.py [store] [failures] [ledger] [log] [recorder] [checks]
"""
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / 'tests/support'))
import rig
import samples

from eb_pytorch.records import record
from eb_pytorch.records.model import FAILED, FLAKY, PASSED, RUNNING, CaseEnd, Finding, Sample
from eb_pytorch.resume import kept_cases

COMMAND = str(Path(sys.prefix, 'bin/eb-pytorch'))
BARE_LOOP = 'import sys\nfor line in open(sys.argv[1], errors="replace"): pass'
# From a small process of its own: a child starts with the peak memory of its parent.
MEASURE = """import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
CASE = 'TestCommonCPU::test_noncontiguous_samples_nn_functional_{}_{}_cpu_float32'
IMPORTS = """import pathlib, sys
from eb_pytorch.records.model import CaseEnd
from eb_pytorch.resume import kept_cases
from eb_pytorch.runner.ledger import Ledger, State
"""
READ_KEPT_CASES = 'kept = [kept_cases.read(one) for one in pathlib.Path(sys.argv[1]).iterdir()]'
FILL_LEDGERS = """ledgers = [Ledger() for _ in range(700)]
for number, ledger in enumerate(ledgers):
    for place in ((State.WAITING,), (State.ASSIGNED, 0), (State.PASSED, 0)):
        ledger.move([sys.argv[2].format(number, n) for n in range(3572)], *place)
"""


def measure(command, repeats, **env):
    """The least wall time, and the peak memory in MB."""
    times = []
    for _ in range(repeats):
        timed = subprocess.run([sys.executable, '-S', '-c', MEASURE, *map(str, command)], env={**os.environ, **env},
                               capture_output=True, text=True, check=True)
        seconds, kibibytes = map(float, timed.stdout.split())
        times.append(seconds)
    return min(times), kibibytes * 1024 / 1e6


def store(folder):
    """Records as a live run writes them: two lines for each suite, and the samples of two hours."""
    generator = random.Random(1)
    for number in range(1000):
        if number % 100 == 0:
            run = samples.run({f'folder/test_{n}': generator.uniform(3, 300) for n in range(700)}, lanes=16)
            run = run._replace(samples=[Sample(20.0 * n, 20, 15.1, 2**33, 0.1, 0.0, 0.01, 0.0, 0) for n in range(450)])
            starts = b''.join(record.line_of(part._replace(status=RUNNING, wall_seconds=None, cpu_seconds=None,
                                                           peak_memory_bytes=None)) for part in run.parts_run())
            events = starts + b''.join(record.dump(run).splitlines(True)[1:-1])
        body = record.header_line(run.header._replace(id=f'run{number:04}', started=1.7e9 + number)) + events
        (folder / f'run{number:04}.jsonl').write_bytes(body + record.line_of(run.end, offset=len(body)))
    base, _ = measure([COMMAND, '--version'], 15)
    print(f'eb-pytorch --version: {base * 1000:.0f} ms')
    for words in ('list', 'compare', 'compare run0100 run0900', 'history', 'history folder/test_7'):
        seconds, memory = measure([COMMAND, *words.split()], 5, EB_PYTORCH_STORE=str(folder))
        print(f'{words}, 1,000 runs of 700 suites: {seconds * 1000:.0f} ms, {seconds / base:.1f} times, '
              f'{memory:.0f} MB')


def failures(folder):
    """A record names only the cases that did not simply pass: here 0.1% or 1% of 260,000, in 140 of 700 suites."""
    generator = random.Random(1)
    base, _ = measure([COMMAND, '--version'], 15)
    print(f'eb-pytorch --version: {base * 1000:.0f} ms')
    for bad_cases in (260, 2600):
        samples.stored(folder / str(bad_cases), *(run_with_failures(generator, bad_cases) for _ in range(50)))
        for command in ('failures', 'list', 'report', 'compare'):
            seconds, memory = measure([COMMAND, command], 7, EB_PYTORCH_STORE=str(folder / f'{bad_cases}/store'))
            print(f'{command}, 50 runs with {bad_cases} bad cases of 260,000: {seconds * 1000:.0f} ms, '
                  f'{seconds / base:.1f} times, {memory:.0f} MB')


def run_with_failures(generator, bad_cases):
    run = samples.run({f'folder/test_{n}': generator.uniform(3, 300) for n in range(700)}, lanes=16, status=FAILED)
    found = {name: [] for name in list(run.suites)[::5]}
    for name in generator.choices(list(found), k=bad_cases):
        case = f'TestCommonCPU.test_op{len(found[name]) % 7}_cpu_float{len(found[name])}'
        found[name].append(Finding(case, generator.choice([FAILED, FLAKY]), f'RuntimeError: {case} ' + 'x' * 150))
    run = samples.with_failures(run, found)
    return run._replace(suites={name: suite._replace(counts={'tests': 372}) for name, suite in run.suites.items()})


def ledger(folder):
    """2.5 million cases in 700 suites, all at once: as a resume reads them, and as they are listed and run."""
    for number in range(700):
        kept_cases.add(folder / str(number), 'run', [CaseEnd(CASE.format(number, n), PASSED, 0.5) for n in range(3572)])
    for what, code in (('kept', READ_KEPT_CASES), ('listed and run', FILL_LEDGERS)):
        seconds, memory = measure([sys.executable, '-c', IMPORTS + code, folder, CASE], 1)
        print(f'ledgers of 2.5 million cases, {what}: {seconds:.0f} s, {memory * 1e6 / 2**20:.0f} MiB')


def log(folder):
    lines = {'pytest output': 'test_ops.py::TestCommonCPU::test_variant_{}_cpu_float32 PASSED [0.0123s] [ 42%]\n',
             'debug lines': '== 2026-01-15 10:00:00,000 environment.py:93 DEBUG Environment variable N set to {}\n'}
    text = samples.easybuild_text({f'test_{number}': 60 for number in range(700)})
    for kind, line in lines.items():
        for gigabytes in (0.25, 1):
            filler = ''.join(map(line.format, range(int(gigabytes * 1e9 / 700 / (len(line) + 2)))))
            with (folder / 'eb.log').open('w') as file:
                for own in text.splitlines(True):
                    file.write(filler if 'PASSED' in own else own)
            bare, _ = measure([sys.executable, '-c', BARE_LOOP, folder / 'eb.log'], 2)
            seconds, memory = measure([COMMAND, 'import', folder / 'eb.log'], 2, EB_PYTORCH_STORE=str(folder / 'store'))
            print(f'import of {gigabytes} GB of {kind}: {seconds:.1f} s, {seconds / bare:.1f} times a bare loop, '
                  f'{memory:.0f} MB')


def recorder(folder):
    """eb's main thread only waits during the tests, so all the CPU time of its process is ours."""
    world = rig.make_world(folder / 'world', with_all_suites=True)
    for runner in ('parallel', 'stock'):
        site = rig.Site(world, folder / runner, rig.PLUGIN)
        process = site.start('--stop=test', suites='test_planted_pass test_planted_hang', EB_PYTORCH_RUNNER=runner,
                             PLANTED_PASS_SLEEP='600', PLANTED_ON_TORCH='1')
        rig.wait_for(site.hung_processes)
        eb = psutil.Process(process.pid)
        before = sum(eb.cpu_times()[:2])
        time.sleep(30)
        print(f'recorder with the {runner} runner: {(sum(eb.cpu_times()[:2]) - before) / 30:.1%} of one core')
        process.terminate()
        process.wait()


def checks(folder):
    """What the checks before the compile add to an install of the stock easyconfig. The two kinds take turns."""
    site, seconds = rig.Site(rig.make_world(folder / 'world'), folder / 'site', rig.PLUGIN), {'off': [], 'warn': []}
    for mode in [*seconds] * 5:
        start = time.perf_counter()
        if site.eb('--stop=configure', EB_PYTORCH_CHECK=mode):
            sys.exit(site.output)
        seconds[mode].append(time.perf_counter() - start)
    off, on = map(statistics.median, seconds.values())
    print(f'eb up to its compile: {on:.2f} s with {len(site.command("report")["checks"])} checks, {off:.2f} s without')


if __name__ == '__main__':
    for benchmark in (store, failures, ledger, log, recorder, checks):
        if benchmark.__name__ in (sys.argv[1:] or [benchmark.__name__]):
            with tempfile.TemporaryDirectory() as temporary:
                benchmark(Path(temporary))
