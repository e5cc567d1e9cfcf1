"""The plugin beside a site's own easyblocks, hooks and configuration."""
import os
import re
import shutil
import sys

import pytest
import rig

import eb_pytorch
from eb_pytorch import paths

MODULE = paths.EASYCONFIGS / f'easybuild-pytorch-{eb_pytorch.__version__}.eb'
THEIRS = rig.PROJECT / 'tests/data/field/second-easyblock-a/pytorch.py'
SITE_HOOKS = 'def pre_configure_hook(self):\n    print("SITE-HOOK", self.name)\n'
OTHER_EASYBLOCK = """from easybuild.easyblocks.generic.bundle import Bundle
class EB_Other(Bundle):
    def configure_step(self):
        print('SITE-EASYBLOCK')
"""
OTHER_EASYCONFIG = "name = 'Other'\nversion = '1'\nhomepage = ''\ndescription = 'x'\ntoolchain = SYSTEM\n"
# As --include-easyblocks-from-pr does, after its download.
PULL_REQUEST = f"""import tempfile
from easybuild.tools.include import include_easyblocks
include_easyblocks(tempfile.mkdtemp(), [{str(THEIRS)!r}])
from eb_pytorch.hooks import parse_hook
"""


def warnings(site):
    return re.findall(r'WARNING: (?!Using EasyBuild as root).*', site.output)


def configure(site, more=''):
    """A site's own configuration file, hooks and easyblocks."""
    (site.folder / 'hooks.py').write_text(SITE_HOOKS)
    (blocks := site.folder / 'easyblocks').mkdir()
    (blocks / 'other.py').write_text(OTHER_EASYBLOCK)
    shutil.copy(THEIRS, blocks)
    (site.folder / 'Other-1.eb').write_text(OTHER_EASYCONFIG)
    (site.folder / 'site.cfg').write_text(
        f'[config]\nhooks = {site.folder}/hooks.py\ninclude-easyblocks = {blocks}/*.py\n{more}')
    site.plugin, site.env['EASYBUILD_CONFIGFILES'] = None, str(site.folder / 'site.cfg')


@pytest.mark.parametrize('first', ['ours', 'theirs', 'a pull request'])
def test_of_two_files_called_pytorch_ours_extends_the_other(site, first):
    (site.folder / 'hooks.py').write_text(PULL_REQUEST)
    site.plugin = {'ours': (f'{paths.EASYBLOCK},{THEIRS}', None),
                   'theirs': (f'{THEIRS},{paths.EASYBLOCK}', paths.HOOKS),
                   'a pull request': (paths.EASYBLOCK, site.folder / 'hooks.py')}[first]
    assert site.eb('--stop=configure') == 0, site.output
    assert site.output.count('SITE-CHANGE-A') == 1 and f'extends the easyblock {THEIRS}' in site.output
    assert site.output.count('WARNING: eb has chosen') == (first != 'ours')
    assert site.command('report')['steps'][-1]['name'] == 'configure'


def test_the_hooks_warn_where_our_easyblock_is_not_given(site):
    site.plugin = (THEIRS, paths.HOOKS)
    assert site.eb('--stop=configure') == 0, site.output
    assert f'Add {paths.EASYBLOCK} to --include-easyblocks' in site.output and not site.store.exists()


@pytest.mark.parametrize('how', ['entry points', 'files'])
def test_a_bad_setting_stops_only_an_install_of_pytorch(site, how):
    if how == 'entry points':
        configure(site, '[override]\nuse-entrypoints = True\n')
    site.env['EB_PYTORCH_SKIP'] = 'deleted.txt'
    (site.folder / 'Other-1.eb').write_text("easyblock = 'Bundle'\n" + OTHER_EASYCONFIG)
    assert site.eb(easyconfig='Other-1.eb') == 0 and not warnings(site), site.output
    shutil.copy(site.world.folder / 'easyconfigs' / rig.EASYCONFIG, site.folder / 'mine.eb')
    for easyconfig in (rig.EASYCONFIG, 'mine.eb'):
        assert site.eb(easyconfig=easyconfig) != 0 and "deleted.txt' is not valid" in site.output
        assert 'Traceback' not in site.output and 'unpacking' not in site.output


