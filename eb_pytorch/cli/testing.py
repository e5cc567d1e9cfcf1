"""The test command: run an easyconfig's test step on the module that is installed."""
from __future__ import annotations

import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from pathlib import Path

from eb_pytorch import exchange, settings, units
from eb_pytorch.analysis import repeat, triage
from eb_pytorch.cli import common, output, through_eb
from eb_pytorch.errors import UserError
from eb_pytorch.exchange import Answer, Order
from eb_pytorch.machine import slurm
from eb_pytorch.records import attachments, model
from eb_pytorch.records.store import Store, new_id
from eb_pytorch.torchtests import case_lists, rules

COULD_NOT_START = 2


def test(arguments: Namespace) -> int:
    has_stock_runner = settings.load(os.environ).runner == 'stock'
    if arguments.jobs and (arguments.case or arguments.failed or arguments.build or has_stock_runner):
        raise UserError('--jobs does not go with --case, --failed, --build or EB_PYTORCH_RUNNER=stock. Drop one.')
    if arguments.suites and not arguments.build and all(map(rules.needs_the_build_folder, arguments.suites)):
        raise UserError(f'{units.some_of(arguments.suites)}: not run, as that needs the build folder. Add --build.')
    asked = through_eb.ask(arguments.easyconfig, arguments.eb_options)
    answer, store = asked.answer, common.open_store()
    if not (answer.is_installed or arguments.build):
        raise UserError(f'The module {answer.module} is not installed, so there is nothing to test. Install it with '
                        f"'eb {through_eb.file_name(arguments.easyconfig)} --skip-test-step', or add --build to test a "
                        'torch that is compiled for this alone.')
    cases = [*map(case_lists.pattern_of, arguments.case), *(_last_failures(store, answer) if arguments.failed else ())]
    if arguments.failed and not cases:
        output.say(f'No test failed in the last run of {answer.name}.')
        return 0
    suites = arguments.suites or sorted({_suite_of(case, store, answer) for case in cases})
    eb_arguments = list(repeat.from_any_folder([through_eb.file_name(arguments.easyconfig), *arguments.eb_options],
                                               os.getcwd()))
    words = ['test', eb_arguments[0], *(['--suites', *suites] if arguments.suites else []),
             *(f'--case={case}' for case in arguments.case), *['--failed'] * arguments.failed,
             *['--build'] * arguments.build]
    if arguments.jobs:
        return _in_slurm_jobs(arguments, answer, words, eb_arguments[1:])
    of_eb = ['--', *repeat.without_secrets(eb_arguments[1:])] if arguments.eb_options else []
    order = Order('', shlex.join(['eb-pytorch', *words, *of_eb]), eb_arguments, suites, cases, bool(arguments.case),
                  arguments.build, arguments.group, not arguments.no_verdict)
    status = _run_eb(order, answer, () if asked.is_plugin_active else through_eb.WITH_OURS)
    if not (order.gives_verdict or status):  # no work is left, and the last job would wait for one that never starts
        slurm.cancel_waiting_tasks(os.environ)
    return status


def _last_failures(store: Store, answer: Answer) -> list[str]:
    runs = store.runs(one for one in store.newest_first() if one.header.name == answer.name)
    last = next((run for run in runs if run.suites and not run.header.is_a_helper and not run.facts.is_one_look), None)
    if not last:
        raise UserError(f'{store.folder} has no run of {answer.name} with tests. Leave out --failed.')
    return [case_lists.id_of(suite, finding.case) for suite, finding, _ in
            triage.failures_of(last, attachments.findings(last)) if suite and finding.status != model.FLAKY]


def _suite_of(case: str, store: Store, answer: Answer) -> str:
    """Return the suite of a case. If its id does not tell, that is the one in which it has failed."""
    if suite := case_lists.suite_of(case):
        return suite
    runs = store.recent(answer.name, 8)
    for failure in (one for run in runs for one in triage.failures_of(run, attachments.findings(run))):
        if failure.suite and failure.finding.case == case:
            return failure.suite
    raise UserError(f'{case!r} does not tell its suite. Give an id as in test_nn::TestNN.test_to, or add --suites.')


