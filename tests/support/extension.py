"""A small real extension of torch, in C++ and CUDA, that real `eb` installs as software that depends on PyTorch."""
import io
import os
import re
import shutil
import tarfile
from pathlib import Path

import rig

from eb_pytorch.demo.prebuilt import Prebuilt

EASYCONFIG = 'small-1.eb'
SETUP_PY = """import glob, os
import torch
from setuptools import setup
from torch.utils import cpp_extension
# The prebuilt torch has no CUDA, and these make it compile as one that has.
cpp_extension.CUDA_HOME, torch.version.cuda = os.getenv('CUDA_HOME'), '12.9'
print('SEEN', *(f'{name}={value}' for name, value in os.environ.items() if name.endswith(('JOBS', 'LEVEL'))))
with open('how_built.py', 'w') as file:
    file.write(repr([os.getenv(name) for name in ('CC', 'CXX', 'CUDA_HOME', 'PATH')]))
setup(name='small', version='1', py_modules=['how_built'],
      ext_modules=[cpp_extension.CppExtension('small', sorted(glob.glob('*.c[pu]*')))],
      cmdclass={'build_ext': cpp_extension.BuildExtension.with_options(use_ninja=USE_NINJA)})
"""
CMAKE_LISTS = """cmake_minimum_required(VERSION 3.21)
project(small CXX)
file(GLOB sources *.cpp)
add_library(small SHARED ${sources})
target_include_directories(small PRIVATE $ENV{EBROOTPYTORCH}/torch/include)
install(TARGETS small DESTINATION lib)
"""
COMMON = """name = 'small'
version = '1'
homepage = description = 'none'
toolchain = SYSTEM
dependencies = [('PyTorch-bundle', '2.8.0')]
sanity_check_paths = {'files': [], 'dirs': ['lib']}
"""
# The stock CMakeMake would fetch config.guess from the internet, though it never uses it.
NO_DOWNLOAD = ("__import__('importlib').import_module('easybuild.easyblocks.generic.configuremake')"
               '.obtain_config_guess = lambda *_, **__: None\n')
KINDS = {
    'package': "easyblock = 'PythonPackage'\nsources = [SOURCE_TAR_GZ]\noptions = {'modulename': False}\n",
    'bundle': "easyblock = 'PythonBundle'\nexts_list = [(name, version, {'modulename': False})]\n",
    'cmake': "easyblock = 'CMakeMake'\nsources = [SOURCE_TAR_GZ]\n" + NO_DOWNLOAD}
TORCHS_HEADER = 'c10/macros/cmake_macros.h'


def link_all_but(source, target, names):
    """Make `target` a folder of links to what `source` has, in which the last of the path `names` is a copy."""
    target.mkdir(parents=True)
    for path in source.iterdir():
        if path.name != names[0]:
            (target / path.name).symlink_to(path)
        elif names[1:]:
            link_all_but(path, target / path.name, names[1:])
        else:
            shutil.copy(path, target)


class Extension(rig.Site):
    """Each of its files puts one text into the library: its own, a header's, or that of one of torch's headers."""

    def __init__(self, world, folder, kind='package', with_ninja=True, with_cuda=False, plugin=rig.PLUGIN):
        super().__init__(world, folder, plugin)
        self.env.update(MODULEPATH=f'{folder}/modules:{self.env["MODULEPATH"]}', TORCH_CUDA_ARCH_LIST='8.0',
                        EASYBUILD_SOURCEPATH=str(folder / 'sources'), **rig.TWO_CPUS)
        del self.env['EASYBUILD_DISABLE_RPATH']
        link_all_but(Prebuilt(world.prebuilt.folder).site_packages / 'torch', folder / 'PyTorch/torch',
                     ['include', *TORCHS_HEADER.split('/')])
        self.add_module('PyTorch/2.8.0', EBROOTPYTORCH=folder / 'PyTorch', PYTHONPATH=folder / 'PyTorch')
        self.add_module('PyTorch-bundle/2.8.0', 'load("PyTorch/2.8.0")')
        self.easyconfig = COMMON + KINDS[kind]
        if kind != 'cmake':
            self.easyconfig += "sanity_pip_check = False\ndependencies += [('Python', '3.11')]\n"
        self.suffixes = ['cpp', 'cu'] if with_cuda else ['cpp']
        self.files = {'setup.py': SETUP_PY.replace('USE_NINJA', str(with_ninja)), 'CMakeLists.txt': CMAKE_LISTS}
        self.write('first')
        if with_cuda:
            self.add_module('nvcc/12.9', CUDA_HOME=rig.cuda_toolkit())
            self.easyconfig += "dependencies += [('nvcc', '12.9')]\n"

    def add_module(self, name, *lines, **variables):
        (module := self.folder / f'modules/{name}.lua').parent.mkdir(parents=True)
        module.write_text('\n'.join([*lines, *(f'setenv("{key}", "{value}")' for key, value in variables.items())]))

    def write(self, word):
        """Put the word in a source, in a header and in one of torch's headers. One more file never changes."""
        with (self.folder / 'PyTorch/torch/include' / TORCHS_HEADER).open('a') as header:
            header.write(f'\n#undef OF_TORCH\n#define OF_TORCH "{word}"\n')
        self.files['own.h'] = f'#define OF_THE_HEADER "{word}"\n'
        for suffix in self.suffixes:
            for name, include, value in (('source', '<stddef.h>', f'"{word}"'), ('header', '"own.h"', 'OF_THE_HEADER'),
                                         ('torch', f'<{TORCHS_HEADER}>', 'OF_TORCH'), ('same', '<stddef.h>', '"same"')):
                self.files[f'{name}_{suffix}.{suffix}'] = (f'#include {include}\nconst char *{name}_{suffix}() '
                                                           f'{{ return "<{name} {suffix} " {value} ">"; }}\n')

    def expected(self, word):
        return {f'{name} {suffix} {"same" if name == "same" else word}' for suffix in self.suffixes
                for name in ('source', 'header', 'torch', 'same')}

    def texts_in_the_library(self):
        (library,) = self.folder.glob('prefix/software/small/1/lib/**/*small*.so')
        return set(map(os.fsdecode, re.findall(rb'<(\w+ c[pu]+ \w+)>', library.read_bytes())))

    def installed_files_with(self, text):
        """eb's own log, and its scripts that repeat the build, are no part of what a later compile reads."""
        files = [*self.folder.glob('prefix/software/small/**/*'), *self.folder.glob('prefix/modules/**/*')]
        return [file for file in files if file.is_file() and not re.search(r'\.log$|report\.md$', file.name)
                and text.encode() in file.read_bytes().replace(bytes(self.folder), b'').replace(bytes(rig.CACHE), b'')]

    def start(self, *options, **keywords):
        (self.folder / 'sources').mkdir(exist_ok=True)
        with tarfile.open(self.folder / 'sources/small-1.tar.gz', 'w:gz') as archive:
            for name, text in self.files.items():
                entry = tarfile.TarInfo(f'small-1/{name}')
                entry.size, entry.mtime = len(text.encode()), 10**9
                archive.addfile(entry, io.BytesIO(text.encode()))
        Path(self.folder, EASYCONFIG).write_text(self.easyconfig)
        return super().start(*options, easyconfig=EASYCONFIG, **keywords)

    def install(self, *options, **keywords):
        assert self.eb(*options, **keywords) == 0, self.output

    def compile(self):
        return self.command('report', EASYCONFIG)['compile']
