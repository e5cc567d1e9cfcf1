import pytest

from eb_pytorch.runner.ledger import Ledger, State

WAITS, RUNS, PASSES = (State.WAITING, None), (State.ASSIGNED, 0), (State.PASSED, 0)


@pytest.mark.parametrize('moves', [
    [RUNS], [WAITS, WAITS], [WAITS, PASSES], [WAITS, RUNS, (State.ASSIGNED, 1)], [WAITS, RUNS, (State.PASSED, 1)],
    [WAITS, RUNS, PASSES, (State.FAILED, 1)], [(State.REUSED, None), RUNS], [WAITS, (State.NOT_REACHED, None), RUNS]])
def test_a_case_cannot_skip_a_state_or_get_a_second_owner(moves):
    ledger = Ledger()
    for move in moves[:-1]:
        ledger.move(['a'], *move)
    with pytest.raises(ValueError, match='a cannot go'):
        ledger.move(['a'], *moves[-1])


def test_a_case_that_runs_again_has_one_result():
    ledger = Ledger()
    for move in (WAITS, RUNS, (State.FAILED, 0), WAITS, (State.ASSIGNED, 1), (State.PASSED, 1)):
        ledger.move(['a'], *move)
    assert (ledger.count(*State), ledger.of(1, State.PASSED), ledger.of(0, *State)) == (1, ['a'], [])
