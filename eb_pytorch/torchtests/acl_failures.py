"""Tests that upstream knows to fail under the Arm Compute Library, and that stock skips on aarch64 without it."""
from __future__ import annotations

from typing import NamedTuple


class KnownFailure(NamedTuple):
    release: str
    suite: str
    cases: str
    source: str

    def __str__(self) -> str:
        return f'{self.suite} {self.cases} ({self.source})'

    @property
    def pattern(self) -> str:
        """The line for them on a skip list."""
        return f'{self.suite}::{self.cases}'


KNOWN = (
    # 54 variants. EasyBuild's patch skips them where oneDNN is absent, as it is on aarch64 without ACL.
    KnownFailure('2.9', 'inductor/test_cpu_select_algorithm', 'TestSelectAlgorithmCPU.test_int8_woq_mm_batch_size_*',
                 'PyTorch pull request 165643'),
)


def of_release(pytorch: str) -> list[KnownFailure]:
    return [known for known in KNOWN if f'{pytorch}.'.startswith(f'{known.release}.')]