def test_a_hook_that_unsets_slurms_variables_does_not_free_eb_of_the_jobs_limits(site):
    (site.folder / 'hooks.py').write_text(
        'import os\n[os.environ.pop(name) for name in list(os.environ) if name.startswith("SLURM_")]\n')
    rig.write_program(site.folder / 'tools/squeue', '#!/bin/sh\n[ "$SLURM_CONF" ] && echo 1:00:00\n')
    site.plugin = (paths.EASYBLOCK, site.folder / 'hooks.py')
    assert site.eb('--stop=configure', SLURM_JOB_ID='7', SLURM_CPUS_ON_NODE='1', SLURM_MEM_PER_NODE='4096',
                   SLURM_CONF=os.devnull) == 0, site.output
    facts = site.command('report')['facts']
    assert (facts['job_id'], facts['cpus'], facts['memory_bytes']) == ('7', 1, 2**32)
    assert 3000 < facts['deadline'] < 3600


def test_one_line_in_the_configuration_file(site):
    configure(site, '[override]\nuse-entrypoints = True\n')
    assert site.eb('--stop=configure', EB_PYTORCH_CUSTOM_OPTS='FROM_OUR_HOOKS=1') == 0, site.output
    assert 'SITE-HOOK PyTorch' in site.output and 'SITE-CHANGE-A' in site.output and not warnings(site)
    assert site.command('report')['facts']['options']['FROM_OUR_HOOKS'] == '1'


def test_entry_points_ask_for_the_licence_of_mkl_before_anything_is_installed(site):
    configure(site, '[override]\nuse-entrypoints = True\n')
    assert site.eb(EB_PYTORCH_MKL='on') != 0 and '== fetching' not in site.output
    assert 'EB_PYTORCH_MKL=on needs imkl' in site.output.partition('ERROR')[2]


def test_the_module_alone_gives_the_whole_product_and_the_site_loses_nothing(world, tmp_path, distributions):
    site = rig.Site(world, tmp_path, None, rig.easybuild('5.4.1'))
    (only_eb := tmp_path / 'only-eb').mkdir()
    (only_eb / 'python3').write_text(f'#!/bin/sh\nexec {site.eb_bin}/python3 "$@"\n')
    (only_eb / 'python3').chmod(0o755)
    site.env['PATH'] = site.env['PATH'].replace(str(site.eb_bin), str(only_eb))
    pips_settings = {name: value for name, value in os.environ.items() if name.startswith(('PIP_', 'SSL_'))
                     or name == 'HOME' or name.lower().endswith(('_proxy', '_ca_bundle'))}
    assert site.eb(f'--sourcepath={distributions}', easyconfig=MODULE, PIP_COMPILE='0',
                   **pips_settings) == 0, site.output

    configure(site)
    site.env['MODULEPATH'] += f':{tmp_path}/prefix/modules/all'
    loaded = ['bash', '-c', 'eval "$($LMOD_CMD bash load easybuild-pytorch)" && exec "$@"', 'bash']
    assert site.eb('Other-1.eb', launcher=loaded, suites=None, easyconfig=None) == 0, site.output
    assert 'SITE-EASYBLOCK' in site.output and not warnings(site)
    assert site.eb(launcher=loaded, suites='test_planted_pass') == 0, site.output
    assert 'SITE-HOOK PyTorch' in site.output and 'SITE-CHANGE-A' in site.output and not warnings(site)
    page = rig.check(*loaded, 'eb-pytorch', 'report', '--format=html', env=site.env)
    assert '<svg' in page and 'test_planted_pass' in page and 'zoom' in page
    assert 'No broken' in rig.check(*loaded, site.eb_bin / 'python', '-m', 'pip', 'check', env=site.env)


def test_without_psutil_other_software_is_left_alone_and_pytorch_is_built_the_stock_way(site):
    (site.folder / 'hidden').mkdir()
    (site.folder / 'hidden/sitecustomize.py').write_text(
        f'import sys\nif sys.prefix == {sys.prefix!r}:\n    sys.modules["psutil"] = None\n')
    site.env['PYTHONPATH'] = str(site.folder / 'hidden')
    (site.folder / 'Other-1.eb').write_text("easyblock = 'Bundle'\n" + OTHER_EASYCONFIG)
    assert site.eb(easyconfig='Other-1.eb') == 0 and not warnings(site), site.output
    assert site.eb('--stop=build') == 0, site.output
    assert site.output.count('pip install psutil') == 1 and not site.store.exists()
