"""The second half of `test --against`: try the failed cases on another torch, and keep the answers."""
from __future__ import annotations

import os
import re
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from eb_pytorch import exchange, settings, units
from eb_pytorch.against import cases, packages
from eb_pytorch.analysis import triage
from eb_pytorch.analysis.triage import Failure
from eb_pytorch.bench.torches import Finder
from eb_pytorch.cli import common, ordering, output
from eb_pytorch.errors import UserError
from eb_pytorch.exchange import Answer, Order
from eb_pytorch.records import attachments
from eb_pytorch.records.model import Elsewhere, Run
from eb_pytorch.torchtests import case_lists

FINDING_SECONDS = 600


class Comparison:
    """Finds the other torch at once, so that a wrong name is refused before any test runs."""

    def __init__(self, name: str, answer: Answer) -> None:
        self._torch, self._answer = Finder(os.environ, os.getcwd(), FINDING_SECONDS).find(name), answer
        self._python = packages.describe(self._torch)
        if re.split(r'[^\d.]', self._python.torch_version)[0].rstrip('.') != answer.version:
            common.warn(f'{name} has torch {self._python.torch_version}, and the tests are those of {answer.version}. '
                        'A case may pass or fail there only because of that.')

    def make(self, failures: Sequence[Failure], runs: Sequence[Run], order: Order, ours: Sequence[str]) -> None:
        """Print the answer for each failure, and save it with those of `runs` that have the failure."""
        name, counts = self._torch.name, Counter[str]()
        if not failures:
            output.say(f'No case fails here, so none is tried on {name}.')
            return
        output.say(f'Trying {units.plural(len(failures), "failure")} on {name}, after eb has unpacked the tests.')
        has_it = [(run, {(one.suite, one.finding.case) for one in triage.lasting_failures(run)}) for run in runs]
        order = order._replace(compiles=False, only_prepares=True)
        with tempfile.TemporaryDirectory() as store, tempfile.TemporaryFile('w+', errors='replace') as said, \
                ordering.carried_out(order, self._answer, ours, {'EB_PYTORCH_STORE': store, 'EB_PYTORCH_CHECK': 'off'},
                                     said) as done:
            if not done.test_tree.exists():
                said.seek(0)
                raise UserError(f'eb could not unpack the tests: {units.headline(said.read().rpartition("ERROR")[2])}')
            other = cases.OtherTorch(self._torch, self._python, exchange.read_test_tree(done), Path(done.folder),
                                     settings.load(os.environ).idle_timeout)
            for suite, finding, _ in failures:
                found = Elsewhere(suite or '', finding.case, name, *other.ask(suite or '', finding))
                counts[found.answer] += 1
                output.say(units.printable(f'{case_lists.id_of(found.suite, finding.own_case)}: {found}'))
                _save(found, [run for run, own in has_it if (suite, finding.case) in own])
        output.say(f'On {name}: {", ".join(f"{answer} ({count})" for answer, count in counts.most_common())}.')


def _save(found: Elsewhere, runs: Sequence[Run]) -> None:
    for run in runs:
        try:
            attachments.add_answer(run, found)
        except OSError as error:
            common.warn(f"That cannot be saved with run {run.header.id} ({error.strerror}), so 'failures' lacks it.")
