import os
import shutil
import subprocess

import installs
import pytest
from installs import Heard, request, settled

from eb_pytorch.compiling import cache
from eb_pytorch.install import build, checks, compilation
from eb_pytorch.records.model import Facts
from eb_pytorch.resume import witness
from eb_pytorch.resume.identity import Command

NO_COMPILERS = {'CC': 'none', 'CXX': 'none'}  # the digest of a real one takes a second


@pytest.fixture
def program(needs):
    needs('ccache', shutil.which('ccache'))
    return cache.in_path()


@pytest.fixture
def asked(tmp_path):
    (tmp_path / 'build/pytorch/test').mkdir(parents=True)
    (tmp_path / 'build/pytorch/test/test_a.py').touch()
    (tmp_path / 'build/pytorch/a.cpp').touch()
    return request(tmp_path / 'build')


@pytest.mark.parametrize('theirs, expected', [('', '/a b/ours;--'), ('CMAKE_CXX_COMPILER_LAUNCHER=sccache',
                                                                     '/a b/ours;sccache;--')])
def test_our_launcher_goes_once_in_front_of_a_sites_own(theirs, expected):
    commands = build.with_the_launcher({'prebuildopts': theirs, 'preinstallopts': ''})
    prefix = build.with_the_launcher(commands)['prebuildopts']
    printed = subprocess.check_output(['bash', '-c', f'{prefix} printenv CMAKE_CXX_COMPILER_LAUNCHER'], text=True,
                                      env={**os.environ, build.LAUNCHER_VARIABLE: '/a b/ours'})
    assert printed.strip() == expected


@pytest.mark.parametrize('setting, disabled, wanted', [
    ('auto', False, True), ('off', False, False), ('on', True, False)])
def test_who_can_switch_the_cache_off(setting, disabled, wanted):
    assert settled(request(ccache_is_disabled=disabled), CCACHE=setting).compilation.wants_a_cache is wanted


@pytest.mark.parametrize('setting, of_the_site, is_configured, expected', [
    ('auto', '', False, 'store/ccache'), ('auto', '', True, 'configured'), ('auto', 'site', True, 'site'),
    ('ours', 'site', True, 'ours')])
def test_which_folder_the_cache_is_in(tmp_path, monkeypatch, program, setting, of_the_site, is_configured, expected):
    monkeypatch.setenv('CCACHE_CONFIGPATH', str(tmp_path / 'ccache.conf'))
    (tmp_path / 'ccache.conf').write_text(f'cache_dir = {tmp_path}/configured\n' * is_configured)
    decided = settled(request(ccache_folder=of_the_site and str(tmp_path / of_the_site)), STORE=tmp_path / 'store',
                      CCACHE=tmp_path / setting if setting == 'ours' else setting)
    heard = Heard()
    assert compilation.open_cache(decided.compilation, program, [], heard.out).folder == tmp_path / expected
    assert heard.said[0].startswith(f'the compile is cached in {tmp_path / expected}')
    assert checks.folders_of(decided)['cache'] == tmp_path / expected


def test_no_ccache_or_no_folder_for_it_is_told_and_fails_nothing(program):
    heard = Heard()
    assert not compilation.open_cache(settled().compilation, None, [], heard.out)
    assert 'ccache was not found' in heard.said[0]
    assert not compilation.open_cache(settled(CCACHE='/proc/cache').compilation, program, [], heard.out)
    assert 'Set EB_PYTORCH_CCACHE to another folder' in heard.warned[0]


def test_a_launcher_that_was_taken_is_put_back_and_the_build_is_then_not_identified(asked):
    session = compilation.start(settled(asked, CCACHE='off').compilation, pytest.fail, [], Facts(), Heard().out)
    with session.accompanying(is_the_build=True):
        assert session.inputs.is_whole
    shutil.rmtree(session.launcher.parent)
    with session.accompanying(is_the_build=True):
        assert session.launcher.exists() and not session.inputs.is_whole
    session.close()


def identity_of(asked, tmp_path, runner_environment=(), build_command='make', test_command='run_test.py -i test_a'):
    decided, out = settled(asked, CCACHE='off', STORE=tmp_path / 'store'), Heard().out
    session = compilation.start(decided.compilation, pytest.fail, [], Facts(), out)
    session.close()
    seen = witness.Witness(build.look(asked, decided, NO_COMPILERS, {}, '', (), out),
                           [Command(build_command, {})], [Command(test_command, {})], session.inputs, {})
    return witness.whole_identity(seen, {**NO_COMPILERS, **dict(runner_environment)}).build


@pytest.mark.parametrize('changes, seen, is_the_same', [
    ({'custom_opts': ['MAX_JOBS=3']}, {'test_command': 'run_test.py -i test_b'}, True),
    ({}, {'runner_environment': {'SLURM_JOB_ID': '7'}}, True),
    ({'custom_opts': ['USE_FBGEMM=0']}, {}, False),
    ({'options': {'optarch': 'GENERIC'}}, {}, False),
    ({'dependencies': {'Python': '3.13'}}, {}, False),
    ({}, {'runner_environment': {'PYTORCH_TEST_WITH_SLOW': '1'}}, False),
    ({}, {'build_command': 'DEBUG=1 make'}, False)])
def test_what_makes_it_another_build(asked, tmp_path, changes, seen, is_the_same):
    assert (identity_of(asked, tmp_path) == identity_of(asked._replace(**changes), tmp_path, **seen)) is is_the_same


def test_the_user_hears_before_the_compile_that_nothing_will_be_reused(asked, tmp_path):
    heard = Heard()
    build.look(asked._replace(commands=installs.COMMANDS), settled(asked, STORE=tmp_path, RESUME=1), {}, {}, '', (),
               heard.out)
    assert heard.said == ['every test will run: the store has no results of an unfinished run of this build']
