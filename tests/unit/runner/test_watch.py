import os
import signal
import subprocess
import sys

import pytest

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


def test_each_hang_ends_the_test_process_and_the_seventh_gives_the_suite_up():
    said, now = [], 0
    watch = SuiteWatch('test_a', now, said.append)
    hangs = HangWatch(watch, 10, now, said.append)
    for number in range(1, 7):
        with subprocess.Popen(['sleep', '60']) as process:
            now += 10
            hangs.check(now, [proctree.snapshot(process.pid)])
            hangs.go_on_stopping(now + 1)
            assert (process.wait(30), hangs.hangs, hangs.given_up) == (-signal.SIGINT, number, False)
            hangs.go_on_stopping(now := now + 2)
    hangs.check(now + 10, [proctree.snapshot(os.getpid())])
    assert hangs.given_up and said[-1].endswith('giving it up')


def test_only_what_the_command_started_is_ended():
    with subprocess.Popen(['sleep', '60']) as tee:
        command = proctree.Command()
        with subprocess.Popen(['sleep', '60']) as started:
            command.end()
            assert (started.wait(30), tee.poll()) == (-signal.SIGTERM, None)
        tee.kill()
