"""A small real CMake and Ninja build through real eb, with --rpath. The compiler itself notes what it compiles."""
import os
import re
import shutil
import signal
from pathlib import Path

import machine
import psutil
import pytest
import rig
from small_build import source_file

from eb_pytorch import paths
from eb_pytorch.units import GIB, MIB

ALL = [f'light_{number}.cpp' for number in range(4)]
EIGHT_CPUS = {'EASYBUILD_PARALLEL': '8', 'EB_PYTORCH_CPUS': '8'}


def built_value(build):
    return int(re.findall(r'BUILT-VALUE (\d+)', build.log_file.read_text())[0])


def without_ccache_in_path(build):
    (tools := build.folder / 'bin').mkdir()
    for program in Path('/usr/bin').iterdir():
        if program.name != 'ccache':
            (tools / program.name).symlink_to(program)
    build.env['PATH'] = re.sub(r':/usr/sbin:.*', f':{tools}', build.env['PATH'])


def test_killed_half_way_it_compiles_only_the_rest_and_what_was_edited(build):
    build.add_files('slow', 2, 'waits for go')
    process = build.start(launcher=['setsid'], EASYBUILD_PARALLEL='8', EB_PYTORCH_CPUS='8')
    try:
        rig.wait_for(lambda: [run['compile'] for run in build.command('status')] == [{'done': 5, 'total': 7}])
        assert build.command('status')[0]['eta_seconds'] > 0
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    assert re.search(r'compiling: \d of 7 files done', build.output)
    assert f'the compile is cached in {build.store}/ccache, up to' in build.output
    killed = build.compile()
    assert killed['compiled'] == len(killed['files']) == 5
    assert all(file['wall_seconds'] and file['peak_memory_bytes'] for file in killed['files'])

    shutil.rmtree(build.folder / 'prefix')
    (build.folder / 'notes/go').touch()
    build.files['src/light_0.cpp'] = source_file('light_0').replace('VALUE', 'VALUE + 4')
    assert build.build(f'--buildpath={build.folder}/another') == ['light_0.cpp', 'slow_0.cpp', 'slow_1.cpp']
    assert (build.compile()['compiled'], build.compile()['cached'], built_value(build)) == (3, 4, 5)


def test_another_cpu_makes_every_file_compile_again(build, needs):
    """tests/unit/compiling/test_launcher.py has the flags and the compiler, and unit/install the modules."""
    needs('root', os.geteuid() == 0)
    (build.folder / 'cpuinfo').write_text(re.sub(r'(?m)^(model\s*:).*', r'\1 999', Path('/proc/cpuinfo').read_text()))
    assert build.build() == ALL
    assert build.build(launcher=machine.with_mount('--bind', build.folder / 'cpuinfo', '/proc/cpuinfo')) == ALL


def test_in_a_store_of_a_group_the_second_admin_reads_and_fills_the_cache(build, needs):
    needs('root', os.geteuid() == 0)
    build.store.mkdir()
    build.store.chmod(0o2775)
    assert build.build() == ALL
    rig.check('chown', '-R', 'nobody', build.store)
    build.add_files('new', 8)  # so that some go to folders of the cache that the first has made
    assert len(build.build(launcher=machine.AS_A_USER)) == 8, build.output
    assert build.build() == []


TWINS = """set(ops ${CMAKE_BINARY_DIR}/aten/src/ATen/ops)
foreach(name a b)
  file(WRITE ${ops}/${name}_native.h "#pragma once\\nnamespace at {}\\n")
endforeach()
execute_process(COMMAND touch -d @1700000000 ${ops}/a_native.h COMMAND touch -d @$ENV{SECOND} ${ops}/b_native.h)
target_include_directories(small PRIVATE ${ops})
"""


def test_the_second_in_which_twin_headers_were_generated_does_not_cost_a_hit(build):
    build.files['more.cmake'] = TWINS
    build.files['src/light_0.cpp'] += '#include <a_native.h>\n#include <b_native.h>\n'
    assert [build.build(SECOND='1700000001'), build.build(SECOND='1700000000')] == [ALL, []]


