"""A private EasyBuild set-up in which `eb` installs a prebuilt PyTorch as if it had compiled it."""
from __future__ import annotations

import io
import os
import tarfile
import time
from collections.abc import Iterable, Mapping
from pathlib import Path

from eb_pytorch.demo.prebuilt import Prebuilt

# torch itself is in the Python module, so there is nothing to compile. The sanity check wants the folder.
SETUP_PY = """import os
from setuptools import setup
shown = sorted(item for item in os.environ.items() if item[0].startswith(("MAX_JOBS", "USE_", "ACL_")))
print("BUILD-ENV", *("=".join(item) for item in shown))
setup(name="torch", version=os.environ["PYTORCH_BUILD_VERSION"], packages=[],
      data_files=[("lib/python{python}/site-packages", ["pytest.ini"])])
"""


def pack(folder: Path, version: str, files: Mapping[str, str], tree: Path | None = None) -> None:
    """Write a release archive of PyTorch: `tree`, and `files` on top of it."""
    top = f'pytorch-v{version}'
    with tarfile.open(folder / f'{top}.tar.gz', 'w:gz', compresslevel=1) as archive:
        if tree:
            archive.add(tree, top)
        for name, text in files.items():
            entry = tarfile.TarInfo(f'{top}/{name}')
            entry.size, entry.mtime = len(text.encode()), int(time.time())
            archive.addfile(entry, io.BytesIO(text.encode()))


class Sandbox:
    """A folder with the modules, sources and home that `eb` uses in place of the user's."""

    def __init__(self, folder: Path, prebuilt: Prebuilt) -> None:
        self.folder = folder
        self.prebuilt = prebuilt
        for name in ('home', 'sources', 'modules'):
            (folder / name).mkdir(parents=True, exist_ok=True)

    def add_module(self, full_name: str, version: str, loads: Iterable[str] = ()) -> Path:
        """Write a module that stands in for a dependency, and return its root. Python's is the real one."""
        name = full_name.split('/')[0]
        root = self.prebuilt.env if name == 'Python' else self.folder / 'software' / full_name
        for subfolder in ('bin', 'lib', 'include'):
            (root / subfolder).mkdir(parents=True, exist_ok=True)
        variable = name.upper().replace('-', 'MIN').replace('+', 'PLUS').replace('.', '')
        lines = [f'setenv("EBROOT{variable}", [[{root}]])', f'setenv("EBVERSION{variable}", "{version}")',
                 f'prepend_path("PATH", [[{root}/bin]])', *(f'load("{other}")' for other in loads)]
        module = self.folder / 'modules' / f'{full_name}.lua'
        module.parent.mkdir(exist_ok=True)
        module.write_text('\n'.join(lines) + '\n')
        return root

    def add_source(self, version: str, python: str, extra_files: Mapping[str, str]) -> None:
        """Pack the test tree as the release archive, with the files that the stock easyblock edits and runs."""
        pack(self.folder / 'sources', version, tree=self.prebuilt.tree, files={
            'setup.py': SETUP_PY.format(python=python),
            'torch/testing/_internal/common_utils.py': '# default=_get_test_report_path() if IS_CI else None\n',
            **extra_files,
        })

    def environment(self, workdir: Path) -> dict[str, str]:
        """Return the whole environment for an `eb` that writes under `workdir`, with nothing of the user's set-up."""
        (workdir / 'tmp').mkdir(parents=True, exist_ok=True)
        (workdir / 'tools').mkdir(exist_ok=True)
        if not (workdir / 'tools/patch').exists():
            (workdir / 'tools/patch').symlink_to(self.prebuilt.env / 'bin/patch')
        path = [str(self.prebuilt.lmod.parent), str(workdir / 'tools'), '/usr/sbin', '/usr/bin', '/sbin', '/bin']
        return {
            'PATH': os.pathsep.join(path),
            'HOME': str(self.folder / 'home'),
            'XDG_CONFIG_DIRS': str(self.folder / 'home'),
            'TMPDIR': str(workdir / 'tmp'),
            'LC_ALL': 'C.UTF-8',
            'LMOD_CMD': str(self.prebuilt.lmod),
            'MODULEPATH': str(self.folder / 'modules'),
            'CONDA_PREFIX': str(self.prebuilt.env),
            'GLOO_SOCKET_IFNAME': 'lo',
            'EASYBUILD_PREFIX': str(workdir / 'prefix'),
            'EASYBUILD_SOURCEPATH': str(self.folder / 'sources'),
            'EASYBUILD_OUTPUT_STYLE': 'basic',
            'EASYBUILD_DISABLE_TRACE': '1',
            'EASYBUILD_DISABLE_RPATH': '1',
            'EASYBUILD_IGNORE_OSDEPS': '1',
            'EASYBUILD_ALLOW_USE_AS_ROOT_AND_ACCEPT_CONSEQUENCES': '1',
            'EB_PYTORCH_STORE': str(workdir / 'store'),
        }
