"""The Arm Compute Library, with an eb that takes itself for aarch64 and a real aarch64 torch under qemu-user."""
import json
import re
import shutil
import sys

import aarch64
import pytest
import rig

from eb_pytorch import paths

PRETEND = """import platform
real = platform.uname()
platform.uname = lambda: real._replace(machine='aarch64')
"""
PARSE_ALL = """
import glob, json, os, sys
from easybuild.framework.easyconfig.easyconfig import process_easyconfig
from easybuild.tools.options import set_up_configuration
set_up_configuration(args=sys.argv[2:], silent=True)
found = {}
for path in json.loads(sys.argv[1]):
    ec = process_easyconfig(path)[0]['ec']
    found[os.path.basename(path)] = {
        'acl': [dep['full_mod_name'] for dep in ec['dependencies'] if dep['name'] == 'ArmComputeLibrary'],
        'custom_opts': ec['custom_opts'] if 'custom_opts' in ec else []}
print(json.dumps(found))
"""
STOCK = sorted(path for path in (rig.STOCK_EASYCONFIGS / 'p/PyTorch').glob('PyTorch-2.*.eb')
               if path.name >= 'PyTorch-2.1.2')
ACL_FOR = {'2.1.2': '23.05.1', '2.3.0': '23.08', '2.6.0': '24.04', '2.7.1': '25.02', '2.9.1': '25.02'}
GCC_OF = {'2022b': '12.2.0', '2023a': '12.3.0', '2023b': '13.2.0', '2024a': '13.3.0',
          '2025a': '14.2.0', '2025b': '14.3.0'}
FLAGS = ('USE_MKLDNN=ON', 'USE_MKLDNN_ACL=ON')
SUITE = 'inductor/test_cpu_select_algorithm'
FAILS_UNDER_ACL = """import sys
sys.path.insert(0, __file__.rpartition('/inductor/')[0])
from planted import TestCase, run_tests
class TestSelectAlgorithmCPU(TestCase):
    def test_passes(self):
        pass
    def test_int8_woq_mm_concat_batch_size_1(self):
        pass
for size in range(54):
    setattr(TestSelectAlgorithmCPU, f'test_int8_woq_mm_batch_size_{size}_cpu_bfloat16', lambda self: self.fail('ACL'))
if __name__ == '__main__':
    run_tests()
"""
# The x86 torch has no ACL, so this answers for it.
PROOF = """import os, sys
if sys.orig_argv[-1] == 'ACL':
    print('ACL: compiled in', flush=True)
    os._exit(0)
"""


def pretend_aarch64(site, with_our_hooks=True):
    (hooks := site.folder / 'aarch64_hooks.py').write_text(
        PRETEND + 'from eb_pytorch.hooks import parse_hook\n' * with_our_hooks)
    site.plugin = (paths.EASYBLOCK, hooks)
    return site


def install_acl(site, version='25.02', built_as=None):
    root = site.folder / 'acl'
    for name in ('include/arm_compute/graph.h', 'lib/libarm_compute.so', 'lib/libarm_compute_graph.so'):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f'arm_compute_version=v{built_as or version} Build options')
    (site.folder / 'modules/ArmComputeLibrary').mkdir(parents=True)
    (site.folder / f'modules/ArmComputeLibrary/{version}-GCCcore-13.3.0.lua').write_text(
        f'setenv("EBROOTARMCOMPUTELIBRARY", "{root}")\nsetenv("ACL_ROOT_DIR", "{root}")\n')
    site.env['MODULEPATH'] = f'{site.folder}/modules:{site.env["MODULEPATH"]}'
    return root


def depend_on_acl(site, version):
    """A user's own copy of the easyconfig, which eb finds first."""
    text = (site.world.folder / 'easyconfigs' / rig.EASYCONFIG).read_text()
    (site.folder / rig.EASYCONFIG).write_text(
        text.replace('\ndependencies = [', f"\ndependencies = [('ArmComputeLibrary', '{version}'),"))


