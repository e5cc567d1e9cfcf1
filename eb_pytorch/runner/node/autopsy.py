"""Find out what went wrong in an attempt that has ended."""
from __future__ import annotations

from collections.abc import Iterator

from eb_pytorch.records import model
from eb_pytorch.records.model import Finding
from eb_pytorch.runner.events import Outcome
from eb_pytorch.runner.listeners import AttemptEnd
from eb_pytorch.runner.node.journal import Journal
from eb_pytorch.runner.node.workspace import FromTheLog, Workspace
from eb_pytorch.torchtests import failure_lines, findings, junit


def examine(number: int, suite: str, workspace: Workspace, journal: Journal, logged: FromTheLog, status: str,
            was_stopped: bool) -> AttemptEnd:
    """Return the findings and the logs of an attempt that has ended.

    If we stopped the attempt, neither the case that ran just then nor the suite is to blame.
    """
    cases = junit.read(workspace.reports())
    cut_short = [finding for finding in _cut_short(suite, journal, logged)
                 if not (was_stopped and finding.status == model.CRASHED)]
    for finding in cut_short:
        if finding.status == model.HUNG:
            workspace.add_to_log(f'{finding.case} hung in:\n{finding.message}\n')
    found = list(findings.of_cases(cases, cut_short))
    if status != model.PASSED and not was_stopped and all(finding.status == model.FLAKY for finding in found):
        found.append(findings.of_the_suite(status, logged.last_lines))
    return AttemptEnd(number, suite, found, findings.tracebacks(cases), [workspace.log])


def with_cases(outcome: Outcome, suite: str, journal: Journal, logged: FromTheLog, reached_all: bool) -> Outcome:
    last = journal.last_words
    failed = frozenset(case for case, ended in last.items() if ended.outcome == model.FAILED)
    short = frozenset(case for case, ended in last.items() if ended.lacked_memory)
    # PyTorch's runner blames a crash at the exit on the last case, which has passed.
    blamed = {finding.case for finding in logged.told if finding.status in (model.CRASHED, model.HUNG)}
    is_explained = not outcome.failure or (failed and blamed <= {junit.name_of(suite, case) for case in failed})
    settled = {case: ended.outcome for case, ended in last.items() if case not in failed and case not in short}
    return outcome._replace(failed=failed, short_of_memory=short,
                            settled=settled if reached_all and is_explained else None)


def _cut_short(suite: str, journal: Journal, logged: FromTheLog) -> Iterator[Finding]:
    told = {finding.case: finding for finding in logged.told if finding.status != model.FAILED}
    for case_id, stack in journal.cut_short.items():
        name = junit.name_of(suite, case_id)
        if stack:
            yield Finding(name, model.HUNG, _without_pytest(stack))
        elif name in told:
            yield Finding(name, model.HUNG if told[name].status == model.HUNG else model.CRASHED, told[name].message)
        else:
            yield Finding(name, model.CRASHED, failure_lines.crash_message(None))


def _without_pytest(stack: str) -> str:
    return '\n'.join(line for line in stack.splitlines() if '/_pytest/' not in line and '/pluggy/' not in line)
