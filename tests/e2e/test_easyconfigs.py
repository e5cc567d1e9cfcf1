"""Our own easyconfigs, and the demo."""
import os
import re
import sys

import pytest
import rig

from eb_pytorch import demo, paths


def test_style(site):
    site.plugin = None
    assert site.eb('--check-style', *paths.EASYCONFIGS.glob('*.eb'), easyconfig=None) == 0, site.output
    assert site.output.count('[PASS]') == 2


def test_the_easystack_with_the_hooks_file_of_a_site(site):
    site.plugin = None
    status = site.eb('--easystack=PyTorch-2.9.1.yml', '--stop=configure', easyconfig=None,
                     launcher=['env', '-C', paths.EASYCONFIGS], EB_PYTORCH_CUSTOM_OPTS='USE_MKLDNN_CBLAS=ON')
    assert status == 0, site.output
    assert site.command('report')['facts']['options']['USE_MKLDNN_CBLAS'] == 'ON'


@pytest.mark.first
@pytest.mark.parametrize('is_downloaded', [True, pytest.param(False, marks=pytest.mark.slow)])
def test_the_demo_leaves_the_set_up_of_the_user_alone(tmp_path, is_downloaded):
    """The rig gets its torch as the demo does, and a --folder that has one spares the second download."""
    (kept := tmp_path / 'kept').mkdir()
    (kept / 'torch').symlink_to(rig.torch(demo.VERSION).folder)
    (home := tmp_path / 'home').mkdir()
    (tmp_path / 'tmp').mkdir()
    env = {**os.environ, 'HOME': str(home), 'TMPDIR': str(tmp_path / 'tmp'), 'EASYBUILD_PREFIX': str(home / 'eb'),
           'EASYBUILD_HOOKS': '/no/such/hooks.py', 'EB_PYTORCH_STORE': str(home / 'store')}
    output = rig.check(sys.executable, '-m', 'eb_pytorch', 'demo', *[f'--folder={kept}'] * is_downloaded, env=env,
                       cwd=home)
    assert 'The compile is skipped' in output and '4 suites: 4 passed' in output
    assert 'The test runner changed from stock to parallel' in output
    assert {path.name for path in home.iterdir()} <= {'.cache', '.rustup'}  # pip asks rustc for its version
    assert 'WARNING' not in output
    assert sum(file.stat().st_size for file in (tmp_path / 'tmp').rglob('*')) < 10**7
    to_try = re.sub(r'(?m)^ +\S*eb-pytorch ', f'{sys.executable} -m eb_pytorch ', output.partition('on them:')[2])
    assert '2 runs' in rig.check('bash', '-ec', to_try, env=env, cwd=tmp_path) and (tmp_path / 'compare.html').exists()
