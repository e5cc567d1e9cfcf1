import os

from eb_pytorch.errors import Guard
from eb_pytorch.records.monitor import Monitor


def test_cpu_time_that_shows_late_is_spread_over_what_the_cpus_can_do():
    now, written, cpus = [0.0], [], len(os.sched_getaffinity(0))
    monitor = Monitor(lambda: now[0], written.append, Guard(print, print))
    monitor.stop()
    monitor._cpu += 2.5 * cpus
    for now[0] in (1.0, 2.0, 3.0, 4.0):
        monitor._sample()
    assert [round(sample.cpus / cpus, 2) for sample in written] == [1, 1, 0.5, 0]
