"""Checks on public data that the project does not carry. docs/figures.rst tells what $REFERENCE_DATA must hold."""
import json
import os
from pathlib import Path

import pytest
import reference
import samples

from eb_pytorch.analysis import compare
from eb_pytorch.torchtests import ci_times

DATA = Path(os.environ.get('REFERENCE_DATA', ''))
pytestmark = pytest.mark.skipif(not os.environ.get('REFERENCE_DATA'), reason='REFERENCE_DATA is not set')


def times_of(day):
    return DATA / f'pytorch-ci/test-times-2026-01-{day}.json'


def test_limits(command, tmp_path, monkeypatch):
    for number, case in enumerate(json.loads((DATA / 'limits.json').read_text())):
        root = tmp_path / str(number)
        for name, text in case['files'].items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(text)
        with monkeypatch.context() as patch:
            for name, value in case['env'].items():
                patch.setenv(name, value)
            found = command('budget', '--root', root, '--format=json').json
        assert (found['cpus'], found['memory_bytes']) == (case['cpus'], case['memory_bytes']), case['name']


def test_ci_logs(command):
    for name, expected in json.loads((DATA / 'pytorch-ci/logs/expected.json').read_text()).items():
        report = command('report', DATA / 'pytorch-ci/logs' / name, '--format=json').json
        suites = {suite['name']: suite for suite in report['suites']}
        assert len(suites) == expected['suites_started']
        assert sorted(name for name in suites if suites[name]['status'] == 'unfinished') == expected['unfinished']
        for suite, seconds in expected['wall_seconds'].items():
            assert suites[suite]['wall_seconds'] == pytest.approx(seconds, abs=1)


@pytest.mark.parametrize('cpus, gpus, gain', [(16, None, 6), (64, None, 20), (48, '4x80G', 5)])
def test_a_first_install_with_failures(cpus, gpus, gain):
    times = DATA / f'pytorch-ci/test-times{"-cuda" if gpus else ""}-2026-01-15.json'
    found = reference.first_install(times, cpus, gpus)
    assert found.ours <= min(found.stock / gain, 1.15 * found.bound)


def test_noise():
    old, new = samples.run(ci_times.read(times_of(15))), ci_times.read(times_of(16))
    changes = compare.compare(old, samples.run(new)).suites
    assert sum(change.significant for change in changes) <= len(changes) / 100
    for suite in (name for name, seconds in new.items() if seconds > 600):
        planted = compare.compare(old, samples.run({**new, suite: new[suite] * 1.3}))
        assert next(change for change in planted.suites if change.name == suite).significant
