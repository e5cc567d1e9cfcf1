"""Run probes and checks so that one which fails or hangs costs only its own answer."""
from __future__ import annotations

import threading
import time
from collections.abc import Mapping
from typing import Callable, TypeVar

from eb_pytorch import units
from eb_pytorch.records import model
from eb_pytorch.records.model import Check

LONGEST_SECONDS = 10.0
Answer = TypeVar('Answer')


def answers(questions: Mapping[str, Callable[[], Answer]],
            seconds: float = LONGEST_SECONDS) -> dict[str, Answer | Check]:
    """Call all the functions at once. One that raises or takes too long gets an `unknown` check for its answer."""
    found: dict[str, Answer | Check] = {
        name: Check(name, model.UNKNOWN, f'The check gave no answer in {units.duration(seconds)}.')
        for name in questions}

    def ask(name: str) -> None:
        try:
            found[name] = questions[name]()
        except Exception as error:
            found[name] = Check(name, model.UNKNOWN, f'The check itself failed ({type(error).__name__}: {error}).')

    # Not a pool, which would be waited for at the exit: a call on a dead file server never returns.
    threads = [threading.Thread(target=ask, args=[name], name='eb-pytorch check', daemon=True) for name in questions]
    for thread in threads:
        thread.start()
    give_up = time.monotonic() + seconds
    for thread in threads:
        thread.join(max(0.0, give_up - time.monotonic()))
    return dict(found)
