"""The copy of the test folder in which an attempt runs, and what counts as left behind in it."""
import shutil
import subprocess
import tempfile
from contextlib import nullcontext
from pathlib import Path

import pytest

from eb_pytorch.runner.node.scratch import Scratch
from eb_pytorch.torch_side.eb_pytorch_copy import Copy, Original

FILES = {'pytest.ini': '', 'tools/tool.py': '', 'test/test_a.py': "open(f'tmp_model_{n}')", 'test/expect/a.txt': 'no',
         'test/torchinductor_utils.py': '',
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
    ('touch $TMPDIR/tmp_model_1.pt', ['$TMPDIR/tmp_model_1.pt']), ('touch made && rm made', []),
    ('echo >> test_large.py', ['test/test_large.py']), ('mkdir -p ro/in && chmod 500 ro', ['test/ro', 'test/ro/in']),
    ('mkdir __pycache__ .hypothesis $TMPDIR/torchinductor_me $TMPDIR/pymp-x1y2z3a4', []),
    ('mkdir $TMPDIR/tmpx1y2z3a4 && touch $TMPDIR/tmpx1y2z3a4/made tmpabcdefgh.pt', [])])
def test_what_is_left_behind_is_seen_and_is_gone_for_the_next_attempt(original, copy, tmp_path, command, left):
    tests = copy.prepare(original, str(tmp_path), 0)
    subprocess.run(['sh', '-c', f'TMPDIR="$0"; {command}', copy.temporary_folder], cwd=tests, check=True)
    assert copy.left_behind() == left and contents(original.tests.parent) == FILES
    following = copy._replace(temporary_folder=tempfile.mkdtemp(dir=tmp_path))
    assert following.prepare(original, str(tmp_path / 'reports'), 0) == tests
    assert not following.left_behind() and contents(tests.parent) == FILES
    assert (tests / 'test-reports').readlink() == tmp_path / 'reports'


def test_the_other_cases_can_start_with_what_the_serial_ones_have_left(original, copy, tmp_path):
    (copy.prepare(original, str(tmp_path), 0) / 'made').touch()
    assert (copy.prepare(original, str(tmp_path), 0, keeps_its_files=True) / 'made').exists()


def test_no_copy_is_made_unless_there_is_room_for_the_others_and_for_the_tests(original, copy, tmp_path, monkeypatch):
    real = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, 'disk_usage', lambda path: real._replace(free=12 * original.size))
    with pytest.raises(OSError, match='too little room'):
        copy.prepare(original, str(tmp_path), others=3)
    assert not Path(copy.folder).exists() and copy.prepare(original, str(tmp_path), others=2).is_dir()


@pytest.mark.parametrize('length, is_refused', [(64, False), (66, True), (75, True), (80, False)])
def test_no_tmpdir_is_made_that_is_too_long_for_a_socket_if_stocks_is_not(tmp_path, length, is_refused):
    with tempfile.TemporaryDirectory(dir='/tmp') as short, pytest.raises(OSError) if is_refused else nullcontext():
        assert Scratch(tmp_path, Path(f'{short}/'.ljust(length, 'x'))).enter().temporary_folder.is_dir()
