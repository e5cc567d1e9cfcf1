"""Start eb with an order to run its test step, in folders of its own."""
from __future__ import annotations

import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from eb_pytorch import exchange
from eb_pytorch.cli import through_eb
from eb_pytorch.exchange import Answer, Order


@contextmanager
def carried_out(order: Order, answer: Answer, ours: Sequence[str], settings: Mapping[str, str],
                output: IO[str] | None = None) -> Iterator[Order]:
    """Run eb to its end, and yield the order with its folder, which is removed afterwards."""
    has_room = os.access(answer.build_path, os.W_OK)
    folder = Path(tempfile.mkdtemp(prefix='eb-pytorch-test-', dir=answer.build_path if has_room else None))
    order = order._replace(folder=str(folder))
    exchange.write(order, folder / 'order.json')
    order.list_of_records.touch()
    environment = {**os.environ, **settings, 'MODULEPATH': answer.module_path,
                   exchange.ORDER_VARIABLE: str(folder / 'order.json')}
    if not order.compiles:
        # A module that was built with MKL loads its own imkl.
        environment.update({'EB_PYTORCH_CCACHE': 'off', 'EB_PYTORCH_MKL': 'off',
                            **({} if answer.has_acl else {'EB_PYTORCH_ACL': 'off'})})
    try:
        # With failures ignored, a case that may only have failed for running out of order is not checked.
        with subprocess.Popen(['eb', '--disable-ignore-test-failure', *order.eb_arguments, *ours, '--rebuild',
                               '--stop=test', '--ignore-locks', '--disable-job', '--disable-skip-test-step',
                               '--disable-fetch', f'--buildpath={folder}/build',
                               *through_eb.private_paths(folder / 'install')],
                              env=environment, stdout=output, stderr=output) as eb:
            for number in (signal.SIGTERM, signal.SIGINT):
                signal.signal(number, lambda given, _: eb.send_signal(given))
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, signal.default_int_handler)
        yield order
    finally:
        _remove_all_but_the_log(folder)


def _remove_all_but_the_log(folder: Path) -> None:
    """eb has told the user that its log is in the build folder."""
    logs = list(folder.glob('build/*/*/*/easybuild/*.log*'))
    staying = {*logs, *(parent for log in logs for parent in log.parents)}
    for path in [child for parent in staying if parent.is_dir() and parent.is_relative_to(folder)
                 for child in parent.iterdir() if child not in staying] if logs else [folder]:
        shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink()
