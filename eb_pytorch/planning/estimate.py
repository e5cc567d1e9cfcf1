"""What a suite will need: from this machine's records, another machine's, a rough table, or the site's own code."""
from __future__ import annotations

import math
import runpy
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import Any, Callable, NamedTuple

from eb_pytorch.errors import Say, UserError
from eb_pytorch.records import model
from eb_pytorch.records.model import Facts, Run, Suite
from eb_pytorch.torchtests import rules
from eb_pytorch.units import GIB

HERE, ELSEWHERE, ROUGH, SITE, GIVEN = (
    'measured here', 'scaled from another machine', 'built-in rough estimate', "the site's estimator", 'given times')
DEFAULT_MEMORY = int(1.5 * GIB)
RUNS_TO_READ = 8
LONGEST_IMPORT_SECONDS = 60
# What a site's estimator may change: the type, and the most that makes sense.
SITE_NUMBERS = {'seconds': (float, 10**8), 'serial_seconds': (float, 10**8), 'cpus': (float, 10**5),
                'memory_bytes': (int, 2**50)}
SiteEstimator = Callable[[str, dict[str, Any]], Any]


class Estimate(NamedTuple):
    seconds: float
    cpus: float
    memory_bytes: int
    source: str
    serial_seconds: float = 0.0
    """The time of the tests with the `serial` marker, which run alone."""
    may_split: bool = True
    needs_stocks_conditions: bool = False
    """Whether the suite needs as much of a GPU as stock gives it."""


Estimates = Callable[[str], Estimate]


class Bench(NamedTuple):
    """What decides which tests a suite has, and how long they take."""
    cpu_model: str | None
    is_for_gpus: bool
    gpus: tuple[object, ...]


def bench_of(facts: Facts) -> Bench:
    gpus = (facts.gpu, facts.gpus, facts.gpu_memory_bytes) if facts.gpu_build else ()
    return Bench(facts.cpu_model, bool(facts.gpu_build), gpus)


def as_from_elsewhere(estimates: Estimates) -> Estimates:
    """Return the estimates for a build that has turned out to be of another kind than they were chosen for."""
    return lambda suite: found._replace(source=ELSEWHERE) if (found := estimates(suite)).source == HERE else found


def rough(suite: str) -> Estimate:
    return Estimate(rules.rough_seconds(suite), 2 if rules.is_distributed(suite) else 1,
                    rules.traits_of(suite).memory_bytes or DEFAULT_MEMORY, ROUGH)


def load_site_estimator(path: Path | None) -> SiteEstimator | None:
    if path is None:
        return None
    try:
        function: SiteEstimator | None = runpy.run_path(str(path)).get('estimate')
    except (Exception, SystemExit) as error:
        raise UserError(f'EB_PYTORCH_ESTIMATOR: {path} fails to load ({error!r}). Fix it, or unset that.') from None
    if not callable(function):
        raise UserError(f'EB_PYTORCH_ESTIMATOR: {path} has no function estimate(suite, default). Add one.')
    return function


def from_times(times: Mapping[str, float]) -> dict[str, Estimate]:
    return {suite: rough(suite)._replace(seconds=seconds, source=GIVEN) for suite, seconds in times.items()}


def from_runs(runs: Sequence[Run], here: Facts) -> dict[str, Estimate]:
    """Return an estimate for each suite of the `runs`, from the first that has it.

    Runs with the same `bench_of` as `here` count as this machine's, and are preferred. Next come those of the same kind
    of build: one for GPUs has several times the tests.
    """
    own, *others = sorted(dict.fromkeys(bench_of(facts) for facts in (here, *(run.facts for run in runs))),
                          key=lambda bench: bench.is_for_gpus != bool(here.gpu_build))
    measured = _latest(run for run in runs if bench_of(run.facts) == own)
    known = dict(measured)
    for other in others:
        there = _latest(run for run in runs if bench_of(run.facts) == other)
        ratios = [measured[name].seconds / there[name].seconds for name in measured.keys() & there.keys()]
        scale = median(ratios) if ratios else 1.0
        for name, one in there.items():
            known.setdefault(name, one._replace(seconds=one.seconds * scale, serial_seconds=one.serial_seconds * scale,
                                                source=ELSEWHERE))
    for name in {suite.name for run in runs for suite in run.suites.values() if suite.needs_its_whole_file}:
        known[name] = (known.get(name) or rough(name))._replace(may_split=False)
    on_gpus = (part for run in runs if run.facts.gpus for part in run.parts_run())
    for name in {part.suite for part in on_gpus if part.needed_stocks_conditions}:
        known[name] = (known.get(name) or rough(name))._replace(needs_stocks_conditions=True)
    return known


