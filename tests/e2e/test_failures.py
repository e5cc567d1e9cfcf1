"""From a failed verdict to an installed module, with a small real compile and PyTorch's real runner."""
import re
import shutil
from pathlib import Path

import rig

SUITES = 'test_planted_pass test_planted_pass_too test_planted_fail test_planted_killed'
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
    assert build.output.index('test results are saved in') < build.output.index('compiling:')
    assert '1 test failed and 0 are allowed.' in build.output and 'crashed and left no report' in build.output
    count = count_of_stock(build)
    shutil.rmtree(build.folder / 'prefix/build')
    failed, crashed = sorted(build.command('failures'), key=lambda one: one['suite'])
    assert (failed['case'], failed['status'], failed['message']) == (
        'TestPlanted.test_b_fails', 'failed', 'AssertionError: planted')
    assert (crashed['case'], crashed['status']) == ('TestPlanted.test_b_dies', 'crashed')
    assert 'SIGKILL' in crashed['message'] and "self.fail('planted')" in Path(failed['log']).read_text()

    # With the failures left in, and a patch of one test file.
    build.files['test/test_planted_pass_too.py'] += '# patched\n'
    assert build.eb('--dump-test-report=report.md', stop=None, EB_PYTORCH_RESUME='1') != 0
    assert count_of_stock(build) == count and not build.noted('start')
    assert 'run again, because their files have changed: test_planted_pass_too\n' in build.output
    assert {one['history'] for one in build.command('failures')} == {'always fails here'}
    assert 'test_planted_fail will run again, whole' in build.output  # the cause of its failure may be another now
    report = (build.folder / 'report.md').read_text()
    assert re.search(r'(?s)easybuild-pytorch .* ran the tests.*Reused from.*planted_pass.*Crashed.*b_dies', report)

    (snippet,) = re.findall(r'(?m)^excluded_tests.*', build.command_text('failures'))
    assert snippet in build.output
    build.easyconfig += snippet
    assert build.build(stop=None, EB_PYTORCH_RESUME='1') == []
    assert 'excluded now, so their saved results are not used' in build.output
    assert {name: len(notes) for name, notes in build.notes().items()} == {'pass': 1, 'pass_too': 2}
    assert len(build.suites()) == 2 and list(build.folder.glob('prefix/modules/all/PyTorch/*'))


def test_near_the_limit_in_the_compile_the_job_is_queued_again_if_it_has_progressed(build):
    """Slurm's commands are stand-ins here. test_slurm.py has the real ones."""
    rig.write_program(build.folder / 'tools/squeue', SQUEUE)
    rig.write_program(build.folder / 'tools/scontrol', SCONTROL)
    build.add_files('slow', 1, 'waits for go')
    process = build.start(SLURM_JOB_ID='1001', EB_PYTORCH_REQUEUE='1', **rig.TWO_CPUS)
    try:
        rig.wait_for(lambda: len(build.noted('end')) == 4)
        (build.folder / 'notes/time-is-up').touch()
        rig.wait_for(lambda: 'queued again' in build.output)
        (build.folder / 'notes/go').touch()
        assert process.wait(120) != 0, build.output
    finally:
        process.kill()
    assert 'requeue 1001' in (build.folder / 'notes/scontrol').read_text()
    assert build.command('report')['status'] == 'interrupted'
    assert not list(build.folder.glob('prefix/software/.locks/*')) and not rig.processes_in(build.folder)
