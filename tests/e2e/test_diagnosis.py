"""Whose fault a failure is, through real eb: its kind, its command, and what another torch makes of it."""
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import machine
import pytest
import rig

from eb_pytorch.demo import prebuilt

HEAD = 'import ctypes, os, sys, pytest, torch\nfrom torch.testing._internal.common_utils import TestCase, run_tests\n'
SUITES = {
    'test_numbers': """class TestIt(TestCase):
    def test_hair(self):
        self.assertEqual(torch.tensor([1., 2.003]), torch.tensor([1., 2.]), atol=1e-3, rtol=0)
    def test_only_ours(self):
        self.assertEqual(torch.ones(3) * (1 if 'wheel' in sys.prefix else 37), torch.ones(3))
    def test_skipped_there(self):
        if 'wheel' in sys.prefix:
            self.skipTest('not built with tea')
        self.assertEqual(torch.full([4], float('nan')), torch.ones(4))
""",
    'test_library_missing': """class TestIt(TestCase):
    def test_train(self):
        ctypes.CDLL('libteapot.so.8')
""",
    'test_library_aborts': """class TestIt(TestCase):
    def test_backward(self):
        os.write(2, b'Could not load it. Error: libteapot.so.8: cannot open shared object file: No such file\\n')
        os.abort()
""",
    'test_not_collected': "@pytest.mark.parametrize('teapot', [1])\ndef test_it():\n    pass\n",
    'test_spoilt': """class TestIt(TestCase):
    def test_a_spoils(self):
        sys.spoilt = True
    def test_b_suffers(self):
        self.assertFalse(hasattr(sys, 'spoilt'))
    def test_c_comes_later(self):
        pass
""",
    'test_dumps_cores': """import subprocess
class TestIt(TestCase):
    def test_a_worker_aborts(self):
        subprocess.run(['sh', '-c', 'ulimit -c > "$PLANTED_NOTES/limit"; kill -ABRT $$'])
"""}


@pytest.fixture(scope='module')
def world(tmp_path_factory):
    return rig.make_world(tmp_path_factory.mktemp('diagnosis'), extra_files={
        f'test/{name}.py': f'{HEAD}{text}run_tests()\n' for name, text in SUITES.items()})


def a_wheel_without_test_packages(world, folder):
    """Another environment with the same torch. It lacks pytest, and writes no reports by itself."""
    rig.check(world.prebuilt.folder / 'env/bin/python', '-m', 'venv', '--without-pip', folder)
    (packages,) = folder.glob('lib/python*/site-packages')
    for path in prebuilt.Prebuilt(world.prebuilt.folder).site_packages.iterdir():
        if not re.match('_?pytest|expecttest|hypothesis|xdist', path.name):
            (packages / path.name).symlink_to(path)
    return str(folder / 'bin/python')


def by_case(site):
    return {(one['case'] or '').rpartition('.')[2]: one for one in site.command('failures')}


@pytest.mark.first
def test_each_failure_has_its_kind_and_another_torch_tells_whose_it_is(site, world):
    site.allow_no_failure()
    assert site.eb(suites='test_numbers test_library_missing test_library_aborts test_not_collected',
                   **rig.TWO_CPUS) != 0
    assert 'By kind: 2 wrong, 1 setup, 2 missing, 1 tolerance.' in site.output
    found, text = by_case(site), site.command_text('failures')
    assert found['test_hair']['figures'] == 'off by 3 times the tolerance in 1 of 2 elements'
    assert found['test_skipped_there']['figures'] == 'NaN in 4 of 4 elements'
    assert found['test_train']['group'] == found['test_backward']['group'] and 'libteapot.so.8 is missing' in text
    assert re.search('SIGABRT.*\nCould not load it', found['test_backward']['message'])
    assert "uses no argument 'teapot'" in text and 'None of the cases of this file ran' in text
    assert '--format skip' not in text and 'not_collected' not in site.command_text('failures', '--format=skip')
    assert str(site.folder) not in site.command_text('failures', '--format=markdown')
    assert 'Traceback of TestIt.test_hair' in site.command_text('report', '--format=html')

    assert site.test('--failed', '--against', a_wheel_without_test_packages(world, site.folder / 'wheel')) == 1
    assert 'has torch 2.8.0, and the tests are those of 2.9.1' in site.output
    assert {case: one['against'][0]['answer'] for case, one in by_case(site).items()} == {
        'test_only_ours': 'only here', 'test_skipped_there': 'could not run there',
        **dict.fromkeys(('test_hair', 'test_train', 'test_backward', 'test_not_collected'), 'fails there too')}
    assert len(site.command('list')) == 1 and 'python: only here' in site.command_text('failures')


def test_a_case_that_fails_only_in_its_file_is_order_and_its_command_shows_that_and_no_core_is_written(site):
    assert site.eb(suites='test_spoilt test_dumps_cores', **rig.TWO_CPUS,
                   launcher=['sh', '-c', 'ulimit -S -c hard; exec "$@"', 'sh']) == 0
    assert (site.folder / 'notes/limit').read_text() == '0\n'
    (found,) = site.command('failures')
    assert found['kind'] == 'order' and 'flaky' not in site.command_text('failures')
    site.link_torch()
    command = [word for word in shlex.split(found['command'])[1:] if not word.startswith('--try-amend')]
    ended = subprocess.run([sys.executable, '-m', 'eb_pytorch', *command], env=site.env, capture_output=True, text=True)
    assert ended.returncode == 1 and 'test_a_spoils' in ended.stdout and 'test_c_comes' not in ended.stdout, ended


def test_pytest_without_its_plugins_is_one_fault_of_the_set_up(site):
    assert site.eb(suites='test_planted_pass test_planted_pass_too', PYTEST_DISABLE_PLUGIN_AUTOLOAD='1',
                   **rig.TWO_CPUS) != 0
    text = site.command_text('failures')
    assert text.count('unrecognized arguments') == 1 and 'setup: 2 failures in 2 suites' in text
    assert 'excluded_tests' not in text and 'FileNotFoundError' not in text


@pytest.mark.slow
def test_core_files_are_kept_for_the_user_who_asks(site, needs):
    needs('core files in the working folder', Path('/proc/sys/kernel/core_pattern').read_text().startswith('core'))
    assert site.eb('--stop=test', suites='test_dumps_cores', EB_PYTORCH_CORE_FILES='cores') == 0
    assert list(site.folder.glob('cores/*/core*'))


def test_a_tmpdir_that_is_long_and_noexec_and_a_low_limit_on_files_are_named_at_the_start(site, needs):
    needs('root', os.geteuid() == 0)
    (long := site.folder / ('t' * 60)).mkdir()
    launcher = [*machine.with_mount('-t', 'tmpfs', '-o', 'noexec', 'none', long), 'prlimit', '--nofile=256']
    assert site.eb(f'--tmpdir={long}', launcher=launcher, EB_PYTORCH_CHECK='stop') != 0
    assert {one['check'] for one in site.command('report')['checks'] if one['status'] == 'warning'} >= {
        'sockets', 'noexec', 'open files'}
    assert '== unpacking' not in site.output


@pytest.mark.slow
def test_with_a_module_the_case_runs_here_first(site, world):
    site.install_without_tests()
    wheel = a_wheel_without_test_packages(world, site.folder / 'wheel')
    assert site.test('--case=test_numbers::TestIt.test_only_ours', '--against', wheel) == 1, site.output
    assert [one['against'] for one in site.command('failures')] == [
        [{'torch': wheel, 'answer': 'only here', 'detail': None}]]