def _run_eb(order: Order, answer: Answer, ours: tuple[str, ...]) -> int:
    """Run eb up to its test step. Its installation folder is a private one, so that it cannot touch the real one."""
    has_room = os.access(answer.build_path, os.W_OK)
    folder = Path(tempfile.mkdtemp(prefix='eb-pytorch-test-', dir=answer.build_path if has_room else None))
    order = order._replace(folder=str(folder))
    exchange.write(order, folder / 'order.json')
    of_the_module = {} if order.compiles else {'EB_PYTORCH_CCACHE': 'off',
                                               **({} if answer.has_acl else {'EB_PYTORCH_ACL': 'off'})}
    environment = {**os.environ, **of_the_module, 'MODULEPATH': answer.module_path,
                   exchange.ORDER_VARIABLE: str(folder / 'order.json')}
    try:
        with subprocess.Popen(['eb', *order.eb_arguments, *ours, '--rebuild', '--stop=test', '--ignore-locks',
                               '--disable-job', '--disable-skip-test-step',
                               f'--buildpath={folder}/build', *through_eb.private_paths(folder / 'install')],
                              env=environment) as eb:
            for number in (signal.SIGTERM, signal.SIGINT):
                signal.signal(number, lambda given, _: eb.send_signal(given))
        return 0 if not eb.returncode else 1 if order.verdict_mark.exists() else COULD_NOT_START
    finally:
        _remove_all_but_the_log(folder)


def _remove_all_but_the_log(folder: Path) -> None:
    """eb has told the user that its log is in the build folder."""
    logs = list(folder.glob('build/*/*/*/easybuild/*.log*'))
    staying = {*logs, *(parent for log in logs for parent in log.parents)}
    for path in [child for parent in staying if parent.is_dir() and parent.is_relative_to(folder)
                 for child in parent.iterdir() if child not in staying] if logs else [folder]:
        shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink()


def _in_slurm_jobs(arguments: Namespace, answer: Answer, words: list[str], eb_options: list[str]) -> int:
    """Submit the jobs that share the suites and the one that gives the verdict, and wait for that."""
    group = new_id(time.time(), os.urandom(4).hex())
    options = [*[f'--cpus-per-task={answer.job_cores}'] * bool(answer.job_cores), *arguments.sbatch]
    if answer.is_gpu_build and 'gpu' not in ' '.join([*options, *(name.lower() + value for name, value in
                                                                  os.environ.items() if name.startswith('SBATCH_G'))]):
        options.append('--gres=gpu:1')
    if not (arguments.sbatch or answer.job_cores):
        common.warn("Each job gets Slurm's default, which may be one CPU. Pass --sbatch with what 'eb-pytorch advise' "
                    'asks for.')

    def job(*own: str) -> list[str]:
        command = [sys.executable, '-m', 'eb_pytorch', *words, f'--group={group}', *own, '--', *eb_options]
        return [f'--job-name={answer.name}-test', *options, f'--wrap=exec {shlex.join(command)}']

    array = slurm.submit(f'--array=1-{arguments.jobs}', *job('--no-verdict'))
    output.say(f'Slurm job {array} has {arguments.jobs} tasks that share the suites. One more job then runs what is '
               "missing and gives the verdict. 'eb-pytorch status' shows them. They go on if you stop this command.")
    status = subprocess.run(['sbatch', '--wait', f'--dependency=afterany:{array}', *job()]).returncode
    store = common.open_store()
    last = next((one for one in store.newest_first() if one.header.group == group and not one.header.is_a_helper), None)
    if not last:
        raise UserError(f'The last job gave no verdict. See its output, and that of job {array}, in slurm-*.out.')
    output.say(f"The test step has {'passed' if not status else 'not passed'}. 'eb-pytorch report {last.header.id}' "
               'has it all.')
    return int(bool(status))
