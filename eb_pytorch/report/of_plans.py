"""What `plan`, `status` and `advise` say."""
from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Callable

from eb_pytorch import units
from eb_pytorch.machine.gpus import Gpus
from eb_pytorch.planning.advise import Advice
from eb_pytorch.planning.forecast import MOST_GPUS, Status
from eb_pytorch.planning.schedule import Plan
from eb_pytorch.records.model import NO_GPU_MARK, Cases, Run
from eb_pytorch.report.document import Amount, Document, Table, count, seconds, size
from eb_pytorch.report.timeline import label_of


def plan_data(plan: Plan, by_nodes: Mapping[int, float]) -> dict[str, Any]:
    pieces = Counter(booking.job.suite for booking in plan.bookings if booking.job.piece)
    return {
        'predicted_seconds': plan.predicted_seconds, 'stock_seconds': plan.stock_seconds,
        'lower_bound_seconds': plan.lower_bound_seconds, 'cpus': plan.capacity.cpus, 'sources': plan.sources,
        'gpus': plan.capacity.gpus, 'suites_per_gpu': plan.capacity.gpu_width if plan.capacity.gpus else None,
        'node_sizes': _node_sizes(by_nodes),
        'jobs': [{'suite': job.suite, 'start': start, 'end': end, 'cpus': job.needs.cpus,
                  'shard': job.tests.shard + job.piece, 'shards': job.tests.shards + job.may_split * pieces[job.suite],
                  'alone': job.needs.alone, 'gpu': gpu}
                 for job, start, end, gpu in plan.bookings],
    }


def plan_document(plan: Plan, gpus: Gpus | None, basis: str | None, by_nodes: Mapping[int, float]) -> Document:
    cpus, memory = plan.capacity.cpus, plan.capacity.memory_bytes
    gain = f' ({plan.stock_seconds / plan.predicted_seconds:.1f} times as long)' if plan.predicted_seconds else ''
    longest = sorted(plan.bookings, key=lambda booking: -booking.job.seconds)
    return Document('', [
        f'Estimate: on {units.plural(cpus, "CPU")} with '
        f'{"no limit on memory" if math.isinf(memory) else units.size(memory) + " usable"}, the test step takes '
        f'{units.duration(plan.predicted_seconds)}.',
        f'PyTorch\'s own loop takes {units.duration(plan.stock_seconds)}{gain}. '
        f'No schedule can take less than {units.duration(plan.lower_bound_seconds)}.',
        f'Sources of the suite times: {", ".join(f"{number} {source}" for source, number in plan.sources.items())}.',
        *filter(None, [basis]), *_about_the_gpus(plan, gpus),
    ], [_nodes_table(by_nodes), Table('Longest jobs', ('job', 'start', 'end', 'CPUs', 'memory'), [
        (job.label, seconds(start), seconds(end), count(job.needs.cpus), size(job.needs.memory_bytes or None))
        for job, start, end, _ in longest], 15)])


def _node_sizes(by_nodes: Mapping[int, float]) -> list[dict[str, Any]]:
    return [{'nodes': number, 'test_seconds': test} for number, test in by_nodes.items()]


def _nodes_table(by_nodes: Mapping[int, float], seconds: Callable[[float], Amount] = seconds) -> Table:
    return Table("The time on more nodes, with 'eb-pytorch test --jobs'", ('nodes', 'tests'),
                 [(count(number), seconds(test)) for number, test in by_nodes.items()])


def _about_the_gpus(plan: Plan, gpus: Gpus | None) -> list[str]:
    if gpus and gpus.obstacle:
        return [f"The suites keep PyTorch's own order: {gpus.obstacle}."]
    if gpus and gpus.amount:
        return [f'GPUs: {gpus}, each shared by up to {plan.capacity.gpu_width} suites, which are assumed not to slow '
                'one another.']
    return ['There is no GPU, so the CUDA tests are skipped.'] if gpus else []


def status_data(status: Status) -> dict[str, Any]:
    return {
        'id': status.run.header.id, 'name': status.run.header.name, 'host': status.run.header.host,
        'step': status.step, 'done': status.done, 'total': status.total,
        'running': list(dict.fromkeys(part.suite for part, _ in status.running)),
        'idle': list(dict.fromkeys(part.suite for part, _ in status.running if part.idle)),
        'failed': status.failed, 'eta_seconds': status.eta_seconds, 'eta_source': status.eta_source,
        'cases': (cases := _cases(status)) and {'done': cases.ended, 'left': cases.left},
        'compile': status.compile and {'done': status.compile.done, 'total': status.compile.total},
        'gpus': [{'busy': busy, 'memory_bytes': used, 'running': _suites_on(number, status)}
                 for number, (busy, used) in enumerate(_state_of_the_gpus(status.run))],
    }


def _cases(status: Status) -> Cases | None:
    return status.run.cases if status.step == 'test' else None


def _state_of_the_gpus(run: Run) -> Sequence[tuple[float | None, int | None]]:
    last = next((sample for sample in reversed(run.samples) if sample.gpus_busy), None)
    return (list(zip(last.gpus_busy or (), last.gpus_memory_bytes or ())) if last
            else [(None, None)] * min(MOST_GPUS, run.facts.gpus or 0))


def _suites_on(gpu: int, status: Status) -> list[str]:
    return [part.suite for part, _ in status.running if part.gpu == gpu]


