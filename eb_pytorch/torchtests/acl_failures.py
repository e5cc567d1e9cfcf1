"""Tests that upstream knows to fail under the Arm Compute Library."""
from __future__ import annotations

from typing import NamedTuple


class KnownFailure(NamedTuple):
    release: str
    suite: str
    cases: str | None
    """None for a suite that upstream excludes as a whole, without naming the cases or the cause."""
    source: str

    def __str__(self) -> str:
        return f'{self.suite} {self.cases} ({self.source})'

    @property
    def pattern(self) -> str:
        """The line for them on a skip list."""
        return f'{self.suite}::{self.cases}'


_EASYCONFIG = 'EasyBuild easyconfigs pull request 25726'
KNOWN = (
    # 54 variants. EasyBuild's patch skips them where oneDNN is absent, as it is on aarch64 without ACL.
    KnownFailure('2.9', 'inductor/test_cpu_select_algorithm', 'TestSelectAlgorithmCPU.test_int8_woq_mm_batch_size_*',
                 'PyTorch pull request 165643'),
    # It crashes, so its suite cannot be counted.
    KnownFailure('2.9', 'test_quantization', 'TestQuantizedOps.test_empty_batch', _EASYCONFIG),
    KnownFailure('2.9', 'nn/test_convolution', None, _EASYCONFIG),
    KnownFailure('2.9', 'test_dataloader', None, _EASYCONFIG),
)


def of_release(pytorch: str) -> list[KnownFailure]:
    return [known for known in KNOWN if f'{pytorch}.'.startswith(f'{known.release}.')]
