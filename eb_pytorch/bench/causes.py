"""The likely causes why one torch is slower than another, from the features of both."""
from __future__ import annotations

import re

from eb_pytorch.checks import features as checks
from eb_pytorch.torch_side import eb_pytorch_features as feature

Features = checks.Features
_MISSING = {
    feature.MKL: 'it lacks MKL, which speeds up small matrix products and FFTs (EB_PYTORCH_MKL=on builds with it)',
    feature.ACL: 'it lacks the Arm Compute Library (EB_PYTORCH_ACL=on builds with it)',
    feature.ONEDNN: 'it lacks oneDNN, which speeds up convolutions',
    feature.CUDNN: 'it lacks cuDNN, which speeds up convolutions on a GPU',
    feature.FLASH_ATTENTION: 'it lacks the flash attention kernels',
    feature.EFFICIENT_ATTENTION: 'it lacks the memory-efficient attention kernels',
}


def likely(own: Features, other: Features) -> list[str]:
    """Return what is known to make a torch slow, and holds only for the first. Each completes "because ..."."""
    of_the_other = checks.slowness(other)
    found = [fault.problem for name, fault in checks.slowness(own).items() if name not in of_the_other]
    found += [text for name, text in _MISSING.items()
              if own.get(name) == feature.NO and other.get(name, feature.NO) != feature.NO]
    if (own.get(feature.VECTORS), other.get(feature.VECTORS)) == ('AVX2', 'AVX512'):
        found.append('it uses AVX2, and the other torch uses AVX512')
    return found


def differences(own: Features, other: Features) -> list[tuple[str, str, str]]:
    """Return each feature that both torches tell and that differs, with its two values."""
    own, other = map(_without_places, (own, other))
    return [(name, value, other[name]) for name, value in own.items() if other.get(name, value) != value]


def _without_places(features: Features) -> dict[str, str]:
    """The folders differ between any two installations, and say nothing of their speed."""
    return {name: re.sub(r'/[^,]*/', '', value) for name, value in features.items()
            if name not in (feature.FOLDER, feature.BLAS_FILE, feature.LAPACK_FILE)}