def status_document(statuses: Sequence[Status]) -> Document:
    sentences, tables = [], []
    for status in statuses:
        header = status.run.header
        progress = '' if status.total is None else f', {status.done} of {status.total} suites done'
        if cases := _cases(status):
            progress += f' ({cases.ended:,} cases done, {cases.left:,} left in the suites that have begun)'
        if state := status.compile:
            progress = f', {state.done} of {state.total or "?"} files done'
        left = ('The time left is not known yet.' if status.eta_seconds is None else
                f'About {units.duration(status.eta_seconds)} left ({status.eta_source or "all suites have run"}).')
        sentences.append(f'{header.name}, run {header.id} on {header.host}: '
                         f'{status.step or "first"} step{progress}. {left}')
        if status.failed:
            sentences.append(f'Failures so far: {units.some_of(status.failed, 10)}.')
        if status.run.facts.gpus == 0:
            sentences.append(NO_GPU_MARK)
        tables.append(Table(f'GPUs of {header.id}', ('GPU', 'busy', 'memory in use', 'suites'), [
            (count(number), Amount('-' if busy is None else f'{busy:.0%}', busy), size(used),
             count(len(_suites_on(number, status))))
            for number, (busy, used) in enumerate(_state_of_the_gpus(status.run))]))
        left_in = dict(zip(cases.parts, cases.left_in_parts)) if cases else {}
        tables.append(Table(f'Running in {header.id}', ('suite', 'for', 'state', 'cases left'), [
            (label_of(part), seconds(elapsed), 'idle' if part.idle else 'busy', count(left_in.get(part.number)))
            for part, elapsed in status.running]))
    return Document('', sentences or ['No install is running.'], tables)


def advice_data(advice: Advice) -> dict[str, Any]:
    cpus, gibibytes = advice.chosen.cpus, max(1, advice.chosen.memory_bytes // units.GIB)
    gpus = advice.gpus.amount if advice.gpus else 0
    return {
        'cpus': cpus, 'memory_bytes': advice.chosen.memory_bytes, 'time_limit_seconds': advice.time_limit_seconds,
        'max_jobs': advice.max_jobs, 'gpus': gpus,
        'gpu_sizes': [{'gpus': number, 'test_seconds': test} for number, test in advice.test_seconds_by_gpus.items()],
        'node_sizes': _node_sizes(advice.test_seconds_by_nodes),
        'sbatch': f'sbatch --nodes=1 --ntasks=1 --cpus-per-task={cpus} --mem={gibibytes}G '
                  + f'--gres=gpu:{gpus} ' * bool(gpus) + f'--time={units.slurm_time(advice.time_limit_seconds)}'
                  + ' --requeue --open-mode=append' * bool(advice.requeues),
        # eb has no option for memory or GPUs, but sbatch reads these variables.
        'eb_job': f'SBATCH_GRES=gpu:{gpus} ' * bool(gpus) +
                  f'SBATCH_MEM_PER_NODE={gibibytes}G {_requeueing(advice)}eb --job --job-cores={cpus} '
                  f'--job-max-walltime={math.ceil(advice.time_limit_seconds / 3600)} --max-parallel={advice.max_jobs}',
        'range_seconds': advice.range_of(advice.chosen.total_seconds), 'requeue': advice.requeues,
        'stock_range_seconds': advice.stock_seconds and advice.range_of(advice.stock_seconds),
        'sizes': [one._asdict() for one in advice.sizes], 'sources': advice.sources, 'notes': advice.notes,
    }


def sbatch_line(advice: Advice) -> str:
    """Return the command that submits an install as advised, with dots for eb's other arguments."""
    return f"{advice_data(advice)['sbatch']} --wrap '{_requeueing(advice)}eb --max-parallel={advice.max_jobs} ...'"


def _requeueing(advice: Advice) -> str:
    return f'EB_PYTORCH_REQUEUE={advice.requeues} ' if advice.requeues else ''


def time_of_the_install(advice: Advice) -> str:
    """Return the sentences that say how long the install takes, and how sure that is."""
    ours, stock = (seconds and units.span(*advice.range_of(seconds))
                   for seconds in (advice.chosen.total_seconds, advice.stock_seconds))
    return (f'The install is estimated to take {ours} on {units.plural(advice.chosen.cpus, "CPU")}'
            + (f', against {stock} without the plugin.' if stock else '.')
            + ('' if advice.is_measured else ' That was not measured on this machine, and machines differ fourfold.'))


def advice_document(advice: Advice, name: str | None) -> Document:
    chosen, data = advice.chosen, advice_data(advice)

    def seconds(value: float | None) -> Amount:
        return Amount('-' if value is None else units.span(*advice.range_of(value)), value)

    return Document('', [
        f'For {name or "a typical PyTorch, as no run is recorded"}, ask for {units.plural(chosen.cpus, "CPU")}, '
        + f'{units.plural(data["gpus"], "GPU")}, ' * bool(data['gpus']) +
        f'{units.size(chosen.memory_bytes)} and {units.duration(advice.time_limit_seconds)}.',
        time_of_the_install(advice),
        f'    {sbatch_line(advice)}', f'    {data["eb_job"]} ...',
        *advice.notes,
    ], [
        Table('The time by number of CPUs', ('CPUs', 'memory', 'build', 'tests', 'total', 'against the advice'), [
            (count(one.cpus), size(one.memory_bytes), seconds(one.build_seconds), seconds(one.test_seconds),
             seconds(one.total_seconds), Amount(f'{one.total_seconds / (chosen.total_seconds or 1) - 1:+.0%}', None))
            for one in advice.sizes]),
        Table(f'The time by number of GPUs, with {chosen.cpus} CPUs', ('GPUs', 'tests', 'against the advice'), [
            (count(number), seconds(test), Amount(f'{test / (chosen.test_seconds or 1) - 1:+.0%}', None))
            for number, test in advice.test_seconds_by_gpus.items()]),
        _nodes_table(advice.test_seconds_by_nodes, seconds),
        Table('Where the estimates come from', ('estimate', 'source'), list(advice.sources.items())),
    ])
