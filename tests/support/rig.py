"""Real `eb` on the unchanged stock PyTorch easyconfig, without the compile. The tests and benchmarks share it.

torch, its runner and its suites are real. The dependencies are placeholder modules and the patches change nothing.
Downloads are kept in $RIG_CACHE, by default ~/.cache/eb-pytorch-tests.
"""
import fcntl
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import xml.etree.ElementTree as ET
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from eb_pytorch import paths
from eb_pytorch.demo import prebuilt
from eb_pytorch.demo.sandbox import Sandbox

PROJECT = Path(__file__).resolve().parents[2]
CACHE = Path(os.environ.get('RIG_CACHE') or Path.home() / '.cache/eb-pytorch-tests')
STOCK_EASYCONFIGS = Path(sys.prefix, 'easybuild/easyconfigs')
EASYCONFIG = 'PyTorch-2.9.1-foss-2024a.eb'
PLUGIN = (paths.EASYBLOCK, paths.HOOKS)
TWO_CPUS = {'EASYBUILD_PARALLEL': '2', 'EB_PYTORCH_CPUS': '2'}
# The stock easyconfig asks for FlexiBLAS and MPI, which the prebuilt torch lacks.
AS_THE_PREBUILT_TORCH = {'EB_PYTORCH_CUSTOM_OPTS': 'BLAS=OpenBLAS USE_MPI=0'}
PLANTED = {f'test/{path.name[:-len(".in")]}': path.read_text() for path in Path(__file__).parent.glob('planted/*')}
FOSS = {'GCCcore': '13.3.0', 'GCC': '13.3.0', 'OpenMPI': '5.0.3', 'FlexiBLAS': '3.4.4', 'FFTW': '3.3.10',
        'FFTW.MPI': '3.3.10', 'ScaLAPACK': '2.2.0'}
# EasyBuild's own patches to the runner. The three releases then print three different kinds of output.
RUNNER_PATCHES = {
    '2.8.0': ['2.6.0_show-test-duration', '2.9.1_set-test-timeout', '2.9.1_dont-print-test-items',
              '2.9.1_disable-slow-tests'],
    '2.7.1': ['2.6.0_show-test-duration'],
    '2.6.0': [],
}
# No package carries the tests of 2.9.1, so that torch runs under the runner and the suites of 2.8.0.
BORROWED_TESTS = {'2.9.1': '2.8.0'}
VERSIONS = [*BORROWED_TESTS, *RUNNER_PATCHES]
# The real suites that the tests run.
REAL_SUITES = ('test_type_info', 'distributed/test_fake_pg')
# Collecting garbage is a quarter of an import of torch. The tests save that, and the benchmarks do not.
LAZY_COLLECTOR = ('import atexit, gc, os; '
                  'os.getenv("RIG_LAZY_COLLECTOR") and (gc.set_threshold(200_000), atexit.register(gc.freeze))\n')
TEST_CASE = '#!/bin/sh\necho "CASE-ENV MAX_JOBS=$MAX_JOBS"\n'
DESCRIBE = """
import json, sys
from easybuild.framework.easyconfig.easyconfig import process_easyconfig
from easybuild.tools.options import set_up_configuration
set_up_configuration(args=[], silent=True)
ec = process_easyconfig(sys.argv[1])[0]['ec']
print(json.dumps({'modules': {dep['full_mod_name']: dep['version'] for dep in ec.dependencies()},
                  'patches': ec['patches'], 'tests': ec['tests'], 'excluded': ec.get('excluded_tests', {}).get('')}))
"""


def check(*command, **options):
    result = subprocess.run(list(map(str, command)), text=True, capture_output=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@contextmanager
def lock(name):
    """Between the processes that run the tests."""
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / f'{name}.lock').open('w') as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def torch(version, cuda=False):
    """A prebuilt PyTorch whose runner has EasyBuild's patches. With `cuda`, torch itself is PyPI's CUDA build."""
    lender = torch(BORROWED_TESTS[version]) if version in BORROWED_TESTS else None
    with lock(f'torch-{version}'):
        return _patched_torch(version, cuda, lender)