def test_light_files_run_eight_at_once_while_heavy_ones_keep_within_the_memory(build):
    """Nothing is known of the files. The test of the links has a second build, which knows what each took."""
    build.add_files('heavy', 5, 'holds 1126 for 0.5')
    build.add_files('light', 8, 'waits for go')
    process, most_memory = build.start(EB_PYTORCH_MEMORY='4G', EB_PYTORCH_CCACHE='off', **EIGHT_CPUS), 0
    for _ in rig.polling(lambda: process.poll() is None, 400):
        most_memory = max(most_memory, rig.private_memory(psutil.Process(process.pid)))
        if sum(name.startswith('light') for name in build.noted('start')) - sum(
                name.startswith('light') for name in build.noted('end')) >= 8 and len(build.noted('end')) >= 5:
            (build.folder / 'notes/go').touch()
    assert process.returncode == 0, build.output
    assert build.most_at_once('light') == 8 and 2 * GIB < most_memory < 4 * GIB
    heaviest = max(file['peak_memory_bytes'] for file in build.compile()['files'])
    assert heaviest == pytest.approx(1140 * MIB, rel=0.05) and 'MAX_JOBS=8 for the build' in build.output


def test_under_a_real_memory_limit_stock_is_oom_killed_and_ours_ends_well(build, needs):
    needs('root and a memory cgroup', machine.may_limit('memory'))
    build.add_files('heavy', 4, 'holds 1126 for 1')
    with machine.cgroup('memory', 3 * GIB) as limited:
        assert build.build(launcher=limited, **EIGHT_CPUS)
        build.plugin = None
        assert build.eb(launcher=limited, **EIGHT_CPUS) != 0
    assert 'Killed signal terminated program cc1plus' in build.log_file.read_text()


def test_a_killed_compiler_runs_again_alone_and_a_given_max_jobs_wins(build):
    build.add_files('light', 4, 'waits for go')
    build.files['src/light_0.cpp'] = source_file('light_0', 'is killed 1')
    process = build.start(MAX_JOBS='5', EB_PYTORCH_MEMORY='512M')
    rig.wait_for(lambda: build.noted('start') == ALL and 'was killed' in build.output)
    (build.folder / 'notes/go').touch()
    assert process.wait(120) == 0 and build.noted('start') == ['light_0.cpp', *ALL]
    events = [event[:2] for event in build.events()]
    again = len(events) - events[::-1].index(['start', 'light_0.cpp']) - 1
    assert events[again + 1] == ['end', 'light_0.cpp']
    assert sum(event == 'end' for event, _ in events[:again]) * 2 == again
    assert 'BUILD-ENV MAX_JOBS=5' in build.log_file.read_text()
    assert build.compile()['killed'] == ['src/light_0.cpp']


GENERATOR = """add_custom_command(OUTPUT made.h COMMAND python -c "{}['an_operator']" VERBATIM)
add_custom_target(generate ALL DEPENDS made.h)
"""
TOO_LARGE = 'static char a[3u << 30], b[3u << 30];\nchar *get(int first) { return first ? a : b; }\n'


