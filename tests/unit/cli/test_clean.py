import os
import shutil

import pytest
import samples

from eb_pytorch.errors import Guard
from eb_pytorch.records.recorder import Recorder

OLD, NEW = (f'passed-0/x/{digit * 20}/build.json' for digit in '01')
ENTRY, ORPHAN = f'ccache/a/b/{"c" * 31}R', '20240101-120000-0123abcd.d/findings.jsonl'
OF_OTHERS = ('passed_acceptance/2025/report/build.json', f'passed_acceptance/x/{"0" * 20}/build.json',
             'passed/2025/report/notes.txt', 'metrics.d/cpu.jsonl', 'metrics.d/findings.jsonl',
             '20240101-120000-ffffffff.d/notes.txt', f'ccache/a/b/{"d" * 31}R', 'ccache/ccache.conf',
             '20240101-120000-eeeeeeee.d/slurm-4711.log')


@pytest.fixture
def files(tmp_path):
    """A store with an old run and a new one, old and new results, a cache, and old files that are not ours."""
    old, new = samples.with_failures(samples.run({'a': 5}), {'a': ['T.test_it']}), samples.run({'a': 5})
    samples.stored(tmp_path, old._replace(header=old.header._replace(id='old')),
                   new._replace(header=new.header._replace(id='new', started=4e9)))
    for name in ('baseline.jsonl', 'to-keep.jsonl'):
        shutil.copy(tmp_path / 'store/old.jsonl', tmp_path / 'store' / name)
    for name in ('old.d/a-1.log', OLD, NEW, ENTRY, ORPHAN, *OF_OTHERS):
        (file := tmp_path / 'store' / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(b'\xcc\xac\x11easybuild-pytorch' if name == ENTRY else b'x')
        if name != NEW:
            os.utime(file.parent, (0, 0))
    return lambda: {str(file.relative_to(tmp_path / 'store')) for file in tmp_path.glob('store/**/*') if file.is_file()}


@pytest.mark.parametrize('options, gone', [
    ([], {OLD, ORPHAN}), (['--older-than=30'], {OLD, ORPHAN, 'old.jsonl', 'old.d/findings.jsonl', 'old.d/a-1.log'}),
    (['--cache'], {OLD, ORPHAN, ENTRY})])
def test_it_removes_only_what_is_ours_and_what_it_has_named_and_only_with_yes(command, files, options, gone):
    before = files()
    planned = command('clean', *options, '--format=json').json
    assert os.path.dirname(OLD) in command('clean', *options).out and files() == before
    assert command('clean', *options, '--yes', '--format=json').json == [{**row, 'removed': True} for row in planned]
    assert before - files() == gone and all(row['bytes'] for row in planned)
    assert not any(os.path.exists(path) for row in planned for path in row['paths'])


def test_it_leaves_the_results_that_a_resume_will_open_after_its_compile(command, files, tmp_path):
    (resume := Recorder(Guard(pytest.fail))).begin(tmp_path / 'store', 'x')
    assert 'stay while it is being installed' in command('clean', '--older-than=0', '--yes').out
    assert {OLD, NEW} <= files()
    resume.end('failed')
    assert command('clean', '--older-than=0', '--yes').status == 0 and not {OLD, NEW} & files()


def test_it_leaves_what_other_users_made(command, files, monkeypatch):
    monkeypatch.setattr(os, 'getuid', lambda: 4242)
    before = files()
    assert 'nothing of yours' in command('clean', '--older-than=0', '--cache', '--yes').out and files() == before
