"""What only the Arm Compute Library needs: the layout that an old PyTorch expects, and its known failures."""
from __future__ import annotations

import shutil
from pathlib import Path

from eb_pytorch import paths
from eb_pytorch.compiling import libraries
from eb_pytorch.compiling.libraries import ACL
from eb_pytorch.install.values import Outputs, Settled
from eb_pytorch.records.model import Facts
from eb_pytorch.torchtests import acl_failures
from eb_pytorch.torchtests.acl_failures import KnownFailure


def folder_for_the_build(settled: Settled) -> Path | None:
    """Return the folder for ACL_ROOT_DIR. For an old PyTorch, make one of links that looks like ACL's source."""
    request, root = settled.request, settled.fast.root if settled.fast.library is ACL else None
    if not (root and libraries.is_before(request.version, (2, 6))):
        return root
    layout = request.build_folder / paths.OWN_FOLDER / 'acl'  # the same in each run, for the cache and a resume
    shutil.rmtree(layout, ignore_errors=True)
    link_source_layout(root, layout)
    return layout


def link_source_layout(root: Path, target: Path) -> None:
    """Make `target` look like ACL's source tree after a build, as the oneDNN of PyTorch 2.1 and 2.3 expects."""
    target.mkdir(parents=True)
    for name in ('arm_compute', 'support', 'src', 'utils'):
        found = [top / name for top in (root / 'include', root) if (top / name).is_dir()]
        if found:
            (target / name).symlink_to(found[0])
    (target / 'include').symlink_to(root / 'include')
    (target / 'build').symlink_to(libraries.folder_of_its_files(ACL, root))


def failures_to_skip(settled: Settled) -> list[KnownFailure]:
    """Return the tests that are known to fail under an ACL which stock would not have had."""
    return [] if settled.fast.stock_has_it else [known for known in _known_failures(settled) if known.cases]


def tell_of_known_failures(settled: Settled, out: Outputs) -> None:
    """Name the tests that are known to fail under ACL. Where stock would fail them too, they are not skipped."""
    skipped, every_one = failures_to_skip(settled), _known_failures(settled)
    out.recorder.add(Facts(known_skips=list(map(str, skipped)) or None))
    for known in every_one:
        if known in skipped:
            out.say(f'these tests are known to fail with ACL, so they are skipped: {known}')
        elif known.cases:
            out.warn(f'These tests are known to fail under ACL, and may fail the install: {known}. Set '
                     f'EB_PYTORCH_ACL=off, or put this line in the file that EB_PYTORCH_SKIP names: {known.pattern}')
    if (whole := [known for known in every_one if not known.cases]) and not settled.request.skips_tests:
        out.warn(f'On aarch64, upstream excludes {" and ".join(known.suite for known in whole)} from the tests of a '
                 f'build with ACL ({whole[0].source}). They run here. If they fail the install, add them to '
                 'excluded_tests, and resume with EB_PYTORCH_RESUME=1.')


def _known_failures(settled: Settled) -> list[KnownFailure]:
    request = settled.request
    return [known for known in acl_failures.of_release(request.version)
            if settled.fast.library is ACL and not known.suite.startswith(request.excluded_suites)]
