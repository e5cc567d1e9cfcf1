"""Software that depends on PyTorch, through real eb, with real compilers and torch's own BuildExtension."""
import json
import os
import re
import shutil
import signal
import subprocess
import sys

import pytest
import rig
from extension import EASYCONFIG, Extension

from eb_pytorch import paths

BREAKS_THE_LAUNCHER = """import glob, os, tempfile
from eb_pytorch.hooks import pre_easyblock_hook
def pre_run_shell_cmd_hook(command, *args, **kwargs):
    for file in glob.glob(tempfile.gettempdir() + '/eb-pytorch-*/launcher/**/main.py', recursive=True):
        open(file, 'w').write('broken on purpose')
    return isinstance(command, str) and command.replace('pip install', 'pip install --disable-pip-version-check')
"""


@pytest.fixture
def extension(sandbox, tmp_path, needs):
    needs('g++, cmake and ccache', all(map(shutil.which, ('g++', 'cmake', 'ccache'))))
    return lambda *arguments, **keywords: Extension(sandbox, tmp_path, *arguments, **keywords)


def seen_by_the_build(site):
    return set(re.search(r'SEEN(.*)', site.log_file.read_text())[1].split())


@pytest.mark.first
@pytest.mark.parametrize('kind, with_ninja', [('package', True), ('package', False), ('bundle', True),
                                              ('bundle', False), ('cmake', False)])
def test_each_edit_is_in_the_library_and_the_rest_comes_from_the_cache(extension, kind, with_ninja):
    site = extension(kind, with_ninja, with_cuda=kind != 'cmake')
    site.install()
    assert site.texts_in_the_library() == site.expected('first')
    assert site.compile()['compiled'] == 4 * len(site.suffixes) and len(site.compile()['links']) == 1
    site.write('second')
    site.add_module('python-only/1', EBROOTPYTHONMINONLY=site.folder / 'notes')
    site.easyconfig += "builddependencies = [('python-only', '1')]\n"
    site.install()
    assert site.texts_in_the_library() == site.expected('second')
    state = site.compile()
    assert sorted(file['name'] for file in state['files'] if file['status'] == 'cached') == [
        f'{"small/" * (kind == "bundle")}small-1/same_{suffix}.{suffix}' for suffix in site.suffixes]
    assert state['total'] == (8 if with_ninja else None) and 'a source file or a header changed' in site.output
    assert site.installed_files_with('eb-pytorch') == [] == site.installed_files_with('MAX_JOBS=')


@pytest.mark.parametrize('kind', ['bundle', 'cmake'])
def test_with_a_broken_launcher_it_still_installs_and_the_sites_hooks_still_work(extension, kind):
    site = extension(kind)
    (site.folder / 'hooks.py').write_text(BREAKS_THE_LAUNCHER)
    site.plugin = (paths.EASYBLOCK, site.folder / 'hooks.py')
    site.install()
    assert site.texts_in_the_library() == site.expected('first') and not site.command('list')
    log = site.log_file.read_text()
    assert ('SyntaxError' if kind == 'cmake' else 'pip install --disable-pip-version-check') in log


def test_cmake_can_pass_the_launcher_on_and_what_is_installed_has_stocks_paths_and_none_of_ours(extension):
    site = extension('cmake')
    site.files['where.c'] = 'const char *where = __FILE__;\n'
    site.files['binary.c'] = 'const char *launcher = LAUNCHER;\n'
    site.files['run.in'] = 'PYTHONPATH=@PATHS@ @CMAKE_CXX_COMPILER_LAUNCHER@ cc\n'
    site.files['CMakeLists.txt'] += """
        if(${CMAKE_CXX_COMPILER_LAUNCHER} MATCHES ccache)
        endif()
        enable_language(C)
        add_library(where where.c)
        set(PATHS $ENV{PYTHONPATH})
        configure_file(run.in run)
        add_library(binary binary.c)
        target_compile_definitions(binary PRIVATE LAUNCHER="${CMAKE_C_COMPILER_LAUNCHER}")
        install(TARGETS where binary)
        install(FILES ${CMAKE_BINARY_DIR}/run DESTINATION bin)"""
    site.install()
    (warned_of,) = re.findall(r'(\S+) names a temporary folder', site.output)
    assert 'libbinary' in warned_of and len(site.installed_files_with('eb-pytorch')) == 1
    assert site.installed_files_with('PYTHONPATH=') and 'config.guess' not in site.output
    (library,) = site.folder.glob('prefix/software/small/1/lib/libwhere.*')
    assert re.search(re.escape(bytes(site.folder)) + rb'[^\0]*/where.c', library.read_bytes())


