"""The JSON fields of a run and of a suite, which several commands give."""
from __future__ import annotations

from typing import Any

from eb_pytorch.records.model import Run, Suite, Summary
from eb_pytorch.report.document import iso_date


def summary_data(run: Run | Summary) -> dict[str, Any]:
    known = run.summary() if isinstance(run, Run) else run
    return {'id': run.header.id, 'name': run.header.name, 'status': run.end.status,
            'started': iso_date(run.header.started), 'wall_seconds': run.end.wall_seconds,
            'host': run.header.host, 'cpu_model': known.cpu_model, 'gpu': known.gpu, 'user': run.header.user,
            'kind': run.header.kind, 'tests': known.end.tests, 'tested_on_gpu': known.end.tested_on_gpu,
            'has_skips': known.end.has_skips}


def suite_data(suite: Suite) -> dict[str, Any]:
    counts = suite.counts
    return {
        'name': suite.name, 'status': suite.status, 'wall_seconds': suite.wall_seconds,
        'cpu_seconds': suite.cpu_seconds, 'peak_memory_bytes': suite.peak_memory_bytes, 'precision': suite.precision,
        'tests': counts.get('tests') if counts else None,
        'failed_tests': counts.get('failed', 0) + counts.get('errors', 0) if counts else None,
        'skipped_tests': counts.get('skipped') if counts else None, 'max_jobs': suite.parts[0].max_jobs,
        'shards': suite.shards, 'hangs': suite.hangs,
        'second_attempt': suite.second_chance, 'reused_from': suite.reused_from, 'reused_cases': suite.reused_cases,
        'cases_run_again': suite.cases_run_again,
    }
