import signal
import subprocess
import sys

import pytest
import rig

from eb_pytorch.machine import proctree
from eb_pytorch.runner.node.hangs import HangWatch
from eb_pytorch.runner.node.tail import Tail
from eb_pytorch.runner.node.watch import IdleTimer, SuiteWatch


@pytest.mark.parametrize('cpu_share, log_growth, gap, idle', [
    (0.01, 0, 10, True), (0.03, 0, 10, False), (0, 1, 10, False), (0, 0, 1000, False)],
    ids=['polling', 'busy', 'printing', 'job suspended'])
def test_what_counts_as_idle(cpu_share, log_growth, gap, idle):
    quiet = IdleTimer(1800, now=0)
    assert any(quiet.update(now, cpu_share * now, log_growth * now) for now in range(gap, 7200, gap)) is idle


def test_a_line_without_end_is_not_kept_whole(tmp_path):
    (tmp_path / 'log').write_bytes(b'x' * 5_000_000 + b' the end\nhalf')
    tail = Tail(tmp_path / 'log')
    (chunk,) = tail.chunks()
    tail.close()
    assert chunk.endswith(b' the end\n') and len(chunk) < 300_000


def test_forks_count_shared_memory_once():
    code = ('import os, sys\nheld = b"x" * 300 * 2**20\nown = b"y" * 100 * 2**20 if os.fork() == 0 else None\n'
            'os.write(1, b".")\nsys.stdin.read()')
    with subprocess.Popen([sys.executable, '-c', code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.read(2)
        assert proctree.memory_bytes([proctree.snapshot(process.pid)]) / 2**20 == pytest.approx(400, rel=0.1)


def heed_sigint():
    """A shell has its background jobs ignore it, and these tests may be one."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


class Hanging:
    def __init__(self, *usual_seconds):
        self.said, self.now = [], 0
        self.watch = SuiteWatch('test_a', 0, self.said.append)
        self.hangs = HangWatch(self.watch, 1800, 0, self.said.append, set(), *usual_seconds)

    def seconds_until_stopped(self, case, cpus=0, is_exiting=False):
        before, start = self.hangs.hangs, self.now
        with subprocess.Popen(['sleep', '60'], preexec_fn=heed_sigint) as process:
            tree = [proctree.snapshot(process.pid)]
            while self.hangs.hangs == before:
                self.now += 10
                self.watch.cpu_seconds = cpus * self.now
                self.hangs.check(self.now, tree, case, is_exiting)
            self.hangs.go_on_stopping(self.now + 1)
            if self.hangs.given_up:
                process.send_signal(signal.SIGINT)
            assert process.wait(30) == -signal.SIGINT
        self.hangs.go_on_stopping(self.now + 2)
        return self.now - start


def test_the_retries_of_a_case_that_has_hung_get_a_short_period_and_the_next_case_a_whole_one():
    suite = Hanging()
    waits = [suite.seconds_until_stopped(case) for case in 'aaaaaaaab']
    assert waits == pytest.approx([1800, *[120] * 7, 1800], abs=10) and not suite.hangs.given_up


@pytest.mark.parametrize('usual, first, retry', [(1000, 5000, 1000), (10, 1800, 120)])
def test_spinning_in_silence_for_far_longer_than_ever_is_a_hang(usual, first, retry):
    suite = Hanging(usual)
    assert [suite.seconds_until_stopped('a', cpus=4) for _ in range(2)] == pytest.approx([first, retry], abs=10)
    assert 'has been busy without output' in suite.said[-1]


def test_a_process_that_hangs_at_its_exit_is_stopped_in_minutes_each_time():
    suite = Hanging()
    assert [suite.seconds_until_stopped(None, is_exiting=True) for _ in range(3)] == pytest.approx([120] * 3, abs=10)
    assert 'after its last case' in suite.said[-1]


@pytest.mark.parametrize('seconds, cpus, frees_its_cpus', [
    (20, 0, False), (40, 0, True), (30, 1, False), (400, 0.1, False)])
def test_a_suite_frees_its_cpus_after_half_a_minute_of_idling(seconds, cpus, frees_its_cpus):
    suite = Hanging()
    for now in range(0, seconds + 1, 10):
        suite.watch.cpu_seconds = cpus * now
        suite.hangs.check(now, [], 'a')
    assert suite.hangs.frees_its_cpus is frees_its_cpus


def test_the_seventh_whole_period_gives_the_suite_up():
    suite = Hanging()
    assert [suite.seconds_until_stopped(case) and suite.hangs.given_up for case in 'abcdefg'] == [False] * 6 + [True]
    assert suite.said[-1].endswith('in g: giving it up')


def test_only_what_the_command_started_is_ended():
    with subprocess.Popen(['sleep', '60']) as tee:
        command = proctree.Command()
        with subprocess.Popen(['sleep', '60']) as started:
            command.end()
            assert (started.wait(30), tee.poll()) == (-signal.SIGTERM, None)
        tee.kill()


def test_no_process_escapes_from_a_command_that_is_starting_them():
    command = proctree.Command()
    with subprocess.Popen(['sh', '-c', 'echo; for n in $(seq 500); do sleep 90 & done; wait'],
                          stdout=subprocess.PIPE) as started:
        started.stdout.readline()
        rig.wait_for(lambda: len(proctree.children_by_parent(started.pid)) > 5)
        command.end()
        assert started.communicate(timeout=30)[0] == b''
