"""The real launcher, ccache and compilers, with no eb and no gate."""
import os
import shutil
import subprocess
from types import SimpleNamespace

import machine
import pytest
import rig

from eb_pytorch.compiling import cache, launcher_copy
from eb_pytorch.compiling.launcher import nvcc
from eb_pytorch.compiling.launcher_copy import LauncherSettings
from eb_pytorch.errors import UserError
from eb_pytorch.machine.disks import Room


def new_launcher(folder):
    opened = cache.open_cache(cache.in_path(), None, folder / 'cache')
    return launcher_copy.install(folder / 'launcher',
                                 LauncherSettings('no gate', 1, str(folder), opened.for_launcher(folder, folder)))


@pytest.fixture
def compiles(tmp_path, needs, monkeypatch):
    """Compiles a file in a new run, and tells whether the compiler was really asked to."""
    needs('gcc and ccache', shutil.which('gcc') and cache.in_path())
    monkeypatch.chdir(tmp_path)
    (tmp_path / 'a.c').write_text('int a;\n')
    # A compiler for which $NATIVE decides what the CPU is.
    rig.write_program(tmp_path / 'gcc', '#!/bin/bash\n[[ " $* " == *" -c "* && " $* " != *" -E "* ]] && touch asked\n'
                                        f'exec {shutil.which("gcc")} "${{@/-march=native/-O${{NATIVE:-0}}}}"\n')

    def run(own_launcher=(), flags=(), **env):
        launcher = new_launcher(tmp_path)
        for name in ('asked', 'a.o'):
            (tmp_path / name).unlink(missing_ok=True)
        rig.check(launcher, *own_launcher, '--', tmp_path / 'gcc', '-march=native', *flags, '-o', 'a.o', '-c', 'a.c',
                  env={**os.environ, **env})
        assert (tmp_path / 'a.o').read_bytes().startswith(b'\x7fELF')
        return (tmp_path / 'asked').exists()
    return run


def test_what_native_means_is_part_of_the_key(compiles):
    assert [compiles(), compiles(), compiles(NATIVE='2'), compiles(['ccache'])] == [True, False, True, False]


def test_another_flag_or_another_compiler_behind_the_name_is_a_miss(compiles, tmp_path):
    assert [compiles(), compiles(flags=['-DUNUSED']), compiles(flags=['-fno-inline']), compiles()] == [
        True, True, True, False]
    with (tmp_path / 'gcc').open('a') as compiler:
        compiler.write('# another release\n')
    assert compiles()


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
    (small := tmp_path / 'small').mkdir()
    mounted = [*machine.with_mount('-t', 'tmpfs', '-o', 'size=256k', 'none', small), 'sh', '-c', 'echo; cat']
    with subprocess.Popen(mounted, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline()
        (tmp_path / 'cache').symlink_to(f'/proc/{holder.pid}/root{small}')
        assert compiles()
        subprocess.run(['dd', 'if=/dev/zero', f'of={tmp_path}/cache/filler', 'count=1000'], capture_output=True)
        assert not cache.open_cache(cache.in_path(), None, tmp_path / 'cache').is_writable
        assert [compiles(), compiles(NATIVE='2'), compiles(NATIVE='2')] == [False, True, True]


def test_the_users_own_ccache_conf_holds_though_we_set_the_folder(compiles, tmp_path, monkeypatch):
    monkeypatch.setenv('XDG_CONFIG_HOME', str(tmp_path))
    (tmp_path / 'ccache').mkdir()
    (tmp_path / 'ccache/ccache.conf').write_text(
        f'max_size = 100G\nremote_storage = file:{tmp_path}/remote\numask = 027\n')
    assert cache.open_cache(cache.in_path(), None, tmp_path / 'cache').limit == '100G' and compiles()
    shutil.rmtree(tmp_path / 'cache')
    assert not compiles() and (tmp_path / 'launcher').stat().st_mode & 0o077 == 0


@pytest.mark.parametrize('of_the_user, of_the_folder, held, free, limit', [
    ('', '', 0, 400, '10240Mi'), ('', '', 3, 4, '4096Mi'), ('', '', 9, 400, '10240Mi'), ('', '', 80, 400, '92160Mi'),
    ('max_size = 5G', '', 80, 4, '82944Mi'), ('max_size = 5G', '', 1, 4, '5G'), ('max_size = 0', '', 80, 4, '0'),
    ('max_size = 5G', 'max_size = 60G', 80, 4, '60G'), ('', 'max_size=1.25T', 80, 4, '1.25T')])
def test_only_a_caches_own_limit_can_be_below_what_it_holds(compiles, tmp_path, monkeypatch, of_the_user, of_the_folder,
                                                           held, free, limit):
    monkeypatch.setenv('XDG_CONFIG_HOME', str(tmp_path))
    for folder, text in (('ccache', f'{of_the_user}\nmax_files = 9\n'), ('site', of_the_folder)):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / 'ccache.conf').write_text(text)
    monkeypatch.setattr(cache.Program, 'size_of', lambda *_: Room(held * 2**30))
    monkeypatch.setattr(shutil, 'disk_usage', lambda _: SimpleNamespace(free=free * 2**30))
    opened = cache.open_cache(cache.in_path(), tmp_path / 'site', tmp_path / 'ours')
    assert (opened.limit, opened.most_files) == (limit, '0')


