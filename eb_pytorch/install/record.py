"""Describe an install in its record, and sum the record up when the install has ended."""
from __future__ import annotations

import os
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import eb_pytorch
from eb_pytorch.analysis import repeat, triage
from eb_pytorch.compiling import options
from eb_pytorch.compiling.libraries import ACL, MKL
from eb_pytorch.errors import is_from_a_signal
from eb_pytorch.install import test_command
from eb_pytorch.install.configure import Node
from eb_pytorch.install.values import Outputs, Request, Settled, Software
from eb_pytorch.machine import gpus, host
from eb_pytorch.machine.budget import Budget
from eb_pytorch.records import attachments, model
from eb_pytorch.records.model import Facts, Run
from eb_pytorch.report import of_disclosure, of_failures, text
from eb_pytorch.report.document import Document
from eb_pytorch.settings import SECRET

# The whole environment would hold tokens and passwords.
RECORDED_VARIABLES = ('MAX_JOBS', 'OMP_NUM_THREADS', 'OMP_WAIT_POLICY', 'TORCHINDUCTOR_COMPILE_THREADS',
                      'CUDA_VISIBLE_DEVICES', 'SLURM_JOB_PARTITION', 'SLURM_JOB_CONSTRAINTS')


def begin(folder: Path, name: str, out: Outputs, **header: Any) -> None:
    """Open the record of this run, and say where it is. `header` has the fields in which it differs from an install."""
    out.recorder.begin(folder, name, **header)
    if out.recorder.id:
        out.say(f'eb-pytorch records this run as {out.recorder.id} in {folder}')


def describe(settled: Settled, node: Node, environment: Mapping[str, str], out: Outputs) -> Facts:
    """Record what is built, with which options, and on what. Return that too."""
    request, budget, facts = settled.request, settled.decisions.budget, Facts()
    with out.guard('describe the build'):
        shown = {key: '(hidden)' if SECRET.search(key) else value
                 for key, value in build_options(request).items()}
        facts = with_the_common_facts(machine_facts(settled), request, budget, environment)._replace(
            pytorch=request.version, options=shown, driver=gpus.driver() or None,
            environment={key: environment[key] for key in RECORDED_VARIABLES if key in environment},
            acl=settled.fast.fact(ACL), mkl=settled.fast.fact(MKL) if settled.fast.library is MKL else None,
            build_filesystem=node.build_filesystem)
        out.recorder.add(facts)
    return facts


def with_the_common_facts(facts: Facts, software: Software | Request, budget: Budget,
                          environment: Mapping[str, str]) -> Facts:
    """Add what the record of any software says of its dependencies and of the job."""
    return facts._replace(
        easybuild=software.easybuild, plugin=eb_pytorch.__version__, toolchain=software.toolchain,
        dependencies=dict(software.dependencies), kernel=os.uname().release, system=host.operating_system(),
        job_id=host.job_id(environment), visible_cpus=budget.visible_cpus, cpus=budget.cpus.amount,
        memory_bytes=budget.memory.amount, parallel=budget.parallelism.actual, max_jobs=budget.max_jobs.amount)


def machine_facts(settled: Settled) -> Facts:
    """Return what the record says of the node's CPU and of the job's GPUs."""
    own = settled.decisions.budget.gpus
    return model.gpu_facts(own)._replace(cpu_model=host.cpu_model(),
                                         gpu=gpus.kinds_in_the_node() or (str(own) if own and own.amount else None))


def build_options(request: Request) -> dict[str, str]:
    """Return the options that shape the result, which MAX_JOBS does not."""
    return {name: value for name, value in {**options.by_name(request.custom_opts), **request.options}.items()
            if name != 'MAX_JOBS'}


def terms_of_the_verdict(request: Request) -> Facts:
    """Return the limit on failures, and the command that repeats this run."""
    words = repeat.without_secrets(repeat.from_any_folder(request.arguments, request.working_folder))
    return Facts(command=shlex.join(['eb', *words]), eb_arguments=words,
                 easyconfig=os.path.basename(request.easyconfig_file),
                 max_failed_tests=int(request.max_failed_tests), has_chosen_tests=test_command.chooses_tests(request),
                 has_excluded_tests=bool(re.search(r'(?m)^excluded_tests\s*=', request.easyconfig_text)))


def reason_for(error: BaseException) -> str:
    """Return why a run ended, for its record."""
    return 'eb was stopped by a signal' if is_from_a_signal(error) else str(getattr(error, 'msg', error))


def sum_up(run: Run, out: Outputs) -> str:
    """Tell the terminal how to go on after a failure. Return our section of eb's test report, in Markdown."""
    failures = triage.failures_of(run, attachments.findings(run))
    pointer = f"'eb-pytorch failures {run.header.id}' has each case, with its message and log."
    if run.tested_on_gpu is False and run.end.status == model.SUCCESS:
        out.warn(model.NOT_ON_A_GPU)
    if run.end.status == model.FAILED and run.suites:
        out.show(text.plain(Document('', [*of_failures.opening(run, failures), *[pointer] * bool(failures)])))
    elif failures:
        out.say(f'some tests failed, or passed only on a retry: {pointer}')
    return text.markdown(of_disclosure.document(run, failures))
