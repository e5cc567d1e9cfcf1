"""Our own easyconfigs, and the demo."""
import os
import sys

import pytest
import rig

import eb_pytorch
from eb_pytorch import paths

MODULE = paths.EASYCONFIGS / f'easybuild-pytorch-{eb_pytorch.__version__}.eb'


def test_style(site):
    site.plugin = None
    assert site.eb('--check-style', *paths.EASYCONFIGS.glob('*.eb'), easyconfig=None) == 0, site.output
    assert site.output.count('[PASS]') == 2


def test_the_plugin_as_a_module(world, tmp_path, distributions):
    site = rig.Site(world, tmp_path, None, rig.easybuild('5.4.1'))
    assert site.eb(f'--sourcepath={distributions}', easyconfig=MODULE) == 0, site.output
    loaded = 'eval "$($LMOD_CMD bash load easybuild-pytorch)" && eb-pytorch path easyconfigs'
    found = rig.check('bash', '-c', loaded, env={**site.env, 'MODULEPATH': f'{tmp_path}/prefix/modules/all'}).strip()
    assert found.startswith(str(tmp_path / 'prefix/software'))
    assert set(os.listdir(found)) >= {path.name for path in paths.EASYCONFIGS.glob('*.*')}


def test_the_easystack_with_the_hooks_file_of_a_site(site):
    site.plugin = None
    status = site.eb('--easystack=PyTorch-2.9.1.yml', easyconfig=None, suites='test_planted_pass',
                     launcher=['env', '-C', paths.EASYCONFIGS], EB_PYTORCH_CUSTOM_OPTS='USE_MKLDNN_CBLAS=ON')
    assert status == 0, site.output
    report = site.command('report')
    assert (report['status'], report['facts']['options']['USE_MKLDNN_CBLAS']) == ('success', 'ON')


@pytest.mark.slow
def test_the_demo_leaves_the_set_up_of_the_user_alone(tmp_path):
    (home := tmp_path / 'home').mkdir()
    (tmp_path / 'tmp').mkdir()
    env = {**os.environ, 'HOME': str(home), 'TMPDIR': str(tmp_path / 'tmp'), 'EASYBUILD_PREFIX': str(home / 'eb'),
           'EASYBUILD_HOOKS': '/no/such/hooks.py', 'EB_PYTORCH_STORE': str(home / 'store')}
    output = rig.check(sys.executable, '-m', 'eb_pytorch', 'demo', env=env, cwd=home)
    assert 'The compile is skipped' in output and '4 suites: 4 passed' in output
    assert 'The test runner changed from stock to parallel' in output
    assert {path.name for path in home.iterdir()} <= {'.cache'} and not list((tmp_path / 'tmp').iterdir())
