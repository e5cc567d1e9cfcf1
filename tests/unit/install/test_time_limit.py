"""The time limit and the requeue, with a scripted Slurm."""
import atexit
import subprocess

import pytest
import rig
from installs import Heard, settled

from eb_pytorch.install import earlier
from eb_pytorch.install.time_limit import OutOfTime, TimeLimit
from eb_pytorch.machine import slurm
from eb_pytorch.records.model import CaseEnd, Facts
from eb_pytorch.resume import requeue
from eb_pytorch.resume.kept import Identity, KeptResults
from eb_pytorch.resume.requeue import Reached

FIRST, SECOND = {'SLURM_JOB_ID': '7'}, {'SLURM_JOB_ID': '7', 'SLURM_RESTART_COUNT': '1'}


@pytest.fixture
def at_exit(monkeypatch):
    """What eb would do as it exits. The job has one second left."""
    monkeypatch.setattr(slurm, 'allow_requeue', lambda job: True)
    monkeypatch.setattr(slurm, 'seconds_left', lambda job: 1)
    monkeypatch.setattr(atexit, 'register', (registered := []).append)
    return registered


def limit_of(heard, environment, files=0, before=(), **settings):
    return TimeLimit(settled(**settings).decisions.settings, environment, Reached(*before), lambda: files, heard.out)


@pytest.mark.parametrize('before, now, is_queued', [
    (Reached(), Reached(files=600), True),
    (Reached(files=600), Reached(files=1219), True),
    (Reached(files=1219), Reached(files=1219), False),  # one file misses the cache in every build
    (Reached(5, 900, 1219), Reached(5, 901, 1219), True),
    (Reached(5, 900, 1219), Reached(6, 0, 1219), True),
    (Reached(5, 900, 1219), Reached(5, 900, 1219), False),
    (Reached(5, 900, 1219), Reached(files=800), False),
    (Reached(), Reached(), False)])
def test_a_job_is_queued_again_only_if_it_came_further_than_the_one_before(before, now, is_queued):
    assert (requeue.obstacle(5, 1, before, now) is None) is is_queued


def test_a_job_is_queued_no_more_often_than_was_allowed():
    assert 'queued again 2 times' in requeue.obstacle(2, 2, Reached(), Reached(files=1))


def test_the_next_job_learns_from_the_record_how_far_this_one_came(tmp_path, at_exit):
    def job(environment, ended):
        heard = Heard(tmp_path)
        heard.out.recorder.add(Facts(job_id='7'))
        kept = KeptResults(tmp_path, 'PyTorch', Identity({}, {}, str), heard.out.recorder.id, 'install')
        kept.add_cases('test_a', ended)
        before = earlier.read(settled(STORE=tmp_path), Facts(), environment, heard.out).job_before
        return limit_of(heard, environment, 1219, before, REQUEUE=5).requeue(kept, 'Resume.'), heard.record()

    told, first = job(FIRST, [CaseEnd('a', 'passed')])
    assert 'is queued again' in told and (first.facts.left_cases, first.facts.left_files) == (1, 1219)
    told, second = job(SECOND, [CaseEnd('b', 'skipped', lacked_memory=True)])
    assert told.startswith('The job is not queued again: it has added nothing') and told.endswith('Resume.')
    assert second.facts.continues == first.header.id and len(at_exit) == 1


def test_a_compile_that_has_got_further_is_ended_at_the_limit(at_exit):
    with pytest.raises(OutOfTime, match='The build step was stopped .* job 7 is queued again'), \
            limit_of(Heard(), FIRST, files=3, REQUEUE=1).watching('build'):
        subprocess.run(['sleep', '600'], check=True)
    assert len(at_exit) == 1


@pytest.mark.parametrize('settings, warnings', [({'REQUEUE': 1}, 1), ({}, 0)])
def test_otherwise_the_compile_goes_on_to_the_end(at_exit, settings, warnings):
    with limit_of(heard := Heard(), FIRST, **settings).watching('build'):
        subprocess.run(['sleep', '1.2'], check=True)
        rig.wait_for(lambda: len(heard.warned) == warnings)
    assert ['continues until the job ends' in line for line in heard.warned] == [True] * warnings and not at_exit


def test_outside_slurm_a_requeue_gets_a_warning_and_has_no_effect():
    limit = limit_of(heard := Heard(), {}, files=3, REQUEUE=1)
    assert limit.requeue(None, 'Resume.') == 'Resume.' and 'has no effect here' in heard.warned[0]


@pytest.mark.parametrize('last, warnings', [(None, 0), (3600, 0), (20 * 3600, 1)])
def test_a_limit_that_the_last_install_would_not_have_met_gets_a_warning(tmp_path, last, warnings):
    limit_of(heard := Heard(tmp_path), {}, TIME_LIMIT='10h').announce(last)
    assert len(heard.warned) == warnings and 8 * 3600 < heard.record().facts.deadline < 10 * 3600
