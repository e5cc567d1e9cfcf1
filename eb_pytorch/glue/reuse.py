"""Tie the kept test results to one install: identify its build, say what will be reused, and clear up after success."""
from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

from eb_pytorch.errors import Guard, Say
from eb_pytorch.glue import describe, given
from eb_pytorch.glue.build_step import BuildStep
from eb_pytorch.glue.witness import Witness
from eb_pytorch.records.store import Store
from eb_pytorch.resume import preview
from eb_pytorch.resume.kept import KeptResults
from eb_pytorch.settings import Settings


class Reuse:
    """It does nothing until `begin`, or after a fault: a build that was seen only in part has no identity."""

    def __init__(self, block: Any, say: Say, guard: Guard) -> None:
        self._block, self._say, self._guard = block, say, guard
        self._witness: Witness | None = None
        self._kept: KeptResults | None = None

    def begin(self, acl: str, build_step: BuildStep | None, user_environment: Mapping[str, str]) -> None:
        if build_step:  # or nobody sees what goes into the compile
            with self._witnessing():
                self._witness = Witness(self._block, acl, build_step.inputs, user_environment)

    @contextmanager
    def building(self, settings: Settings) -> Iterator[None]:
        with ExitStack() as stack:
            with self._witnessing():
                if self._witness:
                    built = self._witness.look_at_the_source()
                    with self._guard('tell what will be reused', 'The test step says what it reuses'):
                        excluded = ' '.join(given.excluded_tests(self._block)).split()
                        for line in preview.lines(settings.store, describe.name(self._block), built, excluded,
                                                  settings.resume):
                            self._say(line)
                    stack.enter_context(self._witness.noting_the_build())
            yield

    def before_the_tests(self) -> None:
        with self._witnessing():
            if self._witness:
                self._witness.look_at_the_tests()

    def testing(self) -> AbstractContextManager[None]:
        return self._witness.noting_the_tests() if self._witness else nullcontext()

    def open(self, settings: Settings, run_id: str | None) -> KeptResults | None:
        with self._witnessing():
            if self._witness and run_id:
                self._kept = KeptResults(settings.store, describe.name(self._block), self._witness.whole_identity(),
                                         run_id, self._block.installdir)
        return self._kept

    def installed(self, store: Store) -> None:
        with self._guard('remove the test results that it kept for resuming', 'They stay in the store'):
            if self._kept:
                self._kept.clear(store.is_running)

    @contextmanager
    def _witnessing(self) -> Iterator[None]:
        with self._guard('keep the test results of this build', 'They are neither kept nor reused'):
            try:
                yield
            except Exception:
                self._witness = None
                raise
