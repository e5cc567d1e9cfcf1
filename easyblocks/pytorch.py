"""
The PyTorch easyblock of easybuild-pytorch. It extends the stock one, or a site's, which builds and gives the verdict.

    eb PyTorch-2.9.1-foss-2024a.eb --include-easyblocks=<this file>
"""
from __future__ import annotations

import os
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, Callable

# eb loads this file through a link. It lies in the package (a wheel) or beside it (a plain clone).
_ABOVE = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(_ABOVE if (_ABOVE / 'eb_pytorch').is_dir() else _ABOVE.parent))
try:
    from eb_pytorch import exchange
    from eb_pytorch.install.eb import loading, requirements
finally:
    del sys.path[0]

requirements.start()

if requirements.can_run():
    from eb_pytorch.install.ordered_test import OrderedTest
    from eb_pytorch.install.shared_steps import SharedSteps
    from eb_pytorch.install.steps import Install

BasePyTorch = loading.load_base()
# Not by import: eb may have loaded a site's own since.
PythonPackage = next(base for base in BasePyTorch.__mro__ if base.__name__ == 'PythonPackage')


class TestCommandMixin(PythonPackage):
    """Comes after the stock easyblock in the order of methods: its test_step calls this one for the tests' output."""

    # There is none where the plugin cannot run, or where PyTorch is an extension of other software.
    plugin: SharedSteps | None = None

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._through('test_command', super().test_step, *args, **kwargs)

    def _through(self, method: str, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Have that method of the plugin run the stock step."""
        step = partial(stock, *args, **kwargs)
        return getattr(self.plugin, method)(step) if self.plugin else step()


class EB_PyTorch(BasePyTorch, TestCommandMixin):
    """PyTorch with MAX_JOBS from the job's real limits, ACL on aarch64, faster tests and a record of the run."""

    _whole_run: ExitStack | None = None

    @staticmethod
    def extra_options() -> dict[str, Any]:
        return {**BasePyTorch.extra_options(), **requirements.easyconfig_parameters()}

    def run_all_steps(self, *args: Any, **kwargs: Any) -> Any:
        self.plugin = None
        if not requirements.can_run():
            requirements.warn_that_it_is_off()
            return super().run_all_steps(*args, **kwargs)
        with ExitStack() as self._whole_run:
            return super().run_all_steps(*args, **kwargs)

    def run_step(self, step: str, step_methods: Any) -> Any:
        # Made in the first step: only then has eb set cfg.parallel, and with --job this is the job's eb.
        if self._whole_run is not None and not self.plugin:
            order = exchange.read_order(os.environ)
            self.plugin = OrderedTest(self, order) if order else Install(self)
            self._whole_run.enter_context(self.plugin.whole_run())
        stock = partial(super().run_step, step, step_methods)
        return self.plugin.any_step(step, stock) if self.plugin else stock()

    def configure_step(self) -> None:
        self._through('configure', super().configure_step)

    def build_step(self) -> None:
        self._through('build', super().build_step)

    def test_step(self) -> None:
        self._through('test', super().test_step)

    def install_step(self) -> None:
        self._through('install', super().install_step)

    def sanity_check_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._through('sanity_check', super().sanity_check_step, *args, **kwargs)

    def test_cases_step(self) -> None:
        self._through('test_cases', super().test_cases_step)

    def make_devel_module(self, *args: Any, **kwargs: Any) -> Any:
        return self._through('devel_module', super().make_devel_module, *args, **kwargs)
