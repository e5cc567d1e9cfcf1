"""What `report` says."""
from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from eb_pytorch import units
from eb_pytorch.analysis.skips import MoreSkips, skipped_in
from eb_pytorch.analysis.triage import Failure
from eb_pytorch.bench import results
from eb_pytorch.records import model
from eb_pytorch.records.model import CompiledFile, Run, Suite
from eb_pytorch.report import of_compile, of_disclosure, of_speed
from eb_pytorch.report.document import (
    ALARMS,
    Cell,
    Document,
    Foldout,
    Rows,
    Table,
    count,
    date,
    iso_date,
    marked,
    seconds,
    size,
)
from eb_pytorch.report.fields import suite_data, summary_data

CSV_COLUMNS = ('name', 'status', 'wall_seconds', 'cpu_seconds', 'peak_memory_bytes', 'precision', 'tests',
               'failed_tests', 'second_attempt', 'reused_from', 'skipped_tests')
SUITES_ON_A_TERMINAL, WORKLOADS_ON_A_TERMINAL = 20, 5
CASES_ON_A_PAGE = 100
FAR_MORE_SKIPS = 'Far more cases were skipped than in the run before'
PRECISION_NOTE = ('Times marked ~ are not measurements. "minutes" is accurate to 30 s for each run of a suite; '
                  '"estimated" is inferred from the times of other lines, or misses a run of the suite.')


def longest_first(run: Run) -> list[Suite]:
    return sorted(run.suites.values(), key=lambda suite: (-(suite.wall_seconds or 0), suite.name))


def not_started(run: Run) -> list[str]:
    return [name for name in run.selected or () if name not in run.suites]


class Details(NamedTuple):
    """What is known of a run from outside its record."""
    files: Sequence[CompiledFile]
    failures: Sequence[Failure]
    chain: Sequence[Run]
    """The runs of the same install, up to this one."""
    links: Sequence[CompiledFile] = ()
    more_skips: Sequence[MoreSkips] = ()


def data(run: Run, details: Details) -> dict[str, Any]:
    timed = results.of_run(run)
    return {
        'id': run.header.id, 'name': run.header.name, 'status': run.end.status, 'reason': run.end.reason,
        'started': iso_date(run.header.started), 'wall_seconds': run.end.wall_seconds, 'host': run.header.host,
        'imported_from': run.header.imported_from, 'facts': run.facts._asdict(), 'user': run.header.user,
        'kind': run.header.kind, 'tests': run.tests, 'tested_on_gpu': run.tested_on_gpu,
        'checks': [check._asdict() for check in run.checks],
        'steps': [{'name': step.name, 'status': step.status, 'wall_seconds': step.wall_seconds,
                   'cpu_seconds': step.cpu_seconds, 'peak_memory_bytes': step.peak_memory_bytes} for step in run.steps],
        'suites': [suite_data(suite) for suite in longest_first(run)], 'not_started': not_started(run),
        'compile': run.compile and of_compile.data(run.compile, details.files, details.links),
        'chain': [summary_data(one.summary()) for one in details.chain],
        'install_seconds': model.total(one.end.wall_seconds for one in details.chain),
        'passed_on_resume': [{'suite': suite, 'case': finding.case} for suite, finding, _ in _recovered(details)],
        'features': run.facts.features, 'speed': timed and of_speed.data(timed),
        'skipping_more': [one._asdict() for one in details.more_skips],
    }


def document(run: Run, details: Details) -> Document:
    steps = Table('Steps', ('step', 'wall', 'CPU', 'peak memory', 'status'), [
        (step.name, seconds(step.wall_seconds), seconds(step.cpu_seconds), size(step.peak_memory_bytes), step.status)
        for step in run.steps])
    by_suite: dict[str | None, list[Failure]] = {}
    for failure in details.failures:
        by_suite.setdefault(failure.suite, []).append(failure)
    ordered = sorted(longest_first(run), key=lambda suite: suite.status == model.PASSED)
    suites = Table('Suites', ('suite', 'status', 'wall', 'CPU', 'peak memory', 'tests', 'skipped', 'notes'),
                   Rows(lambda suite: _row(suite, by_suite.get(suite.name, [])), ordered), SUITES_ON_A_TERMINAL)
    facts = Table('Build and machine', ('what', 'value'), list(_facts(run)))
    imprecise = any(suite.precision != model.MEASURED and suite.wall_seconds is not None for suite in ordered)
    return Document(f'{run.header.name}, run {run.header.id}', list(_answer(run, details)),
                    [_chain_table(details.chain), steps, suites,
                     of_compile.table([*details.files, *details.links]), *_tables_of_torch(run), facts],
                    [PRECISION_NOTE] if imprecise else [], has_failed=run.end.status in ALARMS)


def _tables_of_torch(run: Run) -> Iterator[Table]:
    timed = results.of_run(run)
    if timed:
        yield of_speed.workloads_table(timed, WORKLOADS_ON_A_TERMINAL)
    yield of_speed.features_table(run.facts.features or {}, timed.speed.reference_features if timed else None)


def _row(suite: Suite, failures: Sequence[Failure]) -> tuple[Cell, ...]:
    return (_with_its_cases(suite.name, failures), suite.status, marked(suite.wall_seconds, suite.precision),
            seconds(suite.cpu_seconds), size(suite.peak_memory_bytes), count((suite.counts or {}).get('tests')),
            count(skipped_in(suite)), ', '.join(_notes(suite)))


def _with_its_cases(suite: str, failures: Sequence[Failure]) -> Cell:
    shown = [(f'{finding.status}: {finding.case or "the suite as a whole"}',
              '\n'.join(filter(None, (finding.message, finding.note, finding.log))))
             for _, finding, _ in failures[:CASES_ON_A_PAGE]]
    rest = [(f'... and {len(failures) - len(shown)} more', "'eb-pytorch failures' has them.")]
    return Foldout(suite, shown + rest * (len(failures) > len(shown))) if failures else suite


