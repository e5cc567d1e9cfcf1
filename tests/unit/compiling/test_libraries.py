import pytest

from eb_pytorch.compiling import libraries
from eb_pytorch.compiling.libraries import ACL, MKL
from eb_pytorch.errors import UserError
from eb_pytorch.install import acl


@pytest.mark.parametrize('pytorch, version', [('2.1.2', '22.08'), ('2.3.0', '23.02.1'), ('2.3.0', '23.08'),
                                              ('2.6.0', '24.04'), ('2.9.1', '24.11.1'), ('2.7.1', '25.02.1')])
def test_versions_that_fit(pytorch, version):
    assert libraries.check_version(ACL, pytorch, version) is None


@pytest.mark.parametrize('pytorch, version, usable', [
    ('2.3.0', '24.08', '23.02.1 to 23.08'), ('2.3.0', '23.02', '23.02.1 to 23.08'),
    ('2.9.1', '24.11', '24.11.1 or later'), ('2.6.0', '23.08', '24.04 or later')])
def test_a_version_that_cannot_work_is_refused_with_those_that_can(pytorch, version, usable):
    with pytest.raises(UserError, match=usable):
        libraries.check_version(ACL, pytorch, version)


@pytest.mark.parametrize('pytorch, version', [('2.9.1', '53.2.0'), ('2.10.0', '25.02'), ('2.9.1', 'main')])
def test_an_unknown_version_gets_a_warning(pytorch, version):
    assert 'not known' in libraries.check_version(ACL, pytorch, version)


def test_an_unknown_version_is_never_chosen():
    assert libraries.choose(ACL, '2.9.1', ['53.2.0', '24.04']) is None
    assert libraries.choose(ACL, '2.6.0', ['53.2.0', '25.02']) == '25.02'


def test_the_source_layout_only_links_into_the_installation(tmp_path):
    root = tmp_path / 'acl'
    for name in ('include/arm_compute/graph.h', 'include/support/x.h', 'lib64/libarm_compute.so',
                 'lib64/libarm_compute_graph.so'):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    before = sorted(root.rglob('*'))
    acl.link_source_layout(root, tmp_path / 'layout')
    for name in ('arm_compute/graph.h', 'support/x.h', 'include/arm_compute/graph.h', 'build/libarm_compute.so'):
        assert (tmp_path / 'layout' / name).is_file()
    assert sorted(root.rglob('*')) == before


def test_the_newest_release_takes_the_version_of_upstreams_easyconfig():
    assert libraries.choose(ACL, '2.13.0', ['25.02', '53.2.0', '54.0.0']) == '53.2.0'
    assert not libraries.choose(ACL, '2.13.0', ['25.02'])
    assert libraries.check_version(ACL, '2.13.0', '53.2.0') is None
    assert 'not known' in libraries.check_version(ACL, '2.13.0', '25.02')


@pytest.mark.parametrize('pytorch, chosen', [('2.1.2', '2023.2.0'), ('2.7.1', '2023.2.0'), ('2.9.1', '2024.2.0'),
                                             ('2.8.0', None)])
def test_an_old_pytorch_gets_no_mkl_whose_ffts_need_a_patch(pytorch, chosen):
    assert libraries.choose(MKL, pytorch, ['2021.4.0', '2022.1.0', '2023.2.0', '2024.2.0', '2025.1.0']) == chosen


def test_no_version_of_mkl_is_refused_because_the_easyconfig_may_have_that_patch():
    assert 'depend on 2023.2.0' in libraries.check_version(MKL, '2.6.0', '2024.2.0')
