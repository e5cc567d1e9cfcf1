import math
import resource
import time

import pytest

from eb_pytorch import settings
from eb_pytorch.machine import host
from eb_pytorch.machine.deadline import Deadline
from eb_pytorch.machine.slurm import job_variables
from eb_pytorch.runner.node import wind_down


@pytest.fixture
def slurm(monkeypatch):
    """What squeue answers, and a clock that the test moves."""
    state = {'answer': None, 'now': 0.0}
    monkeypatch.setattr(host, 'output_of', lambda *_, **__: state['answer'])
    monkeypatch.setattr(time, 'monotonic', lambda: state['now'])
    return state


@pytest.mark.parametrize('answer', [None, '0:00', 'INVALID'])
def test_the_limit_of_a_job_that_is_over_is_ignored_with_one_warning(slurm, answer):
    warnings, slurm['answer'] = [], answer
    deadline = Deadline(None, {'SLURM_JOB_ID': '7', 'SLURM_JOB_END_TIME': str(int(time.time()) - 5)}, warnings.append)
    assert not deadline.reached() and deadline.seconds_left() == math.inf and len(warnings) == 1


@pytest.mark.parametrize('now, answer, reached', [
    (3400, '3:20', False), (3500, '1:40', True), (3500, '1:00:00', False), (3500, 'UNLIMITED', False),
    (3700, None, False)],
    ids=['early', 'in the margin', 'extended', 'lifted', 'outlived'])
def test_when_the_limit_is_reached(slurm, now, answer, reached):
    slurm['answer'] = '1:00:00'
    deadline = Deadline(None, {'SLURM_JOB_ID': '7'}, print)
    slurm.update(now=now, answer=answer)
    assert deadline.reached() is reached


@pytest.mark.parametrize('environ, answers', [
    ({'SLURM_ARRAY_JOB_ID': '7', 'SLURM_ARRAY_TASK_ID': '2'}, {'--jobs=7': '0:30\n1:00:00', '--jobs=7_2': '1:00:00'}),
    ({'SLURM_ARRAY_JOB_ID': '3', 'SLURM_ARRAY_TASK_ID': '2'}, {'--jobs=7': '1:00:00', '--jobs=3_2': '0:30'}),
    ({}, {'--jobs=7': 'UNLIMITED\n1:00:00\n2:00:00'})], ids=['array', 'submitted from an array', 'heterogeneous'])
def test_the_limit_of_a_job_with_several_lines(slurm, monkeypatch, environ, answers):
    monkeypatch.setattr(host, 'output_of', lambda *command, **_: answers[command[2]])
    assert Deadline(None, {'SLURM_JOB_ID': '7', **environ}, pytest.fail).seconds_left() == 3600 - 180


@pytest.mark.parametrize('limit, seconds', [('UNLIMITED', 30), ('12:00:00', 30), ('15:00', 22.5), ('2:00', 10)])
def test_stopped_test_processes_get_time_to_exit_but_not_all_that_a_requeue_needs(slurm, limit, seconds):
    slurm['answer'] = limit
    deadline = Deadline(None, {'SLURM_JOB_ID': '7'}, pytest.fail, will_requeue=True)
    slurm['now'] = min(deadline.seconds_left(), 1e6)
    assert wind_down.patience(deadline.seconds_to_the_end()) == seconds < deadline.seconds_to_the_end()


@pytest.mark.parametrize('shown, restarts', [('Requeue=1 Restarts=0 BatchFlag=1', None), (' Restarts=2 ', '2')])
def test_a_count_of_restarts_that_is_inherited_from_the_submitting_job_is_dropped(slurm, monkeypatch, shown, restarts):
    monkeypatch.setattr(host, 'initial_environment', lambda: {'SLURM_JOB_ID': '7', 'SLURM_RESTART_COUNT': '2'})
    slurm['answer'] = shown
    assert job_variables.__wrapped__().get('SLURM_RESTART_COUNT') == restarts


def test_the_limit_can_be_switched_off(slurm):
    slurm['answer'] = '0:01'
    limit = settings.load({'EB_PYTORCH_TIME_LIMIT': 'off'}).time_limit
    assert Deadline(limit, {'SLURM_JOB_ID': '7'}, pytest.fail).seconds_left() == math.inf


@pytest.mark.parametrize('tasks, files, suites', [(80, 1024, 5), (-1, 64, 16), (20, 1024, 3)])
def test_low_ulimits_mean_fewer_suites_at_once(monkeypatch, tasks, files, suites):
    monkeypatch.setattr(resource, 'getrlimit', lambda kind: (tasks if kind == resource.RLIMIT_NPROC else files, -1))
    assert host.suites_that_ulimits_allow() == suites
