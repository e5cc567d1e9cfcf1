"""The test command: run an easyconfig's test step on the module that is installed."""
from __future__ import annotations

import os
import shlex
import sys
import time
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from eb_pytorch import units
from eb_pytorch.analysis import repeat, triage
from eb_pytorch.analysis.triage import Failure
from eb_pytorch.cli import against, common, ordering, output, through_eb
from eb_pytorch.errors import UserError
from eb_pytorch.exchange import Answer, Order
from eb_pytorch.machine import sbatch, slurm
from eb_pytorch.records import attachments, model
from eb_pytorch.records import store as records
from eb_pytorch.records.model import Run
from eb_pytorch.records.store import Store
from eb_pytorch.torch_side.eb_pytorch_choice import Patterns
from eb_pytorch.torchtests import case_lists, rules


def test(arguments: Namespace) -> int:
    _refuse_what_does_not_go_together(arguments)
    answer, is_plugin_active = through_eb.ask(arguments.easyconfig, arguments.eb_options)
    if answer.kind == model.DOWNSTREAM:
        raise UserError(f'{answer.name} does not build PyTorch from source. Name an easyconfig that does.')
    store, can_run_here = Store(Path(answer.store), common.warn), answer.is_installed or arguments.build
    if not (can_run_here or (arguments.against and (arguments.failed or arguments.case))):
        raise UserError(f'The module {answer.module} is not installed, so there is nothing to test. Install it with '
                        f"'eb {through_eb.file_name(arguments.easyconfig)} --skip-test-step', or add --build to test a "
                        'torch that is compiled for this test alone.')
    cases = list(map(case_lists.pattern_of, arguments.case))
    earlier = _last_failures(store, answer) if arguments.failed or not can_run_here else []
    if arguments.failed:
        cases += [case_lists.id_of(one.suite or '', one.finding.own_case) for _, one in earlier]
    if arguments.failed and not cases:
        output.say(f'No test failed in the last run of {answer.name}.')
        return 0
    eb_arguments = list(repeat.from_any_folder([through_eb.file_name(arguments.easyconfig), *arguments.eb_options],
                                               os.getcwd()))
    words = ['test', eb_arguments[0], *_own_options(arguments)]
    if arguments.jobs:
        return _status_of(_run_in_slurm_jobs(arguments, answer, words, eb_arguments[1:]))
    of_eb = ['--', *repeat.without_secrets(eb_arguments[1:])] if arguments.eb_options else []
    order = Order('', shlex.join(['eb-pytorch', *words, *of_eb]), eb_arguments, answer.module_path,
                  _suites_to_run(arguments.suites, cases, store, answer), cases, shows_output=bool(arguments.case),
                  compiles=arguments.build, uses_installed_skips=not arguments.no_installed_skips,
                  group=arguments.group, gives_verdict=not arguments.no_verdict, in_order=arguments.in_order)
    ours = () if is_plugin_active else through_eb.WITH_OURS
    comparison = arguments.against and against.Comparison(arguments.against, answer)
    sources = list({run.header.id: run for run, _ in earlier}.values())
    if not can_run_here:
        comparison.make(_among(earlier, cases, answer), sources, order, ours)
        return 1
    runs = _run_eb(order, answer, ours)
    if not order.gives_verdict:
        return _end_a_helper(runs)
    status = _status_of(runs)
    if comparison:
        comparison.make([one for run in runs for one in triage.lasting_failures(run)], [*sources, *runs], order, ours)
    return status


def _refuse_what_does_not_go_together(arguments: Namespace) -> None:
    if arguments.jobs and (arguments.case or arguments.failed or arguments.build or arguments.against):
        raise UserError('--jobs does not go with --case, --failed, --build or --against. Leave one of them out.')
    if arguments.in_order and (not arguments.case or arguments.against):
        raise UserError('--in-order needs --case, and does not go with --against.')
    if not arguments.build and (programs := list(filter(rules.needs_the_build_folder, arguments.suites))):
        raise UserError(f'The C++ tests need the build folder, so they cannot run on a module: '
                        f'{units.some_of(programs)}. Leave them out, or add --build.')


def _among(earlier: Sequence[tuple[Run, Failure]], cases: Sequence[str], answer: Answer) -> list[Failure]:
    """Return the recorded failures of these cases, which cannot be run here again."""
    chosen = Patterns(cases)
    found = [one for _, one in earlier
             if chosen.matching(*case_lists.id_of(one.suite or '', one.finding.own_case).split('::', 1))]
    if not found:
        raise UserError(f'The module {answer.module} is not installed, and {units.some_of(cases)} did not fail in '
                        'the last run. Add --build to run it here too.')
    return found


def _own_options(arguments: Namespace) -> list[str]:
    switches = {'--failed': arguments.failed, '--build': arguments.build, '--in-order': arguments.in_order,
                '--no-installed-skips': arguments.no_installed_skips}
    return [*(['--suites', *arguments.suites] if arguments.suites else []),
            *(f'--case={case}' for case in arguments.case), *(name for name, is_on in switches.items() if is_on)]


def _status_of(runs: Sequence[Run]) -> int:
    """Return the exit status, from the recorded verdict and from nothing else. Raise UserError without a verdict."""
    if not runs:
        raise UserError("The tests did not start, so there is no verdict. eb's output above says why.")
    if run := next((run for run in runs if not run.facts.verdict), None):
        raise UserError(f'There is no verdict. Run {run.header.id} ended without one: '
                        f'{run.end.reason or "eb did not run the test step."}')
    run = next((run for run in runs if run.facts.verdict != model.PASSED), runs[-1])
    output.say(f"The test step has {run.facts.verdict}. 'eb-pytorch report {run.header.id}' has the details.")
    return int(run.facts.verdict != model.PASSED)


