"""What real eb says of the features and the speed of a real torch."""
import json
import re
import shutil
import subprocess
import sys

import aarch64
import pytest
import rig

# The prebuilt torch has LAPACK, and no package without it exists. So this makes it say that it has none.
NO_LAPACK = """import sys
if any('first_use' in word for word in sys.orig_argv):
    import torch
    torch._C.has_lapack = False
"""
# Every call of this function takes 0.3 s longer.
SLOW_TANH = """import sys, time
if any('workloads' in word for word in sys.orig_argv):
    import torch
    real = torch.tanh
    torch.tanh = lambda *arguments, **keywords: (time.sleep(0.3), real(*arguments, **keywords))[1]
"""


@pytest.fixture
def site(site):
    site.switch_the_checks_on()
    site.env['MODULEPATH'] = f'{site.folder}/modules:{site.env["MODULEPATH"]}'
    return site


def warnings(site):
    return {check['check']: check['text'] for check in site.command('report')['checks'] if check['status'] == 'warning'}


def change_python(site, sitecustomize, **variables):
    """Put a copy of the Python module first, which sets these variables and runs this text in each Python."""
    (site.folder / 'changes').mkdir()
    (site.folder / 'changes/sitecustomize.py').write_text(sitecustomize)
    shutil.copytree(site.world.folder / 'modules/Python', site.folder / 'modules/Python')
    with next(site.folder.glob('modules/Python/*.lua')).open('a') as module:
        module.write(f'prepend_path("PYTHONPATH", "{site.folder}/changes")\n')
        module.writelines(f'setenv("{name}", "{value}")\n' for name, value in variables.items())


def install_mkl(site, modules='modules'):
    for name in ('include/mkl.h', *(f'lib/intel64/libmkl_{part}.so' for part in ('core', 'intel_lp64', 'gnu_thread'))):
        (site.folder / 'mkl' / name).parent.mkdir(parents=True, exist_ok=True)
        (site.folder / 'mkl' / name).touch()
    (site.folder / modules / 'imkl').mkdir(parents=True)
    (site.folder / modules / 'imkl/2024.2.0.lua').write_text(
        f'setenv("EBROOTIMKL", "{site.folder}")\nsetenv("MKLROOT", "{site.folder}/mkl")\n')


def test_a_torch_with_four_faults_has_each_named_and_is_still_tested(site):
    change_python(site, NO_LAPACK, ATEN_CPU_CAPABILITY='default',
                  LD_PRELOAD=rig.check('g++', '-print-file-name=libgomp.so.1').strip())
    assert site.eb('--stop=test', '--try-amend=buildcmd=USE_MPI=0 %(python)s setup.py build',
                   suites='test_planted_pass', EB_PYTORCH_CHECK='stop', BLAS='OpenBLAS') == 0, site.output
    found = warnings(site)
    assert set(found) == {'LAPACK', 'vector instructions', 'OpenMP runtimes', 'BLAS'} and site.notes()['pass']
    assert re.search(r'uses OpenBLAS \(/.*libopenblas.*asks for FlexiBLAS', found['BLAS'])
    assert all(text in site.output and text in site.command_text('report') for text in found.values())


@pytest.mark.first
def test_without_tests_the_sanity_check_finds_the_features_and_a_slower_torch_is_a_warning(site):
    change_python(site, SLOW_TANH)
    assert site.eb('--skip-test-step', **rig.AS_THE_PREBUILT_TORCH, EB_PYTORCH_CPUS='1',
                   EB_PYTORCH_REFERENCE=str(site.world.prebuilt.env)) == 0, site.output
    report = site.command('report')
    assert report['features']['BLAS loaded'] == 'OpenBLAS' and report['speed']['is_slower']
    (text,) = warnings(site).values()
    assert 'Clearly slower: tanh exp and log (0.0' in text and text in site.output

    site.link_torch()
    for name in (rig.EASYCONFIG, 'PyTorch/2.9.1-foss-2024a'):
        code = ('import os, sys; from eb_pytorch.bench.torches import Finder; '
                'print(Finder(os.environ, ".", 300).find(sys.argv[1]).environment["EBROOTPYTORCH"])')
        in_the_path = f'{site.folder}/prefix/modules/all:' * ('/' in name) + site.env['MODULEPATH']
        assert 'PyTorch/2.9.1' in rig.check(sys.executable, '-c', code, name,
                                            env={**site.env, 'MODULEPATH': in_the_path})
    assert site.eb(EB_PYTORCH_CHECK='stop', EB_PYTORCH_REFERENCE='PyTorch/2.9.1-foss-2024a') != 0
    assert 'This install replaces PyTorch/2.9.1-foss-2024a' in site.output


