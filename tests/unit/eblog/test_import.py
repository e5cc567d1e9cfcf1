import bz2
import gzip
import lzma
import random
import re
from datetime import datetime

import pytest
import samples

from eb_pytorch.eblog import stream

SUITES = {'test_a': 12.5, 'nn/test_b': 300}
LOG = samples.easybuild_text(SUITES)
SAVED = {
    'gzip': gzip.compress(LOG.encode()), 'bzip2': bz2.compress(LOG.encode()), 'xz': lzma.compress(LOG.encode()),
    'CRLF': LOG.replace('\n', '\r\n').encode(), 'CR': LOG.replace('\n', '\r').encode(), 'BOM': LOG.encode('utf-8-sig'),
    'UTF-16': LOG.encode('utf-16'), 'Latin-1': LOG.replace('PASSED', 'r\xe9ussi').encode('latin-1'),
    'text above': f'Hello,\nhere is my log, it failed!\n\n{LOG}'.encode(), 'no last newline': LOG.rstrip().encode(),
    'colour': re.sub(r'(?m)^(Running .*)$', '\x1b[32m\\1\x1b[0m', LOG).encode(),
    'debug': re.sub(r'(?m)^(?===)', '== 2026-01-15 10:00:00,000 run.py:1 DEBUG Starting nothing step\n', LOG).encode(),
    'long lines': LOG.replace('PASSED', 'x' * 3_000_000).encode(),
}
SLURM = """== Temporary log file in case of crash /gone/easybuild-x.log
== processing EasyBuild easyconfig /ecs/PyTorch-2.9.1-foss-2024a.eb
== building and installing PyTorch/2.9.1-foss-2024a...
== configuring...
== building...
== ... (took 1 hour 2 mins 3 secs)
== testing...
== ... (took 44 hours 0 mins 1 secs)
== COMPLETED: Installation ended successfully (took 45 hours 2 mins 5 secs)
== Results of the build can be found in the log file(s) {log}
"""


@pytest.fixture
def log(tmp_path):
    (tmp_path / 'eb.log').write_text(LOG)
    return tmp_path / 'eb.log'


def times(report):
    return {suite['name']: suite['wall_seconds'] for suite in report['suites']}


def test_a_log_imports_once(command, log):
    (first,), (second,) = (command('import', log, '--format=json').json for _ in range(2))
    assert (first['added'], second['added'], first['id']) == (True, False, second['id'])
    report = command('report', '--format=json').json
    assert (report['name'], report['status'], times(report)) == (samples.NAME, 'success', SUITES)
    assert [(step['name'], step['wall_seconds']) for step in report['steps']] == [('build', 100), ('test', 322)]
    assert {suite['cpu_seconds'] for suite in report['suites']} == {None}


@pytest.mark.parametrize('content', SAVED.values(), ids=SAVED)
def test_how_a_log_was_saved_changes_nothing(command, log, content):
    expected = command('report', log, '--format=json').json
    log.write_bytes(content)
    assert command('report', log, '--format=json').json == expected


def test_several_builds_in_one_file(command, log):
    log.write_text(LOG + samples.easybuild_text({}, name='zlib')
                   + samples.easybuild_text({'test_c': 1}, datetime(2026, 2, 1), ending=None))
    assert [(run['status'], run['suites']) for run in command('import', log, '--format=json').json] == [
        ('success', 2), ('failed', 1)]


@pytest.mark.parametrize('pack', [bytes, lambda data: gzip.compress(data)[:-9]], ids=['plain', 'cut gzip'])
def test_a_log_that_is_cut_off(command, log, pack):
    log.write_bytes(pack(LOG[:LOG.index('Finished nn')].encode()))
    report = command('report', log, '--format=json').json
    assert report['status'] == 'interrupted'
    assert [(suite['status'], suite['wall_seconds']) for suite in report['suites']] == [
        ('passed', 12.5), ('unfinished', None)]


def test_bare_output_with_ci_stamps(command, log):
    text = samples.runner_text(SUITES, failing=['test_a'])
    log.write_text(re.sub(r'(?m)^', '2026-01-15T10:00:00.1234567Z ', text))
    report = command('report', log, '--format=json').json
    assert (report['status'], times(report), report['not_started']) == ('failed', SUITES, [])


def test_an_install_folder(command, tmp_path):
    (tmp_path / 'easybuild').mkdir()
    (tmp_path / 'easybuild/easybuild-PyTorch-2.9.1-20260115.100000.log.bz2').write_bytes(SAVED['bzip2'])
    assert times(command('report', tmp_path, '--format=json').json) == SUITES


def test_slurm_output_leads_to_its_log_or_gives_the_steps(command, log, tmp_path):
    (output := tmp_path / 'slurm-1.out').write_text(SLURM.format(log=log))
    assert times(command('report', output, '--format=json').json) == SUITES
    log.unlink()
    report = command('report', output, '--format=json').json
    assert (report['started'], report['wall_seconds'], report['suites']) == (None, 162125, [])
    assert [step['wall_seconds'] for step in report['steps']] == [0, 3723, 158401]


@pytest.mark.parametrize('content, complaint', [
    (samples.easybuild_text({}, name='zlib').encode(), 'no PyTorch tests'), (b'', 'is no log'),
    (b'Dear all,\n', 'is no log'), (b'\x7fELF' + bytes(99), 'is no log'), (b'\x1f\x8bnot gzip', 'is no log')],
    ids=['other software', 'empty', 'text', 'binary', 'bad gzip'])
def test_a_bad_file_gets_a_message_and_the_others_still_import(command, log, tmp_path, content, complaint):
    (tmp_path / 'bad').write_bytes(content)
    result = command('import', tmp_path / 'bad', tmp_path / 'missing', tmp_path, log)
    assert result.status == 2 and complaint in result.err and 'No such file' in result.err
    assert len(command('list', '--format=json').json) == 1


def test_a_file_past_the_limit_is_refused(command, log):
    with log.open('ab') as file:
        file.truncate(stream.LARGEST_LOG + 1)
    assert 'more than 4.0 GiB' in command('import', log).err


@pytest.mark.parametrize('pack', [gzip.compress, bz2.compress, lzma.compress])
def test_a_compressed_file_is_refused_only_once_it_is_past_the_limit(command, log, pack, monkeypatch):
    monkeypatch.setattr(stream, 'LARGEST_LOG', 2**23)
    log.write_bytes(pack(b'x' * 2**22) * 3 + b'damage that is never reached')
    result = command('import', log)
    assert 'more than 4.0 GiB' in result.err and 'damaged' not in result.err
    # Its start packs a thousand times better than the rest.
    log.write_bytes(pack(b'x' * 2**22 + random.Random(1).randbytes(2**17).hex().encode() + b'\n' + LOG.encode()))
    assert times(command('report', log, '--format=json').json) == SUITES


def test_the_content_tells_how_a_log_is_packed_and_not_its_name(command, log):
    assert times(command('report', log.rename(log.with_suffix('.gz')), '--format=json').json) == SUITES
