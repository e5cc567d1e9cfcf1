"""What a suite will need: from this machine's records, another machine's, a rough table, or the site's own code."""
from __future__ import annotations

import math
import runpy
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median
from typing import Any, Callable, NamedTuple

from eb_pytorch.errors import Say, UserError
from eb_pytorch.records import model
from eb_pytorch.records.model import Run, Suite
from eb_pytorch.torchtests import rules
from eb_pytorch.units import GIB

HERE, ELSEWHERE, ROUGH, SITE, GIVEN = (
    'measured here', 'scaled from another machine', 'built-in rough estimate', "the site's estimator", 'given times')
DEFAULT_MEMORY = int(1.5 * GIB)
RUNS_TO_READ = 8
SiteEstimator = Callable[[str, dict[str, Any]], Any]


class Estimate(NamedTuple):
    seconds: float
    cpus: float
    memory_bytes: int
    source: str
    serial_seconds: float = 0.0
    """Of the tests with the `serial` marker, which run alone."""


Estimates = Callable[[str], Estimate]


def rough(suite: str) -> Estimate:
    return Estimate(rules.rough_seconds(suite), 2 if rules.is_distributed(suite) else 1,
                    rules.rule_for(suite).memory_bytes or DEFAULT_MEMORY, ROUGH)


def load_site_estimator(path: Path | None) -> SiteEstimator | None:
    if path is None:
        return None
    try:
        function: SiteEstimator = runpy.run_path(str(path))['estimate']
        if callable(function):
            return function
    except KeyError:
        pass
    except (Exception, SystemExit) as error:
        raise UserError(f'EB_PYTORCH_ESTIMATOR: {path} fails to load ({error!r}). Fix it, or unset that.') from None
    raise UserError(f'EB_PYTORCH_ESTIMATOR: {path} has no function estimate(suite, default). Add one.')


class Estimator:
    def __init__(self, runs: Sequence[Run], cpu_model: str | None, site: SiteEstimator | None, warn: Say) -> None:
        """Of `runs`, an earlier one is preferred. The same CPU model counts as the same machine."""
        self._site, self._warn = site, warn
        self.known: dict[str, Estimate] = {}
        for run in runs:
            if run.facts.cpu_model == cpu_model:
                self.known = {**dict(_measurements(run)), **self.known}
        here = dict(self.known)
        for run in runs:
            if run.facts.cpu_model != cpu_model:
                there = dict(_measurements(run))
                ratios = [here[name].seconds / there[name].seconds for name in here.keys() & there.keys()]
                scale = median(ratios) if ratios else 1.0
                for name, known in there.items():
                    self.known.setdefault(name, known._replace(
                        seconds=known.seconds * scale, serial_seconds=known.serial_seconds * scale, source=ELSEWHERE))

    def __call__(self, suite: str) -> Estimate:
        default = self.known.get(suite) or rough(suite)
        if self._site:
            try:
                return _amended(default, self._site(suite, default._asdict()))
            except (Exception, SystemExit) as error:
                self._site = None
                self._warn(f'EB_PYTORCH_ESTIMATOR failed on {suite} ({error!r}). Our own estimates are used instead.')
        return default


def _amended(default: Estimate, answer: Any) -> Estimate:
    changes = {name: value for name, value in (answer or {}).items() if value != default._asdict()[name]}
    changes.pop('source', None)
    for name, value in changes.items():
        if isinstance(value, bool) or not math.isfinite(value) or value < 0:
            raise ValueError(f'{name} must be a number, 0 or more, and is {value!r}')
    return default._replace(**changes, source=SITE) if changes else default


def _measurements(run: Run) -> Iterator[tuple[str, Estimate]]:
    for suite in run.suites.values():
        if suite.status in (model.PASSED, model.FAILED) and not suite.hangs and (known := _measured(suite, run)):
            yield suite.name, known


def _measured(suite: Suite, run: Run) -> Estimate | None:
    counted = [part for part in suite.parts if not part.run_again_because and part.wall_seconds]
    main = [part for part in counted if part.tests != model.SERIAL_TESTS]
    if not main:
        return None
    wall = sum(part.wall_seconds or 0 for part in main)
    cpu = model.total(part.cpu_seconds for part in main)
    # Stock starts a serial pass for every file, so only ours tells that there are such tests.
    serial = sum(part.wall_seconds or 0 for part in counted) - wall if run.facts.runner == 'parallel' else 0.0
    guess = rough(suite.name)
    shards_missing = max(1.0, main[0].shards / len(main))  # a CI log holds only some
    return Estimate(wall * shards_missing, guess.cpus if cpu is None else cpu / wall,
                    suite.peak_memory_bytes or guess.memory_bytes, HERE, serial)
