"""A small CUDA library through real eb and the real nvcc, for two architectures. That needs no GPU."""
import os
import re
from contextlib import suppress

import machine
import psutil
import pytest
import rig

from eb_pytorch.units import MIB

EIGHT_CPUS = {'EASYBUILD_PARALLEL': '8', 'EB_PYTORCH_CPUS': '8'}
KERNEL = '__global__ void NAME(const char **to) {\n%s\n}\n'
MARK = '*to = "NAME is AGE";'
LARGE = '#include <regex>\nbool f() { return std::regex_match("a", std::regex("b")); }\n'
# In each, only one of nvcc's passes sees the mark.
SOURCES = {
    'host.cu': '#ifndef __CUDA_ARCH__\nextern const char NAME[] = "NAME is AGE";\n#endif\n',
    'sm80.cu': KERNEL % f'#if __CUDA_ARCH__ == 800\n{MARK}\n#endif',
    'sm90.cu': KERNEL % f'#if __CUDA_ARCH__ >= 900\n{MARK}\n#endif',
    'header.cu': KERNEL % '#if __CUDA_ARCH__ == 800\n#include "header.h"\n#endif', 'header.h': MARK,
    'untouched.cu': KERNEL % ''}


def edit(build, age):
    build.files.update({f'src/{file}': text.replace('NAME', file.partition('.')[0]).replace('AGE', age)
                        for file, text in SOURCES.items()})


def marks(build):
    return {name.decode(): age.decode()
            for name, age in re.findall(rb'(host|sm\d0|header) is (\w+)', build.library('kernels'))}


def cuda_files(build, status):
    return sorted(file['name'][4:-3] for file in build.compile()['files']
                  if file['name'].endswith('.cu') and file['status'] == status)


def kill_a_child_of_nvcc(process):
    with suppress(psutil.Error):
        for child in psutil.Process(process.pid).children(recursive=True):
            if child.name() == 'cicc' and 'host.cu' in ' '.join(child.cmdline()):
                child.kill()
                return True
    return process.poll() is not None


def test_an_edit_that_only_one_pass_sees_reaches_the_library_also_on_a_cache_of_the_last_release(build, needs):
    needs("the project's git history", last_release := rig.released_plugin('c8351b8'))
    edited = ['header', 'host', 'sm80', 'sm90']
    build.add_cuda('--threads=2')
    edit(build, 'first')
    build.plugin = last_release
    build.build()
    assert marks(build) == dict.fromkeys(edited, 'first')

    edit(build, 'second')
    build.plugin = rig.PLUGIN
    build.build()
    assert marks(build) == dict.fromkeys(edited, 'second')
    assert cuda_files(build, 'cached') == [] and 'are not used by this release' in build.output

    # In this build, a child of nvcc is killed too.
    edit(build, 'third')
    process = build.start()
    for _ in rig.polling(lambda: not kill_a_child_of_nvcc(process), 300):
        pass
    assert process.wait(300) == 0 and marks(build) == dict.fromkeys(edited, 'third'), build.output
    assert cuda_files(build, 'cached') == ['untouched'] and 'not used by' not in build.output
    assert build.compile()['killed'] == ['src/host.cu']
    widths = {file['name']: (file['architectures'], file['threads']) for file in build.compile()['files']}
    assert (widths['src/sm80.cu'], widths['src/host.cu'], widths['src/light_0.cpp']) == ((2, 2), (2, 1), (1, 1))


@pytest.mark.parametrize('options, variables', [(['--threads', '2'], {}), ([], {'NVCC_APPEND_FLAGS': '-t 2'})])
def test_a_file_gets_one_thread_where_two_would_not_fit_and_the_cache_serves_any_number(build, needs, options,
                                                                                        variables):
    needs('root and a memory cgroup', machine.may_limit('memory'))
    build.add_cuda(*options)
    build.files['src/large.cu'] = LARGE
    with machine.cgroup('memory', 640 * MIB) as limited:
        build.build(launcher=limited, **variables)
    (file,) = (file for file in build.compile()['files'] if file['name'] == 'src/large.cu')
    assert file['threads'] == 1 and file['peak_memory_bytes'] < 400 * MIB  # each architecture takes about 290 MiB
    build.build(**variables)
    assert cuda_files(build, 'cached') == ['large']


def test_under_a_real_memory_limit_stocks_nvcc_is_oom_killed_and_ours_ends_well(build, needs):
    needs('root and a memory cgroup', machine.may_limit('memory'))
    build.add_cuda('--threads=2')
    build.files.update({f'src/kernel_{n}.cu': f'#include <complex>\n__global__ void kernel_{n}() {{}}\n'
                        for n in range(5)})
    with machine.cgroup('memory', 640 * MIB) as limited:
        build.build(launcher=limited, **EIGHT_CPUS)
        assert len(cuda_files(build, 'compiled')) == 5
        build.plugin = None
        assert build.eb(launcher=limited, **EIGHT_CPUS) != 0
    assert re.search(r'(?s)FAILED: \S* ?\S+\.cu\.o.*\nKilled', build.log_file.read_text())


def test_a_tmpdir_that_nvcc_fills_is_named(build, needs):
    needs('root', os.geteuid() == 0)
    build.add_cuda()
    build.files['src/large.cu'] = f'const char *large = "{"x" * 6 * MIB}";\n'  # which each pass writes out
    assert build.eb(launcher=machine.with_mount('-t', 'tmpfs', '-o', 'size=10M', 'none', build.env['TMPDIR'])) != 0
    assert re.search(r'the compile failed in src/large.cu: .* The disk of TMPDIR .* --tmpdir', build.output)
    assert build.command('report')['compile']['error']['kind'] == 'disk'