@pytest.mark.parametrize('variables, limit', [
    ({'CCACHE_DIR': 'mine', 'CCACHE_MAXSIZE': '2M', 'CCACHE_MAXFILES': '9'}, '50G'), ({'CCACHE_MAXSIZE': '2M'}, '50G'),
    ({'CCACHE_CONFIGPATH': 'mine.conf'}, '50G'), ({'CCACHE_DIR': 'site', 'CCACHE_MAXSIZE': '1049M'}, '1049M')])
def test_the_limit_of_the_users_cache_is_not_that_of_a_sites(compiles, tmp_path, monkeypatch, variables, limit):
    (tmp_path / 'site').mkdir()
    (tmp_path / 'site/ccache.conf').write_text('max_size = 50G\n')
    (tmp_path / 'mine.conf').write_text('max_size = 10M\n')
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    opened = cache.open_cache(cache.in_path(), tmp_path / 'site', tmp_path / 'ours')
    assert (opened.limit, opened.most_files) == (limit, '0')


@pytest.mark.parametrize('variable', ['EB_PYTORCH_CCACHE', 'CCACHE_DIR'])
def test_clean_removes_only_our_entries_from_a_cache(compiles, tmp_path, command, monkeypatch, variable):
    monkeypatch.setenv(variable, str(tmp_path / 'cache'))
    theirs = ['ccache', 'gcc', '-c', 'a.c', '-o', 'theirs.o']
    rig.check(*theirs, env={**os.environ, 'CCACHE_DIR': 'cache'})
    assert [compiles(), compiles()] == [True, False]
    assert 'may belong to other software' in command('clean', '--cache', '--yes').out and compiles()
    rig.check(*theirs, env={**os.environ, 'CCACHE_DIR': 'cache'})
    assert 'direct_cache_hit\t1' in rig.check('ccache', '-d', 'cache', '--print-stats')


def test_the_folder_and_the_limit_of_a_site_hold(compiles, tmp_path, monkeypatch):
    monkeypatch.setenv('CCACHE_CONFIGPATH', str(tmp_path / 'ccache.conf'))
    (tmp_path / 'ccache.conf').write_text(f'cache_dir = {tmp_path}/theirs\nmax_size = 50G\n')
    opened = cache.open_cache(cache.in_path(), None, tmp_path / 'ours')
    assert (opened.folder.name, opened.limit) == ('theirs', '50G') and [compiles(), compiles()] == [True, False]
    (tmp_path / 'ccache.conf').write_text('damaged')
    with pytest.raises(UserError, match='is damaged'):
        cache.open_cache(cache.in_path(), None, tmp_path / 'ours')