@pytest.mark.parametrize('name, text, file, kind, error', [
    ('src/light_0.cpp', source_file('light_0', 'is killed 9'), 'src/light_0.cpp', 'memory', 'memory ran out'),
    ('src/light_0.cpp', 'int a = first_typo;\nint b = second_typo;\n', 'src/light_0.cpp', 'compile',
     'error: .first_typo. was not declared'),
    ('src/light_0.cpp', 'int missing();\nint a = missing();\n', 'build/libsmall.so', 'link',
     'undefined reference to .missing'),
    ('src/light_0.cpp', TOO_LARGE, 'build/libsmall.so', 'link', 'relocation truncated to fit.*fewer compute capab'),
    ('more.cmake', 'message(FATAL_ERROR "No BLAS was found")\n', 'more.cmake', 'configure', 'No BLAS was found'),
    ('more.cmake', GENERATOR, 'made.h', 'compile', "KeyError: 'an_operator'"),
], ids=['killed twice', 'compiler', 'linker', 'oversized link', 'CMake', 'code generator'])
def test_a_failed_build_names_its_cause(build, name, text, file, kind, error):
    build.files[name] = text
    assert build.eb() != 0 and re.search(f'the compile failed in {file}: .*{error}', build.output), build.output
    report = build.command('report')
    found = report['compile']['error']
    assert (report['status'], found['file'], found['kind']) == ('failed', file, kind)
    assert found['text'] in build.command_text('report') and re.search(error, found['text'])
    assert build.noted('start').count('light_0.cpp') <= 2


def test_a_full_build_folder_is_named_also_when_only_pip_compiles(build, needs):
    needs('root', os.geteuid() == 0)
    (small := build.folder / 'small').mkdir()
    build.files['src/light_0.cpp'] = 'char large[30 << 20] = {1};\n'
    build.easyconfig += "buildcmd = ''\n"
    assert build.eb(f'--buildpath={small}', '--skip-test-step', stop=None,
                    launcher=machine.with_mount('-t', 'tmpfs', '-o', 'size=20M', 'none', small)) != 0
    assert f'The disk of the build folder ({small}/' in build.output and '--buildpath' in build.output
    assert build.command('report')['compile']['error']['kind'] == 'disk'


def test_links_wait_for_their_memory_too(build):
    build.stand_in_for('collect2')
    build.files['more.cmake'] = ''.join(f'add_library(link_{n} SHARED src/plain.c)\n' for n in range(3))
    build.files.update({f'src/link_{n}.txt': '// holds 600 for 0.3' for n in range(3)})
    for _ in ('it learns what they take', 'it knows'):
        build.build(EB_PYTORCH_MEMORY='2G', **EIGHT_CPUS)
    compiled = build.compile()
    assert (build.most_at_once('link'), compiled['stopped'], len(build.noted('start'))) == (1, [], 3)
    assert sum(link['peak_memory_bytes'] > 600 * MIB for link in compiled['links']) == 3


def test_a_cleaner_that_empties_tmp_and_takes_the_launcher_does_not_fail_the_build(build):
    """It spares eb's log. Stock would not outlive the loss of the wrappers of --rpath, so this has none."""
    build.files['src/light_0.cpp'] = source_file('light_0', 'waits for go')
    process = build.start('--disable-rpath', EASYBUILD_PARALLEL='1')
    rig.wait_for(lambda: build.noted('start'))
    for folder in (*build.folder.glob('tmp/eb-*/*'), *build.folder.glob('prefix/build/*/*/*/.eb-pytorch')):
        if folder.name != 'run-shell-cmd-output':
            shutil.rmtree(folder, ignore_errors=True)
    (build.folder / 'notes/go').touch()
    assert process.wait(120) == 0 and build.compile()['compiled'] == 5, build.output


def test_with_our_cache_off_the_build_has_the_ccache_that_stock_would_use(build):
    build.easyconfig += "runtest = 'echo TEST-ENV $CCACHE_DISABLE.'\ntestopts = ''\n"
    env = {'EB_PYTORCH_CCACHE': 'off', 'CCACHE_DIR': str(build.folder / 'theirs'), 'EB_PYTORCH_RUNNER': 'stock'}
    assert build.build('--disable-rpath', **env) == ALL
    assert build.build('--disable-rpath', '--ignore-test-failure', stop='test', **env) == []
    assert re.search(r'(?m)^TEST-ENV \.$', build.log_file.read_text()) and build.compile()['cache'] is None


