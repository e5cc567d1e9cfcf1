"""The Arm Compute Library, with an eb that takes itself for aarch64 and a real aarch64 torch under qemu-user."""
import json
import re
import shutil
import subprocess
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
        self.fail('another failure')
for size in range(54):
    setattr(TestSelectAlgorithmCPU, f'test_int8_woq_mm_batch_size_{size}_cpu_bfloat16', lambda self: self.fail('ACL'))
if __name__ == '__main__':
    run_tests()
"""
# The x86 torch has no ACL, so this answers for it.
PROOF = """import os, sys
if any(word.endswith('acl_proof.py') for word in sys.orig_argv):
    print('ACL-PROOF: {"compiled_in": true, "implementation": null, "error": null}', flush=True)
    os._exit(0)
"""


def pretend_aarch64(site, with_our_hooks=True):
    (hooks := site.folder / 'aarch64_hooks.py').write_text(
        PRETEND + 'from eb_pytorch.hooks import parse_hook\n' * with_our_hooks)
    site.plugin = (paths.EASYBLOCK, hooks)
    return site


def install_acl(site, version='25.02', without=None, built_as=None):
    root = site.folder / 'acl'
    for name in {'include/arm_compute/graph.h', 'lib/libarm_compute.so', 'lib/libarm_compute_graph.so'} - {without}:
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


@pytest.mark.parametrize('on_arm', [True, False], ids=['aarch64', 'x86_64'])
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


@pytest.mark.parametrize('options, env, note', [
    ([], {'EB_PYTORCH_ACL': 'off'}, 'EB_PYTORCH_ACL is off'),
    (['--filter-deps=ArmComputeLibrary'], {}, '--filter-deps'),
    ([], {'EB_PYTORCH_CUSTOM_OPTS': 'USE_MKLDNN_ACL=0'}, 'you set USE_MKLDNN_ACL=0')])
def test_when_the_hooks_add_nothing(site, options, env, note):
    assert pretend_aarch64(site).eb('--stop=fetch', *options, **env) == 0, site.output
    assert 'is not added' in site.output and note in site.output


@pytest.mark.parametrize('version', ['5.2.0', '5.4.1'])
def test_the_flags_reach_the_build_and_a_torch_without_acl_fails_before_any_suite(world, tmp_path, version):
    site = pretend_aarch64(rig.Site(world, tmp_path, None, rig.easybuild(version)))
    root = install_acl(site)
    assert site.eb('--ignore-test-failure', suites='test_planted_pass') != 0
    assert {*FLAGS, f'ACL_ROOT_DIR={root}'} <= set(build_saw(site))
    assert sorted(word for word in rig.build_command(site) if word.startswith('USE_MKLDNN')) == sorted(FLAGS)
    assert 'ACL was asked for, but it is not compiled into the torch under test' in site.output and not site.notes()
    facts = site.command('report')['facts']
    assert (facts['acl'], facts['acl_proof']) == ('25.02', 'not compiled in')


@pytest.fixture(scope='module')
def world_with_known_failures(tmp_path_factory):
    return rig.make_world(tmp_path_factory.mktemp('arm'), extra_files={f'test/{SUITE}.py': FAILS_UNDER_ACL})


@pytest.mark.parametrize('runner, whose', [('parallel', 'ours'), ('stock', 'ours'), ('parallel', 'theirs')])
def test_known_failures_are_skipped_and_named_only_where_we_added_acl(world_with_known_failures, tmp_path, runner,
                                                                      whose):
    site = pretend_aarch64(rig.Site(world_with_known_failures, tmp_path, None))
    (install_acl(site) / 'sitecustomize.py').write_text(PROOF)
    with next(tmp_path.glob('modules/ArmComputeLibrary/*.lua')).open('a') as module:
        module.write(f'prepend_path("PYTHONPATH", "{tmp_path}/acl")\n')
    if whose == 'theirs':
        depend_on_acl(site, '25.02')
        easyconfig = tmp_path / rig.EASYCONFIG  # PyTorch retries each failure in a process of its own
        easyconfig.write_text(easyconfig.read_text() + f"pretestopts = 'sed -i s/54/2/ test/{SUITE}.py && '\n")
    status = site.eb('--stop=test', '--try-amend=max_failed_tests=0', suites=SUITE, EB_PYTORCH_RUNNER=runner)
    before_the_compile, named = site.output.partition('== building...')[0], 'CPU.test_int8_woq_mm_batch_size_*'
    assert status != 0 and 'ACL changes some numerical results' in before_the_compile and named in before_the_compile
    outcomes = [outcome for outcomes in site.test_cases().values() for outcome in outcomes]
    assert (outcomes.count('skipped'), outcomes.count('failure')) == ((54, 1) if whose == 'ours' else (0, 3))
    assert (named in site.command_text('report')) is (whose == 'ours')
    assert ('WARNING: These tests are known to fail' in before_the_compile) is (whose == 'theirs')
    assert f'{1 if whose == "ours" else 3} test failure' in site.output


def test_an_old_pytorch_gets_the_source_layout(site):
    root = install_acl(pretend_aarch64(site), '23.08')
    depend_on_acl(site, '23.08')
    easyconfig = site.folder / rig.EASYCONFIG
    text = easyconfig.read_text().replace("version = '2.9.1'", "version = '2.3.0'").replace('%(version)s', '2.9.1')
    # The sed gives the runner of 2.8 what the stock easyblock expects to find in that of 2.3.
    easyconfig.write_text(text + '''
prebuildopts = 'ls $ACL_ROOT_DIR/arm_compute/graph.h $ACL_ROOT_DIR/build/libarm_compute.so && '
sources = [{'filename': 'pytorch-v2.9.1.tar.gz',
            'extract_cmd': "tar xzf %s && sed -i 's/if TEST_SAVE_XML:/if IS_CI:/' */test/run_test.py"}] + sources[1:]
''')
    before = sorted(root.rglob('*'))
    assert site.eb('--stop=build') == 0, site.output
    assert any(word.startswith(f'ACL_ROOT_DIR={site.folder}/prefix/build') for word in build_saw(site))
    assert sorted(root.rglob('*')) == before


@pytest.mark.parametrize('on_arm, acl, env, complaint', [
    (True, {'version': '24.04'}, {}, 'cannot use ArmComputeLibrary 24.04: it needs 24.11.1 or later'),
    (True, {'built_as': '23.08'}, {}, 'cannot use ArmComputeLibrary 23.08'),
    (True, {'without': 'include/arm_compute/graph.h'}, {}, 'lacks include/arm_compute/graph.h'),
    (True, {'without': 'lib/libarm_compute_graph.so'}, {}, 'lacks lib/libarm_compute_graph.so'),
    (True, {}, {'EB_PYTORCH_ACL': 'on', 'USE_MKLDNN': '0'}, 'conflicts with USE_MKLDNN=0'),
    (False, {}, {'EB_PYTORCH_ACL': 'on'}, 'needs aarch64'),
], ids=['version', 'real version', 'header', 'library', 'USE_MKLDNN=0', 'x86'])
def test_mistakes_stop_before_the_compile_even_without_the_hooks(site, on_arm, acl, env, complaint):
    site.plugin = (paths.EASYBLOCK, None)
    install_acl(pretend_aarch64(site, with_our_hooks=False) if on_arm else site, **acl)
    depend_on_acl(site, acl.get('version', '25.02'))
    assert site.eb(**env) != 0
    assert complaint in site.output and '== building...' not in site.output and 'Traceback' not in site.output


def test_on_stops_if_no_version_fits(site):
    assert pretend_aarch64(site).eb('--dry-run', easyconfig='PyTorch-2.1.2-foss-2022a.eb', EB_PYTORCH_ACL='on') != 0
    assert 'EB_PYTORCH_ACL=on cannot be met' in site.output


@pytest.mark.parametrize('on_arm, version, env, message, has_flags', [
    (False, '25.02', {}, 'WARNING: PyTorch is built without ArmComputeLibrary: this machine is x86_64', False),
    (True, '25.02', {'EB_PYTORCH_CUSTOM_OPTS': 'USE_MKLDNN=0'}, 'ArmComputeLibrary: you set USE_MKLDNN=0', False),
    (True, '53.2.0', {}, 'WARNING: It is not known whether PyTorch 2.9.1 can use ArmComputeLibrary 53.2.0', True),
], ids=['x86', 'USE_MKLDNN=0', 'unknown version'])
def test_what_gets_a_message_and_goes_on(site, on_arm, version, env, message, has_flags):
    install_acl(pretend_aarch64(site) if on_arm else site, version)
    depend_on_acl(site, version)
    assert site.eb('--stop=build', **env) == 0, site.output
    assert message in site.output and 'is added' not in site.output
    seen = [word.split('=')[0] for word in build_saw(site) if 'ACL' in word]
    assert seen == ['ACL_ROOT_DIR', 'USE_MKLDNN_ACL'] * has_flags


def test_the_proof_of_the_sanity_check_on_real_torches(site, needs):
    """The same install is checked twice: with the x86 torch, and with the aarch64 wheel as its Python."""
    needs('Debian 12, for its arm64 packages', aarch64.is_possible())
    options = ('--skip-test-step', '--try-amend=sanity_pip_check=False')
    assert site.eb(*options) == 0, site.output
    install_acl(pretend_aarch64(site))
    assert site.eb('--sanity-check-only', *options) != 0
    assert 'not compiled into the installed torch' in site.output

    (python,) = (site.world.folder / 'modules/Python').iterdir()
    shutil.copytree(python.parent, site.folder / 'modules/Python')
    with (site.folder / 'modules/Python' / python.name).open('a') as module:
        module.write(f'prepend_path("PATH", "{aarch64.python().parent}")\n')
    assert site.eb('--sanity-check-only', *options) == 0, site.output
    assert 'ACL is compiled into the installed torch, and oneDNN hands it a linear layer' in site.output


def test_an_operation_that_goes_elsewhere_is_only_a_warning(site):
    """The x86 torch's real answer, but for the verdict on what is compiled in."""
    proof = subprocess.run([site.world.prebuilt.env / 'bin/python', paths.TORCH_SIDE / 'eb_pytorch_acl_proof.py',
                            '--operation'], capture_output=True, text=True)
    assert proof.returncode == 1 and '"compiled_in": false' in proof.stdout
    code = ('import sys; from eb_pytorch.install import acl_proof\n'
            'print(acl_build.judge_proof(sys.stdin.read(), "it", console.Console()))')
    judged = rig.check(sys.executable, '-c', code, input=proof.stdout.replace('_in": false', '_in": true'))
    assert judged.strip() == 'compiled in, not seen in use'


@pytest.mark.parametrize('setting, added', [('auto', 0), ('on', 1)])
def test_submitting_from_x86_adds_acl_only_when_told_to(site, setting, added):
    output = rig.check(sys.executable, '-c', PARSE_ALL, json.dumps([str(STOCK[0].with_name(rig.EASYCONFIG))]), '--job',
                       f'--hooks={paths.HOOKS}', env={**site.env, 'EB_PYTORCH_ACL': setting})
    assert len(json.loads(output.splitlines()[-1])[rig.EASYCONFIG]['acl']) == added
    assert 'EB_PYTORCH_ACL=off' in output
