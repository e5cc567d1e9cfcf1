"""The real launcher, ccache and compilers, with no eb and no gate."""
import os
import shutil
import subprocess

import pytest
import rig

from eb_pytorch.builder.gate import install_launcher
from eb_pytorch.compiling import cache
from eb_pytorch.errors import UserError


@pytest.fixture
def compiles(tmp_path, needs, monkeypatch):
    """Compiles a file in a new run, and tells whether the compiler was really asked to."""
    needs('gcc and ccache', shutil.which('gcc') and cache.in_path())
    monkeypatch.chdir(tmp_path)
    (tmp_path / 'a.c').write_text('int a;\n')
    # A compiler for which $NATIVE decides what the CPU is.
    rig.write_program(tmp_path / 'gcc', '#!/bin/bash\n[[ " $* " == *" -c "* && " $* " != *" -E "* ]] && touch asked\n'
                                        f'exec {shutil.which("gcc")} "${{@/-march=native/-O${{NATIVE:-0}}}}"\n')

    def run(own_launcher=(), **env):
        opened = cache.open_cache(cache.in_path(), None, tmp_path / 'cache')
        (folder := tmp_path / f'run-{os.urandom(4).hex()}').mkdir()
        launcher = install_launcher(folder, 1, {'program': opened.program.path, 'base': str(tmp_path), 'salt': '',
                                                'variables': opened.variables(tmp_path, [])})
        for name in ('asked', 'a.o'):
            (tmp_path / name).unlink(missing_ok=True)
        rig.check(launcher, *own_launcher, '--', tmp_path / 'gcc', '-march=native', '-o', 'a.o', '-c', 'a.c',
                  env={**os.environ, **env})
        assert (tmp_path / 'a.o').read_bytes().startswith(b'\x7fELF')
        return (tmp_path / 'asked').exists()
    return run


def test_what_native_means_is_part_of_the_key(compiles):
    assert [compiles(), compiles(), compiles(NATIVE='2'), compiles(['ccache'])] == [True, False, True, False]


def test_a_site_cannot_switch_the_checks_off(compiles, tmp_path):
    (tmp_path / 'system').mkdir()
    (tmp_path / 'a.c').write_text('#include <a.h>\n')
    lax = {'CCACHE_SLOPPINESS': 'system_headers', 'CCACHE_COMPILERCHECK': 'none',
           'C_INCLUDE_PATH': f'{tmp_path}/system'}
    for text in ('int a;', 'int b;'):
        (tmp_path / 'system/a.h').write_text(text)
        assert compiles(**lax)
    assert compiles(NATIVE='2', **lax)


@pytest.mark.parametrize('damage', [lambda data: data[:len(data) // 2], lambda data: data[:-20] + bytes(20)])
def test_a_damaged_cache_is_a_miss(compiles, tmp_path, damage):
    compiles()
    for file in filter(os.path.isfile, (tmp_path / 'cache').rglob('*')):
        file.write_bytes(damage(file.read_bytes()))
    assert compiles()


def test_a_ccache_that_fails_is_left_out(compiles):
    assert compiles(CCACHE_COMPRESSLEVEL='nonsense') and compiles(CCACHE_COMPRESSLEVEL='nonsense')


def test_a_full_cache_is_only_read(compiles, tmp_path, needs):
    needs('root', os.geteuid() == 0)
    (tmp_path / 'cache').mkdir()
    subprocess.run(['mount', '-t', 'tmpfs', '-o', 'size=256k', 'none', tmp_path / 'cache'], check=True)
    try:
        assert compiles()
        subprocess.run(['cp', '/dev/zero', tmp_path / 'cache/filler'], capture_output=True)
        assert not cache.open_cache(cache.in_path(), None, tmp_path / 'cache').is_writable
        assert [compiles(), compiles(NATIVE='2'), compiles(NATIVE='2')] == [False, True, True]
    finally:
        subprocess.run(['umount', tmp_path / 'cache'], check=True)


def test_the_folder_and_the_limit_of_a_site_hold(compiles, tmp_path, monkeypatch):
    monkeypatch.setenv('CCACHE_CONFIGPATH', str(tmp_path / 'ccache.conf'))
    (tmp_path / 'ccache.conf').write_text(f'cache_dir = {tmp_path}/theirs\nmax_size = 50G\n')
    opened = cache.open_cache(cache.in_path(), None, tmp_path / 'ours')
    assert (opened.folder.name, opened.limit) == ('theirs', '50.0G') and [compiles(), compiles()] == [True, False]
    (tmp_path / 'ccache.conf').write_text('damaged')
    with pytest.raises(UserError, match='is damaged'):
        cache.open_cache(cache.in_path(), None, tmp_path / 'ours')
