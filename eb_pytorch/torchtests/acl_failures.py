"""Tests that upstream knows to fail under the Arm Compute Library, and that stock skips on aarch64 without it."""
from __future__ import annotations

import re
from pathlib import Path
from typing import NamedTuple


class KnownFailure(NamedTuple):
    release: str
    suite: str
    test_class: str
    prefix: str
    source: str

    def __str__(self) -> str:
        return f'{self.suite} {self.test_class}.{self.prefix}* ({self.source})'


KNOWN = (
    # 54 variants. EasyBuild's patch skips them where oneDNN is absent, as it is on aarch64 without ACL.
    KnownFailure('2.9', 'inductor/test_cpu_select_algorithm', 'TestSelectAlgorithmCPU', 'test_int8_woq_mm_batch_size_',
                 'PyTorch pull request 165643'),
)
_MAIN = re.compile(rb'(?m)^if __name__ ==|\Z')
_SKIP = """
# Added by easybuild-pytorch.
def _skip_known_failures(test_class, prefix, reason):
    import unittest
    for name in dir(test_class):
        if name.startswith(prefix):
            setattr(test_class, name, unittest.skip(reason)(getattr(test_class, name)))


_skip_known_failures(globals().get({known.test_class!r}), {known.prefix!r}, {reason!r})

"""


def of_release(pytorch: str) -> list[KnownFailure]:
    return [known for known in KNOWN if f'{pytorch}.'.startswith(f'{known.release}.')]


def skip(known: KnownFailure, test_folder: Path) -> bool:
    """Skip the cases by editing their file, and return whether there is such a file.

    EasyBuild's patches do the same, and it holds under any runner.
    """
    file = test_folder / f'{known.suite}.py'
    if not file.is_file():
        return False
    added = _SKIP.format(known=known, reason=f'easybuild-pytorch: known to fail under ACL ({known.source})').encode()
    if added not in (text := file.read_bytes()):
        file.write_bytes(_MAIN.sub(lambda main: added + main[0], text, count=1))
    return True
