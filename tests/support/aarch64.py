"""Debian's arm64 Python with the aarch64 wheel of torch 2.9.1, which has ACL, under qemu-user. It needs no root."""
import getpass
import shutil
import sys
from pathlib import Path

import rig

PYTHON = '3.11'


def is_possible():
    return shutil.which('apt-get') and Path('/etc/debian_version').read_text().startswith('12')


def python():
    folder = rig.CACHE / 'aarch64'
    program, packages = folder / 'env/bin/python', folder / f'env/lib/python{PYTHON}/site-packages'
    if not program.exists():
        shutil.rmtree(folder, ignore_errors=True)
        _unpack_debian_packages(folder)
        pip = [sys.executable, '-m', 'pip', 'install', '--no-compile', '--target', packages, '--python-version', PYTHON,
               '--only-binary=:all:', '--platform=manylinux_2_28_aarch64', '--platform=manylinux2014_aarch64']
        # pip would read the markers of torch's dependencies for x86. An import needs only this one.
        rig.check(*pip, '--no-deps', 'torch==2.9.1', 'typing-extensions')
        # What an import of torch needs is compiled here, which is far faster than under qemu.
        rig.check(sys.executable, '-m', 'compileall', '-q', '-x', '/(testing|_inductor|_dynamo|onnx|distributed)/',
                  packages / 'torch', folder / f'root/usr/lib/python{PYTHON}')
        (packages / 'lazy_collector.pth').write_text(rig.LAZY_COLLECTOR)
        (folder / 'env/pyvenv.cfg').write_text(f'home = {folder}/root/usr/bin\ninclude-system-site-packages = false\n')
        program.parent.mkdir()
        rig.write_program(program, f'#!/bin/sh\nexec "{folder}/qemu/usr/bin/qemu-aarch64-static" -L "{folder}/root" '
                                   f'-0 "{program}" "{folder}/root/usr/bin/python{PYTHON}" "$@"\n')
    return program


def _unpack_debian_packages(folder):
    """With an apt state of its own, so the machine's stays as it is."""
    state = folder / 'apt'
    for name in ('lists', 'archives'):
        (state / name / 'partial').mkdir(parents=True)
    (state / 'status').touch()
    apt = ['apt-get', '-qq', f'-oDir::State={state}', f'-oDir::State::status={state}/status', f'-oDir::Cache={state}',
           '-oAPT::Architectures=arm64,amd64', f'-oAPT::Sandbox::User={getpass.getuser()}']
    rig.check(*apt, 'update')
    rig.check(*apt, '-oAPT::Architecture=arm64', 'install', '--download-only', '--no-install-recommends',
              f'python{PYTHON}', 'libstdc++6')
    for package in state.glob('archives/*.deb'):
        rig.check('dpkg-deb', '-x', package, folder / 'root')
    rig.check(*apt, 'download', 'qemu-user-static', cwd=state)
    rig.check('dpkg-deb', '-x', *state.glob('qemu-user-static_*.deb'), folder / 'qemu')
    shutil.rmtree(state)
