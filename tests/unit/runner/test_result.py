import pytest

from eb_pytorch.runner.result import CommandEnd, Ending, StepResult, shortfall

LISTING = 'Name: tests to run\n  Serial tests (1):\n    a 1/1\n  Parallel tests (2):\n    b 1/1\n    c 1/1\nName: x\n'
THE_END = "Running test batch 'tests to run' cost 1 seconds\n"


def launch(suite, second, marker='', ending='{} 1/1 was successful, full logs can be found\n'):
    stamp = f'... [2026-01-15 10:00:{second:02}]\n'
    return f"Running {suite} 1/1 {stamp}Executing ['python', '{suite}.py'{marker}] {stamp}{ending.format(suite)}"


SERIAL, OTHERS, FAILS = ", '-m', 'serial'", ", '-m', 'not serial'", '{} 1/1 failed!\n'
HALF = LISTING + launch('a', 0, ending=FAILS) + launch('b', 1, SERIAL) + launch('c', 2, SERIAL)
WHOLE = HALF + launch('b', 3, OTHERS) + launch('c', 4, OTHERS)
SILENT = HALF + launch('b', 3, OTHERS, '') + launch('c', 4, OTHERS, '')


@pytest.mark.parametrize('output, status, keep_going, expected', [
    (WHOLE + THE_END, 1, True, None),
    (WHOLE + THE_END, 1, False, None),
    (SILENT + THE_END, 1, False, None),
    (WHOLE.replace('Running b 1/1 ... [2026-01-15 10:00:03]', 'garbled') + THE_END, 1, True, None),
    ('a runner of its own\n', 1, False, None),
    ('a runner of its own\n', 137, False, 'the test runner died'),
    (HALF, -9, True, 'the test runner died, and 2 selected suites did not run to the end (b, c)'),
    (HALF, 1, True, '2 selected suites did not run to the end (b, c)'),
    (HALF, 0, True, '2 selected suites did not run to the end (b, c)'),
    (HALF.replace("'serial'", "'(serial)'"), 1, True, '2 selected suites did not run to the end (b, c)'),
    (HALF + launch('b', 3, OTHERS, FAILS) + THE_END, 1, False, '1 selected suite did not run to the end (c)'),
    (HALF + launch('b', 3, OTHERS) + launch('c', 4, OTHERS, '') + THE_END, 1, False,
     '1 selected suite did not run to the end (c)'),
], ids=['whole', 'whole with fail-fast', 'passes in silence', 'a garbled line', 'unknown', 'unknown and killed',
        'killed', 'raised', 'status hidden', 'brackets', 'fail-fast', 'pool terminated'])
def test_a_half_run_of_the_stock_loop_never_passes(output, status, keep_going, expected):
    assert shortfall(StepResult(Ending.STOCK_LOOP), CommandEnd(output, status, keep_going)) == expected


@pytest.mark.parametrize('ending, published, expected', [
    (Ending.FINISHED, {'a': True, 'b': True}, None),
    (Ending.FINISHED, {'a': True, 'b': False}, '1 selected suite did not run to the end (b)'),
    (Ending.FINISHED, {'a': True}, '1 selected suite did not run to the end (b)'),
    (Ending.RUNNER_DIED, {'a': True, 'b': True}, 'the test runner died')])
def test_a_half_run_of_our_loop_never_passes(ending, published, expected):
    assert shortfall(StepResult(ending, ['a', 'b'], published), CommandEnd(THE_END, 0, True)) == expected


def test_after_a_hand_over_both_loops_must_have_done_their_share():
    rest = CommandEnd(LISTING + launch('c', 2, SERIAL) + launch('c', 4, OTHERS), 1, True)
    assert shortfall(StepResult(Ending.STOCK_LOOP, 'abc', {'a': True, 'b': True}), rest) is None
    assert shortfall(StepResult(Ending.STOCK_LOOP, 'abc', {'a': False}), rest).endswith('(a, b)')
