"""The bench command: time a torch, alone or against another."""
from __future__ import annotations

import os
from argparse import Namespace

from eb_pytorch import settings
from eb_pytorch.bench import timing
from eb_pytorch.bench.torches import Finder
from eb_pytorch.cli import common
from eb_pytorch.machine import limits
from eb_pytorch.report import exports, of_speed


def bench(arguments: Namespace) -> None:
    common.check_the_output(arguments)
    finder = Finder(os.environ, os.getcwd(), timing.WHOLE.most_seconds)
    torches = [finder.find(name) for name in (arguments.torch, arguments.against) if name is not None]
    cpus = settings.load(os.environ).cpus or min(limit.amount for limit in limits.probe(os.environ).cpus)
    result = timing.measure(torches, cpus, True, timing.WHOLE)

    def page() -> str:
        from eb_pytorch.report import html
        return html.of_speed(of_speed.document(result), result)

    common.show(arguments, lambda: of_speed.data(result), lambda: of_speed.document(result), html=page,
                csv=lambda: exports.as_csv(of_speed.CSV_COLUMNS, map(of_speed.workload_data, result.timings)))
