"""When a run has ended, tell the terminal why its tests failed, and eb's test report what the plugin did."""
from __future__ import annotations

from typing import Any

from eb_pytorch.analysis import triage
from eb_pytorch.glue import test_report
from eb_pytorch.glue.console import Console
from eb_pytorch.records import attachments, model
from eb_pytorch.records.model import Run
from eb_pytorch.report import of_disclosure, of_failures, text
from eb_pytorch.report.document import Document


def tell(block: Any, run: Run, console: Console) -> None:
    failures = triage.failures_of(run, attachments.findings(run))
    test_report.add(block.full_mod_name, text.markdown(of_disclosure.document(run, failures)))
    pointer = f"'eb-pytorch failures {run.header.id}' has each case, with its message and log."
    if run.end.status == model.FAILED and run.suites and run.steps[-1].name == 'test':
        console.show(text.plain(Document('', [*of_failures.opening(run, failures), pointer])))
    elif failures:
        console.say(f'not every test passed at once: {pointer}')
