import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import rig
import samples
from hypothesis import given
from hypothesis import strategies as st

from eb_pytorch.errors import Guard
from eb_pytorch.machine import host
from eb_pytorch.records import attachments, model, record, store
from eb_pytorch.records.model import Header, Part
from eb_pytorch.records.recorder import Recorder

RECORD = record.dump(samples.run({'test_a': 10, 'test_b': 20}))
WRITER = """
import sys
from pathlib import Path
from eb_pytorch.errors import Guard
from eb_pytorch.records.model import Part
from eb_pytorch.records.recorder import Recorder
recorder = Recorder(Guard(print))
sys.stdin.read()
recorder.begin(Path(sys.argv[1]), 'PyTorch')
for number in range(200):
    recorder.add(Part(number, f'test_{number}', status='passed', wall_seconds=1.0))
    recorder.suite_done(f'test_{number}', None)
recorder.end('success')
"""


def test_a_record_of_format_1_opens_whole(command):
    report = command('report', rig.PROJECT / 'tests/data/format-1.jsonl', '--format=json').json
    expected = json.loads((rig.PROJECT / 'tests/data/format-1.json').read_text())
    assert _restricted(report, expected) == expected


def _restricted(found, expected):
    """A later release may add fields."""
    if isinstance(expected, dict):
        return {key: _restricted(found[key], value) for key, value in expected.items()}
    if isinstance(expected, list):
        assert len(found) == len(expected)
        return list(map(_restricted, found, expected))
    return found


@pytest.mark.parametrize('length', [0, 7_000, 9_000, 500_000])
def test_a_summary_has_the_machine_after_options_of_any_length(tmp_path, length):
    run = samples.run({'test_a': 10}, options={'prebuildopts': 'x' * length}, cpu_model='Neoverse V2', gpu='H100')
    samples.stored(tmp_path, run)
    assert store.Store(tmp_path / 'store', pytest.fail).summaries() == [run.summary()]


@pytest.mark.parametrize('cut_line', [b'', b'{"suite":"test_broken","findings":[{"case":"TestIt.te'])
def test_every_reader_of_findings_gives_the_last_whole_line_of_a_suite(tmp_path, cut_line):
    suites = dict.fromkeys(['test_mended', 'test_broken', 'test_fine'], 10)
    ids = samples.stored(tmp_path, *(samples.with_failures(samples.run(suites), {suite: ['TestIt.test_it']})
                                     for suite in ('test_mended', 'test_broken')))
    runs = list(map(store.Store(tmp_path / 'store', pytest.fail).find, ids))
    with (tmp_path / f'store/{ids[1]}.d' / attachments.FINDINGS).open('ab') as file:
        file.write(cut_line)
    assert attachments.findings_side_by_side(*runs) == [
        {suite: attachments.findings(run)[suite] for suite in ('test_mended', 'test_broken')} for run in runs]
    path, broken = Path(runs[1].path), attachments.findings(runs[1])['test_broken']
    assert attachments.findings_of_some(path, ['test_broken', 'test_absent']) == {'test_broken': broken}
    assert list(attachments.findings_of_some(path, sorted(suites))) == sorted(suites)
    assert attachments.statuses(path, ['test_broken']) == {'test_broken': ({'TestIt.test_it': 'failed'}, True, b'')}


def test_a_record_cut_anywhere_keeps_what_came_before():
    seen = 0
    for length in range(RECORD.index(b'\n') + 1, len(RECORD) - 1):
        run = record.RecordReader(RECORD[:length]).run(live=False)
        passed = sum(suite.status == model.PASSED for suite in run.suites.values())
        assert run.end.status == model.INTERRUPTED and passed >= seen
        seen = passed
    assert seen == 2


@given(st.data(), st.sampled_from([None, 'text', -1, 1e300, [], {}, {'a': []}, True, 0, float('nan')]))
def test_any_wrong_value_is_read_or_refused_without_a_traceback(command, tmp_path, data, value):
    lines = [json.loads(line) for line in RECORD.splitlines()]
    line = data.draw(st.sampled_from(lines))
    line[data.draw(st.sampled_from(sorted(line)))] = value
    path = tmp_path / 'record.jsonl'
    path.write_text(''.join(json.dumps(line) + '\n' for line in lines))
    for arguments in (['report', path], ['compare', path, path], ['plan', path], ['advise', path]):
        assert command(*arguments).status in (0, 2)


