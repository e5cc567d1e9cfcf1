import math
import random

import pytest

from eb_pytorch.compiling.admission import Admission
from eb_pytorch.compiling.needs import Needs
from eb_pytorch.compiling.tasks import Task
from eb_pytorch.records.model import CompiledFile
from eb_pytorch.units import GIB, MIB

HEAVY, LIGHT = int(1.1 * GIB), 50 * MIB


def admission(memory=3 * GIB, **peaks):
    return Admission(memory, Needs({name: CompiledFile(name, name, 'compiled', 0, 1, None, peak)
                                    for name, peak in peaks.items()}))


def ask(gate, *names, now=0):
    return [gate.ask(now, Task(name, name)) for name in names]


def names(tickets):
    return [ticket.task.name for ticket in tickets]


def test_known_light_files_all_start_and_heavy_ones_as_they_fit():
    gate = admission(heavy=HEAVY, light=LIGHT)
    ask(gate, *['heavy'] * 3, *['light'] * 5)
    assert names(gate.admit(0)) == ['heavy'] * 2 + ['light'] * 5
    gate.end(gate.running[0], 'compiled', HEAVY)
    assert names(gate.admit(1)) == ['heavy']


@pytest.mark.parametrize('name, at_once', [('a.c', 16), ('a.cpp', 16), ('aten/RegisterCPU.cpp', 14), ('a.cu', 16),
                                           ('cuda/flash_attn/kernels/a.cu', 5)])
def test_an_unknown_file_is_judged_by_its_kind(name, at_once):
    gate = admission(29 * GIB)
    ask(gate, *[name] * 16)
    assert len(gate.admit(0)) == at_once


def test_a_guess_is_given_up_when_the_compiler_has_stopped_growing():
    gate = admission()
    ask(gate, *['a.cpp'] * 8)
    assert len(gate.admit(0)) == 4
    for now, size in ((1, LIGHT), (2, 2 * LIGHT)):
        gate.observe(now, dict.fromkeys(gate.running, size), 0)
        assert not gate.admit(now)
    assert len(gate.admit(3)) == 3


def test_files_of_this_run_correct_the_guess_for_their_kind():
    gate = admission()
    ask(gate, *['a.cpp'] * 12)
    for ticket in gate.admit(0):
        gate.end(ticket, 'compiled', LIGHT)
    assert len(gate.admit(0)) == 8


def test_hits_of_the_cache_teach_nothing():
    gate = admission()
    ask(gate, *['a.cpp'] * 12)
    for ticket in gate.admit(0):
        gate.end(ticket, 'cached', LIGHT)
    assert len(gate.admit(0)) == 4


def test_small_files_overtake_a_large_one_only_while_they_do_not_delay_it():
    gate = admission(4 * GIB, running=2 * GIB, large=int(2.5 * GIB), small=GIB // 2)
    ask(gate, 'running')
    gate.admit(0)
    ask(gate, 'large', 'small', 'small', 'small', now=1)
    assert names(gate.admit(1)) == ['small', 'small']
    gate.end(gate.running[0], 'compiled', 0)
    assert names(gate.admit(2)) == ['large']


def test_the_youngest_are_stopped_when_the_memory_runs_over_and_then_wait_for_more():
    gate = admission()
    tickets = ask(gate, *['a.cpp'] * 4)
    gate.admit(0)
    assert gate.observe(1, dict.fromkeys(tickets, GIB), GIB // 2) == [tickets[3], tickets[2]]
    assert gate.end(tickets[3], 'killed', GIB) == ('stopped', True)
    assert gate.end(tickets[2], 'compiled', GIB) == ('compiled', False)  # it was done before the signal came
    assert not gate.admit(1)


@pytest.mark.parametrize('memory', [3 * GIB, math.inf])
def test_a_killed_compile_runs_again_alone_and_once(memory):
    gate = admission(memory)
    killed, other = ask(gate, 'a.c', 'b.c')
    gate.admit(0)
    assert gate.end(killed, 'killed', LIGHT) == ('killed', True)
    ask(gate, 'c.c')
    assert not gate.admit(1)
    gate.end(other, 'compiled', LIGHT)
    assert gate.admit(2) == [killed] and not gate.admit(9)
    assert gate.end(killed, 'killed', LIGHT) == ('killed', False)


def test_an_error_is_not_tried_again():
    gate = admission()
    ask(gate, 'a.c')
    assert gate.end(gate.admit(0)[0], 'failed', LIGHT) == ('failed', False)


@pytest.mark.parametrize('seed', range(40))
def test_any_build_ends_and_keeps_within_the_memory(seed):
    """Modelled compilers grow to a random peak at a random pace. Some are known from before, some wrongly."""
    chance, memory, jobs = random.Random(seed), 8 * GIB, 8
    files = {f'{number}.cpp': (chance.choice([LIGHT, GIB, 3 * GIB, 9 * GIB]), chance.uniform(1, 20))
             for number in range(30)}
    gate = admission(memory, **{name: chance.choice([peak, LIGHT]) for name, (peak, _) in files.items()
                                if chance.random() < 0.5})
    to_ask, done, now = list(files), [], 0.0
    while len(done) < len(files):
        while to_ask and len(gate.waiting) + len(gate.running) < jobs:
            ask(gate, to_ask.pop(), now=now)
        gate.admit(now)
        now += 0.25
        assert gate.running and now < 2000
        costs = {one: files[one.task.name] for one in gate.running}
        used = {one: int(peak * min(1, (now - one.started) / seconds)) for one, (peak, seconds) in costs.items()}
        for ticket in gate.observe(now, used, 0):
            assert gate.end(ticket, 'killed', used.pop(ticket))[1]
        assert sum(used.values()) <= memory or len(used) == 1
        for ticket in [one for one in used if now - one.started >= costs[one][1]]:
            gate.end(ticket, 'compiled', used[ticket])
            done.append(ticket.task.name)
    assert sorted(done) == sorted(files)


@pytest.mark.parametrize('memory, threads', [(64 * GIB, 4), (12 * GIB, 2), (2 * GIB, 1), (math.inf, 4)])
def test_nvcc_gets_the_threads_that_fit_and_one_after_a_kill(memory, threads):
    gate = admission(memory)
    ticket = gate.ask(0, Task('flash_attn/a.cu', 'a.o', architectures=4, threads=4))
    assert gate.admit(0) == [ticket] and (ticket.task.threads, ticket.is_narrowed) == (threads, threads < 4)
    assert gate.end(ticket, 'killed', GIB) == ('killed', True)
    assert gate.admit(1) == [ticket] and ticket.task.threads == 1
