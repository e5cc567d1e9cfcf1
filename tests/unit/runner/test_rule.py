import math

import pytest

from eb_pytorch.runner import rule
from eb_pytorch.runner.events import Allowed, Standing
from eb_pytorch.runner.ledger import Ledger, State


@pytest.mark.parametrize('allowed, others, runs_whole', [(10, 0, True), (10, 10, True), (10, 11, False),
                                                         (math.inf, 0, False)])
def test_a_crash_in_a_piece_gets_a_whole_run_unless_the_verdict_is_known(allowed, others, runs_whole):
    standings = {'test_a': Standing(is_uncountable=True), 'test_b': Standing(confirmed=others)}
    found = rule.files_to_run_whole(standings, Allowed(allowed), are_all_in=False)
    assert found == ({'test_a': rule.Reason.UNCOUNTABLE} if runs_whole else {})


@pytest.mark.parametrize('before, confirmed', [(State.PASSED, ['b']), (State.FAILED, ['a']), (State.WAITING, [])])
def test_a_failure_of_a_subprocess_suite_is_confirmed_only_if_all_cases_before_it_ended_well(before, confirmed):
    (ledger := Ledger()).move('ab', State.WAITING)
    ledger.move('ab', State.ASSIGNED, 1)
    ledger.move('a', before, None if before == State.WAITING else 1)
    ledger.move('b', State.FAILED, 1)
    assert rule.confirmed_failures(ledger) == confirmed
