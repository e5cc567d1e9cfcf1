"""Say before the compile what the test step will reuse, while the user can still change something."""
from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Callable, NamedTuple

from eb_pytorch import units
from eb_pytorch.resume import identity, kept, kept_cases
from eb_pytorch.resume.identity import Fingerprint
from eb_pytorch.resume.kept import BEFORE_THE_COMPILE, Identity


class _Kept(NamedTuple):
    """The results of one build, sorted by whether a resume can use them."""
    whole: set[str]
    partial: dict[str, int]
    """The number of reusable cases of each suite that has not passed in full."""
    changed: set[str]
    left_out: set[str]

    def __str__(self) -> str:
        return (f'{units.plural(len(self.whole), "passed suite")} and '
                f'{units.plural(sum(self.partial.values()), "case")} of unfinished suites')


def _kept_in(folders: Iterable[Path], excluded: Sequence[str], sources_of: Callable[[str], str] | None) -> _Kept:
    found = _Kept(set(), {}, set(), set())
    for kind, folder in product(('suite', 'cases'), folders):
        for suite, sources, entry in kept.entries(folder, kind):
            if suite.startswith(tuple(excluded)):  # as the runner's -x matches
                found.left_out.add(suite)
            elif sources_of and sources != sources_of(suite):
                found.changed.add(suite)
            elif kind == 'suite':
                found.whole.add(suite)
            elif suite not in found.whole:
                found.partial[suite] = len(kept_cases.read(entry).done)
    return found


def lines(store: Path, name: str, built: Identity, excluded: Sequence[str], resume: bool) -> Iterator[str]:
    """Yield what to say. `built.build` is not known yet: it has what the build really ran and read."""
    wanted = BEFORE_THE_COMPILE, built.before_the_compile, built.ignored_variables
    fitting = kept.fitting(kept.builds_folder(store, name), *wanted)[:1]
    whole, partial, changed, left_out = found = _kept_in(fitting, excluded, built.sources_of)
    if not resume:
        yield (f'an earlier run of this build has left {found}, which EB_PYTORCH_RESUME=1 would reuse'
               if whole or partial else
               f'test results are saved in {store} as they come: after a kill or a failure, EB_PYTORCH_RESUME=1 '
               'reuses them')
    elif not fitting:
        yield f'every test will run: {kept.why_none_fits(store, name, *wanted)}'
    else:
        yield f'the tests will reuse {found}, unless the build turns out to run other commands or read other files'
        for what, suites in (('these suites run only the cases that failed or did not run:', partial.keys()),
                             ('these suites run again, because their files have changed:',
                              changed - whole - partial.keys()),
                             ('these suites are excluded now, so their saved results are not used:', left_out)):
            if suites:
                yield f'{what} {units.some_of(sorted(suites), 10)}'


def from_the_easyconfig(store: Path, name: str, declared: Fingerprint, excluded: Sequence[str]) -> str:
    """Return what a resume would reuse, as far as the easyconfig and the options tell."""
    builds = kept.fingerprints(kept.builds_folder(store, name), BEFORE_THE_COMPILE)
    fitting = [one for one, fingerprint in builds.items() if not identity.differences(fingerprint, declared)][:1]
    if not fitting:
        return f'Every test would run: {kept.why_none_fits(store, name, BEFORE_THE_COMPILE, declared)}.'
    return (f'EB_PYTORCH_RESUME=1 would reuse {_kept_in(fitting, excluded, None)}, if the source, the modules and the '
            'hardware are the same.')
