"""A small real CMake and Ninja build that the stock easyblock takes for PyTorch, for real `eb` with --rpath."""
import re
import sys
from pathlib import Path

import rig

from eb_pytorch import demo

SOURCE = Path(__file__).parent / 'small_source'
EASYCONFIG = 'PyTorch-2.8.0-small.eb'
EASYCONFIG_TEXT = demo.EASYCONFIG.read_text().replace("'-demo'", "'-small'") + """
buildcmd = '%(python)s setup.py build'
"""
CUDA_LIBRARY = """
set(CMAKE_CUDA_ARCHITECTURES 80-real 90-real)
set(CMAKE_CUDA_HOST_COMPILER ${CMAKE_CXX_COMPILER})
set(CMAKE_CUDA_COMPILER_WORKS ON)
if(CCACHE_PROGRAM)
  set(CMAKE_CUDA_COMPILER_LAUNCHER "${CCACHE_PROGRAM}" CACHE STRING "")
endif()
enable_language(CUDA)
file(GLOB kernels src/*.cu)
add_library(kernels SHARED ${kernels})
set_target_properties(kernels PROPERTIES LINKER_LANGUAGE CXX)
target_compile_options(kernels PRIVATE -no-compress OPTIONS)
"""


def source_file(name, comment=''):
    return f'// {comment}\n#include "macros.h"\n#include "value.h"\nextern "C" int {name}() {{ return VALUE; }}\n'


class SmallBuild(rig.Site):
    """`files` is the source, which a test may change between two runs."""

    def __init__(self, world, folder, plugin=rig.PLUGIN):
        super().__init__(world, folder, plugin)
        self.files = {
            'CMakeLists.txt': (SOURCE / 'CMakeLists.txt').read_text(), 'setup.py': (SOURCE / 'setup.py.in').read_text(),
            'torch/testing/_internal/common_utils.py': '# default=_get_test_report_path() if IS_CI else None\n',
            'first/README': '', 'second/value.h': '#define VALUE 1\n', 'src/plain.c': 'int plain(void) { return 0; }\n'}
        self.add_files('light', 4)
        self.easyconfig, self.tree = EASYCONFIG_TEXT, None
        (folder / 'helpers').mkdir()
        self.stand_in_for('cc1plus')
        self.env.update(COMPILER_PATH=str(folder / 'helpers'), EASYBUILD_SOURCEPATH=str(folder / 'sources'))
        del self.env['EASYBUILD_DISABLE_RPATH']

    def stand_in_for(self, helper):
        real = rig.check('g++', f'-print-prog-name={helper}').strip()
        rig.write_program(self.folder / 'helpers' / helper,
                          f'#!{sys.executable} -IS\nREAL = {real!r}\n' + (SOURCE / 'cc1plus.in').read_text())

    def add_dependency(self, name, root, *lines):
        """A module of this site alone."""
        (module := self.folder / f'modules/{name}/1.lua').parent.mkdir(parents=True)
        module.write_text('\n'.join([f'setenv("EBROOT{name.upper()}", [[{root}]])',
                                     f'setenv("EBVERSION{name.upper()}", "1")', *lines]))
        self.env['MODULEPATH'] += f':{self.folder}/modules'
        self.easyconfig += f"dependencies += [('{name}', '1')]\n"

    def add_cuda(self, *nvcc_options):
        """The real nvcc then makes a library of src/*.cu, for two architectures."""
        toolkit = rig.cuda_toolkit()
        self.add_dependency('CUDA', toolkit, f'prepend_path("PATH", [[{toolkit}/bin]])')
        self.easyconfig += "cuda_compute_capabilities = ['8.0', '9.0']\ncustom_opts = ['USE_NCCL=0']\n"
        self.files = {name: text for name, text in self.files.items() if not re.match(r'src/light_[^0]', name)}
        self.files['more.cmake'] = CUDA_LIBRARY.replace('OPTIONS', ' '.join(nvcc_options))

    def library(self, name):
        (file,) = self.folder.glob(f'prefix/build/PyTorch/*/*/*/build/lib{name}.so')
        return file.read_bytes()

    def add_files(self, kind, count, comment=''):
        self.files.update({f'src/{kind}_{n}.cpp': source_file(f'{kind}_{n}', comment) for n in range(count)})

    def add_tests(self):
        """PyTorch's real runner, and the planted suites."""
        self.tree = self.world.prebuilt.tree
        self.files.update(rig.PLANTED)

    def start(self, *options, stop='build', **keywords):
        (self.folder / 'sources').mkdir(exist_ok=True)
        demo.sandbox.pack(self.folder / 'sources', demo.VERSION, self.files, self.tree)
        (self.folder / EASYCONFIG).write_text(self.easyconfig)
        (self.folder / 'notes/compiles').write_text('')
        return super().start('--rpath', *([f'--stop={stop}'] if stop else []), *options, easyconfig=EASYCONFIG,
                             **keywords)

    def build(self, *options, **keywords):
        """The C++ files that were really compiled."""
        assert self.eb(*options, **keywords) == 0, self.output
        return self.noted('start')

    def noted(self, wanted):
        return sorted(name for event, name, _ in self.events() if event == wanted)

    def events(self):
        return [line.split() for line in (self.folder / 'notes/compiles').read_text().splitlines()]

    def most_at_once(self, kind=''):
        """Of the compiles that ran to their end."""
        ended = {pid for event, _, pid in self.events() if event == 'end'}
        running = most = 0
        for event, name, pid in self.events():
            if pid in ended and name.startswith(kind):
                running += 1 if event == 'start' else -1
                most = max(most, running)
        return most

    def compile(self):
        return self.command('report')['compile']