def test_what_the_install_command_switches_off_gets_no_warning(site):
    site.add_to_the_easyconfig("buildcmd = None\npreinstallopts = 'export USE_MPI=0&& '")
    assert site.eb('--stop=test', suites='test_planted_pass') == 0, site.output
    assert site.command('report')['features']['distributed back ends'] == 'gloo' and set(warnings(site)) == {'BLAS'}


def test_a_reference_that_crashes_leaves_the_times_and_the_features_also_with_the_checks_off(site):
    rig.write_program(site.folder / 'python', '#!/bin/sh\necho /lib/torch.py\n[ "$1" = -c ] || kill -ILL $$\n')
    assert site.eb('--skip-test-step', EB_PYTORCH_CPUS='1', EB_PYTORCH_CHECK='off',
                   EB_PYTORCH_REFERENCE=str(site.folder / 'python')) == 0, site.output
    report = site.command('report')
    assert report['features']['BLAS loaded'] == 'OpenBLAS' and len(report['speed']['workloads']) == 16
    assert 'Illegal instruction' in warnings(site)['reference']


@pytest.mark.parametrize('options, build_type', [((), 'Debug'),
                                                 (['--try-amend=build_type=RelWithDebInfo'], 'RelWithDebInfo')])
def test_debug_symbols_that_would_cost_the_optimisation_are_named_before_the_compile(site, options, build_type):
    site.add_to_the_easyconfig("prebuildopts = 'CMAKE_BUILD_TYPE=Debug '")  # stock overrules this, so it is no choice
    assert site.eb('--keep-debug-symbols', '--stop=build', *options) == 0, site.output
    assert f'CMAKE_BUILD_TYPE={build_type}' in rig.build_command(site)
    assert ('makes a Debug build' in site.output.partition('== unpacking')[0]) == (build_type == 'Debug')


def test_no_licence_is_asked_for_if_eb_installs_no_mkl(site):
    assert site.eb('--missing-modules', EB_PYTORCH_MKL='on') == 0 and '* imkl/2024.2.0' in site.output
    assert site.eb('--stop=fetch', EB_PYTORCH_MKL='on') == 0 and 'accept-eula' in site.output
    (site.folder / 'modules/PyTorch').mkdir(parents=True)
    (site.folder / 'modules/PyTorch/2.9.1-foss-2024a.lua').touch()
    assert site.eb('--disable-rebuild', '--robot', EB_PYTORCH_MKL='on') == 0 and 'already installed' in site.output
    (site.folder / 'stack.yml').write_text(
        f'easyconfigs:\n- {rig.EASYCONFIG}:\n    options: {{stop: fetch}}\n'
        f'- {rig.EASYCONFIG}:\n    options: {{stop: ready, accept-eula-for: Intel-oneAPI}}\n')
    assert site.eb(easyconfig='--easystack=stack.yml', EB_PYTORCH_MKL='on') == 0, site.output
    install_mkl(site, 'prefix/modules/all/numlib')
    site.eb('--module-naming-scheme=CategorizedModuleNamingScheme', EB_PYTORCH_MKL='on')
    assert 'imkl 2024.2.0 is added' in site.output and 'accept-eula' not in site.output


def test_mkl_needs_its_licence_is_added_and_must_be_in_the_built_torch(site):
    assert site.eb('--robot', EB_PYTORCH_MKL='on') != 0
    assert re.search('ERROR.*--accept-eula-for=Intel-oneAPI', site.output) and '== fetching' not in site.output
    install_mkl(site)
    assert site.eb('--ignore-test-failure', suites='test_planted_pass', EB_PYTORCH_MKL='on') != 0
    assert 'imkl 2024.2.0 is added' in site.output and rig.build_command(site).count('BLAS=MKL') == 1
    assert 'MKL was asked for, but it is not compiled into the torch under test' in site.output and not site.notes()


@pytest.mark.slow
def test_bench_runs_on_the_aarch64_wheel(needs):
    needs('Debian 12, for its arm64 packages', aarch64.is_possible())
    ended = subprocess.run([sys.executable, '-m', 'eb_pytorch', 'bench', aarch64.python(), '--format=json'],
                           capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    data = json.loads(ended.stdout)
    assert data['features']['ACL'] == 'yes' and len(data['workloads']) >= 16
    assert all(one['seconds'] for one in data['workloads'])
