"""Say before the compile what the test step will reuse, while the user can still change something."""
from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path

from eb_pytorch import units
from eb_pytorch.resume import identity, kept, kept_cases
from eb_pytorch.resume.identity import Fingerprint
from eb_pytorch.resume.kept import BEFORE_THE_COMPILE, Identity


def lines(store: Path, name: str, built: Identity, excluded: Sequence[str], resume: bool) -> Iterator[str]:
    """Yield what to say. `built.build` is not known yet: it has what the build really ran and read."""
    wanted = BEFORE_THE_COMPILE, built.before_the_compile, built.ignored_variables
    fitting = kept.fitting(kept.builds_folder(store, name), *wanted)[:1]
    whole, partial, changed, left_out = set(), {}, set(), set()
    for kind, folder in product(('suite', 'cases'), fitting):
        for suite, sources, entry in kept.entries(folder, kind):
            if suite.startswith(tuple(excluded)):  # as the runner's -x matches
                left_out.add(suite)
            elif sources != built.sources_of(suite):
                changed.add(suite)
            elif kind == 'suite':
                whole.add(suite)
            elif suite not in whole:
                partial[suite] = len(kept_cases.read(entry).done)
    reusable = f'{units.plural(len(whole), "passed suite")} and {units.plural(sum(partial.values()), "case")} of others'
    if not resume:
        yield (f'an earlier run of this build has left {reusable}, which EB_PYTORCH_RESUME=1 would reuse'
               if whole or partial else
               f'test results are kept in {store} as they come: after a kill or a failure, EB_PYTORCH_RESUME=1 '
               'reuses them')
    elif not fitting:
        yield f'every test will run: {kept.why_none_fits(store, name, *wanted)}'
    else:
        yield f'the tests will reuse {reusable}, unless the build turns out to run other commands or read other files'
        for what, suites in (('only what failed or was not reached runs in these:', partial.keys()),
                             ('their test files have changed, so these run again:', changed - whole - partial.keys()),
                             ('excluded, so their kept results do not count:', left_out)):
            if suites:
                yield f'{what} {units.some_of(sorted(suites), 10)}'


def from_afar(store: Path, name: str, declared: Fingerprint, excluded: Sequence[str]) -> str:
    """Return what a resume would reuse, as far as the easyconfig and the options tell."""
    builds = kept.fingerprints(kept.builds_folder(store, name), BEFORE_THE_COMPILE)
    folder = next((one for one, fingerprint in builds.items() if not identity.differences(fingerprint, declared)), None)
    if not folder:
        return f'Every test would run: {kept.why_none_fits(store, name, BEFORE_THE_COMPILE, declared)}.'
    whole, partial = ({suite: entry for suite, _, entry in kept.entries(folder, kind)
                       if not suite.startswith(tuple(excluded))} for kind in ('suite', 'cases'))
    rest = sorted(partial.keys() - whole.keys())
    cases = sum(len(kept_cases.read(partial[suite]).done) for suite in rest)
    return (f'EB_PYTORCH_RESUME=1 would reuse {units.plural(len(whole), "passed suite")} and '
            f'{units.plural(cases, "case")} of others, if the source, the modules and the hardware are the same. '
            + (f'What failed or was not reached would run in {units.some_of(rest)}, and in' if rest else 'It would run')
            + ' every suite that never began.')
