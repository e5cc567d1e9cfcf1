"""Make what an earlier release has recorded read as today's record does."""
from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from eb_pytorch.records import model
from eb_pytorch.records.model import Facts, Part


def end(event: dict[str, Any]) -> dict[str, Any]:
    """Return the fields of an end event. An earlier `import` stored a copy of a live record as still running."""
    if event.get('status') == model.RUNNING:
        return {**event, 'status': model.INTERRUPTED, 'reason': model.COPIED_BEFORE_ITS_END}
    return event


def facts(recorded: Facts) -> Facts:
    """Return the facts with `has_chosen_tests`, of which earlier releases noted only eb's command."""
    if recorded.has_chosen_tests is not None or not recorded.command:
        return recorded
    test_options = recorded.command.partition('testopts=')[2].partition("'")[0]
    return recorded._replace(has_chosen_tests=bool(model.CHOICE_OF_TESTS.search(test_options)))


def parts(recorded: Sequence[Part]) -> list[Part]:
    """Return the parts with how each was run again. Earlier releases split files into the runner's own shards."""
    upgraded = list(recorded)
    for place, part in enumerate(recorded):
        if part.run_again_because and not part.how_run_again:
            own = [other for other in recorded if other.suite == part.suite]
            later_whole = [other for other in own if other.tests != model.SERIAL_TESTS and other.shards == 1]
            ran_whole = part.shards > 1 and bool(later_whole)
            is_alone = any(other.run_again_because and other.alone_again for other in own)
            upgraded[place] = part._replace(
                how_run_again=model.ALONE if is_alone else model.WHOLE if ran_whole else model.AMONG_FEWER,
                needed_its_whole_file=part.needed_its_whole_file or (ran_whole and all(
                    other.status == model.PASSED for other in own if not other.run_again_because)))
    return upgraded