def test_a_precompiled_header_is_compiled_again_when_only_a_macro_has_changed(compiles, tmp_path):
    for value in (1, 1, 2):
        (tmp_path / 'a.h').write_text(f'#define VALUE {value}\n')
        rig.check(new_launcher(tmp_path), '--', 'gcc', '-x', 'c-header', '-o', 'pch.h.gch', '-c', 'a.h',
                  env={**os.environ, 'CCACHE_SLOPPINESS': 'pch_defines,time_macros'})
        (tmp_path / 'a.c').write_text(f'#include "pch.h"\n_Static_assert(VALUE == {value}, "stale");\n')
        rig.check('gcc', '-fsyntax-only', 'a.c')
    assert 'preprocessed_cache_hit\t1' in rig.check('ccache', '-d', 'cache', '--print-stats')


def test_a_compiler_for_gpus_that_does_not_tell_its_passes_is_not_cached(compiles, tmp_path):
    rig.write_program(tmp_path / 'hipcc', '#!/bin/sh\nexec gcc "$@"\n')
    rig.check(new_launcher(tmp_path), '--', './hipcc', '-o', 'a.o', '-c', 'a.c')
    assert (tmp_path / 'a.o').exists() and not list((tmp_path / 'cache').iterdir())


def test_a_killed_compiler_leaves_nothing_in_tmp_and_a_cleaner_fails_none(compiles, tmp_path):
    (tmp := tmp_path / 'tmp').mkdir()
    rig.write_program(tmp_path / 'cc', """#!/bin/sh
        [ "$1" = -o ] || exit 1
        echo >> tries; touch "$TMPDIR/large"
        case $(wc -l < tries) in 1) echo Killed; exit 255;; 2) rm -r "$TMPDIR"; exit 1;; esac; rm "$TMPDIR/large"
    """)
    launcher = launcher_copy.install(tmp_path / 'launcher', LauncherSettings('no gate', 1, str(tmp_path)))
    rig.check(launcher, '--', './cc', '-o', 'a.o', '-c', 'a.c', env={**os.environ, 'TMPDIR': str(tmp)})
    assert (tmp_path / 'tries').read_text() == '\n' * 3 and not list(tmp.iterdir())
    assert launcher_copy.unseen_marker(tmp_path / 'launcher').exists()


@pytest.mark.parametrize('words', ['virtual memory exhausted: Cannot allocate memory',
                                   'cc1plus: out of memory allocating 65536 bytes'])
def test_a_compiler_that_lacks_memory_runs_once_more(tmp_path, words):
    rig.write_program(tmp_path / 'cc', f'#!/bin/sh\n[ "$1" = -o ] && echo >> tries; echo "{words}"; exit 1\n')
    launcher = launcher_copy.install(tmp_path / 'launcher', LauncherSettings('no gate', 1, str(tmp_path)))
    ended = subprocess.run([launcher, '--', './cc', '-o', 'a.o', '-c', 'a.c'], cwd=tmp_path, capture_output=True)
    assert (ended.returncode, (tmp_path / 'tries').read_text()) == (1, '\n\n') and words.encode() in ended.stderr


@pytest.mark.parametrize('damage', ['def (', 'import os; os.abort()', 'def main(): raise SystemExit(7)'])
def test_a_broken_launcher_still_runs_the_command_as_it_was_given(tmp_path, damage):
    launcher = launcher_copy.install(tmp_path / 'launcher', LauncherSettings('no gate', 1, str(tmp_path)))
    next(tmp_path.rglob('main.py')).write_text(damage)
    printed = rig.check(launcher, 'env', '--', 'printf', '[%s]', '-o', 'a b', '--', '', '*', cwd=tmp_path)
    assert printed == '[-o][a b][--][][*]' and launcher_copy.unseen_marker(tmp_path / 'launcher').exists()


def test_within_one_run_a_name_may_stand_for_another_compiler(compiles, tmp_path):
    launcher = new_launcher(tmp_path)
    for level in ('0', '2'):
        (tmp_path / level).mkdir()
        rig.write_program(tmp_path / level / 'cc', f'#!/bin/sh\nexec {shutil.which("gcc")} -O{level} "$@"\n')
        rig.check(launcher, '--', 'cc', '-o', 'a.o', '-c', 'a.c',
                  env={**os.environ, 'PATH': f'{tmp_path}/{level}:{os.environ["PATH"]}'})
    assert 'cache_miss\t2' in rig.check('ccache', '-d', 'cache', '--print-stats')


