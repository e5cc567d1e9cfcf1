"""Find out what went wrong in an attempt that has ended."""
from __future__ import annotations

from collections.abc import Iterator

from eb_pytorch.records import model
from eb_pytorch.records.model import Finding
from eb_pytorch.runner.listeners import AttemptEnd
from eb_pytorch.runner.node.journal import Journal
from eb_pytorch.runner.node.workspace import FromTheLog, Workspace
from eb_pytorch.torchtests import failure_lines, findings, junit


def examine(number: int, suite: str, workspace: Workspace, journal: Journal, logged: FromTheLog,
            of_the_suite: Finding | None) -> AttemptEnd:
    """Return an attempt's findings and logs. `of_the_suite` is the finding for a failure with no case to blame."""
    cases = junit.read(workspace.reports())
    cut_short = list(_cut_short(suite, journal, logged))
    for finding in cut_short:
        if finding.status == model.HUNG:
            workspace.add_to_log(f'{finding.case} hung in:\n{finding.message}\n')
    found = list(findings.of_cases({**_passes_on_a_later_try(suite, journal), **cases}, cut_short))
    end = AttemptEnd(number, suite, found, findings.tracebacks(cases), [workspace.log])
    if of_the_suite and all(finding.status == model.FLAKY for finding in found):
        return end._replace(findings=[*found, of_the_suite], suspects=journal.last_words)
    return end


def _passes_on_a_later_try(suite: str, journal: Journal) -> dict[str, junit.Case]:
    """Return the flaky cases of the journal. The reports lack them if a later case has crashed their process."""
    return {junit.name_of(suite, case): junit.Case(model.PASSED, message)
            for case, message in journal.first_failures.items() if journal.last_words[case].outcome == model.PASSED}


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
