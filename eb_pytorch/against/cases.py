"""Run one case on another torch, in a process of its own, and say what that shows."""
from __future__ import annotations

import json
import os
import re
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from eb_pytorch import units
from eb_pytorch.against import packages
from eb_pytorch.analysis import kinds, triage
from eb_pytorch.bench.torches import Torch
from eb_pytorch.exchange import TestTree
from eb_pytorch.records import model
from eb_pytorch.records.model import COULD_NOT_RUN, FAILS_THERE, ONLY_HERE, Finding
from eb_pytorch.torch_side import eb_pytorch_choice
from eb_pytorch.torchtests import case_lists, failure_lines, findings, junit


class Trial(NamedTuple):
    """How the process of a case has ended."""
    exit_status: int | None
    """None if it ran out of time."""
    output: str
    cases: Mapping[str, junit.Case]


class OtherTorch:
    """Runs cases from the easyconfig's test tree. It does without PyTorch's runner, which fits only one release."""

    def __init__(self, torch: Torch, python: packages.Python, tree: TestTree, folder: Path, seconds: float) -> None:
        self._torch, self._tests, self._folder, self._seconds = torch, Path(tree.folder), folder, seconds
        (lent := folder / 'lent').mkdir()
        packages.lend(tree.search_path, python, lent)
        shutil.copy(eb_pytorch_choice.__file__, lent)
        search_path = filter(None, (torch.environment.get('PYTHONPATH'), str(lent)))
        self._environment = {
            **torch.environment, **tree.variables, 'PYTHONPATH': os.pathsep.join(search_path),
            'PATH': os.pathsep.join(filter(None, (torch.environment.get('PATH'), tree.programs))),
            'PYTHONDONTWRITEBYTECODE': '1', 'PYTEST_PLUGINS': 'eb_pytorch_choice',
            eb_pytorch_choice.VARIABLE: str(folder / 'choice.json')}

    def ask(self, suite: str, here: Finding) -> tuple[str, str | None]:
        """Return the answer for a failure, and its details."""
        if not (self._tests / f'{suite}.py').is_file():
            return COULD_NOT_RUN, "only PyTorch's runner can start it"
        return judge(here, self._run(suite, here.own_case))

    def _run(self, suite: str, case: str | None) -> Trial:
        choice = eb_pytorch_choice.Choice({}, [case_lists.id_of(suite, case)])
        (self._folder / 'choice.json').write_text(json.dumps(choice._asdict()))
        (report := self._folder / 'python-pytest' / suite.replace('/', '.') / 'report.xml').unlink(missing_ok=True)
        command = ['sh', '-c', 'ulimit -S -c 0; exec "$@"', 'sh', *self._torch.python, '-bb', f'{suite}.py', '-v',
                   '--use-pytest', '--capture=sys', f'--junit-xml={report}']
        with tempfile.TemporaryDirectory(prefix='eb-') as temporary, tempfile.TemporaryFile() as output:
            process = subprocess.Popen(command, cwd=self._tests, env={**self._environment, 'TMPDIR': temporary},
                                       stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True)
            try:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(None if self._seconds == float('inf') else self._seconds)
                status = process.poll()
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
            output.seek(0)
            return Trial(status, output.read().decode(errors='replace'), junit.read([report] * report.exists()))


def judge(here: Finding, trial: Trial) -> tuple[str, str | None]:
    """Return what a trial on the other torch says of a failure, and the details."""
    there = _failure_in(trial, here.own_case)
    if not there:
        skips = [case.message for case in trial.cases.values() if case.outcome == model.SKIPPED]
        if here.own_case and any(case.failed_as_expected for case in trial.cases.values()):
            return COULD_NOT_RUN, 'it is marked as an expected failure'
        if len(skips) < len(trial.cases):
            return ONLY_HERE, None
        return COULD_NOT_RUN, f'it is skipped: {units.headline(skips[0])}' if skips else 'it has no such case'
    theirs = kinds.of(there)
    detail = str(theirs) if theirs.figures or theirs.cause else f'{theirs}, {units.headline(triage.first_line(there))}'
    return FAILS_THERE if _is_the_same_fault(here, there) else COULD_NOT_RUN, detail


def _is_the_same_fault(here: Finding, there: Finding) -> bool:
    """A case that fails there in another way may never have come to where it fails here, so it excuses nothing."""
    ours, theirs = kinds.of(here), kinds.of(there)
    if {ours.kind, theirs.kind} <= {kinds.WRONG, kinds.TOLERANCE}:
        return True
    if (ours.kind, ours.cause, bool(here.own_case)) != (theirs.kind, theirs.cause, bool(there.own_case)):
        return False
    if ours.cause or ours.kind not in (kinds.OTHER, kinds.SETUP):
        return True
    return there.message != findings.NOT_KNOWN and _words_of(triage.first_line(there)) in _words_of(here.message)


def _failure_in(trial: Trial, case: str | None) -> Finding | None:
    """Return how the case has failed, or else the suite. For the question of a whole suite, its cases do not count."""
    failed = [Finding(name, one.outcome, one.message) for name, one in trial.cases.items()
              if one.outcome in (model.FAILED, model.ERROR)]
    if found := next((one for one in failed if case or not one.own_case), None):
        return found
    is_orderly = trial.exit_status in (0, 1, 5) and (trial.cases or trial.exit_status != 1)
    if is_orderly or (case and trial.cases):
        return None
    has_begun = case if case and f'::{case.partition(".")[2].partition(" (")[0]} ' in trial.output else None
    if trial.exit_status is None:
        return Finding(has_begun, model.HUNG, 'it was stopped at the time limit')
    if has_begun or trial.exit_status < 0:
        return Finding(has_begun, model.CRASHED,
                       failure_lines.crash_message(trial.exit_status) + findings.last_words(trial.output))
    return findings.of_the_suite(model.FAILED, trial.output, has_run_cases=False)


def _words_of(message: str) -> str:
    """Return a message without the paths and the numbers, which differ between two runs."""
    return re.sub(r'\S*/\S*|0x\w+|[\d.]+', '', message.removeprefix(f'{model.NOT_COLLECTED}: '))
