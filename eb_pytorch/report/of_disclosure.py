"""What eb's test report says about the plugin, so that its reader does not take the run for a stock one."""
from __future__ import annotations

from collections.abc import Sequence

import eb_pytorch
from eb_pytorch.analysis.triage import Failure
from eb_pytorch.records import model
from eb_pytorch.records.model import Run
from eb_pytorch.report.document import Document

_HOW = {
    model.PARALLEL: "ran the tests, in its own order and with long files split, in place of PyTorch's loop",
    model.STOCK_ORDER: "ran the tests, in stock's order, in place of PyTorch's loop",
    model.STOCK: "was used, and PyTorch's own loop ran the tests",
    None: 'was used, and no test ran',
}


def document(run: Run, failures: Sequence[Failure]) -> Document:
    suites = run.suites.values()

    def cases(what: str) -> list[str]:
        return [f'{suite} {finding.case or "as a whole"}' for suite, finding, _ in failures
                if what in (finding.status, finding.note)]

    lists = {
        'Reused from an earlier run of the same build': [suite.name for suite in suites if suite.reused_from],
        'Reused in part': [f'{suite.name} ({suite.reused_cases} cases)' for suite in suites
                           if suite.reused_cases and not suite.reused_from],
        'Run a second time': [f'{suite.name} ({suite.second_chance}; now {suite.status})' for suite in suites
                              if suite.second_chance],
        'Failed before, and passed on this resume': cases(model.PASSED_ON_RESUME),
        model.KNOWN_SKIPS: run.facts.known_skips or [],
        'Crashed': cases(model.CRASHED), 'Hung': cases(model.HUNG),
    }
    nothing = ['Nothing was reused or run again, and nothing crashed.'] if suites and not any(lists.values()) else []
    return Document(f'easybuild-pytorch, on {run.header.name}', [
        f'The plugin easybuild-pytorch {eb_pytorch.__version__} {_HOW[run.facts.runner]}.', *nothing,
        *[model.NO_GPU_MARK] * (run.facts.gpus == 0),
    ], entries=[[title, *names] for title, names in lists.items() if names])
