"""`check` names at once what eb would stop at one by one: missing modules, and patches that do not apply."""
import json
import re
import shutil
import subprocess
import sys

import pytest
import rig

from eb_pytorch.demo.sandbox import Sandbox

STOCK = rig.STOCK_EASYCONFIGS / 'p/PyTorch'
EASYCONFIG = """easyblock = 'EB_PyTorch'
name = 'PyTorch'
version = '2.9.1'
homepage = description = 'none'
toolchain = SYSTEM
sources = ['pytorch-v2.9.1.tar.gz']
"""


def change(file, old, new):
    return f'--- a/{file}\n+++ b/{file}\n@@ -1,3 +1,3 @@\n one\n-{old}\n+{new}\n three\n'


def checks_of(site, lines, *options):
    (site.folder / 'PyTorch-2.9.1.eb').write_text(EASYCONFIG + lines)
    ended = subprocess.run([sys.executable, '-m', 'eb_pytorch', 'check', 'PyTorch-2.9.1.eb', '--format=json', *options],
                           env=site.env, cwd=site.folder, capture_output=True, text=True)
    assert ended.returncode in (0, 1), ended.stderr
    return json.loads(ended.stdout)


def site_with(tmp_path, source):
    site = rig.Site(Sandbox(tmp_path / 'world', rig.slim_torch('2.8.0')), tmp_path, None)
    shutil.make_archive(tmp_path / 'world/sources/pytorch-v2.9.1', 'gztar', source.parent, source.name)
    return site


def test_every_patch_is_sorted_in_its_order_and_missing_modules_are_named(tmp_path):
    (top := tmp_path / 'pytorch-v2.9.1').mkdir()
    for name in 'abce':
        (top / f'{name}.py').write_text('one\ntwo\nthree\n')
    site = site_with(tmp_path, top)
    patches = {'first': change('a.py', 'two', '2'), 'clash': change('b.py', 'zwei', '2'),
               'second': change('a.py', '2', 'II'), 'merged': change('c.py', '2', 'two'),
               'half': change('c.py', '2', 'two') + change('e.py', 'two', '2'),
               'gone': change('d.py', 'two', '2')}
    for name, text in patches.items():
        (tmp_path / f'{name}.patch').write_text(text)
    found = checks_of(site, f'patches = {[f"{name}.patch" for name in (*patches, "lost")]}\n'
                            "dependencies = [('zlib', '1.3.1')]\n", '--cpus=4', '--memory=16G')
    assert [(one['status'], one['text']) for one in found if one['check'] == 'patch'] == [
        ('ok', 'first.patch applies.'), ('warning', 'clash.patch conflicts: hunk 1 at b.py:1.'),
        ('ok', 'second.patch applies.'),
        ('warning', 'merged.patch is already in the source. Remove it from the easyconfig.'),
        ('warning', 'half.patch conflicts: c.py has its first hunk already.'),
        ('warning', 'gone.patch conflicts: the source has no d.py.'), ('warning', 'lost.patch is not found.')]
    found = {one['check']: one for one in found}
    assert found['modules']['status'] == 'warning' and 'zlib/1.3.1. --robot finds them' in found['modules']['text']
    assert re.search('--cpus-per-task=4 .*EB_PYTORCH_REQUEUE', found['Slurm']['text'])

    (found,) = (one for one in checks_of(site, "dependencies = [('teapot', '1')]\n", '--', '--robot')
                if one['check'] == 'modules')
    assert found['status'] == 'warning' and re.search('--robot would stop too.*teapot', found['text'])
    (tmp_path / 'own').mkdir()
    (tmp_path / 'own/teapot-1.eb').write_text(EASYCONFIG.replace('EB_PyTorch', 'Binary').replace('PyTorch', 'teapot')
                                              .replace("'2.9.1'", "'1'"))
    assert {'check': 'modules', 'status': 'ok', 'text': '1 module missing: teapot/1. --robot finds them, and first '
            'installs 1 easyconfig.'} in checks_of(site, "dependencies = [('teapot', '1')]\n", '--', '-r', 'own')


@pytest.mark.slow
def test_the_real_patches_of_the_tests_on_an_older_tree_are_sorted_as_eb_finds_them(tmp_path):
    (top := tmp_path / 'pytorch-v2.9.1').mkdir()
    shutil.copytree(rig.torch('2.8.0').tree / 'test', top / 'test', ignore=shutil.ignore_patterns('__pycache__'))
    (top / 'setup.py').touch()
    site = site_with(tmp_path, top)
    names = [name for name in dict.fromkeys(re.findall(r"'(PyTorch-\S+\.patch)'", (STOCK / rig.EASYCONFIG).read_text()))
             if all(re.match(r'(\S+?/)?test/', file) for file in re.findall(r'(?m)^\+\+\+ (\S+)',
                                                                             (STOCK / name).read_text()))]
    said = {one['text'].split()[0]: one for one in checks_of(site, f'patches = {names}\n') if one['check'] == 'patch'}
    print(*(one['text'] for one in said.values()), sep='\n')
    refused = []
    while True:  # as a maintainer does: drop the patch that eb stops at, and try again
        left = [name for name in names if name not in refused]
        (tmp_path / 'PyTorch-2.9.1.eb').write_text(f'{EASYCONFIG}patches = {left}\n')
        if not site.eb('--stop=patch', easyconfig='PyTorch-2.9.1.eb'):
            break
        refused.append(re.findall(r'Applying patch (\S+)', site.log_file.read_text())[-1])
    assert refused and left and refused == [name for name, one in said.items() if one['status'] == 'warning']