@pytest.mark.parametrize('content, complaint', [
    (b'', 'damaged in line 1'), (RECORD.replace(b'"event":"part"', b'oops', 1), 'damaged in line 7'),
    (RECORD.replace(b'format":1', b'format":2'), 'upgrade eb-pytorch'),
    (RECORD.replace(b'"id":"', b'"id":"../'), 'damaged in line 1')], ids=['empty', 'middle', 'newer', 'id'])
def test_a_bad_record_is_skipped_with_a_warning_and_left_alone(command, tmp_path, content, complaint):
    good = samples.stored(tmp_path, samples.run({'test_a': 1}))
    (bad := tmp_path / 'store/zzz.jsonl').write_bytes(content)
    listed = command('list', '--format=json')
    assert [run['id'] for run in listed.json] == good and complaint in listed.err
    assert command('report', '--format=json').json['id'] == good[0]
    assert command('report', 'zzz').status == 2
    assert bad.read_bytes() == content


def test_finding_a_run(command, tmp_path):
    assert 'has no runs' in command('report').err
    first, second = samples.stored(tmp_path, samples.run({}), samples.run({}))
    assert command('report', '--format=json').json['id'] == second
    assert command('report', first, '--format=json').json['id'] == first
    assert 'matches 2 runs' in command('report', 'run').err
    assert (result := command('report', 'nope')).status == 2 and 'eb-pytorch list' in result.err


@pytest.mark.parametrize('own_host, pid_start, age, status', [
    (True, host.process_start(os.getpid()), 9999, 'running'), (True, 1, 0, 'interrupted'),
    (False, 1, 0, 'running'), (False, 1, 9999, 'interrupted')],
    ids=['alive', 'pid reused', 'heartbeat', 'silent'])
def test_a_run_lives_by_its_process_here_and_by_its_heartbeat_elsewhere(tmp_path, own_host, pid_start, age, status):
    path = tmp_path / 'a.jsonl'
    path.write_bytes(record.header_line(Header('a', 'PyTorch', 1.0, host.name() if own_host else 'other', os.getpid(),
                                               pid_start, host.pid_space())))
    os.utime(path, (time.time() - age,) * 2)
    assert store.read(path).end.status == status


def test_an_empty_serial_pass_is_no_pass():
    parts = [Part(0, 'test_a', tests=model.SERIAL_TESTS, status=model.PASSED, wall_seconds=3)]
    assert model.gather_suites(parts, {}, live=False)['test_a'].status == model.UNFINISHED


def test_twenty_recorders_at_once_lose_nothing(tmp_path):
    writers = [subprocess.Popen([sys.executable, '-c', WRITER, tmp_path / 'store'], stdin=subprocess.PIPE)
               for _ in range(20)]
    for writer in writers:
        writer.stdin.close()
    assert [writer.wait() for writer in writers] == [0] * 20
    found = store.Store(tmp_path / 'store', pytest.fail)
    assert [(run.end.status, len(run.suites)) for run in found.runs(found.summaries())] == [('success', 200)] * 20


def test_a_full_store_gives_one_warning_and_a_readable_record(tmp_path):
    limit = 'import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))\n'
    output = rig.check(sys.executable, '-B', '-c', limit + WRITER, tmp_path / 'store', input='')
    assert output.count('The install continues') == 1
    assert 5 < len(store.Store(tmp_path / 'store', pytest.fail).latest().suites) < 200


def test_a_bug_in_the_recorder_gives_one_warning(tmp_path):
    warnings = []
    recorder = Recorder(Guard(warnings.append))
    recorder.begin(tmp_path, 'PyTorch')
    recorder.add('no event')
    recorder.add(Part(0, 'test_a', wall_seconds=float('nan')))
    recorder.end(model.SUCCESS)
    assert len(warnings) == 1
    assert store.Store(tmp_path, pytest.fail).latest().end.status == model.SUCCESS


def test_each_activity_warns_of_its_own_first_fault_and_logs_the_traceback():
    warnings, logged = [], []
    guard = Guard(warnings.append, logged.append)
    for activity in ('write', 'watch', 'write', 'watch'):
        with guard(activity, f'No {activity}'):
            raise KeyError(activity)
    assert [warning.rpartition('. ')[2] for warning in warnings] == ['No write.', 'No watch.']
    assert ['Traceback' in text for text in logged] == [True, True]
