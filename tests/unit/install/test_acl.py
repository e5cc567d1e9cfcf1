import re
from pathlib import Path

import pytest
from installs import Heard, request, settled

from eb_pytorch.compiling.libraries import ACL
from eb_pytorch.errors import UserError
from eb_pytorch.install import acl, choice, configure, fast_library

ARM, X86 = 'AArch64', 'x86_64'
PARSED = fast_library.Parsed('2.9.1', 'foss/2024a', ARM)
FLAGS = ['USE_MKLDNN=ON', 'USE_MKLDNN_ACL=ON']


def to_add(setting='auto', available=('24.04', '25.02', '25.04'), is_filtered=False, **changes):
    return fast_library.to_add(ACL, PARSED._replace(**changes), setting, available, lambda version: is_filtered)


def with_acl(folder=Path('/build'), version='25.02', **changes):
    return request(folder, architecture=ARM, libraries={ACL.module: version})._replace(**changes)


def installed(root, built_as='25.02', without=None):
    for name in {'include/arm_compute/graph.h', 'lib/libarm_compute.so', 'lib/libarm_compute_graph.so'} - {without}:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f'arm_compute_version=v{built_as} Build options')
    return {ACL.module_variable: str(root)}


@pytest.mark.parametrize('given, version, note', [
    ({}, '25.02', 'is added to the dependencies of PyTorch 2.9.1. Set EB_PYTORCH_ACL=off to build without it'),
    ({'setting': 'off'}, None, 'is not added to PyTorch 2.9.1: EB_PYTORCH_ACL is off'),
    ({'is_filtered': True}, None, 'is not added to PyTorch 2.9.1: it is in --filter-deps'),
    ({'variables': {'USE_MKLDNN_ACL': '0'}}, None, 'you set USE_MKLDNN_ACL=0'),
    ({'available': ['24.04']}, None, 'no easyconfig of that for foss/2024a is in the robot path, so it is built with'),
    ({'available': [], 'variables': {'ACL_ROOT_DIR': '/acl'}}, None, None),
    ({'version': '9.9'}, None, 'It is not known which'),
    ({'is_a_dependency': True, 'its_version': '25.04'}, None, None),
    ({'is_a_dependency': True, 'its_version': '23.08', 'is_filtered': True}, None, None),
    ({'architecture': X86, 'is_submitting': True}, None, 'runs on aarch64, it needs ArmComputeLibrary 25.02'),
    ({'architecture': X86, 'is_submitting': True, 'setting': 'on'}, '25.02', 'if the job does not run on aarch64')])
def test_what_the_hooks_add_and_say(given, version, note):
    addition = to_add(**given)
    assert addition.version == version and (note in addition.note if note else addition.note is None)


def test_on_x86_the_hooks_say_nothing_and_do_not_search_the_robot_path():
    assert to_add(available=map(pytest.fail, ['searched']), architecture=X86) == fast_library.Addition()


@pytest.mark.parametrize('given, complaint', [
    ({'setting': 'on', 'available': []}, 'EB_PYTORCH_ACL=on cannot be met'),
    ({'setting': 'on', 'architecture': X86}, 'needs aarch64'),
    ({'is_a_dependency': True, 'its_version': '24.04'}, 'cannot use ArmComputeLibrary 24.04')])
def test_what_the_hooks_refuse(given, complaint):
    with pytest.raises(UserError, match=complaint):
        to_add(**given)


@pytest.mark.parametrize('asked, setting, complaint', [
    (with_acl(version='24.04'), 'auto', 'cannot use ArmComputeLibrary 24.04: it needs 24.11.1 or later'),
    (with_acl(variables={'USE_MKLDNN': '0'}), 'on', 'conflicts with USE_MKLDNN=0'),
    (with_acl(architecture=X86), 'on', 'needs aarch64'),
    (request(architecture=ARM), 'on', 'is not a dependency, or is filtered out')])
def test_what_is_known_to_fail_is_refused_from_the_start(asked, setting, complaint):
    with pytest.raises(UserError, match=complaint):
        settled(asked, ACL=setting)


@pytest.mark.parametrize('asked, setting, flags, warning, note', [
    (request(), 'auto', [], None, None),
    (request(architecture=ARM), 'auto', [], None, None),
    (with_acl(), 'auto', FLAGS, None, 'changes some numerical results'),
    (with_acl(architecture=X86), 'auto', [], 'built without ArmComputeLibrary: this machine is x86_64', None),
    (with_acl(variables={'USE_MKLDNN': '0'}), 'auto', [], None, 'you set USE_MKLDNN=0'),
    (with_acl(version='53.2.0'), 'auto', FLAGS, 'not known whether PyTorch 2.9.1 can use', 'numerical'),
    (with_acl(variables={'USE_MKLDNN_ACL': 'ON'}), 'off', ['USE_MKLDNN_ACL=OFF'], None, 'EB_PYTORCH_ACL is off'),
    (request(architecture=ARM, variables={'ACL_ROOT_DIR': '/acl'}, custom_opts=['ACL_ROOT_DIR=/acl']), 'on', FLAGS,
     None, 'numerical')])
