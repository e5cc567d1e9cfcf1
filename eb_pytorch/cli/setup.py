"""Commands for before an install: path, budget and demo."""
from __future__ import annotations

import os
import shlex
import shutil
import sys
import tempfile
from argparse import Namespace
from pathlib import Path

from eb_pytorch import paths, settings, units
from eb_pytorch.cli import common, main, output
from eb_pytorch.compiling import ninja, options
from eb_pytorch.errors import UserError
from eb_pytorch.machine import budget, gpus, limits, nvidia
from eb_pytorch.planning import decisions
from eb_pytorch.records import model
from eb_pytorch.report.document import Document


def path(arguments: Namespace) -> None:
    known = {'easyblock': paths.EASYBLOCK, 'hooks': paths.HOOKS, 'easyconfigs': paths.EASYCONFIGS}
    output.say(str(known[arguments.what]))


def show_budget(arguments: Namespace) -> None:
    chosen = settings.load(os.environ)
    found = limits.probe(os.environ, Path(arguments.root) if arguments.root else None)
    found = limits.without_gpu_memory(found, () if arguments.root else nvidia.devices() or ())
    wanted, most = (settings.parse_named(name, os.environ[name], units.parse_count) if os.environ.get(name) else None
                    for name in ('EASYBUILD_PARALLEL', 'EASYBUILD_MAX_PARALLEL'))
    most = arguments.max_parallel or most or budget.DEFAULT_MAX_PARALLEL
    written = options.by_name(map(options.quoted, chosen.custom_opts))
    own = (gpus.declared(*arguments.gpus) if arguments.gpus else
           gpus.probe(os.environ, chosen.gpus) if arguments.cuda or chosen.gpus else None)
    decided = decisions.decide(decisions.Situation(
        chosen, found, budget.Parallelism(min(wanted or found.visible_cpus, most), wanted, most), os.environ,
        max_jobs_in_custom_opts=written.get('MAX_JOBS', ''), gpus=own,
        compiles_one_by_one=ninja.is_the_generator({**os.environ, **written}, found=True)))
    result, our_order = decided.budget, decided.mode == model.PARALLEL
    reasons = [*result.reasons(our_order), *filter(None, [decided.why_this_mode])]
    for warning in (*decided.warnings, *settings.misspellings(os.environ)):
        common.warn(warning)
    common.show(arguments, lambda: {
        'cpus': result.cpus.amount, 'memory_bytes': result.memory.amount, 'max_jobs': result.max_jobs.amount,
        'bound_max_jobs': result.bound.amount, 'gpus': own and own.amount,
        'gpu_memory_bytes': own.memory_bytes or None if own else None,
        'suites_per_gpu': own.width(result.slots.amount) if own and own.amount and our_order else None,
        'suite_max_jobs': result.suite_max_jobs(our_order), 'reasons': [*reasons, *decided.warnings],
    }, lambda: Document('', reasons))


def demo(arguments: Namespace) -> int:
    from eb_pytorch import demo
    try:
        folder = Path(arguments.folder or tempfile.mkdtemp(prefix='eb-pytorch-demo-')).resolve()
        try:
            store = demo.install_twice(folder, output.say)
        finally:
            if not arguments.folder:
                demo.remove_all_but_the_results(folder)
    except OSError as error:
        raise UserError(f'The demo cannot write its files ({error}). Give a --folder with 2 GB free.') from None
    # The user's own settings have no part in the demo.
    for name in [name for name in os.environ if name.startswith(settings.PREFIX)]:
        del os.environ[name]
    os.environ['EB_PYTORCH_STORE'] = str(store)
    both = ' '.join(summary.header.id for summary in common.open_store().summaries()[-2:])
    for command in ('report', f'compare {both}'):
        output.say(f'\n$ eb-pytorch {command}')
        if status := main(command.split()):
            return status
    output.say(f'\nThe two runs are kept. Try these on them:\n\n    export EB_PYTORCH_STORE={shlex.quote(str(store))}')
    program = 'eb-pytorch' if shutil.which('eb-pytorch') else shlex.quote(shutil.which(sys.argv[0]) or 'eb-pytorch')
    for command in (*demo.COMMANDS_TO_TRY, f'compare {both} -o compare.html'):
        output.say(f'    {program} {command}')
    return 0