def test_the_first_error_is_named_and_the_easyconfigs_own_job_count_holds(extension):
    site = extension(plugin=None)
    site.files['header_cpp.cpp'] += 'int wrong = undeclared;\n'
    site.easyconfig += "preinstallopts = 'export MAX_JOBS=1 && '\n"
    (site.folder / 'own_hooks.py').write_text('def pre_easyblock_hook(block):\n    print("OWN-HOOK")\n')
    assert site.eb('--use-entrypoints', f'--hooks={site.folder}/own_hooks.py') != 0 and 'OWN-HOOK' in site.output
    assert re.search(r'the compile failed in small-1/header_cpp.cpp: .*undeclared', site.output)
    assert site.compile()['error']['kind'] == 'compile' and seen_by_the_build(site) == {'MAX_JOBS=1'}


def test_status_shows_the_compile_and_a_sigterm_closes_the_record(extension):
    site = extension()
    os.mkfifo(site.folder / 'never.h')
    site.files['torch_cpp.cpp'] = f'#include "{site.folder}/never.h"\n'
    process = site.start(launcher=['setsid'])
    try:
        rig.wait_for(lambda: [one for one in site.command('status') if one['compile'] == {'done': 3, 'total': 4}])
    finally:
        os.killpg(process.pid, signal.SIGTERM)
    process.wait(60)
    (run,) = site.command('list')
    assert (run['status'], run['kind'], run['tests']) == ('interrupted', 'downstream', None)
    assert json.loads((site.store / f'{run["id"]}.jsonl').read_text().splitlines()[-1])['event'] == 'end'


@pytest.mark.parametrize('dependencies, setting, is_sized', [
    ('', 'auto', False), ("('PyTorch-bundle', '2.8.0')", 'off', False), ("('PyTorch-bundle', '2.8.0')", 'auto', True)])
def test_who_sees_our_variables_and_software_that_compiles_nothing_gets_no_line(extension, dependencies, setting,
                                                                               is_sized):
    site = extension()
    site.easyconfig = (site.easyconfig.partition('dependencies')[0] + f"""dependencies = [{dependencies}]
easyblock = 'Binary'
sources, install_cmd = [SOURCE_TAR_GZ], 'env | tee {site.folder}/seen > %(installdir)s/seen'
sanity_check_paths = {{'files': ['seen'], 'dirs': []}}""")
    site.install(EB_PYTORCH_DOWNSTREAM=setting)
    seen = (site.folder / 'seen').read_text()
    assert '/launcher' not in (site.folder / 'prefix/software/small/1/seen').read_text()
    ours = re.findall(r'(?m)^(MAX_JOBS=2|CMAKE_BUILD_\w+=2|\w+LAUNCHER|EBPYTORCH_\w+|PYTHONPATH=.*/launcher)', seen)
    assert (len(ours) == 11) if is_sized else not ours
    assert 'MAX_JOBS' not in site.output and 'eb-pytorch records' not in site.output and not site.command('list')


def test_check_and_advise_take_its_easyconfig_and_fetch_nothing(extension):
    site = extension()
    site.env['EASYBUILD_SOURCEPATH'] = str(site.folder / 'none')
    stock = 'flash-attention-2.6.3-foss-2023a-CUDA-12.1.1.eb'
    advice = site.command('advise', stock)
    assert advice['memory_bytes'] >= 5 * 2**30 * advice['cpus'] and advice['gpus'] == 0

    def check(name):
        return subprocess.run([sys.executable, '-m', 'eb_pytorch', 'check', name, '--', f'--hooks={paths.HOOKS}'],
                              env=site.env, cwd=site.folder, capture_output=True, text=True)

    (site.folder / EASYCONFIG).write_text(site.easyconfig)
    assert 'small-1: 0 warnings' in check(EASYCONFIG).stdout
    assert 'nor depends on PyTorch' in check('zlib-1.3.1.eb').stderr and not (site.folder / 'none').exists()