def _patched_torch(version, cuda, lender):
    found = prebuilt.fetch(version, CACHE / f'torch-{version}{"-cuda" * cuda}', tests_of=lender,
                           packages=['pytest==8.4.1'] if lender else [])
    if not (found.folder / 'patched').exists():
        if cuda:
            shutil.rmtree(found.site_packages / 'torch')
            check(found.env / 'bin/python', '-I', '-m', 'pip', 'install', '--ignore-installed', f'torch=={version}')
            prebuilt.switch_on_xml_reports(found)
        for name in RUNNER_PATCHES[BORROWED_TESTS.get(version, version)]:
            text = (STOCK_EASYCONFIGS / f'p/PyTorch/PyTorch-{name}.patch').read_text()
            for diff in re.split(r'(?m)^(?=diff --git)', text)[1:]:
                target = found.site_packages if diff.startswith('diff --git a/torch/') else found.tree
                if not (lender and target == found.tree):  # a borrowed tree has the patches already
                    check(found.env / 'bin/patch', '-p1', '--no-backup-if-mismatch', '-d', target, input=diff)
        (found.site_packages / 'lazy_collector.pth').write_text(LAZY_COLLECTOR)
        (found.folder / 'patched').touch()
    return found


class Slim(prebuilt.Prebuilt):
    """The same torch and runner, with folders that eb unpacks, reads and removes several times faster."""

    @property
    def env(self):
        """Only links to the programs. Each install looks at every file of its Python module."""
        return self.folder / 'slim-env'

    @property
    def lmod(self):
        return prebuilt.Prebuilt(self.folder).lmod

    @property
    def tree(self):
        return self.folder / 'slim-tree'


def slim_torch(version):
    """Of the test folder it has only the Python files, and all suites but REAL_SUITES are empty."""
    whole = torch(version)
    with lock(f'torch-{version}'):
        if not (slim := Slim(whole.folder)).env.exists():
            (slim.env / 'bin').mkdir(parents=True)
            for program in (whole.env / 'bin').iterdir():
                (slim.env / 'bin' / program.name).symlink_to(program)
        if not slim.tree.exists():
            draft = shutil.copytree(whole.tree, whole.folder / 'draft', dirs_exist_ok=True,
                                    ignore=lambda folder, names: ['test'] * (Path(folder) == whole.tree))
            for file in (*whole.tree.glob('test/**/*.py'), *whole.tree.glob('test/.*.json')):
                name = file.relative_to(whole.tree / 'test')
                is_needed = str(name.with_suffix('')) in REAL_SUITES or not re.search('/|^test_', str(name))
                (draft / 'test' / name).parent.mkdir(parents=True, exist_ok=True)
                (draft / 'test' / name).write_bytes(file.read_bytes() if is_needed else b'')
            draft.rename(slim.tree)
    return slim


@lock('cuda')
def cuda_toolkit():
    """The folder that has a real bin/nvcc, and its runtime."""
    folder = CACHE / 'cuda-12.9'
    if not (folder / 'finished').exists():
        prebuilt.install_conda_packages(['cuda-nvcc-impl=12.9', 'cuda-cudart-dev', 'cuda-cudart-static'],
                                        folder / 'env', folder / 'packages')
        (folder / 'finished').touch()
    return folder / 'env'


@lock('releases')
def released_plugin(commit):
    """The easyblock and the hooks of an earlier release. None in a copy of the project that lacks its history."""
    folder = CACHE / f'release-{commit}'
    if not folder.exists():
        archive = subprocess.run(['git', 'archive', commit], cwd=PROJECT, capture_output=True)
        if archive.returncode:
            return None
        (draft := folder.with_suffix('.draft')).mkdir(exist_ok=True)
        subprocess.run(['tar', '-x', '-C', draft], input=archive.stdout, check=True)
        draft.rename(folder)
    return folder / 'easyblocks/pytorch.py', folder / 'eb_pytorch/hooks.py'


@lock('easybuild')
def easybuild(version):
    """The bin folder of an environment that has this EasyBuild release."""
    folder = CACHE / f'easybuild-{version}'
    if not (folder / 'finished').exists():
        check(sys.executable, '-m', 'venv', '--clear', folder)
        check(folder / 'bin/pip', 'install', '--no-compile', 'psutil', 'setuptools<81', 'wheel',
              f'easybuild-framework=={version}', f'easybuild-easyblocks=={version}')
        (folder / 'finished').touch()
    return folder / 'bin'


