"""From a failed verdict to an installed module, with a small real compile and PyTorch's real runner."""
import re
import shutil
from pathlib import Path

import pytest
import rig

SUITES = 'test_planted_pass test_planted_fail test_planted_killed'
# The job always has a little time left, until the test ends it.
SQUEUE = '#!/bin/sh\nif [ -e "$PLANTED_NOTES/time-is-up" ]; then echo 0:05; else echo 0:30; fi\n'
SCONTROL = '#!/bin/sh\necho "$*" >> "$PLANTED_NOTES/scontrol"\n'


def count_of_stock(build):
    """But for the total: a crash loses the report of the passes before it, and a resume has kept them."""
    return re.search(r'(?s)(Missing \(.*?)\n.*?(\d+ test failures?, \d+ test errors?)', build.output).groups()


def test_the_pasted_snippet_installs_and_nothing_is_done_twice(build):
    build.add_tests()
    build.easyconfig += f"testopts = '-i {SUITES} %(excluded_tests)s'\nmax_failed_tests = 0\n"
    assert build.eb(stop=None, **rig.TWO_CPUS) != 0
    assert build.output.index('test results are kept in') < build.output.index('compiling:')
    assert '1 test failed and 0 are allowed.' in build.output and 'crashed and left no report' in build.output
    count = count_of_stock(build)
    shutil.rmtree(build.folder / 'prefix/build')
    failed, crashed = sorted(build.command('failures'), key=lambda one: one['suite'])
    assert (failed['case'], failed['status'], failed['message']) == (
        'TestPlanted.test_b_fails', 'failed', 'AssertionError: planted')
    assert (crashed['case'], crashed['status']) == ('TestPlanted.test_b_dies', 'crashed')
    assert 'SIGKILL' in crashed['message'] and "self.fail('planted')" in Path(failed['log']).read_text()

    # With the failures left in.
    assert build.eb('--dump-test-report=report.md', stop=None, EB_PYTORCH_RESUME='1') != 0
    assert count_of_stock(build) == count and not build.noted('start')
    assert {one['history'] for one in build.command('failures')} == {'always fails here'}
    assert 'test_a_passes' not in ''.join(Path(one['log']).read_text() for one in build.command('failures'))
    report = (build.folder / 'report.md').read_text()
    assert re.search(r'(?s)easybuild-pytorch .* ran the tests.*Reused from.*planted_pass.*Crashed.*b_dies', report)

    (snippet,) = re.findall(r'(?m)^excluded_tests.*', build.command_text('failures'))
    assert snippet in build.output
    build.easyconfig += snippet
    assert build.build(stop=None, EB_PYTORCH_RESUME='1') == []
    assert 'excluded, so their kept results do not count' in build.output and len(build.notes()['pass']) == 1
    assert list(build.suites()) == ['test_planted_pass'] and list(build.folder.glob('prefix/modules/all/PyTorch/*'))


def test_a_patch_of_a_test_file_runs_only_that_suite_again(build):
    build.add_tests()
    build.easyconfig += "testopts = '-i test_planted_pass test_planted_fail'\nmax_failed_tests = 0\n"
    assert build.eb(stop='test') != 0
    name = 'test/test_planted_fail.py'
    build.files[name] = build.files[name].replace("self.fail('planted')", 'pass')
    assert build.build(stop='test', EB_PYTORCH_RESUME='1') == [] and len(build.notes()['pass']) == 1
    assert 'their test files have changed, so these run again: test_planted_fail' in build.output
    compared = build.command('compare', *(run['id'] for run in build.command('list')[-2:]))
    assert [one['case'] for one in compared['newly_passing_cases']] == ['TestPlanted.test_b_fails']
    assert list(build.store.rglob('*.xml'))  # --stop is no install


@pytest.mark.parametrize('cache, is_queued', [('auto', True), ('off', False)])
def test_near_the_limit_in_the_compile_the_job_is_queued_again_if_it_has_progressed(build, cache, is_queued):
    """Slurm's commands are stand-ins here. test_slurm.py has the real ones."""
    rig.write_program(build.folder / 'tools/squeue', SQUEUE)
    rig.write_program(build.folder / 'tools/scontrol', SCONTROL)
    build.add_files('slow', 1, 'waits for go')
    process = build.start(SLURM_JOB_ID='1001', EB_PYTORCH_REQUEUE='1', EB_PYTORCH_CCACHE=cache, **rig.TWO_CPUS)
    try:
        rig.wait_for(lambda: len(build.noted('end')) == 4)
        (build.folder / 'notes/time-is-up').touch()
        rig.wait_for(lambda: 'queued again' in build.output)
        (build.folder / 'notes/go').touch()
        assert (process.wait(120) != 0) is is_queued, build.output
    finally:
        process.kill()
    assert ('requeue 1001' in (build.folder / 'notes/scontrol').read_text()) is is_queued
    assert build.command('report')['status'] == ('interrupted' if is_queued else 'success')
    assert not list(build.folder.glob('prefix/software/.locks/*')) and not rig.processes_in(build.folder)
