import os

import machine
from rig import TWO_CPUS

from eb_pytorch import paths

BREAK_THE_SCHEDULER = """
def start_hook():
    from eb_pytorch.runner import dispatcher, events
    real = dispatcher.Dispatcher.handle

    def handle(self, event):
        if isinstance(event, events.Ended) and event.number > 0:
            raise ZeroDivisionError('planted')
        return real(self, event)
    dispatcher.Dispatcher.handle = handle
"""


def test_a_piece_that_fails_for_a_port_that_another_holds_passes_by_itself(site):
    (site.folder / 'split.py').write_text(
        "from decimal import Decimal\nestimate = lambda suite, default: {'seconds': Decimal('9000.5')}\n")
    env = {'EB_PYTORCH_ESTIMATOR': str(site.folder / 'split.py'), **TWO_CPUS}
    assert site.eb('--stop=test', suites='test_planted_port', **env) == 0, site.output
    assert 'when they were run again, without its other pieces: test_planted_port' in site.output
    assert list(site.test_cases().values()) == [{'passed'}] * 8


def test_with_too_few_processes_fewer_suites_run_at_once(site, needs):
    needs('root and a pids cgroup', machine.may_limit('pids'))  # ulimit -u does not bind root
    names = [f'test_copy_{number}' for number in range(10)]
    files = ' '.join(f'test/{name}.py' for name in names)
    copy = f'--try-amend=pretestopts=tee {files} < test/test_planted_pass.py && '
    with machine.cgroup('pids', 24) as limited:
        assert site.eb('--stop=test', copy, suites=' '.join(names), launcher=limited, EASYBUILD_PARALLEL='16',
                       EB_PYTORCH_CPUS='16', EB_PYTORCH_MEMORY='64G', OPENBLAS_NUM_THREADS='1') == 0, site.output
    assert 'from now on at most' in site.output and site.command('report')['facts']['runner'] == 'parallel'
    assert [suite['status'] for suite in site.suites().values()] == ['passed'] * 10


def test_a_tmp_folder_that_has_room_for_stock_only(site, needs):
    needs('root', os.geteuid() == 0)
    small_tmp = machine.with_mount('-t', 'tmpfs', '-o', 'size=30M', 'none', site.env['TMPDIR'])
    assert site.eb('--stop=test', suites='test_planted_noisy', launcher=small_tmp) == 0, site.output
    assert site.log_file.stat().st_size > 8e6 and 'could not' not in site.output


def test_after_a_fault_of_our_scheduler_the_rest_runs_the_stock_way(site):
    """In a shell that has outlived its Slurm job, too."""
    (site.folder / 'hooks.py').write_text(BREAK_THE_SCHEDULER)
    site.plugin = (paths.EASYBLOCK, site.folder / 'hooks.py')
    assert site.eb('--stop=test', suites='test_planted_fail test_planted_pass test_planted_serial', EB_PYTORCH_CPUS='1',
                   SLURM_JOB_ID='7', SLURM_JOB_END_TIME='1700000000', SLURM_CONF=os.devnull) == 0, site.output
    assert 'own loop runs the remaining ones' in site.output and 'That limit is ignored' in site.output
    assert '1 test failure, 0 test errors (out of 6)' in site.output
    assert {name: suite['status'] for name, suite in site.suites().items()} == {
        'test_planted_fail': 'failed', 'test_planted_pass': 'passed', 'test_planted_serial': 'passed'}
