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

    def install(**env):
        assert site.eb('--stop=test', suites=SUITES, **{**USUAL, **env}) == 0, site.output
        return site.command('list')[-1]['id']

    first = install()
    return lambda **changes: site.command('compare', first, install(**changes))


def test_more_work_comes_first(against_the_first):
    """tests/unit/analysis/test_compare.py has every other cause, on plain records."""
    first = against_the_first(PLANTED_BURN='11')['causes'][0]
    assert first['kind'] == 'work' and 'test_planted_pass_too' in first['text']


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
