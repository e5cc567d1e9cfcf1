"""Two builds are the same if the same files went into them, wherever they were built and whatever they compiled."""
import os
import shutil

import pytest

from eb_pytorch.resume import contents
from eb_pytorch.resume.identity import Places


def write(top, files):
    for name, text in files.items():
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_text(text)


def built(top, before=(), during=()):
    """The digests of a build in `top`, whose own products differ from those of any other."""
    source, tmp = top / 'pytorch', f'/tmp/eb-{top.name}'
    job = {'first': '65536', 'second': '70000'}[top.name]
    write(source, {'aten/a.cpp': '', 'test/test_a.py': top.name, 'aten/__pycache__/a.pyc': top.name, **dict(before)})
    files = contents.Source(top, source, Places([str(top)], tmp, job), lambda path: path.name == 'test_a.py')
    at_first = files.before_the_build()
    write(source, {'build/CMakeCache.txt': top.name, 'build/lib/liba.so': '', 'torch/lib/liba.so': f'\x7fELF{top.name}',
                   'build/macros.h': f'{tmp}/{top.name}/g++', 'torch/a.cmake': f'{top}/x',
                   '../../site/a.h': '// 65536', 'build/lib.linux/vendor.so': '', **dict(during)})
    read = [f'{source}/build/../aten/a.cpp', f'{source}/build/macros.h', f'{top.parent}/site/a.h']
    return {**{f'before {name}': one for name, one in at_first.items()}, **files.after_the_build(),
            **{name.replace(str(top.parent), ''): one for name, one in files.others_read(read).items()}}


@pytest.mark.parametrize('change, differing', [
    ({}, set()), ({'before': {'aten/a.cpp': 'patched'}}, {'before aten', 'aten'}),
    ({'before': {'../six/six.py': ''}}, {'before ../six', '../six'}),
    ({'during': {'aten/a.cpp': 'copied over'}}, {'aten'}), ({'during': {'torch/new.py': ''}}, {'torch'}),
    ({'during': {'torch/lib/vendor.so': '\x7fELF'}}, {'torch'}), ({'during': {'../../site/a.h': 'edited'}}, {'/site'}),
    ({'during': {'build/macros.h': 'another'}}, {'<build>/pytorch/build'})])
def test_a_change_shows_under_its_folder(tmp_path, change, differing):
    first, second = built(tmp_path / 'first'), built(tmp_path / 'second', **change)
    assert {name for name in {*first, *second} if first.get(name) != second.get(name)} == differing


def test_the_source_includes_a_folder_that_it_links_to(tmp_path):
    def digests(name, text):
        write(tmp_path, {'vendor/eigen/Core': text, f'{name}/pytorch/third_party/README': ''})
        (tmp_path / name / 'pytorch/third_party/eigen').symlink_to(tmp_path / 'vendor/eigen')
        return built(tmp_path / name)

    first, second = digests('first', 'old'), digests('second', 'new')
    assert {name for name in first if first[name] != second[name]} == {'before third_party', 'third_party'}


def test_an_installation_changes_when_a_file_is_written_but_not_when_it_is_used(tmp_path):
    write(tmp_path, {'lib/a.so': 'old'})
    first, times = contents.of_installation(str(tmp_path)), (tmp_path / 'lib/a.so').stat()
    write(tmp_path, {'lib/__pycache__/a.pyc': (tmp_path / 'lib/a.so').read_text()})
    assert contents.of_installation(str(tmp_path)) == first
    while (tmp_path / 'lib/a.so').stat().st_ctime_ns == times.st_ctime_ns:  # the kernel's clock moves in steps
        write(tmp_path, {'lib/a.so': 'new'})
        os.utime(tmp_path / 'lib/a.so', ns=(times.st_atime_ns, times.st_mtime_ns))
    assert contents.of_installation(str(tmp_path)) != first


def test_an_installation_includes_the_folders_that_it_links_to_but_not_the_software_beside_it(tmp_path):
    write(tmp_path, {'software/blas/README': '', 'vendor/lib/a.so': 'old'})
    for link, target in {'software/blas/lib': '../../vendor/lib', 'software/blas/lib64': 'lib', 'vendor/lib/loop': '.',
                         'software/blas/all': '..', 'vendor/lib/back': '../../software/blas'}.items():
        (tmp_path / link).symlink_to(target)
    first = contents.of_installation(str(tmp_path / 'software/blas'))
    write(tmp_path, {'software/other/b.so': ''})
    assert contents.of_installation(str(tmp_path / 'software/blas')) == first
    write(tmp_path, {'vendor/lib/a.so': 'newer'})
    assert contents.of_installation(str(tmp_path / 'software/blas')) != first


def test_a_link_that_now_leads_to_another_folder_of_the_same_tree_is_a_change(tmp_path):
    def digests(target):
        shutil.rmtree(tmp_path / 'first/pytorch/build', ignore_errors=True)
        (link := tmp_path / 'first/pytorch/third_party/current').unlink(missing_ok=True)
        link.symlink_to(target)
        return contents.of_installation(str(link.parent)), built(tmp_path / 'first')['third_party']

    write(tmp_path / 'first/pytorch/third_party', {'v1/a.h': 'old', 'v2/a.h': 'new'})
    first, second, again = map(digests, ('v1', 'v2', 'v1'))
    assert first == again and first[0] != second[0] and first[1] != second[1]