@pytest.mark.parametrize('directive', [
    r'".include \"v.inc\""', r'".incbin\t\"v.inc\""', r'".INCLUDE" " \"v.inc\""', r'"." "incbin" " \"v.inc\""',
    r'".include /* a */ \"v.inc\""', r'R"(.include )" "\"v.inc\""'])
def test_a_file_that_the_assembler_reads_is_never_stale(compiles, tmp_path, directive):
    (tmp_path / 'a.h').write_text(f'__asm__({directive});')
    (tmp_path / 'a.c').write_text('#include "a.h"')
    for text in ('first', 'second'):
        (tmp_path / 'v.inc').write_text(f'.ascii "{text}"\n')
        assert compiles() and text.encode() in (tmp_path / 'a.o').read_bytes()


def test_a_comment_that_decides_whether_the_compile_fails_is_part_of_the_key(compiles, tmp_path):
    text = 'int f(int a) { switch (a) { case 1: a++; /* %s */ case 2: a++; } return a; }\n'
    (tmp_path / 'a.c').write_text(text % 'fall through')
    assert [compiles(flags=['-Wextra', '-Werror']) for _ in range(2)] == [True, False]
    (tmp_path / 'a.c').write_text(text % 'go on')
    with pytest.raises(AssertionError, match='may fall through'):
        compiles(flags=['-Wextra', '-Werror'])


def test_a_compiler_behind_another_command_is_not_cached(compiles, tmp_path):
    rig.check(new_launcher(tmp_path), '--', 'env', 'gcc', '-o', 'a.o', '-c', 'a.c')
    assert (tmp_path / 'a.o').exists() and not list((tmp_path / 'cache').iterdir())


def test_a_sites_search_path_for_ccache_is_not_used(compiles):
    assert [compiles(CCACHE_PATH='/usr/bin') for _ in range(2)] == [True, False]


@pytest.mark.parametrize('flag, text', [('-Wa,v', '.ascii "{}"\n'), ('-Wa,@v', '--defsym {}=1')])
def test_a_file_in_an_option_of_the_assembler_is_never_stale(compiles, tmp_path, flag, text):
    for mark in ('first', 'second'):
        (tmp_path / 'v').write_text(text.format(mark))
        assert compiles(flags=[flag]) and mark.encode() in (tmp_path / 'a.o').read_bytes()


@pytest.mark.parametrize('flags, variable, option', [
    (['--options-file=v'], '', '-Xcompiler '), ([], '-optf v', '-Xcompiler '), (['-Xcompiler', '@v'], '', ''),
    ([], '--options-file="v"', '-Xcompiler '), ([], '-Xcompiler="@v"', ''), (['-Xcompiler=@"v"'], '', '')])
def test_what_a_file_of_options_for_nvcc_holds_is_part_of_the_key(compiles, tmp_path, flags, variable, option):
    (tmp_path / 'a.cu').write_text('int a;')
    launcher = new_launcher(tmp_path)
    for mark in ('first', 'second'):
        (tmp_path / 'v').write_text(f'{option}-ffile-prefix-map=a.cu={mark}.cu {option}-g')
        rig.check(launcher, '--', rig.cuda_toolkit() / 'bin/nvcc', *flags, '-c', 'a.cu', '-o', 'a.o',
                  env={**os.environ, 'NVCC_APPEND_FLAGS': variable})
        assert mark.encode() in (tmp_path / 'a.o').read_bytes()


@pytest.mark.parametrize('flags, narrowed', [
    ('-t 4 -t8 --threads 0 -t=2 --threads=3', ' '.join(['--threads=1'] * 5)), ('-DM="a -t 4 b"', None),
    ("-DM='a \\' -t4", "-DM='a \\' --threads=1"), ('--threads4', None), ('-Xlinker -t4', None), ('-t x', None)])
def test_only_nvccs_own_threads_are_lowered(flags, narrowed):
    assert ' '.join(nvcc.with_threads(nvcc.words_of(flags), 1)) == (narrowed or flags)
