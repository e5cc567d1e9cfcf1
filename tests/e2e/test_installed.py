"""eb-pytorch test on a module that stock EasyBuild has installed without its tests, and the skip list."""
import os
import re
import shutil
import subprocess

import pytest
import rig
from machine import AS_A_USER
from rig import EASYCONFIG, TWO_CPUS

SUITES = ['test_planted_fail', 'test_planted_serial']
FAILING = 'test_planted_fail::TestPlanted.test_b_fails'
KEEPS_THE_REPORTS = '''import os, shutil
def post_test_hook(easyblock):
    shutil.copytree(os.path.join(easyblock.start_dir, 'test/test-reports'),
                    os.path.join(os.path.dirname(__file__), 'prefix/build/PyTorch/a/b/c/test/test-reports'))
'''


@pytest.fixture(scope='module')
def prefix(world, tmp_path_factory):
    stock = rig.Site(world, tmp_path_factory.mktemp('installed'), None)
    stock.install_without_tests()
    return stock.folder / 'prefix'


@pytest.fixture
def site(site, prefix):
    site.env.update(TWO_CPUS, EASYBUILD_PREFIX=str(prefix))
    return site


def contents(folder):
    return {path: path.lstat().st_mtime_ns for path in folder.glob('**/*') if 'build' not in path.parts}


def outcomes(site, *run):
    return {name: [suite[key] for key in ('status', 'tests', 'failed_tests', 'skipped_tests')]
            for name, suite in site.suites(*run).items()}


def verdict(text):
    return re.findall(r'(?m)^\d+ test failure.*|^\t\S+ \(\d+ failed.*', text)


@pytest.mark.parametrize('suites', [SUITES, pytest.param(['test_planted_serial'], marks=pytest.mark.slow)])
def test_a_reader_gets_the_outcomes_and_the_verdict_of_stock_and_changes_nothing(site, world, prefix, needs, suites):
    needs('root', os.geteuid() == 0)
    stock = rig.Site(world, site.folder / 'stock', None)
    assert stock.eb('--stop=test', suites=' '.join(suites)) == 0
    site.command('import', stock.log_file)
    (site.folder / 'hooks.py').write_text(KEEPS_THE_REPORTS)
    rig.check('chown', '-R', 'nobody', prefix)
    try:
        before = contents(prefix)
        assert site.test('--suites', *suites, '--', '--hooks=hooks.py', launcher=AS_A_USER) == 0
        assert contents(prefix) == before
    finally:
        rig.check('chown', '-R', 'root', prefix)
    assert site.test_cases() == stock.test_cases() != {}
    assert verdict(site.output) == verdict(stock.output) and bool(verdict(stock.output)) == (suites == SUITES)
    assert '== building [skipped]' in site.output
    runs = site.command('list')
    assert [run['kind'] for run in runs] == ['install', 'test']
    assert [step['name'] for step in site.command('compare', *(run['id'] for run in runs))['steps']] == ['test']


def test_the_printed_command_runs_one_case_and_a_skip_list_costs_a_resume_nothing(site):
    site.allow_no_failure()
    strict = ('--suites', *SUITES)
    assert site.test(*strict) == 1, site.output
    (failure,) = site.command('failures')
    (skips := site.folder / 'skip.txt').write_bytes(
        f'\ufeff{site.command_text("failures", "--format=skip")}\n\nno_such_suite::*\n'.replace('\n', '\r\n').encode())
    assert site.test(*strict, EB_PYTORCH_SKIP=skips.name, EB_PYTORCH_RESUME='1') == 0, site.output
    assert f'skipped by the skip list: {FAILING} (other: AssertionError: planted)' in site.output
    assert 'match no case of this run: no_such_suite::*' in site.output and FAILING in site.command_text('report')
    assert len(site.notes()['shared']) == 1 and site.suites()['test_planted_fail']['reused_cases'] == 2

    shutil.rmtree(site.env['TMPDIR'])
    ended = subprocess.run(failure['command'], shell=True, cwd='/', capture_output=True, text=True,
                           env={**site.env, 'TMPDIR': str(site.folder)})
    assert ended.returncode == 1 and "self.fail('planted')" in ended.stdout, ended.stdout + ended.stderr
    assert outcomes(site) == {'test_planted_fail': ['failed', 1, 1, 0]}

    assert site.test('--failed') == 0 and 'No test failed in the last run' in site.output


def amend(site, text):
    """From now on eb finds this copy of the easyconfig."""
    (site.folder / EASYCONFIG).write_text(f'{(site.world.folder / "easyconfigs" / EASYCONFIG).read_text()}\n{text}\n')


def wrap_eb(site, before='', after=''):
    """A site's own eb script."""
    (site.folder / 'wrapper').mkdir(exist_ok=True)
    rig.write_program(site.folder / 'wrapper/eb', f'#!/bin/sh\n{before}\nexec {site.eb_bin}/eb "$@" {after}\n')
    site.env['PATH'] = f'{site.folder}/wrapper:{site.env["PATH"]}'


