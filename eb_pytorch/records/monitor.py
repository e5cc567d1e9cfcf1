"""Sample the whole install, and what else can slow it. The samples are the record's heartbeat too."""
from __future__ import annotations

import os
import threading
from collections.abc import Sequence
from typing import Callable

from eb_pytorch.errors import Guard
from eb_pytorch.machine import nvidia, proctree
from eb_pytorch.machine.counters import Counters
from eb_pytorch.machine.polling import Poller
from eb_pytorch.records.model import Sample

SHORTEST_INTERVAL, LONGEST_INTERVAL = 1.0, 30.0
GPU_INTERVAL = 10.0


class Monitor:
    def __init__(self, clock: Callable[[], float], write: Callable[[Sample], None], guard: Guard) -> None:
        self._clock, self._write, self._guard = clock, write, guard
        self._counters = Counters()
        self._pacer = proctree.Pacer(share=0.004, shortest=0.5, longest=LONGEST_INTERVAL)
        self._lock = threading.Lock()
        self.gpus: Sequence[str] = ()
        """The UUIDs of those to sample."""
        self._last_gpu_sample = -GPU_INTERVAL
        self._cpu = 0.0
        self._step_peak = self._compiler_peak = self._sample_peak = 0
        self._look()
        self._before = (clock(), self._cpu, self._counters.read())
        self._poller = Poller(self._poll, 0.5, 'sample the install')

    def take_peaks(self) -> tuple[int | None, int | None]:
        """Return the most memory of the tree, and of one compiler, since the last call."""
        if not self._step_peak:
            self._look()
        with self._lock:
            peaks = self._step_peak or None, self._compiler_peak or None
            self._step_peak = self._compiler_peak = 0
        return peaks

    def stop(self) -> None:
        self._poller.stop()

    def _poll(self) -> None:
        with self._guard('sample the install'):
            if self._pacer.due():
                with self._pacer:
                    self._look()
                    # Dense at first, so that a short run has a curve; 5,500 samples in 44 hours.
                    interval = min(LONGEST_INTERVAL, max(SHORTEST_INTERVAL, self._clock() / 100))
                    if self._clock() - self._before[0] >= interval:
                        self._sample()

    def _look(self) -> None:
        tree = proctree.snapshot(os.getpid())
        if tree and proctree.cpu_seconds([tree]) < self._cpu:  # a process ended while the tree was read
            tree = proctree.snapshot(os.getpid())
        if tree:
            memory = proctree.memory_bytes([tree])
            with self._lock:
                self._cpu = max(self._cpu, proctree.cpu_seconds([tree]))
                self._step_peak, self._sample_peak = max(self._step_peak, memory), max(self._sample_peak, memory)
                self._compiler_peak = max(self._compiler_peak, proctree.largest_compiler_bytes(tree))

    def _sample(self) -> None:
        (then, cpu_then, counts_then), now, counts = self._before, self._clock(), self._counters.read()
        # The time of a process can show late, or twice as its parent reaps it. What cannot fit goes to the next sample.
        cpu = min(self._cpu, cpu_then + (now - then) * len(os.sched_getaffinity(0)))
        self._before = now, cpu, counts
        busy, throttled, io_pressure, memory_pressure, oom_kills = (
            None if old is None or new is None else max(0, new - old) for old, new in zip(counts_then, counts))

        def rate(seconds: float | None) -> float | None:
            return None if seconds is None else max(0.0, seconds) / (now - then)

        others = None if busy is None else min(busy, (now - then) * (os.cpu_count() or 1)) - (cpu - cpu_then)
        self._write(Sample(now, now - then, rate(cpu - cpu_then), self._sample_peak,
                           rate(others), rate(throttled),
                           rate(io_pressure), rate(memory_pressure), None if oom_kills is None else int(oom_kills),
                           *self._look_at_the_gpus(now)))
        self._sample_peak = 0

    def _look_at_the_gpus(self, now: float) -> nvidia.Activity:
        if not self.gpus or now - self._last_gpu_sample < GPU_INTERVAL:
            return nvidia.Activity()
        self._last_gpu_sample = now
        return nvidia.activity(self.gpus, proctree.children_by_parent(os.getpid()))