def build_saw(site):
    return re.search(r'BUILD-ENV (.*)', site.log_file.read_text())[1].split()


@pytest.mark.parametrize('on_arm', [True, pytest.param(False, marks=pytest.mark.slow)], ids=['aarch64', 'x86_64'])
def test_what_the_hooks_add_to_every_stock_easyconfig(site, on_arm):
    easyblock, hooks = (pretend_aarch64(site) if on_arm else site).plugin
    zlib = next((rig.STOCK_EASYCONFIGS / 'z/zlib').glob('*.eb'))
    output = rig.check(sys.executable, '-c', PARSE_ALL, json.dumps(list(map(str, [*STOCK, zlib]))), f'--hooks={hooks}',
                       f'--include-easyblocks={easyblock}', env={**site.env, 'EB_PYTORCH_CUSTOM_OPTS': 'A=1'})
    found = json.loads(output.splitlines()[-1])
    assert found.pop(zlib.name) == {'acl': [], 'custom_opts': []} and len(found) >= 18
    for name, parsed in found.items():
        _, pytorch, _, toolchain, *_ = name[:-3].split('-')
        from_source = '-whl' not in name
        expected = [f'ArmComputeLibrary/{ACL_FOR[pytorch]}-GCCcore-{GCC_OF[toolchain]}'] if (
            on_arm and from_source and toolchain in GCC_OF) else []
        assert (parsed['acl'], 'A=1' in parsed['custom_opts']) == (expected, from_source), name
    assert ('no easyconfig of that for foss/2022a' in output) == on_arm


@pytest.mark.slow
def test_the_robot_resolves_what_was_added(site):
    status = pretend_aarch64(site).eb('--dry-run', '--robot', *STOCK, easyconfig=None, MODULEPATH='',
                                      EASYBUILD_ROBOT_PATHS=str(rig.STOCK_EASYCONFIGS))
    assert status == 0, site.output
    assert len(set(re.findall(r'\[ \] \S+ \(module: (ArmComputeLibrary\S+)\)', site.output))) == 8


def test_the_hooks_add_nothing_that_eb_would_filter_out(site):
    assert pretend_aarch64(site).eb('--stop=fetch', '--filter-deps=ArmComputeLibrary') == 0, site.output
    assert 'is not added to PyTorch 2.9.1: it is in --filter-deps' in site.output


@pytest.mark.parametrize('version', ['5.2.0', pytest.param('5.4.1', marks=pytest.mark.slow)])
def test_the_flags_reach_the_build_and_a_torch_without_acl_fails_before_any_suite(world, tmp_path, version):
    site = pretend_aarch64(rig.Site(world, tmp_path, None, rig.easybuild(version)))
    root = install_acl(site)
    assert site.eb('--ignore-test-failure', suites='test_planted_pass') != 0
    assert {*FLAGS, f'ACL_ROOT_DIR={root}'} <= set(build_saw(site))
    assert sorted(word for word in rig.build_command(site) if word.startswith('USE_MKLDNN')) == sorted(FLAGS)
    assert 'ACL was asked for, but it is not compiled into the torch under test' in site.output and not site.notes()
    facts = site.command('report')['facts']
    assert (facts['acl'], facts['acl_proof']) == ('25.02', 'not compiled in')


def test_known_failures_are_skipped_and_named_where_we_added_acl(tmp_path):
    world = rig.make_world(tmp_path / 'world', extra_files={f'test/{SUITE}.py': FAILS_UNDER_ACL})
    site = pretend_aarch64(rig.Site(world, tmp_path, None))
    (install_acl(site) / 'sitecustomize.py').write_text(PROOF)
    with next(tmp_path.glob('modules/ArmComputeLibrary/*.lua')).open('a') as module:
        module.write(f'prepend_path("PYTHONPATH", "{tmp_path}/acl")\n')
    assert site.eb('--stop=test', '--try-amend=max_failed_tests=0', suites=SUITE) == 0, site.output
    before_the_compile, named = site.output.partition('== building...')[0], 'CPU.test_int8_woq_mm_batch_size_*'
    assert 'ACL changes some numerical results' in before_the_compile and named in before_the_compile
    outcomes = [outcome for outcomes in site.test_cases().values() for outcome in outcomes]
    assert (outcomes.count('skipped'), outcomes.count('passed')) == (54, 2) and named in site.command_text('report')


