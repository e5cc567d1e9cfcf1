"""
The PyTorch easyblock of easybuild-pytorch. It extends the stock one, or a site's, which builds and gives the verdict.

    eb PyTorch-2.9.1-foss-2024a.eb --include-easyblocks=<this file>
"""
from __future__ import annotations

import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

# eb loads this file through a link. It lies in the package (a wheel) or beside it (a plain clone).
_ABOVE = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(_ABOVE if (_ABOVE / 'eb_pytorch').is_dir() else _ABOVE.parent))
try:
    from eb_pytorch.glue import stock
finally:
    del sys.path[0]

stock.check_requirements()

from eb_pytorch.glue import easyblocks, no_plugin  # noqa: E402 (only now is EasyBuild known to be new enough)

if stock.has_psutil():
    from eb_pytorch.glue import install

BasePyTorch = easyblocks.load_base()
# Not by import: eb may have loaded a site's own since.
PythonPackage = next(base for base in BasePyTorch.__mro__ if base.__name__ == 'PythonPackage')


class TestCommandMixin(PythonPackage):
    """Comes after the stock easyblock in the order of methods: its test_step calls this one for the tests' output."""

    plugin: install.Install | no_plugin.NoPlugin

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self.plugin.run_test_command(partial(super().test_step, *args, **kwargs))


class EB_PyTorch(BasePyTorch, TestCommandMixin):
    """PyTorch with MAX_JOBS from the job's real limits, ACL on aarch64, faster tests and a record of the run."""

    # As an extension of other software it runs no steps of its own, and behaves as stock.
    plugin: install.Install | no_plugin.NoPlugin = no_plugin.NoPlugin()
    _whole_run: ExitStack | None = None

    @staticmethod
    def extra_options() -> dict[str, Any]:
        return {**BasePyTorch.extra_options(), **stock.easyconfig_parameters()}

    def run_all_steps(self, *args: Any, **kwargs: Any) -> Any:
        self.plugin = no_plugin.NoPlugin()
        if not stock.has_psutil():
            stock.warn_of_psutil()
            return super().run_all_steps(*args, **kwargs)
        with ExitStack() as self._whole_run:
            return super().run_all_steps(*args, **kwargs)

    def run_step(self, step: str, step_methods: Any) -> None:
        if self._whole_run is None:
            super().run_step(step, step_methods)
            return
        if not isinstance(self.plugin, install.Install):  # only now has eb set cfg.parallel
            self.plugin = install.Install(self)
            self._whole_run.enter_context(self.plugin.whole_run())
        with self.plugin.step(step):
            super().run_step(step, step_methods)

    def configure_step(self) -> None:
        with self.plugin.configuring():
            super().configure_step()

    def build_step(self) -> None:
        with self.plugin.building():
            super().build_step()

    def test_step(self) -> None:
        with self.plugin.testing():
            super().test_step()

    def report_test_failure(self, msg_or_error: Any) -> None:
        self.plugin.raise_what_cannot_be_ignored()
        super().report_test_failure(msg_or_error)

    def sanity_check_step(self, *args: Any, **kwargs: Any) -> Any:
        with self.plugin.sanity_checking():
            return super().sanity_check_step(*args, **kwargs)

    def test_cases_step(self) -> None:
        self.plugin.limit_compiles()
        super().test_cases_step()

    def make_devel_module(self, *args: Any, **kwargs: Any) -> Any:
        self.plugin.before_the_devel_module()
        return super().make_devel_module(*args, **kwargs)
