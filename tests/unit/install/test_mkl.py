import pytest
from installs import Heard, request, settled

from eb_pytorch.compiling.libraries import MKL
from eb_pytorch.errors import UserError
from eb_pytorch.install import choice, configure, fast_library

PARSED = fast_library.Parsed('2.9.1', 'foss/2024a', 'x86_64')
WITH_MKL = request(libraries={'imkl': '2024.2.0'})


def to_add(setting='on', available=('2023.2.0', '2024.2.0'), **changes):
    return fast_library.to_add(MKL, PARSED._replace(**changes), setting, available, lambda version: False)


@pytest.mark.parametrize('given, version, note', [
    ({}, '2024.2.0', 'imkl 2024.2.0 is added'), ({'is_submitting': True}, '2024.2.0', 'to build without it'),
    ({'setting': 'off'}, None, None), ({'is_a_dependency': True, 'its_version': '2025.1.0'}, None, None),
    ({'toolchain': 'gomkl/2023a'}, None, None), ({'toolchain': 'intel-compilers/2024.2.0'}, '2024.2.0', 'is added'),
    ({'architecture': 'AArch64', 'is_submitting': True}, None, 'this machine is AArch64')])
def test_what_the_hooks_add_and_say(given, version, note):
    addition = to_add(**given)
    assert addition.version == version and (note in addition.note if note else addition.note is None)


@pytest.mark.parametrize('given, complaint', [
    ({'available': ['2025.1.0']}, 'needs imkl 2024.2, and no easyconfig'), ({'version': '2.8.0'}, 'not known which'),
    ({'variables': {'BLAS': 'FlexiBLAS'}}, 'conflicts with BLAS=FlexiBLAS')])
def test_what_the_hooks_refuse(given, complaint):
    with pytest.raises(UserError, match=complaint):
        to_add(**given)


def test_only_the_user_accepts_the_licence():
    for accepted in (['Intel-oneAPI'], ['CUDA', '*', '.*']):
        assert not fast_library.lacking_licence(MKL, '2024.2.0', accepted, needs_none=pytest.fail)
    assert not fast_library.lacking_licence(MKL, '2024.2.0', ['*'], lambda: True)
    assert '--accept-eula-for=Intel-oneAPI' in fast_library.lacking_licence(MKL, '2024.2.0', ['CUDA'], lambda: False)


@pytest.mark.parametrize('asked, setting, is_advised', [
    (request(), '', True), (request(), 'off', False), (WITH_MKL, '', False), (WITH_MKL, 'on', False),
    (request(architecture='AArch64'), '', False), (request(version='1.13.1'), '', False),
    (request(toolchain='intel/2024a'), '', False), (request(variables={'BLAS': 'BLIS'}), '', False)])
def test_the_advice_is_given_once_to_those_who_have_not_chosen(asked, setting, is_advised):
    configure.announce(settled(asked, MKL=setting), (heard := Heard()).out)
    assert heard.said.count(fast_library.MKL_ADVICE) == is_advised and not heard.warned


def test_the_imkl_of_an_easyconfig_is_left_to_stock_unless_it_is_asked_for():
    assert settled(WITH_MKL).fast.library is None
    asked_for = settled(WITH_MKL, MKL='on')
    assert configure.custom_opts(WITH_MKL, asked_for)[-1] == 'BLAS=MKL' and not choice.known_failures(asked_for)
    assert settled(request(toolchain='intel/2024a'), MKL='on').fast.library is MKL
    assert settled(request(architecture='AArch64'), MKL='on').fast.library is None
    with pytest.raises(UserError, match='imkl is not a dependency'):
        settled(MKL='on')


def test_an_incomplete_installation_is_refused(tmp_path):
    for name in ('include/mkl.h', 'lib/intel64/libmkl_core.so', 'lib/intel64/libmkl_intel_lp64.so'):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    arguments = settled(WITH_MKL, MKL='on'), {}.get, {'EBROOTIMKL': '/', 'MKLROOT': str(tmp_path)}, Heard().out
    with pytest.raises(UserError, match=r'lacks lib/intel64/libmkl_gnu_thread\.so\. .* EB_PYTORCH_MKL=off'):
        fast_library.locate(*arguments)
    (tmp_path / 'lib/intel64/libmkl_gnu_thread.so').touch()
    assert fast_library.locate(*arguments).fast.root == tmp_path