def add_placeholders(world, easyconfig):
    """Add a module for each dependency of a stock easyconfig of foss/2024a. Return what else it needs."""
    env = {**world.environment(world.folder), 'EASYBUILD_ROBOT_PATHS': str(STOCK_EASYCONFIGS)}
    needs = json.loads(check(sys.executable, '-c', DESCRIBE, easyconfig, env=env).splitlines()[-1])
    parts = {f'{name}/{part_version}': part_version for name, part_version in FOSS.items()}
    for module, module_version in {**needs['modules'], **parts}.items():
        root = world.add_module(module, module_version)
        for program in {'CMake': ['cmake3'], 'FlexiBLAS': ['flexiblas']}.get(module.split('/')[0], []):
            write_program(root / 'bin' / program, '#!/bin/sh\n')
    world.add_module('foss/2024a', '2024a', loads=parts)
    return needs


def make_world(folder, version='2.8.0', extra_files=None, cuda=False, with_all_suites=False, around=None):
    """What the stock easyconfig needs, around the runner of PyTorch `version`, or `around` another prebuilt torch."""
    world = Sandbox(folder, around or (torch(version, cuda) if with_all_suites else slim_torch(version)))
    stock = STOCK_EASYCONFIGS / 'p/PyTorch' / EASYCONFIG
    needs = add_placeholders(world, stock)

    # The runner refuses to exclude a suite that it cannot find.
    excluded = [f'test/{name.strip()}.py' for name in needs['excluded'] if '/' in name]
    world.add_source('2.9.1', '3.12', {
        **{path: '' for path in excluded if not (world.prebuilt.tree / path).exists()},
        'cmake/Dependencies.cmake': '\n', 'third_party/cutlass/README': '\n', **PLANTED, **(extra_files or {})})
    sources = folder / 'sources'
    (sources / 'PyTorch-2.9.1-disabled-tests.json').write_text('{}')
    (sources / 'six-1.11.0').mkdir()
    (sources / 'six-1.11.0/six.py').touch()
    shutil.make_archive(sources / 'six-1.11.0', 'gztar', sources, 'six-1.11.0')

    easyconfigs = folder / 'easyconfigs'
    easyconfigs.mkdir()
    for number, patch in enumerate(needs['patches']):
        (easyconfigs / patch).write_text(f'--- a/setup.py\n+++ b/setup.py\n@@ -0,0 +1 @@\n+# patch {number}\n')
    for name in needs['tests']:
        write_program(easyconfigs / name, TEST_CASE)
    shutil.copy(stock, easyconfigs)
    if cuda:
        depend_on_cuda(world)
    return world


def depend_on_cuda(world):
    """A placeholder module makes it a CUDA build, to the stock easyblock and to ours."""
    world.add_module('CUDA/12.6.0', '12.6.0')
    easyconfig = world.folder / 'easyconfigs' / EASYCONFIG
    easyconfig.write_text(easyconfig.read_text().replace(
        '\ndependencies = [', "\ndependencies = [('CUDA', '12.6.0', '', SYSTEM),"))


def as_if_long(folder, suites):
    """A site's estimator that has these suites split as soon as a CPU is free."""
    (file := folder / 'estimator.py').write_text(
        f'def estimate(suite, default):\n    return {{"seconds": 1e5}} if suite in {list(suites)} else None\n')
    return str(file)


def write_program(path, text):
    path.write_text(text)
    path.chmod(0o755)


