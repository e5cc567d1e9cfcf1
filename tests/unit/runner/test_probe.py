import os
import re
import sys

import rig

from eb_pytorch import paths
from eb_pytorch.planning import jobs
from eb_pytorch.runner.node.workspace import Folders, Workspace

SUITE = """import pytest
class TestIt:
    def test_a(self): pass
    def test_b(self): pass
    @pytest.mark.serial
    def test_c(self): pass
"""


def test_a_job_runs_its_list_of_cases_and_still_counts_the_serial_ones(tmp_path):
    (tmp_path / 'test_it.py').write_text(SUITE)
    tests = jobs.Tests(marker='not serial', cases=frozenset({'TestIt::test_b', 'TestIt::test_c'}))
    workspace = Workspace(Folders(tmp_path, 'python-unittest'), 0, jobs.Job('test_it', 1, tests))
    workspace.create()
    output = rig.check(sys.executable, '-m', 'pytest', '-v', 'test_it.py', *workspace.arguments(), cwd=tmp_path,
                       env={**os.environ, 'PYTHONPATH': str(paths.TORCH_SIDE), 'PYTEST_DISABLE_PLUGIN_AUTOLOAD': '1'})
    assert re.findall(r'::(\w+) PASSED', output) == ['test_b'] and workspace.serial_cases() == 1
