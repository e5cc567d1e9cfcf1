import shutil

import pytest
import rig
from small_build import SmallBuild

from eb_pytorch import demo


@pytest.fixture(scope='session')
def sandbox(tmp_path_factory):
    return demo.make_sandbox(tmp_path_factory.mktemp('small'), rig.slim_torch(demo.VERSION), {})


@pytest.fixture
def build(sandbox, tmp_path, needs):
    needs('g++, cmake and ccache', all(map(shutil.which, ('g++', 'cmake', 'ccache'))))
    return SmallBuild(sandbox, tmp_path)