class Site:
    """One user's EasyBuild prefix and store. `plugin` is (easyblock, hooks), or None for the stock easyblock."""

    def __init__(self, world, folder, plugin, eb_bin=None):
        self.world, self.folder, self.plugin = world, folder, plugin
        self.eb_bin = eb_bin or Path(sys.prefix, 'bin')
        self.env = world.environment(folder)
        self.env.update(PATH=f'{self.eb_bin}:{self.env["PATH"]}', EASYBUILD_IGNORE_CHECKSUMS='1',
                        EASYBUILD_ROBOT_PATHS=f'{world.folder}/easyconfigs:{STOCK_EASYCONFIGS}',
                        PLANTED_NOTES=str(folder / 'notes'), RIG_LAZY_COLLECTOR=os.getenv('PYTEST_VERSION', ''),
                        EB_PYTORCH_CHECK='off')  # which saves an import of torch
        self.store = Path(self.env['EB_PYTORCH_STORE'])
        self.output_file = folder / 'eb.out'
        (folder / 'notes').mkdir(exist_ok=True)

    def switch_the_checks_on(self):
        """pytest's folder for a test has too long a name for a TMPDIR, which the checks would rightly say."""
        self.env.update(EB_PYTORCH_CHECK='warn', TMPDIR=tempfile.mkdtemp(prefix='', dir=self.folder.parent))

    def start(self, *options, suites=None, easyconfig=EASYCONFIG, launcher=(), **env):
        command = [*launcher, self.eb_bin / 'eb', *([easyconfig] if easyconfig else []), '--rebuild', *options]
        if self.plugin:
            easyblock, hooks = self.plugin
            command[len(launcher) + 1:len(launcher) + 1] = [f'--include-easyblocks={easyblock}',
                                                           *([f'--hooks={hooks}'] if hooks else [])]
        if suites:
            command.append(f'--try-amend=testopts=-i {suites}')
        with self.output_file.open('w') as output:
            return subprocess.Popen(list(map(str, command)), env={**self.env, **env}, cwd=self.folder,
                                    stdin=subprocess.DEVNULL, stdout=output, stderr=subprocess.STDOUT)

    def eb(self, *options, timeout=600, **keywords):
        """Run eb to its end and return its exit status."""
        process = self.start(*options, **keywords)
        try:
            return process.wait(timeout)
        finally:
            process.kill()

    def install_without_tests(self, *options, **keywords):
        """Install the module, and link the prebuilt torch into it, where a real install would have put its own."""
        assert self.eb('--skip-test-step', *options, **keywords) == 0, self.output
        self.link_torch()

    def link_torch(self):
        (packages,) = Path(self.env['EASYBUILD_PREFIX']).glob('software/PyTorch/*/lib/python3.12/site-packages')
        (packages / 'torch').symlink_to(prebuilt.Prebuilt(self.world.prebuilt.folder).site_packages / 'torch')

    def add_to_the_easyconfig(self, line):
        """From now on eb finds this copy of the easyconfig. --try-amend would make a number a string."""
        stock = (self.world.folder / 'easyconfigs' / EASYCONFIG).read_text()
        (self.folder / EASYCONFIG).write_text(f'{stock}\n{line}\n')

    def allow_no_failure(self):
        self.add_to_the_easyconfig('max_failed_tests = 0')

    def start_test(self, *arguments, launcher=(), **env):
        """Start eb-pytorch test. eb's own configuration does not name the plugin."""
        with self.output_file.open('w') as output:
            return subprocess.Popen([*launcher, sys.executable, '-m', 'eb_pytorch', 'test', EASYCONFIG, *arguments],
                                    env={**self.env, **env}, cwd=self.folder, stdin=subprocess.DEVNULL, stdout=output,
                                    stderr=subprocess.STDOUT)

    def test(self, *arguments, **keywords):
        return self.start_test(*arguments, **keywords).wait(600)

    @property
    def output(self):
        """What the last eb printed, without its warnings about the placeholder files' checksums."""
        return re.sub(r'\nWARNING: Ignoring failing checksum.*\n\n', '', self.output_file.read_text(errors='replace'))

    @property
    def log_file(self):
        return Path(re.findall(r'in the log file\(s\) (\S+\.log)', self.output)[-1])

    def command(self, *arguments):
        """What `eb-pytorch ... --format json` gives for this site's store."""
        return json.loads(self.command_text(*arguments, '--format=json'))

    def command_text(self, *arguments):
        return check(sys.executable, '-m', 'eb_pytorch', *arguments, env=self.env)

    def kept_cases(self):
        """The lines that a resume would read."""
        with suppress(FileNotFoundError):  # a suite has just passed in full
            return [line for file in self.store.glob('passed-*/*/*/cases-*/*.jsonl') for line in file.open()]
        return []

    def kill_in_mid_suite(self, *options, stop, after_cases, **keywords):
        """Resume, and stop when an attempt that still runs has ended that many cases. SIGKILL goes to all of eb."""
        def has_got_that_far():
            with suppress(OSError):
                return any(journal.read_text().count('["end"') >= after_cases
                           for journal in self.folder.glob('prefix/build/*/*/*/*/test/.eb-pytorch/*/journal')
                           if not list(journal.parent.rglob('*.xml')) and journal.stat().st_mtime > started)

        started, process = time.time(), self.start(*options, launcher=['setsid'], EB_PYTORCH_RESUME='1', **keywords)
        try:
            wait_for(has_got_that_far, 3600)
        finally:
            (os.killpg if stop == signal.SIGKILL else os.kill)(process.pid, stop)
        process.wait(60)
        wait_for(lambda: not processes_in(self.folder), 30)

    def suites(self, *run):
        return {suite['name']: suite for suite in self.command('report', *run)['suites']}

    def notes(self):
        """What the planted suites wrote down, by name."""
        file = self.folder / 'notes/notes.jsonl'
        found = {}
        for note in map(json.loads, file.read_text().splitlines() if file.exists() else []):
            found.setdefault(note['name'], []).append(note)
        return found

    def hung_processes(self):
        return [int(file.stem) for file in (self.folder / 'notes').glob('*.pid')]

    @property
    def reports(self):
        """The folder of the XML reports, which --stop=test leaves behind."""
        return next(self.folder.glob('prefix/build/PyTorch/*/*/*/test')) / 'test-reports'

    def outcomes(self):
        return outcomes_in(self.reports)

    def test_cases(self):
        """{(suite, class, test): outcomes} from the XML in the build folder, which --stop=test leaves behind."""
        cases = {}
        for report in self.folder.glob('prefix/build/PyTorch/*/*/*/test/test-reports/**/*.xml'):
            for case in ET.parse(report).iter('testcase'):
                if case.get('name'):
                    marks = sorted({child.tag for child in case} & {'failure', 'error', 'skipped'})
                    owner = case.get('classname', '').rpartition('.')[2]  # PyTorch cuts it only in some reports
                    key = ('/'.join(report.parts[-3:-1]), owner, case.get('name'))
                    cases.setdefault(key, set()).add('+'.join(marks) or 'passed')
        return cases


