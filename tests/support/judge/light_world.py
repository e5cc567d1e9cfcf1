"""Real `eb`, the stock easyblock and PyTorch 2.8.0's real runner, around a torch that is imported in no time.

That torch has only the code by which the real one starts pytest and writes reports, taken from the real one.
"""
import shutil
from pathlib import Path

import rig

from eb_pytorch.demo import prebuilt, sandbox

VERSION, PYTHON = '2.8.0', '3.11'
PACKAGES = ('pytest*', '_pytest', 'py.py', 'pluggy*', 'iniconfig*', 'packaging*', 'attr*', 'xdist', 'execnet*', 'pip*',
            'pkg_resources', 'setuptools*', '_distutils_hack', 'yaml', 'psutil*', 'xmlrunner', 'lxml')
TORCH = {
    '__init__.py': f"from torch import _C, cuda, version\n__version__ = '{VERSION}'\nmanual_seed = id\n",
    '_C.py': 'has_lapack = True\n',
    'cuda.py': 'device_count = int\n',
    'version.py': 'cuda = hip = None\n',
    'multiprocessing.py': 'from multiprocessing import current_process, get_context\n',
    'distributed.py': 'is_available = lambda: True\nis_mpi_available = is_nccl_available = is_gloo_available = bool\n',
}
RUNNER_EDITS = {
    'timeout = 60 * 120': 'timeout = int(os.environ["PLANTED_TIMEOUT"])',
    '    print_to_stderr(full_text)\n':
        '    print_to_stderr(full_text)\n    time.sleep(float(os.environ["PLANTED_PAUSE"]))\n'}
CASE_TIMEOUT_EDIT = ('15 * 60', 'int(os.environ["PLANTED_CASE_TIMEOUT"])')
EASYCONFIG = f"""name = 'PyTorch'
version = '{VERSION}'
homepage, description = 'https://pytorch.org/', 'generated suites'
toolchain = SYSTEM
sources = ['pytorch-v%(version)s.tar.gz']
dependencies = [('Python', '{PYTHON}'), ('FlexiBLAS', '3.4.4')]
buildcmd, testinstall = 'true', False
runtest = 'PYTHONUNBUFFERED=1 %(python)s test/run_test.py --continue-through-error --pipe-logs --verbose'
"""


class Light(prebuilt.Prebuilt):
    @property
    def env(self):
        return self.folder / 'light/env'

    @property
    def lmod(self):
        return prebuilt.Prebuilt(self.folder).lmod

    @property
    def tree(self):
        return self.folder / 'light/tree'


def light_torch():
    real = rig.torch(VERSION)
    prelude = Path(__file__).with_name('light_utils.py.in').read_text()
    recipe = repr((PACKAGES, TORCH, RUNNER_EDITS, CASE_TIMEOUT_EDIT, prelude))
    with rig.lock('light'):
        light, finished = Light(real.folder), real.folder / 'light/finished'
        if not finished.exists() or finished.read_text() != recipe:
            shutil.rmtree(finished.parent, ignore_errors=True)
            _make_python(real, light, prelude)
            _make_tree(real, light)
            finished.write_text(recipe)
    return light


def _make_python(real, light, prelude):
    rig.check(real.env / 'bin/python', '-m', 'venv', '--without-pip', light.env)
    (light.env / 'bin/patch').symlink_to(real.env / 'bin/patch')
    packages = light.env / f'lib/python{PYTHON}/site-packages'
    for path in (path for pattern in PACKAGES for path in real.site_packages.glob(pattern)):
        (packages / path.name).symlink_to(path)
    utils = 'testing/_internal/common_utils.py'
    text = (real.site_packages / 'torch' / utils).read_text()
    launching = text[text.index('def _get_test_report_path'):text.index('\nIS_LINUX = ')]
    (packages / 'torch' / utils).parent.mkdir(parents=True)
    for name, code in {**TORCH, utils: prelude + launching.replace(*CASE_TIMEOUT_EDIT)}.items():
        (packages / 'torch' / name).write_text(code)


def _make_tree(real, light):
    for name in ('tools/stats', 'tools/testing'):
        shutil.copytree(real.tree / name, light.tree / name)
    (light.tree / 'test').mkdir()
    for name in ('pytest.ini', 'test/conftest.py', 'test/pytest_shard_custom.py', 'test/.pytorch-disabled-tests.json'):
        shutil.copy(real.tree / name, light.tree / name)
    runner = (real.tree / 'test/run_test.py').read_text()
    for text, replacement in RUNNER_EDITS.items():
        assert runner.count(text) == 1
        runner = runner.replace(text, replacement)
    (light.tree / 'test/run_test.py').write_text(runner)


def make_site(folder, plugin, files, suites, allowed=10):
    """A site whose `easyconfig` runs these suites. `files` are laid over the source."""
    world = sandbox.Sandbox(folder / 'world', light_torch())
    world.add_module(f'Python/{PYTHON}', PYTHON)
    world.add_module('FlexiBLAS/3.4.4', '3.4.4')
    world.add_source(VERSION, PYTHON, files)
    site = rig.Site(world, folder, plugin)
    site.env.update(PLANTED_TIMEOUT='600', PLANTED_CASE_TIMEOUT='600', PLANTED_PAUSE='0', PYTHONUNBUFFERED='1')
    site.easyconfig = f'PyTorch-{VERSION}.eb'
    (folder / site.easyconfig).write_text(
        f"{EASYCONFIG}testopts = '-i {' '.join(suites)}'\nmax_failed_tests = {allowed}\n")
    return site
