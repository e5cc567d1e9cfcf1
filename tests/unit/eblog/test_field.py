"""Logs as sites have them. The inputs in tests/data/field are model-written, and expected.json has their answers."""
import gzip
import json
import os
import shutil
import textwrap
from datetime import datetime, timedelta

import pytest
import rig
import samples

from eb_pytorch.records import record
from eb_pytorch.records.model import End
from eb_pytorch.torchtests import output

FIELD = rig.PROJECT / 'tests/data/field'
EXPECTED = {name: case['expected'] for name, case in json.loads((FIELD / 'expected.json').read_text()).items()}
OLD = (FIELD / 'one-at-a-time-a.log').read_text()


@pytest.fixture
def report(command, tmp_path):
    def of(text):
        (tmp_path / 'given.log').write_text(text)
        return command('report', tmp_path / 'given.log', '--format=json').json
    return of


def suites_of(report):
    return {suite['name']: (suite['status'], suite['wall_seconds']) for suite in report['suites']}


@pytest.mark.parametrize('name', ['one-at-a-time-a.log', 'no-test-step-a.log', 'wrapped-a.out', 'bracket-marker-a.txt',
                                  'last-step-a.out'])
def test_a_field_report_gives_its_answer(command, name):
    found, expected = command('report', FIELD / name, '--format=json').json, EXPECTED[name]
    suites, steps = ({one['name']: one for one in found[key]} for key in ('suites', 'steps'))
    assert set(suites) == set(expected.get('suites', ()))
    seen = {'name': found['name'], 'status': found['status'], 'tolerance_seconds': 3,
            'steps': {step: one['wall_seconds'] for step, one in steps.items()},
            'step_status': {step: steps[step]['status'] for step in expected.get('step_status', ())},
            'suites': {suite: {key: pytest.approx(one[key], abs=0.01) for key in expected['suites'][suite]}
                       for suite, one in suites.items()}}
    assert {key: seen[key] for key in expected} == expected


def test_the_field_report_on_advice(command, tmp_path, monkeypatch):
    given, expected = json.loads((FIELD / 'advice-a.json').read_text()), EXPECTED['advice-a.json']
    for name, text in given['files'].items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    for name, value in given['env'].items():
        monkeypatch.setenv(name, value)
    found = command('budget', '--root', tmp_path, '--format=json').json
    assert found['max_jobs'] == expected['max_jobs'] and expected['must_not_say'] not in str(found['reasons'])


@pytest.mark.parametrize('name', ['PyTorch-bundle', 'PyTorch-Lightning', 'PyTorch-Geometric', 'PyTorch3D'])
def test_other_software_is_refused(command, tmp_path, name):
    log = tmp_path / f'easybuild-{name}-2.1.2-20250602.090000.log'
    log.write_text((FIELD / 'other-software-a.log').read_text().replace('PyTorch-bundle', name))
    assert command('import', log).status == command('import', tmp_path).status == 2
    assert command('list', '--format=json').json == []


def test_an_old_runner_in_a_failed_install_has_run_its_last_suite(report):
    failed = OLD[:OLD.index('== 2022-11-03 09:42:00,000 easyblock.py:3700')] + OLD.splitlines(True)[-1]
    assert report(failed)['status'] == 'failed' and suites_of(report(failed)) == suites_of(report(OLD))
    assert suites_of(report(OLD[:OLD.index('Ran 1 test in 8.0')]))['test_omega'] == ('unfinished', None)


@pytest.mark.parametrize('sign', ['', 'parallel (file granularity) tests:\n'])
def test_the_pool_of_1_13_is_not_taken_for_one_at_a_time(report, sign):
    starts = ''.join(f'Running test_{name} ... [2023-01-01 10:00:0{number}.000001]\n'
                     for number, name in enumerate('abc'))
    found = suites_of(report(sign + starts + 'FINISHED PRINTING LOG FILE of test_b (x.log)\n'))
    assert [found[f'test_{name}'][0] for name in 'abc'] == ['unfinished', 'passed', 'unfinished']


@pytest.mark.parametrize('width', [60, 80, 132])
def test_wrapped_output_leads_to_its_log_also_once_that_is_compressed(report, tmp_path, width):
    log = tmp_path / ('long-folder-' * 12) / 'easybuild-PyTorch-2.9.1-20260115.100000.log'
    log.parent.mkdir()
    log.with_suffix('.log.gz').write_bytes(gzip.compress(samples.easybuild_text({'test_a': 60}).encode()))
    lines = [f'== processing EasyBuild easyconfig {log.parent}/{samples.NAME}.eb', '== testing...',
             '== COMPLETED: Installation ended successfully (took 1 hour 15 mins 10 secs)',
             f'== Results of the build can be found in the log file(s) {log}', 'done']

    def as_rich_does(line):
        for part in textwrap.wrap(line, width, break_long_words=False, break_on_hyphens=False):
            yield from (part[start:start + width] for start in range(0, len(part), width))

    text = ''.join(f'{part}\n' for line in lines for part in as_rich_does(line))
    assert list(suites_of(report(text))) == ['test_a']
    shutil.rmtree(log.parent)
    assert (report(text)['name'], report(text)['wall_seconds']) == (samples.NAME, 4510)