def test_nothing_that_a_site_has_set_turns_a_failure_into_exit_status_0(site, prefix):
    """The suite is excluded, the step is skipped, failures are ignored, and a wrapper sets MODULEPATH."""
    (site.folder / 'late.patch').write_text('--- a/setup.py\n+++ b/setup.py\n@@ -0,0 +1 @@\n+# late\n')
    (site.folder / 'tests.patch').write_text('--- a/test/test_nn.py\n+++ b/test/test_nn.py\n@@ -0,0 +1 @@\n+#\n')
    amend(site, "max_failed_tests = 0\nskipsteps = ['test']\nexcluded_tests = {'': ['test_planted_f']}\n"
                "patches += ['late.patch', 'tests.patch']")
    wrap_eb(site, f'export MODULEPATH={site.env["MODULEPATH"]}', '--ignore-test-failure')
    assert site.test('--suites', 'test_planted_fail') == 1, site.output
    assert outcomes(site) == {'test_planted_fail': ['failed', 3, 1, 1]} and '== building [skipped]' in site.output
    assert site.command('report')['facts']['missing_patches'] == ['late.patch']
    assert 'built without these patches of the easyconfig: late.patch.' in site.output

    assert site.test('--failed') == 1 and outcomes(site) == {'test_planted_fail': ['failed', 1, 1, 0]}

    wrap_eb(site, after=f'--installpath-modules={prefix}/modules')
    assert site.test() == 2 and 'eb would write to' in site.output and list(prefix.glob('modules/all/PyTorch/*'))


def test_what_was_not_tested_has_exit_status_2(site, tmp_path):
    mistyped = '--case=test_planted_fail::TestPlanted.test_z'
    assert site.test(mistyped) == 2 and 'Nothing was run for test_planted_fail::TestPlanted.test_z.' in site.output
    assert 'Traceback' not in site.output
    assert site.test(mistyped, '--suites', 'test_planted_pass') == 2 and 'none of them is in' in site.output

    (tmp_path / 'skip.txt').write_text('test_planted_pass::*')
    leaves_at_once = 'distributed/test_c10d_nccl'
    assert site.test('--suites', 'test_planted_pass', 'test_planted_pass_too', leaves_at_once,
                     EB_PYTORCH_RUNNER='stock', EB_PYTORCH_SKIP='skip.txt') == 2
    assert sorted(re.findall(r'Nothing was tested for (.*?):', site.output)[-1].split(', ')) == [
        leaves_at_once, 'test_planted_pass']

    assert site.test('--', '--skip') == 2 and 'There is no verdict' in site.output and 'Traceback' not in site.output
    site.env['EASYBUILD_PREFIX'] = str(tmp_path / 'empty')
    assert site.test() == 2 and f"Install it with 'eb {EASYCONFIG} --skip-test-step'" in site.output


def test_the_skip_list_of_the_install_is_used_and_the_torch_must_be_the_modules(world, tmp_path):
    site = rig.Site(world, tmp_path, rig.PLUGIN)
    site.allow_no_failure()
    (tmp_path / 'skip.txt').write_text(f'{FAILING}  # known\n')
    assert site.eb('--skip-test-step', EB_PYTORCH_SKIP='skip.txt') == 0, site.output
    (tmp_path / 'skip.txt').unlink()
    assert site.test() == 2 and "which is not in the module's folder" in site.output and not site.notes()

    site.link_torch()
    assert site.test('--suites', 'test_planted_fail') == 0, site.output
    assert 'using the skip list that the module was installed with' in site.output
    assert site.command('list')[-1]['has_skips'] and outcomes(site) == {'test_planted_fail': ['passed', 3, 0, 2]}


def test_other_software_keeps_its_module_file(site, tmp_path):
    site.env['EASYBUILD_PREFIX'] = str(tmp_path / 'other')
    (tmp_path / 'Other-1.eb').write_text("easyblock = 'Bundle'\nname = 'Other'\nversion = '1'\nhomepage = 'none'\n"
                                         "description = 'other'\ntoolchain = SYSTEM\nmodule_only = True\n")
    (module := tmp_path / 'other/modules/all/Other/1.lua').parent.mkdir(parents=True)
    module.write_text('-- edited by hand\n')
    ended = subprocess.run(['eb-pytorch', 'test', 'Other-1.eb', '--', '--module-only'], env=site.env, cwd=tmp_path,
                           capture_output=True, text=True)
    assert ended.returncode == 2 and 'neither builds PyTorch' in ended.stderr
    assert module.read_text() == '-- edited by hand\n'


def test_one_passing_suite_leaves_the_results_of_a_larger_test_that_has_failed(site):
    site.allow_no_failure()
    assert site.test('--suites', 'test_planted_fail', 'test_planted_pass') == 1
    assert site.test('--suites', 'test_planted_pass_too') == 0
    assert list(site.store.glob('passed-*/*/*/suite-test_planted_pass@*')) and site.kept_cases()

    spoil = "sed -i 's/^class TestPlanted/assert False\\n&/' test/test_planted_pass.py && "
    amend(site, f'max_failed_tests = 0\npretestopts = {spoil!r}')
    assert site.test('--case=test_planted_pass::TestPlanted.test_pass') == 1, site.output
    assert not list(site.store.glob('passed-*/*/*/suite-test_planted_pass@*')) and site.kept_cases()


def test_after_a_failed_install_one_case_is_built_for_and_ignoring_runs_no_known_failure_again(world, tmp_path):
    site = rig.Site(world, tmp_path, rig.PLUGIN)
    given = {'suites': 'test_planted_sleepers', 'PLANTED_CASES': '5', 'PLANTED_FAILS': '1', 'EB_PYTORCH_CPUS': '1'}
    site.allow_no_failure()
    assert site.eb(**given) != 0
    (failure,) = site.command('failures')
    tries = len(site.notes()['sleeper 0'])
    assert site.eb('--ignore-test-failure', '--stop=test', EB_PYTORCH_RESUME='1', **given) == 0, site.output
    assert len(site.notes()['sleeper 0']) == tries and '1 test failure, 0 test errors (out of 5)' in site.output
    assert [one['message'] for one in site.command('failures')] == [failure['message']]

    assert '--build' in failure['command']
    assert subprocess.call(failure['command'], shell=True, cwd='/', env={**site.env, 'PLANTED_CASES': '5'}) == 0
    assert [len(site.notes()[f'sleeper {number}']) for number in (0, 1)] == [tries + 1, 1]