def _end_a_helper(runs: Sequence[Run]) -> int:
    if not runs or any(run.end.status != model.SUCCESS for run in runs):
        return 2
    slurm.cancel_waiting_tasks(os.environ)  # no work is left, and the last job would wait for them
    return 0


def _last_failures(store: Store, answer: Answer) -> list[tuple[Run, Failure]]:
    """Return the failures from the last run of each suite. A test of chosen suites speaks only for those."""
    cases, seen = list[tuple[Run, Failure]](), set[str]()
    for run in store.runs(store.called(answer.name)):
        if run.suites and not run.header.is_a_helper and not run.facts.is_one_look:
            failed = _failures_of(run, is_the_last=not seen)
            cases += [(run, one) for one in failed if one.suite not in seen]
            seen.update(run.suites)
            if not (run.header.kind == model.TEST and run.has_chosen_tests):
                break
    if not seen:
        raise UserError(f'{store.folder} has no run of {answer.name} with tests. Leave out --failed.')
    return cases


def _failures_of(run: Run, is_the_last: bool) -> list[Failure]:
    failures = triage.lasting_failures(run)
    if nameless := [one.finding.case or '' for one in failures if not one.suite]:
        raise UserError(f'Run {run.header.id} does not tell the suite of {units.some_of(nameless)}. Name the cases '
                        'with --case, and their suites with --suites.')
    if is_the_last and not failures and (run.unfinished_suites() or run.facts.verdict == model.FAILED):
        raise UserError(f'The last run, {run.header.id}, names no failed test, but it has not passed either. Leave '
                        'out --failed, and set EB_PYTORCH_RESUME=1 to reuse what has passed.')
    return failures


def _suites_to_run(given: Sequence[str], cases: Sequence[str], store: Store, answer: Answer) -> list[str]:
    """Return the suites that are given, and those of the cases. A case with no suite in its id is in a given one."""
    of_cases = {case_lists.suite_of(case) or ('' if given else _suite_that_failed(case, store, answer))
                for case in cases}
    if cases and '' not in of_cases and (unused := [suite for suite in given if suite not in of_cases]):
        raise UserError(f'Only the chosen cases run, and none of them is in {units.some_of(unused)}. Test that with '
                        '--suites in a command of its own.')
    return [*given, *sorted(of_cases - {'', *given})]


def _suite_that_failed(case: str, store: Store, answer: Answer) -> str:
    runs = store.recent(answer.name, 8)
    for failure in (one for run in runs for one in triage.failures_of(run, attachments.findings(run))):
        if failure.suite and failure.finding.case == case:
            return failure.suite
    raise UserError(f'{case!r} does not name its suite. Give an id such as test_nn::TestNN.test_to, or add --suites.')


def _run_eb(order: Order, answer: Answer, ours: tuple[str, ...]) -> list[Run]:
    """Run eb up to its test step, and return its records. It gets a private installation folder."""
    # PyTorch's own loop never splits a file.
    with ordering.carried_out(order, answer, ours, {'EB_PYTORCH_RUNNER': 'stock'} if order.in_order else {}) as done:
        return [records.read(Path(os.fsdecode(name))) for name in done.list_of_records.read_bytes().split(b'\0')[:-1]]


def _run_in_slurm_jobs(arguments: Namespace, answer: Answer, words: list[str], eb_options: list[str]) -> list[Run]:
    """Submit the jobs that share the suites and the one that gives the verdict. Return the record of that one."""
    group = records.new_id(time.time(), os.urandom(4).hex())
    cores = [f'--cpus-per-task={answer.job_cores}'] if answer.job_cores else []
    options = sbatch.with_what_is_needed([f'--job-name={answer.name}-test', *cores, *arguments.sbatch], os.environ,
                                         answer.is_gpu_build)
    if not (arguments.sbatch or answer.job_cores):
        common.warn("Each job gets Slurm's default, which may be one CPU. Pass --sbatch with what 'eb-pytorch advise' "
                    'asks for.')

    def submit(*own: str, role: Sequence[str] = ()) -> tuple[str, list[str]]:
        command = [sys.executable, '-m', 'eb_pytorch', *words, f'--group={group}', *role, '--', *eb_options]
        return sbatch.submit([*options, *own, f'--wrap=exec {shlex.join(command)}'], os.environ)

    if answer.why_not_shared:
        output.say(f'The suites cannot be shared among jobs, so one job runs them all: {answer.why_not_shared}.')
        job, _ = submit('--wait')
    else:
        array, same_cluster = submit(f'--array=1-{arguments.jobs}', role=['--no-verdict'])
        output.say(f'Slurm job {array} has {arguments.jobs} tasks that share the suites. One more job then runs what '
                   "is missing and gives the verdict. 'eb-pytorch status' shows them. They continue if you stop this "
                   'command.')
        job, _ = submit('--wait', f'--dependency=afterany:{array}', *same_cluster)
    store = Store(Path(answer.store), common.warn)
    last = (one for one in store.newest_first() if one.header.group == group and not one.header.is_a_helper)
    for run in store.runs(last):
        return [run]
    raise UserError(f'There is no verdict: Slurm job {job} ended before it had started eb. It may have been cancelled. '
                    f'See slurm-{job}.out, and check that its node can write to {store.folder}.')
