"""A prebuilt PyTorch from conda-forge, with Lmod and that release's own test runner and suites."""
from __future__ import annotations

import asyncio
import platform
import re
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from eb_pytorch.errors import UserError

# Only some builds of a release carry its test folder, and none of 2.9.1 does.
BUILDS = {
    '2.9.1': 'cpu_generic_py313_hb91059a_0',
    '2.8.0': 'cpu_generic_py311_h63106fc_0',
    '2.7.1': 'cpu_generic_py312_he4c2e77_3',
    '2.6.0': 'cpu_generic_py311_h41d1b62_4',
}
TOOLS = ['lmod', 'ninja', 'patch', 'pip', 'wheel', 'numpy <2.3', 'setuptools <81']
TEST_PACKAGES = [
    'pytest==8.3.5', 'pytest-rerunfailures==15.0', 'pytest-flakefinder==1.1.0', 'pytest-subtests==0.13.1',
    'pytest-xdist==3.6.1', 'unittest-xml-reporting==3.1.0', 'expecttest==0.2.1', 'hypothesis==6.103.1',
    'parameterized==0.9.0', 'psutil', 'pyyaml',
]
# The package has no pytest.ini. The runner needs one: it keeps its retry state in pytest's root folder.
PYTEST_INI = """[pytest]
addopts = -rEfX --tb=native --capture=sys -p no:warnings -p no:pytest-shard --assert=plain
testpaths = test
junit_logging_reruns = all
xfail_strict = True
markers = serial: run on its own
"""


class Prebuilt(NamedTuple):
    """The paths within a folder that `fetch` has set up."""
    folder: Path

    @property
    def env(self) -> Path:
        """The conda environment with Python, torch and the tools."""
        return self.folder / 'env'

    @property
    def tree(self) -> Path:
        """The parts of the source tree that the tests need."""
        return self.folder / 'tree'

    @property
    def site_packages(self) -> Path:
        return next(self.env.resolve().glob('lib/python3.*/site-packages/torch')).resolve().parent

    @property
    def lmod(self) -> Path:
        return self.env / 'lmod/lmod/libexec/lmod'


def fetch(version: str, folder: Path, tests_of: Prebuilt | None = None, packages: Sequence[str] = ()) -> Prebuilt:
    """Set up PyTorch `version` in `folder`, unless an earlier call has.

    A build that carries no tests gets a copy of those of `tests_of`. `packages` replace test tools of the same name.
    """
    prebuilt, finished = Prebuilt(folder), folder / 'finished'
    if finished.exists():
        return prebuilt
    if (platform.system(), platform.machine()) != ('Linux', 'x86_64'):
        raise UserError('The prebuilt PyTorch that carries its tests is for Linux on x86_64. Use such a machine.')
    shutil.rmtree(folder, ignore_errors=True)
    install_conda_packages([f'pytorch =={version} {BUILDS[version]}', *TOOLS], prebuilt.env, folder / 'packages')
    tools = {spec.partition('==')[0]: spec for spec in (*TEST_PACKAGES, *packages)}
    pip = subprocess.run([prebuilt.env / 'bin/python', '-I', '-m', 'pip', 'install', '-q', *tools.values()],
                         capture_output=True, text=True)
    if pip.returncode:
        raise UserError(f"pip could not install PyTorch's test tools. Check the network and try again. "
                        f'It said: {" ".join(pip.stderr.split())}')
    carried = tests_of.tree if tests_of else folder / 'packages' / f'pytorch-{version}-{BUILDS[version]}' / 'info/test'
    for name in ('test', 'tools'):
        shutil.copytree(carried / name, prebuilt.tree / name)
    (prebuilt.tree / 'pytest.ini').write_text(PYTEST_INI)
    (prebuilt.tree / 'test/.pytorch-disabled-tests.json').write_text('{}')
    switch_on_xml_reports(prebuilt)
    shutil.rmtree(folder / 'packages')
    finished.touch()
    return prebuilt


def install_conda_packages(specs: list[str], prefix: Path, cache: Path) -> None:
    """Install packages of conda-forge in `prefix`. They are unpacked in `cache`."""
    try:
        import rattler
    except ImportError:
        raise UserError("The demo needs py-rattler. In the project's folder, run: pip install '.[demo]'") from None

    async def install() -> None:
        records = await rattler.solve(['conda-forge'], specs, gateway=rattler.Gateway(cache_dir=cache / 'index'),
                                      virtual_packages=rattler.VirtualPackage.detect())
        await rattler.install(records, target_prefix=prefix, cache_dir=cache, show_progress=False)

    try:
        asyncio.run(install())
    except Exception as error:  # rattler's errors share no base class
        raise UserError(f'Could not get {specs[0]} from conda-forge: {" ".join(str(error).split())}. '
                        'Check the network and the free disk space (2 GB), and try again.') from None


def switch_on_xml_reports(prebuilt: Prebuilt) -> None:
    """Edit torch so that its tests write XML reports, as the stock configure step does in a source build."""
    common_utils = prebuilt.site_packages / 'torch/testing/_internal/common_utils.py'
    common_utils.write_text(re.sub(r'(_get_test_report_path\(\) if) IS_CI else',
                                   r'\1 os.getenv("EASYBUILD_WRITE_PYTORCH_TEST_REPORTS") else',
                                   common_utils.read_text(encoding='utf-8')), encoding='utf-8')
