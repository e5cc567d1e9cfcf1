"""compare on two real runs. tests/unit/analysis/test_compare.py has every other cause, on plain records."""
import os
import subprocess
import sys

import pytest
import rig

GIVEN = {'suites': 'test_planted_pass test_planted_pass_too', 'PLANTED_BURN': '4', 'PLANTED_PASS_SLEEP': '4',
         **rig.TWO_CPUS}


@pytest.mark.quiet
def test_a_cpu_hog(site):
    assert site.eb('--stop=test', **GIVEN) == 0, site.output
    process = site.start('--stop=test', **GIVEN)
    rig.wait_for(lambda: 'running 2 suites' in site.output)
    # Each in a session of its own: the kernel may share out the CPUs by session.
    hogs = [subprocess.Popen([sys.executable, '-c', 'while True: pass'], start_new_session=True)
            for _ in range(len(os.sched_getaffinity(0)) * 3 // 2)]
    try:
        assert process.wait(300) == 0, site.output
    finally:
        for hog in hogs:
            hog.kill()
            hog.wait()
    assert site.command('compare', *(run['id'] for run in site.command('list')))['causes'][0]['kind'] == 'load'
