"""Time the workloads. Two torches take turns, so that the noise of the machine hits both alike."""
from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from itertools import product
from typing import NamedTuple

from eb_pytorch import units
from eb_pytorch.bench import load, results
from eb_pytorch.bench.results import Result, Turns
from eb_pytorch.bench.torches import Torch
from eb_pytorch.bench.worker import OutOfTime, Worker
from eb_pytorch.machine import host
from eb_pytorch.torch_side import eb_pytorch_workloads as workloads

# A process can be slow by chance, for as long as it lives. So a comparison is made twice, each time with new ones.
SESSIONS_OF_A_COMPARISON = 2
# A torch that has been at one workload for this share of the whole time hangs, and is not just slow.
SHARE_OF_A_HANG = 0.25


class Length(NamedTuple):
    """How long a benchmark runs. A slow torch gets fewer rounds."""
    rounds: int
    usual_seconds: float
    most_seconds: float


WHOLE, SHORT = Length(8, 70, 600), Length(4, 50, 80)


def measure(torches: Sequence[Torch], cpus: int, may_use_a_gpu: bool, length: Length) -> Result:
    """Time the first torch, against the second if there is one. Raise Broken if either cannot be used."""
    began, notes = time.monotonic(), []
    cpus = min(cpus, load.visible_cpus())
    most = load.threads_with_room(cpus, load.other_cpus_now(), load.visible_cpus())
    sessions = list(product(range(SESSIONS_OF_A_COMPARISON if len(torches) > 1 else 1), sorted({1, most})))
    turns: dict[tuple[str, int], list[Turns]] = {}
    features: list[dict[str, str]] = []
    try:
        for number, (_, threads) in enumerate(sessions, 1):
            with ExitStack() as stack:
                workers = [stack.enter_context(closing(Worker(
                    torch, threads, may_use_a_gpu and threads == 1, began + length.most_seconds,
                    SHARE_OF_A_HANG * length.most_seconds))) for torch in torches]
                seen, offered = zip(*(worker.introduction() for worker in workers))
                features = features or list(seen)
                of_this_session: dict[str, Turns] = {name: [] for name in offered[0]}
                for name, own in of_this_session.items():
                    turns.setdefault((name, threads), []).append(own)
                _take_turns(workers, offered, of_this_session, threads, length.rounds,
                            began + length.usual_seconds * number / len(sessions))
    except OutOfTime as error:
        if not any(map(any, turns.values())):
            raise
        notes.append(f'{error} The benchmark was stopped there.')
    timed = max(threads for (_, threads), own in turns.items() if any(own))
    if timed < cpus and (most < cpus or not notes):
        notes.append(f'Other processes were using the CPUs, so it was timed with {units.plural(timed, "thread")} at '
                     f'most, and not {cpus}. An idle machine shows more.')
    machine = f'{host.cpu_type()}; {timed} threads; workloads {workloads.VERSION}'
    return results.summed_up([torch.name for torch in torches], features, turns, machine, ' '.join(notes) or None)


def _take_turns(workers: Sequence[Worker], offered: Sequence[Sequence[str]], turns: dict[str, Turns], threads: int,
                rounds: int, enough_at: float) -> None:
    """Add rounds of all workloads to `turns`. The torches alternate in going first."""
    for number in range(rounds):
        other_work = load.OtherWork(lambda: sum(worker.cpu_seconds for worker in workers))
        for name, own in turns.items():
            able = [worker for worker, names in zip(workers, offered) if name in names]
            timed = {worker: worker.time(name) for worker in (able[::-1] if number % 2 else able)}
            own.append([timed.get(worker, results.NO_GPU) for worker in workers])
        if not load.has_room(threads, other_work.cpus(), load.visible_cpus()):
            for own in turns.values():
                own.pop()
        if number and time.monotonic() > enough_at:
            return
