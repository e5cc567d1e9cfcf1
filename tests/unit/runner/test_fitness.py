"""The dry run of PyTorch's loop, on 2.8.0's loop in outline and on what newer ones do."""
import os
from types import ModuleType, SimpleNamespace

import pytest

from eb_pytorch.torch_side import eb_pytorch_fitness as fitness

LOOP = """
import collections, copy, os, tempfile
TestFailure = collections.namedtuple('TestFailure', 'test message')
get_context = run_test_module = None

def with_marker(options, marker):
    options = copy.deepcopy(options)
    options.additional_args.extend(['-m', marker])
    return options

def run_tests(tests, folder, options, failures):
    def done(failure):
        if failure:
            failures.append(failure)
    pool = get_context('spawn').Pool(3, maxtasksperchild=1)
    alone, *pooled = tests
    done(run_test_module(alone, folder, copy.deepcopy(options)))
    for test in pooled:
        done(run_test_module(test, folder, with_marker(options, 'serial')))
    os.environ['NUM_PARALLEL_PROCS'] = '3'
    for test in pooled:
        pool.apply_async(run_test_module, args=(test, folder, with_marker(options, 'not serial')), callback=done)
    pool.close()
    pool.join()
"""


def calls_of(*changes, shards=1):
    runner, source = ModuleType('run_test'), LOOP
    for text, changed in changes:
        assert source.count(text) == 1
        source = source.replace(text, changed)
    exec(source, runner.__dict__)
    tests = [SimpleNamespace(name=name, test=name, num_shards=shards) for name in ('test_alone', 'test_pooled')]
    found = fitness.calls_of_the_loop(runner, tests, 'test', SimpleNamespace(cpp=False, coverage=False,
                                                                             additional_args=[]))
    return {suite: [(call.options.additional_args[1:], call.variables, call.is_pooled) for call in own]
            for suite, own in found.items()}


def test_each_call_has_the_options_and_variables_that_the_loop_gives_it():
    assert calls_of() == {'test_alone': [([], {}, False)], 'test_pooled': [
        (['serial'], {}, False), (['not serial'], {'NUM_PARALLEL_PROCS': '3'}, True)]}
    assert 'NUM_PARALLEL_PROCS' not in os.environ


def test_a_loop_that_selects_other_tests_is_followed():
    calls = calls_of(("'serial'", "'(serial) and (not periodic)'"), ("'not serial'", "'(not serial) and not periodic'"),
                     ('folder, copy.deepcopy(options))', "folder, with_marker(options, 'multigpu'))"))
    assert [call[0] for own in calls.values() for call in own] == [
        ['multigpu'], ['(serial) and (not periodic)'], ['(not serial) and not periodic']]


@pytest.mark.parametrize('change', [
    ("'serial'", "'serial or periodic'"), ("'not serial'", "'not periodic'"), ('alone, *pooled', 'alone, _, *pooled'),
    ('    pool.close()', "    run_test_module(alone, folder, with_marker(options, 'periodic'))"),
    ('alone, folder,', "alone, 'elsewhere',"), ('    pool.close()', "    os.environ['A'] = tempfile.mkdtemp()"),
    ('failures.append(failure)', 'failures.append(run_test_module(tests[0], folder, options))'),
    ('if failure:', "if failure and failure.test != 'test_alone':")],
    ids=['more than serial tests', 'serial tests twice', 'a suite is left out', 'a further pass', 'another folder',
         'a set-up', 'a retry', 'a failure is forgiven'])
def test_a_loop_that_we_cannot_follow_is_used_itself(change):
    with pytest.raises(fitness.Unfit):
        calls_of(change)


def test_so_is_one_that_has_made_shards():
    with pytest.raises(fitness.Unfit, match='shard'):
        calls_of(shards=2)