def test_import_looks_below_a_folder_and_a_bad_file_keeps_no_other_out(command, tmp_path):
    files = {'software/PyTorch/2.9.1/easybuild/easybuild-PyTorch-2.9.1-1.log': 1, 'old/2025/slurm-7.out': 2,
             'software/PyTorch/2.9.1/lib/not-searched.log': 3, 'old/copy.log': 1}
    for name, day in files.items():
        (tmp_path / 'site' / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / 'site' / name).write_text(samples.easybuild_text({'test_a': 60}, datetime(2026, 1, day, 12)))
    (tmp_path / 'site/old/notes.txt').write_text('nothing')
    (tmp_path / 'site/old/easybuild-PyTorch-2.1.2-1.log').touch()
    result = command('import', tmp_path / 'site', '--format=json')
    assert [run['id'][:8] for run in result.json] == ['20260101', '20260102']
    assert 'PyTorch-2.1.2-1.log' in result.err and 'notes.txt' not in result.err


def test_a_fresh_copy_of_a_killed_jobs_record_is_stored_as_interrupted_until_a_later_one_comes(command, tmp_path):
    run = samples.run({'test_a': 60, 'test_b': 60})
    lines, copy = record.dump(run).splitlines(True), tmp_path / 'copy.jsonl'
    for content, status, added in ((lines[:-3], 'interrupted', True), (lines[:-3], 'interrupted', False),
                                   (lines, 'success', True), (lines[:-3], 'success', False)):
        copy.write_bytes(b''.join(content))
        assert [(one['status'], one['added']) for one in command('import', copy, '--format=json').json] == [
            (status, added)]
        assert command('report', '--format=json').json['status'] == status


def test_what_an_earlier_release_stored_of_such_a_copy_opens(command, tmp_path):
    run = samples.run({'test_a': 60})._replace(end=End('running', 160.0))
    (tmp_path / 'store').mkdir()
    (tmp_path / f'store/{run.header.id}.jsonl').write_bytes(record.dump(run))
    assert [one['status'] for one in command('list', '--format=json').json] == ['interrupted']
    assert list(suites_of(command('report', '--format=json').json)) == ['test_a']


def test_a_long_run_id_in_a_log_is_ignored(report):
    told = f'== eb-pytorch records this run as {"a" * 300} in /store\n'
    assert list(suites_of(report(samples.easybuild_text({'test_a': 60}) + told))) == ['test_a']


def test_many_passes_of_one_suite_are_summed_up_once(report, monkeypatch):
    asked, is_done = [], output.RunnerOutput.is_done
    monkeypatch.setattr(output.RunnerOutput, 'is_done', lambda self, suite: asked.append(suite) or is_done(self, suite))
    report(''.join(f'Running test_a 1/1 ... [{datetime(2026, 1, 1) + timedelta(seconds=number)}]\n'
                   'Finished test_a 1/1 in 0 minutes\n' for number in range(500)))
    assert asked == ['test_a']


@pytest.mark.parametrize('filler', [b'\n', b'word\n'])
def test_lines_after_the_list_of_suites_are_not_parsed_one_by_one(filler):
    parser, parsed = output.RunnerOutput(), 0
    for line in output.lines_of(b'Name: tests to run\n  Serial tests (1):\n    test_a 1/1\n' + filler * 10**5,
                                parser.in_listing):
        parser.feed_line(line)
        parsed += 1
    assert list(parser.listed) == ['test_a'] and parsed < 10


@pytest.mark.parametrize('stats, cpu', [
    ("('cpu_arch_name', 'neoverse_v2'), ('cpu_model', 'ARM UNKNOWN')", 'aarch64 0x41 0xd4f'),
    ("'cpu_arch_name': 'UNKNOWN', 'cpu_model': 'ARM Cortex-A72'", 'aarch64 0x41 0xd08'),
    ("('cpu_arch_name', 'aarch64'), ('cpu_model', 'UNKNOWN')", None),
    ("('cpu_arch_name', 'zen3'), ('cpu_model', 'AMD EPYC  7763')", 'AMD EPYC 7763')])
def test_a_log_names_its_cpu_as_a_record_does(report, monkeypatch, stats, cpu):
    from eb_pytorch.machine import host
    monkeypatch.setattr(host, 'read', lambda _: 'processor\t: 0\nCPU implementer\t: 0x41\nCPU part\t: 0xd4f\n')
    assert host.cpu_model() == f'{os.uname().machine} 0x41 0xd4f'
    assert report(samples.easybuild_text({'test_a': 60}, ending=f'Build stats: {stats}'))['facts']['cpu_model'] == cpu