def test_the_flags_and_the_message(asked, setting, flags, warning, note):
    decided, heard = settled(asked, ACL=setting, MKL='off'), Heard()
    configure.announce(decided, heard.out)
    assert configure.custom_opts(asked, decided) == ['MAX_JOBS=16', *flags]
    assert [warning in line for line in heard.warned] == [True] * bool(warning)
    assert [note in line for line in heard.said[1:]] == [True] * bool(note)


@pytest.mark.parametrize('how, complaint', [
    ({'built_as': '23.08'}, 'cannot use ArmComputeLibrary 23.08'),
    ({'without': 'include/arm_compute/graph.h'}, 'lacks include/arm_compute/graph.h'),
    ({'without': 'lib/libarm_compute_graph.so'}, 'lacks lib/libarm_compute_graph.so')])
def test_an_installation_that_cannot_work_is_refused(tmp_path, how, complaint):
    with pytest.raises(UserError, match=complaint):
        fast_library.locate(settled(with_acl()), {}.get, installed(tmp_path, **how), Heard().out)


def test_the_folder_in_custom_opts_wins_and_the_library_tells_the_version(tmp_path):
    installed(own := tmp_path / 'my acl', built_as='25.04')
    located = fast_library.locate(settled(with_acl()), {'ACL_ROOT_DIR': f"'{own}'"}.get,
                                  installed(tmp_path / 'module'), Heard().out)
    assert (located.fast.fact(ACL), acl.folder_for_the_build(located)) == ('25.04', own)


def test_an_old_pytorch_gets_the_source_layout_in_its_build_folder(tmp_path):
    asked = with_acl(tmp_path / 'build', '23.08')._replace(version='2.3.0')
    environment = installed(tmp_path / 'acl', '23.08')
    before = sorted(tmp_path.glob('acl/**/*'))
    for _ in range(2):  # eb repeats the step for each value of an option that is a list
        root = acl.folder_for_the_build(fast_library.locate(settled(asked), {}.get, environment, Heard().out))
    assert root.is_relative_to(tmp_path / 'build') and sorted(tmp_path.glob('acl/**/*')) == before
    assert (root / 'arm_compute/graph.h').is_file() and (root / 'build/libarm_compute.so').is_file()


@pytest.mark.parametrize('changes, is_skipped, is_warned', [
    ({'added_libraries': [ACL.module], 'stock_sets_acl_flags': True}, True, False),
    ({'stock_sets_acl_flags': False}, True, False),
    ({'stock_sets_acl_flags': True}, False, True),
    ({'variables': {'USE_MKLDNN_ACL': '1'}}, False, True),
    ({'excluded_tests': ['test_quant inductor/test_cpu']}, False, False),
    ({'libraries': {}}, False, False)])
def test_known_failures_are_skipped_only_where_stock_would_not_have_them(tmp_path, changes, is_skipped, is_warned):
    heard, decided = Heard(), settled(with_acl(tmp_path, skips_tests=True, **changes))
    acl.tell_of_known_failures(decided, heard.out)
    assert list(map(bool, (choice.known_failures(decided), heard.said, heard.warned))) == [is_skipped] * 2 + [is_warned]


def test_the_crashing_case_is_skipped_and_the_suites_that_upstream_excludes_are_named_but_run():
    heard, decided = Heard(), settled(with_acl(excluded_tests=['test_dataloader']))
    acl.tell_of_known_failures(decided, heard.out)
    assert [pattern.partition('_batch')[0] for pattern in choice.known_failures(decided)] == [
        'inductor/test_cpu_select_algorithm::TestSelectAlgorithmCPU.test_int8_woq_mm',
        'test_quantization::TestQuantizedOps.test_empty']
    (warning,) = heard.warned
    assert 'excludes nn/test_convolution from' in warning


HAS_IT = 'a warning\nACL: compiled in\n'


@pytest.mark.parametrize('output, is_installed, fact, warnings', [
    (HAS_IT, False, 'compiled in', 0),
    (f'{HAS_IT}onednn_verbose,v1,primitive,exec,cpu,inner_product,gemm:acl,forward', True, 'compiled in and used', 0),
    (f'{HAS_IT}onednn_verbose,v1,primitive,exec,cpu,inner_product,gemm:jit,forward', True,
     'compiled in, not seen in use', 1),
    (HAS_IT, True, 'compiled in, not seen in use', 1)])
def test_what_a_proof_shows(tmp_path, output, is_installed, fact, warnings):
    heard = Heard(tmp_path)
    fast_library.require_proof(ACL, output, is_installed, heard.out)
    assert (heard.record().facts.acl_proof, len(heard.warned)) == (fact, warnings)


@pytest.mark.parametrize('output, complaint', [
    (f'{HAS_IT}ACL: left out', 'not compiled into the installed torch'),
    ('Illegal instruction', 'without an answer: Illegal instruction')])
def test_no_proof_fails_the_install(tmp_path, output, complaint):
    heard = Heard(tmp_path)
    with pytest.raises(UserError, match=re.escape(complaint)):
        fast_library.require_proof(ACL, output, True, heard.out)
    assert heard.record().facts.acl_proof == 'not compiled in'