def test_with_use_ccache_and_a_launcher_of_the_site(build):
    rig.write_program(build.folder / 'own', f'#!/bin/sh\necho "$*" >> {build.folder}/launched\nexec "$@"\n')
    build.easyconfig += f"prebuildopts = 'export CMAKE_CXX_COMPILER_LAUNCHER={build.folder}/own && '\n"
    option = f'--use-ccache={build.folder}/theirs'
    assert [build.build(option), build.build(option)] == [ALL, []]
    assert (build.folder / 'launched').read_text().count('src/light_') >= 4
    assert build.compile()['cache'] == f'{build.folder}/theirs' and not (build.store / 'ccache').exists()


def test_a_whole_install_compiles_once_and_the_tests_get_no_cache(build):
    build.easyconfig += "runtest = 'echo TEST-ENV $CCACHE_DISABLE $CMAKE_CXX_COMPILER_LAUNCHER $MAX_JOBS'\n"
    build.easyconfig += "testopts = ''\nbuildcmd = ''\n"  # as 2.1.2, which compiles in the trial install
    assert build.build('--ignore-test-failure', stop=None, CCACHE_DIR=str(build.folder / 'theirs')) == ALL
    assert re.search(r'(?m)^TEST-ENV 1 1$', build.log_file.read_text())
    shutil.rmtree(build.store)
    found = build.command('report', build.log_file.parents[1])['compile']
    assert (len(found['files']), found['cache']) == (5, str(build.folder / 'theirs'))


def test_without_ninja_the_old_bound_holds_and_the_cache_is_filled(build):
    env = {'USE_NINJA': '0', 'EB_PYTORCH_MEMORY': '4G', 'EB_PYTORCH_CCACHE': str(build.folder / 'own'), **EIGHT_CPUS}
    assert build.build(**env) == ALL and list((build.folder / 'own').glob('*/*/*'))
    assert 'BUILD-ENV MAX_JOBS=2' in build.log_file.read_text()
    assert build.compile()['cache'] == str(build.folder / 'own')


def test_if_our_part_fails_the_compile_goes_on_under_the_old_bound(build):
    (hooks := build.folder / 'hooks.py').write_text(
        'def start_hook():\n    from eb_pytorch.compiling.admission import Admission\n    Admission.ask = None\n')
    build.plugin = (paths.EASYBLOCK, hooks)
    build.add_files('light', 6, 'holds 0 for 1')
    assert len(build.build(EB_PYTORCH_MEMORY='4G', **EIGHT_CPUS)) == 6
    assert build.most_at_once() <= 2 and build.output.count('could not schedule the compiles') == 1


def test_without_ccache_one_line_says_how_to_get_it_and_a_module_will_do(build):
    without_ccache_in_path(build)
    assert build.eb(stop='configure') == 0 and build.output.count('ccache was not found') == 1
    assert build.eb(EB_PYTORCH_CCACHE='on', EASYBUILD_ROBOT_PATHS=str(build.folder)) != 0
    assert 'no easyconfig of it for this toolchain' in build.output and 'unpacking' not in build.output
    build.plugin = (paths.EASYBLOCK, None)
    assert build.eb(EB_PYTORCH_CCACHE='on') != 0
    assert 'there is no ccache' in build.output and 'unpacking' not in build.output

    (build.folder / 'modules/ccache').mkdir(parents=True)
    (build.folder / 'ccache').mkdir()
    (build.folder / 'ccache/ccache').symlink_to(shutil.which('ccache'))
    (build.folder / 'modules/ccache/4.8.3.lua').write_text(f'prepend_path("PATH", "{build.folder}/ccache")\n')
    build.env['MODULEPATH'] += f':{build.folder}/modules'
    assert build.build() == ALL and build.compile()['cache']


def test_on_adds_the_stock_easyconfig_of_the_toolchain(site):
    status = site.eb('--dry-run', '--robot', EB_PYTORCH_CCACHE='on',
                     EASYBUILD_ROBOT_PATHS=str(rig.STOCK_EASYCONFIGS))
    assert status == 0 and 'ccache-4.10.2-GCCcore-13.3.0.eb' in site.output, site.output
