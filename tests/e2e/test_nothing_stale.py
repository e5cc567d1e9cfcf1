"""Whatever has changed behind the plugin's back, neither an object file nor a pass of the old state is reused."""
import re
import shutil

import pytest
import rig

from eb_pytorch import paths

PREFIX_MAP = 'set_source_files_properties(src/mapped.cpp PROPERTIES COMPILE_OPTIONS -fmacro-prefix-map=..={})\n'
HOOKS = """
def pre_build_hook(block):
    block.cfg.update('prebuildopts', 'DEBUG=1 ')
    open(f'{block.start_dir}/first/README', 'w').write('edited')

def pre_run_shell_cmd_hook(cmd, **_):
    if 'run_test.py' in cmd:
        return 'export ATEN_CPU_CAPABILITY=default && ' + cmd
"""


def marked(name, before, text):
    return f'{before}\nextern const char {name}[] = "{name} is " {text};\n'


def test_a_new_header_or_another_prefix_map_reaches_the_library(build):
    for name in ('early', 'late', 'cpath_early', 'cpath_late'):
        (build.folder / name).mkdir()
    (build.folder / 'late/hidden.h').write_text('#define TEXT "old"\n')
    (build.folder / 'cpath_late/bare').write_text('#define TEXT "old"\n')
    outside = f'target_include_directories(small PRIVATE {build.folder}/early {build.folder}/late)\n'
    build.env['CPATH'] = f'{build.folder}/cpath_early:{build.folder}/cpath_late'
    optional = '#if __has_include("optional.h")\n#define TEXT "new"\n#else\n#define TEXT "old"\n#endif'
    build.files.update({
        'src/hidden.cpp': marked('hidden', '#include "hidden.h"', 'TEXT'),
        'src/optional.cpp': marked('optional', optional, 'TEXT'),
        'src/bare.cpp': marked('bare', '#include <bare>', 'TEXT'), 'src/mapped.cpp': marked('mapped', '', '__FILE__'),
        'more.cmake': outside + PREFIX_MAP.format('old')})

    def marks():
        build.build()
        return {name.decode(): age.decode() for name, age in re.findall(rb'(\w+) is (old|new)', build.library('small'))}

    assert marks() == dict.fromkeys(('hidden', 'optional', 'bare', 'mapped'), 'old')
    for name in ('early/hidden.h', 'early/optional.h', 'cpath_early/bare'):
        (build.folder / name).write_text('#define TEXT "new"\n')
    build.files['more.cmake'] = outside + PREFIX_MAP.format('new')
    assert marks() == dict.fromkeys(('hidden', 'optional', 'bare', 'mapped'), 'new')
    assert build.compile()['cached'] == 5


def test_passes_are_reused_only_while_all_that_went_into_the_build_is_the_same(build):
    build.add_tests()
    for name in ('blas/lib', 'headers', 'compiler'):
        (build.folder / name).mkdir(parents=True)
    build.add_dependency('Blas', build.folder / 'blas')
    build.env['PATH'] = f'{build.folder}/compiler:{build.env["PATH"]}'
    build.files['more.cmake'] = f'target_compile_options(small PRIVATE -include {build.folder}/headers/site.h)\n'
    build.easyconfig += (f"prebuildopts = 'cp {build.folder}/copied.py torch/ && '\n"
                         "testopts = '-i test_planted_pass'\n")

    def install(age):
        for name in ('blas/lib/libblas.so', 'copied.py', 'headers/site.h'):
            (build.folder / name).write_text(f'// {age}\n')
        rig.write_program(build.folder / 'compiler/g++', f'#!/bin/sh\n# {age}\nexec {shutil.which("g++")} "$@"\n')
        rig.write_program(build.folder / 'tools/nvidia-smi', f'#!/bin/sh\ncase $1 in *=driver*) echo {age};; esac\n')

    def is_reused():
        build.build(stop='test', EB_PYTORCH_RESUME='1')
        return bool(build.suites()['test_planted_pass']['reused_from'])

    install('old')
    assert [is_reused(), is_reused()] == [False, True], build.output
    install('new')
    (build.folder / 'hooks.py').write_text(HOOKS)
    build.plugin, build.env['CUDA_VISIBLE_DEVICES'] = (paths.EASYBLOCK, build.folder / 'hooks.py'), '0,1'
    assert not is_reused()
    why = re.search('so every suite runs: this build differs.*', build.output)[0]
    for difference in ('installed dependencies (BLAS)', 'compilers (g++, of the compile)', 'commands (build, test)',
                       f'files that the compile read ({build.folder}/headers)', 'hardware (GPU, GPU driver)',
                       'source files (first, torch)', 'environment (ATEN_CPU_CAPABILITY)'):
        assert difference in why


@pytest.mark.parametrize('abort, times_run', [('1', 2), ('0', 1)], ids=['it aborts', 'it exits'])
def test_a_case_of_a_stopped_process_is_reused_only_if_that_exits_in_order(site, abort, times_run):
    given = {'suites': 'test_planted_exit', 'PLANTED_ABORT': abort}
    process = site.start('--stop=test', **given)
    try:
        rig.wait_for(lambda: (site.folder / 'notes/waiting.count').exists())
        process.terminate()
        process.wait(60)
    finally:
        process.kill()
    (site.folder / 'notes/go').touch()
    assert site.eb('--stop=test', EB_PYTORCH_RESUME='1', **given) == 0, site.output
    assert len(site.notes()['before_the_stop']) == times_run
