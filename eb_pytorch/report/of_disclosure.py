"""What eb's test report says about the plugin, so that its reader does not take the run for a stock one."""
from __future__ import annotations

from collections.abc import Iterator, Sequence

import eb_pytorch
from eb_pytorch.analysis.triage import Failure
from eb_pytorch.records import model
from eb_pytorch.records.model import Run
from eb_pytorch.report.document import Document, Entry

_HOW = {
    model.PARALLEL: "ran the tests, in its own order and with long files split, in place of PyTorch's loop",
    model.STOCK_ORDER: "ran the tests, in PyTorch's order, in place of PyTorch's loop",
    model.STOCK: "was used, and PyTorch's own loop ran the tests",
    None: 'was used, and no test ran',
}


def caveats(run: Run) -> Iterator[str]:
    """Yield what makes the run less than its status says, and what the checks have found."""
    if run.tests == model.IGNORED:
        yield 'The test step failed, and its failures were ignored.'
    if run.tests == model.NONE and run.end.status == model.SUCCESS:
        yield 'No test was run.'
    if run.has_chosen_tests:
        yield 'Only some of the tests were run.'
    if run.facts.tests_a_module:
        yield 'This was a test of the installed module.'
    if run.facts.not_run:
        yield f'Not run, as they need the build folder: {", ".join(run.facts.not_run)}.'
    if run.facts.missing_patches:
        yield f'The module was built without these patches of the easyconfig: {", ".join(run.facts.missing_patches)}.'
    if run.facts.unmatched_skips:
        yield f'Lines of EB_PYTORCH_SKIP that matched no case: {", ".join(run.facts.unmatched_skips)}.'
    if run.tested_on_gpu is False:
        yield model.NOT_ON_A_GPU
    if run.facts.gpus == 0 and run.tests != model.NONE:
        yield model.NO_GPU_MARK
    yield from (f'Check of {one.check}: {one.text}' for one in run.checks if one.status == model.WARNING)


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
        'Skipped by the skip list': run.facts.skips or [],
        'Crashed': cases(model.CRASHED), 'Hung': cases(model.HUNG),
    }
    nothing = ['Nothing was reused or run again, and nothing crashed.'] if suites and not any(lists.values()) else []
    return Document(f'easybuild-pytorch, on {run.header.name}', [
        f'The plugin easybuild-pytorch {eb_pytorch.__version__} {_HOW[run.facts.runner]}.', *nothing,
        *caveats(run),
    ], entries=[Entry(title, names) for title, names in lists.items() if names])