def outcomes_in(reports):
    """The outcome of each case as the stock easyblock reads it, by `suite::Class.test`."""
    from easybuild.easyblocks import pytorch as stock_easyblock  # half a second, which most tests can save
    return {f'{name}::{case.name}': case.state.value
            for name, suite in stock_easyblock.get_test_results(reports).items() for case in suite.get_tests()}


def wait_for(condition, seconds=180):
    give_up = (asked := time.monotonic()) + seconds
    while not (result := condition()):
        assert time.monotonic() < give_up, 'waited in vain'
        time.sleep(min(1, 0.1 + 3 * (time.monotonic() - asked)))  # asking may start a process, and the CPUs are few
        asked = time.monotonic()
    return result


def processes_in(folder):
    """Those that still have their working folder under `folder`: what an eb has left behind."""
    return [process.info['cmdline'] for process in psutil.process_iter(['cwd', 'cmdline'])
            if (process.info['cwd'] or '').startswith(str(folder))]


def polling(condition, seconds):
    """Yields for as long as the condition holds."""
    give_up = time.monotonic() + seconds
    while condition():
        assert time.monotonic() < give_up, 'waited in vain'
        yield
        time.sleep(0.05)


def command_of(process):
    with suppress(psutil.Error):
        return process.cmdline()
    return []


def private_memory(top):
    used = 0
    with suppress(psutil.Error):
        for process in (top, *top.children(recursive=True)):
            with suppress(psutil.Error):
                memory = process.memory_info()
                used += memory.rss - memory.shared
    return used


def build_command(site):
    """The words of the command that eb ran in the build step."""
    (command,) = re.findall(r'Running .*shell command in .*:\n\t(.*setup.py build.*)', site.log_file.read_text())
    return command.split()