def _recovered(details: Details) -> list[Failure]:
    return [one for one in details.failures if one.finding.note == model.PASSED_ON_RESUME]


def _chain_table(chain: Sequence[Run]) -> Table:
    return Table('Jobs', ('run', 'status', 'wall', 'files compiled', 'suites ended', 'host'), [
        (run.header.id, run.end.status, seconds(run.end.wall_seconds),
         count(run.compile and run.compile.done - run.compile.cached),
         count(sum(suite.status != model.UNFINISHED and suite.parts[0].start is not None
                   for suite in run.suites.values())),
         run.header.host or '-') for run in chain if len(chain) > 1])


def _answer(run: Run, details: Details) -> Iterator[str]:
    end, tests = run.end, run.step_seconds('test')
    if len(details.chain) > 1:
        in_all = model.total(one.end.wall_seconds for one in details.chain)
        yield (f'This {run.header.kind} took {len(details.chain)} Slurm jobs, and {units.duration(in_all)} in them '
               'together. ' + ('This report covers all.' if run.header.group else 'This report covers the last.'))
    yield (f'{end.status.capitalize()} after {units.duration(end.wall_seconds)}'
           + (f', of which {units.duration(tests)} in the test step' if tests else '')
           + (f': {units.headline(end.reason).rstrip(":").removesuffix(".")}.' if end.reason else '.'))
    yield from of_disclosure.caveats(run)
    if run.facts.skips:
        yield f'Skipped by the skip list: {"; ".join(run.facts.skips)}.'
    if run.facts.known_skips:
        yield f'{model.KNOWN_SKIPS}: {"; ".join(run.facts.known_skips)}.'
    is_warned_of = any(one.check == model.SPEED for one in run.checks)
    if (timed := results.of_run(run)) and not is_warned_of:
        yield from of_speed.sentences(timed)
    if run.compile:
        yield from of_compile.sentences(run.compile, details.files, details.links)
    if run.facts.cache_misses:
        yield f'{run.facts.cache_misses}.'
    suites = longest_first(run)
    if suites:
        tally = Counter(suite.status for suite in suites).most_common()
        yield f'{units.plural(len(suites), "suite")}: {", ".join(f"{n} {status}" for status, n in tally)}.'
    if skipped := sum(skipped_in(suite) or 0 for suite in suites):
        yield f'{skipped} of their {sum((suite.counts or {}).get("tests", 0) for suite in suites)} cases were skipped.'
    for label, names in (
            (FAR_MORE_SKIPS, list(map(str, details.more_skips))),
            ('Did not pass', [suite.name for suite in suites if suite.status in model.BAD_ENDS]),
            ('Not started', not_started(run)),
            ('Reused from an earlier run', [suite.name for suite in suites if suite.reused_from]),
            ('Failed in an earlier run, and passed on this resume',
             [f'{suite} {finding.case or "as a whole"}' for suite, finding, _ in _recovered(details)])):
        if names:
            yield f'{label}: {units.some_of(names, 8)}.'
    lucky = [suite for suite in suites if suite.second_chance and suite.status == model.PASSED]
    for how in dict.fromkeys(suite.how_run_again for suite in lucky):
        names = [suite.name for suite in lucky if suite.how_run_again == how]
        yield f'Passed only when they were run again, {how}: {", ".join(names)}.'
    if details.failures:
        yield f"'eb-pytorch failures {run.header.id}' has the cases, with their messages and logs."


def _notes(suite: Suite) -> Iterator[str]:
    if failed := suite_data(suite)['failed_tests']:
        yield f'{units.plural(failed, "test")} failed'
    if suite.precision != model.MEASURED and suite.wall_seconds is not None:
        yield suite.precision
    if suite.shards > 1:
        yield f'{suite.shards} pieces'
    if suite.hangs:
        yield units.plural(suite.hangs, 'hang')
    if suite.second_chance:
        yield f'run again: {suite.second_chance}'
    if suite.reused_from:
        yield f'reused from {suite.reused_from}'
    elif suite.reused_cases:
        yield f'{units.plural(suite.reused_cases, "case")} reused'


def _facts(run: Run) -> Iterator[tuple[str, str]]:
    facts, others = run.facts, run.mean('other_cpus')
    rows = {
        'started': run.header.started and date(run.header.started), 'host': run.header.host, 'job': facts.job_id,
        'imported from': run.header.imported_from, 'EasyBuild': facts.easybuild, 'toolchain': facts.toolchain,
        'options': ' '.join(map('='.join, (facts.options or {}).items())),
        'ACL': facts.acl and facts.acl + (f' ({facts.acl_proof})' if facts.acl_proof else ''),
        'MKL': facts.mkl and facts.mkl + (f' ({facts.mkl_proof})' if facts.mkl_proof else ''),
        'CPU': facts.cpu_model, 'GPU': facts.gpu, 'driver': facts.driver, 'system': facts.system,
        'kernel': facts.kernel, 'user': run.header.user, 'build file system': facts.build_filesystem,
        'budget': facts.cpus and f'{units.plural(facts.cpus, "CPU")}, {units.size(facts.memory_bytes)}',
        'GPUs of the job': facts.gpus and f'{facts.gpus} x {units.size(facts.gpu_memory_bytes)}',
        'MAX_JOBS': facts.max_jobs, 'compile cache': run.compile and run.compile.cache, 'runner': facts.runner,
        'CPUs used by others': others is not None and f'{others:.1f}', 'OOM kills': run.oom_kills,
    }
    return ((name, str(value)) for name, value in rows.items() if value)
