"""compare on real runs, each of which differs from the first in one way."""
import os
import subprocess
import sys

import pytest
import rig

pytestmark = pytest.mark.quiet
SUITES = 'test_planted_pass test_planted_pass_too'
USUAL = {'PLANTED_BURN': '4', 'PLANTED_PASS_SLEEP': '4', **rig.TWO_CPUS}


@pytest.fixture(scope='module')
def against_the_first(world, tmp_path_factory):
    site = rig.Site(world, tmp_path_factory.mktemp('causes'), rig.PLUGIN)

    def install(suites=SUITES, **env):
        assert site.eb('--stop=test', suites=suites, **{**USUAL, **env}) == 0, site.output
        return site.command('list')[-1]['id']

    first = install()
    return lambda **changes: site.command('compare', first, install(**changes))


def test_no_change(against_the_first):
    """The machine may have its moods, but nothing that we set up has changed."""
    result = against_the_first()
    assert len(result['suites']) == 2
    assert {cause['kind'] for cause in result['causes']} <= {'waiting', 'load', 'io_pressure', 'memory_pressure'}


@pytest.mark.parametrize('changes, kind, evidence', [
    ({'PLANTED_BURN': '11'}, 'work', 'test_planted_pass_too'),
    ({'PLANTED_PASS_SLEEP': '11'}, 'waiting', 'test_planted_pass:'),
    ({'EB_PYTORCH_CPUS': '1'}, 'budget', 'Fewer CPUs'),
    ({'suites': f'{SUITES} test_planted_serial test_type_info'}, 'suites_added', 'test_type_info'),
], ids=['more work', 'waiting', 'fewer CPUs', 'suites added'])
def test_the_planted_cause_comes_first(against_the_first, changes, kind, evidence):
    first = against_the_first(**changes)['causes'][0]
    assert first['kind'] == kind and evidence in first['text']


def test_a_cpu_hog(against_the_first):
    # Each in a session of its own: the kernel may share out the CPUs by session.
    hogs = [subprocess.Popen([sys.executable, '-c', 'while True: pass'], start_new_session=True)
            for _ in range(len(os.sched_getaffinity(0)) * 3 // 2)]
    try:
        result = against_the_first()
    finally:
        for hog in hogs:
            hog.kill()
            hog.wait()
    assert result['causes'][0]['kind'] == 'load'
