"""Exit statuses, and input and output that go wrong."""
import json
import os
import subprocess
import sys

import pytest
import samples

from eb_pytorch.records import record
from eb_pytorch.records.model import Compile

COMMAND = f'{sys.executable} -m eb_pytorch'


@pytest.fixture
def ids(tmp_path):
    return samples.stored(tmp_path, samples.run({'test_a': 100}), samples.run({'test_a': 900}))


def shell(text, **options):
    result = subprocess.run(['bash', '-c', text], stderr=subprocess.PIPE, text=True, **options)
    assert 'Traceback' not in result.stderr and 'Exception' not in result.stderr
    return result.returncode, result.stderr


@pytest.mark.parametrize('arguments, status', [('compare --fail-if-slower 10%', 1), ('report', 0),
                                               ('import /no/such/file $EB_PYTORCH_STORE', 2)])
def test_a_reader_that_has_left_changes_no_exit_status(ids, arguments, status):
    reading, writing = os.pipe()
    os.close(reading)
    assert shell(f'{COMMAND} {arguments}', stdout=writing)[0] == status
    os.close(writing)


@pytest.mark.parametrize('arguments', ['report', 'path hooks', '--version'])
@pytest.mark.parametrize('redirection, complaint', [('> /dev/full', 'No space left'), ('>&-', 'is closed')])
def test_output_that_cannot_be_written_is_an_error(ids, arguments, redirection, complaint):
    status, said = shell(f'env -u PYTHONUNBUFFERED {COMMAND} {arguments} {redirection}')
    assert status == 2 and complaint in said


def test_a_store_in_a_deleted_folder(tmp_path):
    status, said = shell(f'mkdir gone; cd gone; rmdir ../gone; EB_PYTORCH_STORE=store {COMMAND} list', cwd=tmp_path)
    assert status == 2 and 'EB_PYTORCH_STORE' in said and 'folder is gone' in said


def test_no_record_and_no_input_is_overwritten(command, ids, tmp_path):
    (log := tmp_path / 'eb.log').write_text(samples.easybuild_text({'test_a': 60}))
    (tmp_path / 'link').symlink_to(log)
    stored = tmp_path / f'store/{ids[0]}.jsonl'
    before = stored.read_bytes(), log.read_bytes()
    for arguments in ([stored, '-o', stored], ['-o', stored], [log, '-o', tmp_path / 'link']):
        assert 'is not overwritten' in command('report', *arguments).err
    assert (stored.read_bytes(), log.read_bytes()) == before
    assert [command('report', '-o', tmp_path / 'out.txt').status for _ in range(2)] == [0, 0]


@pytest.mark.parametrize('arguments', [['report'], ['import'], ['list'], ['plan', '--times'], ['history'], ['compare']])
def test_escape_codes_in_a_file_name_do_not_reach_the_terminal(command, ids, tmp_path, arguments):
    (file := tmp_path / '\x1b[2Jname').write_text('nothing')
    result = command(*arguments, file)
    assert result.status == 2 and '2Jname' in result.err and '\x1b' not in result.err


@pytest.mark.parametrize('number', [9 * 10**14, 0, 1e-300])
@pytest.mark.parametrize('has_ended', [True, False])
def test_absurd_numbers_in_a_record(command, tmp_path, number, has_ended):
    """Each number in turn."""
    (old,) = samples.stored(tmp_path, samples.run({'test_a': 100, 'test_b': 10}))
    run = samples.run({'test_a': {'wall_seconds': 9, 'shard': 2, 'shards': 2, 'retries': 1, 'hangs': 1, 'gpu': 1},
                       'test_b': {'wall_seconds': 5, 'reused_cases': 1, 'error_seconds': 1}, 'test_c': 5}, gpus=2,
                      gpu_build=True, gpu_memory_bytes=2**35, deadline=900, max_failed_tests=1)
    run = run._replace(compile=Compile(1, 2, 3, 1, 4))
    events = list(map(json.loads, record.dump(run).splitlines()))[:None if has_ended else -2]
    places = {(event.get('event'), name): event for event in events for name, value in event.items()
              if type(value) in (int, float) and name != 'eb_pytorch_format'}
    commands = ([['report'], ['compare', old, run.header.id], ['history'], ['plan'], ['advise'], ['failures']]
                if has_ended else [['status'], ['report', '--format=trace']])
    assert len(places) > 30
    for (_, name), event in places.items():
        lines = (json.dumps({**one, name: number} if one is event else one, separators=(',', ':')) for one in events)
        (tmp_path / f'store/{run.header.id}.jsonl').write_text(''.join(f'{line}\n' for line in lines))
        assert {command(*arguments).status for arguments in commands} <= {0, 2}, name


@pytest.mark.parametrize('answer', ['{"seconds": 1e300}', '{"cpus": 10**400}', '{"memory_bytes": 2**50}',
                                    '{"seconds": 0, "cpus": 0, "memory_bytes": 0}', '{"seconds": 1e8}', '{}["key"]'])
@pytest.mark.parametrize('name', ['plan', 'advise'])
def test_absurd_answers_of_an_estimator(command, ids, tmp_path, monkeypatch, answer, name):
    (tmp_path / 'estimator.py').write_text(f'def estimate(suite, default):\n    return {answer}\n')
    monkeypatch.setenv('EB_PYTORCH_ESTIMATOR', str(tmp_path / 'estimator.py'))
    result = command(name, '--format=json')
    assert result.json and 'has no function' not in result.err
