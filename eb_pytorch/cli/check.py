"""The check command: all that can be known before an install."""
from __future__ import annotations

from argparse import Namespace

from eb_pytorch import exchange, units
from eb_pytorch.cli import common, planning, through_eb
from eb_pytorch.records import model
from eb_pytorch.records.model import Check
from eb_pytorch.report import of_plans
from eb_pytorch.report.document import Document, Snippet, Table

USUAL_EASYCONFIG = 'PyTorch-2.9.1-foss-2024a.eb'
INACTIVE = ('eb does not use the plugin. Set EASYBUILD_USE_ENTRYPOINTS=1, or pass '
            '--include-easyblocks=$(eb-pytorch path easyblock) --hooks=$(eb-pytorch path hooks).')


def check(arguments: Namespace) -> int:
    store = common.open_store()
    easyconfig = arguments.easyconfig or next((one.header.name for one in store.of_pytorch()), USUAL_EASYCONFIG)
    answer, is_active = through_eb.ask(easyconfig, arguments.eb_options, with_checks=True)
    advice = planning.advice_for(store, planning.latest_or_first_run(store, answer), answer.excluded, arguments.cpus,
                                 arguments.memory)
    line = of_plans.sbatch_line(advice)
    time = (f'{of_plans.time_of_the_install(advice)} Source of the build time: {advice.sources["build time"]}. '
            + (f'Sources of the test times: {advice.sources["suites"]}.' if 'suites' in advice.sources else '')).strip()
    plugin = Check('plugin', model.OK, 'eb uses the plugin.') if is_active else Check('plugin', model.WARNING, INACTIVE)
    checks = [plugin, *answer.checks]
    warnings = sum(one.status == model.WARNING for one in checks)
    shown = [one for one in checks if (one.check, one.status) != (exchange.PATCH, model.OK)]
    common.show(
        arguments, lambda: [one._asdict() for one in (*checks, Check('time', model.OK, time),
                                                      Check('Slurm', model.OK, line))],
        lambda: Document(f'{answer.name}: {units.plural(warnings, "warning")}', [time, 'Ask Slurm for:', Snippet(line)],
                         [Table('', ('check', 'status', ''), shown)]))
    return int(warnings > 0)
