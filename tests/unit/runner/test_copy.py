"""The copy of the test folder in which an attempt runs, and what counts as left behind in it."""
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from eb_pytorch.torch_side.eb_pytorch_copy import Copy, Original

FILES = {'pytest.ini': '', 'tools/tool.py': '', 'test/test_a.py': "open('tmp_results')", 'test/expect/a.txt': 'no',
         'test/test_large.py': '#' * 2**15, **{f'test/expected_failures/{number}': '' for number in range(100)}}


@pytest.fixture
def original(tmp_path):
    for name, text in FILES.items():
        (tmp_path / 'source' / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / 'source' / name).write_text(text)
    return Original.read(tmp_path / 'source/test')


@pytest.fixture
def copy(tmp_path):
    return Copy(str(tmp_path / 'copies/0'), tempfile.mkdtemp(dir=tmp_path))


def contents(top):
    return {name: (top / name).read_text() for name in FILES}


@pytest.mark.parametrize('command, left', [
    ('touch made', ['test/made']), ('mkdir expect/folder', ['test/expect/folder']), ('touch ../made', ['made']),
    ('printf si > expect/a.txt', ['test/expect/a.txt']), ('rm test_large.py', ['test/test_large.py']),
    ('chmod 0 expect/a.txt', ['test/expect/a.txt']), ('touch $TMPDIR/made', ['$TMPDIR/made']),
    ('touch $TMPDIR/tmp_results', ['$TMPDIR/tmp_results']), ('touch made && rm made', []),
    ('mkdir __pycache__ .hypothesis $TMPDIR/torchinductor_me $TMPDIR/pymp-x1y2z3a4', []),
    ('mkdir $TMPDIR/tmpx1y2z3a4 && touch $TMPDIR/tmpx1y2z3a4/made tmpabcdefgh.pt', [])])
def test_what_is_left_behind_is_seen_and_is_gone_for_the_next_attempt(original, copy, tmp_path, command, left):
    tests = copy.prepare(original, str(tmp_path), is_spare=False)
    subprocess.run(['sh', '-c', f'TMPDIR="$0"; {command}', copy.temporary_folder], cwd=tests, check=True)
    assert copy.left_behind() == left and contents(original.tests.parent) == FILES
    following = copy._replace(temporary_folder=tempfile.mkdtemp(dir=tmp_path))
    assert following.prepare(original, str(tmp_path / 'reports'), is_spare=False) == tests
    assert not following.left_behind() and contents(tests.parent) == FILES
    assert (tests / 'test-reports').readlink() == tmp_path / 'reports'


def test_the_other_cases_can_start_with_what_the_serial_ones_have_left(original, copy, tmp_path):
    (copy.prepare(original, str(tmp_path), is_spare=False) / 'made').touch()
    assert (copy.prepare(original, str(tmp_path), is_spare=False, keeps_its_files=True) / 'made').exists()


def test_on_a_nearly_full_disk_only_the_first_copy_is_made(original, copy, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, 'disk_usage', lambda path, real=shutil.disk_usage: real(path)._replace(free=100))
    with pytest.raises(OSError, match='little room'):
        copy.prepare(original, str(tmp_path), is_spare=True)
    assert not Path(copy.folder).exists() and copy.prepare(original, str(tmp_path), is_spare=False).is_dir()