def test_a_mistake_stops_before_the_compile_even_without_the_hooks(site):
    install_acl(pretend_aarch64(site, with_our_hooks=False), built_as='23.08')
    depend_on_acl(site, '25.02')
    assert site.eb() != 0 and 'cannot use ArmComputeLibrary 23.08' in site.output
    assert '== building...' not in site.output and 'Traceback' not in site.output


def test_on_x86_a_dependency_on_acl_gets_a_warning_and_does_not_reach_the_build(site):
    install_acl(site)
    depend_on_acl(site, '25.02')
    assert site.eb('--stop=build') == 0, site.output
    assert 'WARNING: PyTorch is built without ArmComputeLibrary: this machine is x86_64' in site.output
    assert not [word for word in build_saw(site) if 'ACL' in word] and 'is added' not in site.output


@pytest.mark.first
def test_the_proof_of_the_sanity_check_on_a_real_torch(site, needs):
    """An install of the x86 torch is checked with the aarch64 wheel for the proof."""
    needs('Debian 12, for its arm64 packages', aarch64.is_possible())
    options = ('--skip-test-step', '--try-amend=sanity_pip_check=False')
    assert site.eb(*options) == 0, site.output
    install_acl(pretend_aarch64(site))
    (python,) = (site.world.folder / 'modules/Python').iterdir()
    shutil.copytree(python.parent, site.folder / 'modules/Python')
    rig.write_program(site.folder / 'tools/python',
                      f'#!/bin/sh\ncase $2 in *first_use.py) exec {aarch64.python()} "$@"; esac\n'
                      f'exec {site.world.prebuilt.env}/bin/python "$@"\n')
    with (site.folder / 'modules/Python' / python.name).open('a') as module:
        module.write(f'prepend_path("PATH", "{site.folder}/tools")\n')
    assert site.eb('--sanity-check-only', *options) == 0, site.output
    assert 'ACL is compiled into the installed torch, and oneDNN hands it a linear layer' in site.output


def test_an_earlier_installation_gets_acl_only_if_it_was_built_with_it(site):
    assert site.eb('--skip-test-step') == 0, site.output
    (packages,) = site.folder.glob('prefix/software/PyTorch/*/lib/python3.12/site-packages')
    (header := packages / 'torch/include/ATen/Config.h').parent.mkdir(parents=True)
    header.write_text('\n#define AT_MKLDNN_ACL_ENABLED() 0\n')
    pretend_aarch64(site)
    for option, setting in (('--module-only', 'on'), ('--skip', 'auto')):
        assert site.eb(option, EB_PYTORCH_ACL=setting) == 0 and 'ArmComputeLibrary' not in site.output, site.output
    header.write_text('\n#define AT_MKLDNN_ACL_ENABLED() 1\n')
    assert site.eb('--module-only', '--dry-run') == 0 and 'ArmComputeLibrary 25.02 is added' in site.output
    shutil.rmtree(packages / 'torch')
    install_acl(site)
    assert site.eb('--sanity-check-only') == 0 and 'shows no sign of ACL' in site.output, site.output
    assert site.eb('--skip-test-step') != 0 and 'it is not compiled into the installed torch' in site.output


def test_submitting_from_x86_adds_acl_when_told_to(site):
    output = rig.check(sys.executable, '-c', PARSE_ALL, json.dumps([str(STOCK[0].with_name(rig.EASYCONFIG))]), '--job',
                       f'--hooks={paths.HOOKS}', env={**site.env, 'EB_PYTORCH_ACL': 'on'})
    assert len(json.loads(output.splitlines()[-1])[rig.EASYCONFIG]['acl']) == 1 and 'EB_PYTORCH_ACL=off' in output