class Estimator:
    """Gives what is `known` of a suite, else the rough figure, as the site's own function amends it."""

    def __init__(self, known: Mapping[str, Estimate], site: SiteEstimator | None, warn: Say) -> None:
        self._known, self._site, self._warn = known, site, warn

    def __call__(self, suite: str) -> Estimate:
        default = self._known.get(suite) or rough(suite)
        if self._site:
            try:
                shown = {name: getattr(default, name) for name in (*SITE_NUMBERS, 'source')}
                return _amended(default, self._site(suite, shown))
            except (Exception, SystemExit) as error:
                self._site = None
                self._warn(f'EB_PYTORCH_ESTIMATOR failed on {suite} ({error!r}). The built-in estimates are used.')
        return default


def _amended(default: Estimate, answer: Any) -> Estimate:
    """Return the default estimate, amended with the answer of a site's estimator. Any kind of number will do."""
    changes: dict[str, Any] = {}
    for name, value in (answer or {}).items():
        if name == 'source':
            continue
        kind, most = SITE_NUMBERS[name]
        if isinstance(value, bool) or not math.isfinite(value) or not 0 <= value <= most:
            raise ValueError(f'{name} must be a number from 0 to {most}, and is {value!r}')
        if value != getattr(default, name):
            changes[name] = kind(value)
    return default._replace(**changes, source=SITE) if changes else default


def _latest(runs: Iterable[Run]) -> dict[str, Estimate]:
    """Return each suite's latest time.

    A suite that failed may have stopped early, so it can raise an earlier time and never lower it.
    """
    found: dict[str, Estimate] = {}
    passed: set[str] = set()
    for run in (run for run in runs if not run.facts.chosen_cases):
        for name, suite in run.suites.items():
            if name in passed or not (measured := _measured(suite, run)):
                continue
            if name not in found or measured.seconds > found[name].seconds:
                found[name] = measured
            if suite.status == model.PASSED:
                passed.add(name)
    return found


def _tells_its_cost(suite: Suite) -> bool:
    if suite.hangs or suite.reused_cases or suite.status not in (model.PASSED, model.FAILED):
        return False
    got_past_its_import = (suite.counts or {}).get('passed') or (suite.wall_seconds or 0) > LONGEST_IMPORT_SECONDS
    return suite.status == model.PASSED or bool(got_past_its_import)


def _measured(suite: Suite, run: Run) -> Estimate | None:
    counted = [part for part in suite.parts if not part.run_again_because and part.wall_seconds]
    main = [part for part in counted if part.tests != model.SERIAL_TESTS]
    if not main or not _tells_its_cost(suite):
        return None
    wall = sum(part.wall_seconds or 0 for part in main)
    cpu = model.total(part.cpu_seconds for part in main)
    # Stock starts a serial pass for every file, so only ours tells that there are such tests.
    serial = sum(part.wall_seconds or 0 for part in counted) - wall if run.facts.runner == model.PARALLEL else 0.0
    guess = rough(suite.name)
    shards_missing = max(1.0, main[0].shards / len(main))  # a CI log holds only some
    return Estimate(wall * shards_missing, guess.cpus if cpu is None else cpu / wall,
                    suite.peak_memory_bytes or guess.memory_bytes, HERE, serial,
                    may_split=(suite.counts or {}).get('tests') != 1)
