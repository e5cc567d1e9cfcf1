"""Keep test results outside the build folder, so that a later run of the same build need not run those tests again.

    passed-UID/EASYCONFIG/BUILD/                 BUILD is the digest of build.json, the build's fingerprint
        suite-NAME@SOURCES/                      the reports of a suite that has passed in full
        ended-NAME@SOURCES/                      those of one that has ended with a failure, a listed skip or a doubt
        cases-NAME@SOURCES/RUN.jsonl             the cases of any other suite, as they end
        runs/RUN                                 each run that may still want all this, with its purpose
        claims/GROUP/NAME                        the run that has taken a suite, of the jobs that share a test step

SOURCES is the digest of the test files that can affect the suite. What earlier releases kept, here or in passed/, is
under a fingerprint of another FORMAT. It is set aside: never reused, and removed when it is old.
"""
from __future__ import annotations

import hashlib
import json
import os
import re
import shutil
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Callable, NamedTuple
from urllib.parse import quote, unquote

from eb_pytorch.records import model, record
from eb_pytorch.records.model import CaseEnd, Header, Part
from eb_pytorch.resume import identity, kept_cases
from eb_pytorch.resume.identity import Fingerprint
from eb_pytorch.resume.kept_cases import KeptCases
from eb_pytorch.torchtests import case_lists, junit

FORGET_AFTER_SECONDS = 60 * 86400
BUILD, BEFORE_THE_COMPILE = 'build.json', 'before-the-compile.json'


class Identity(NamedTuple):
    """The fingerprints of a build, and the digest of the test files of each suite."""
    build: Fingerprint
    before_the_compile: Fingerprint
    """What was known of the build by then."""
    sources_of: Callable[[str], str]
    ignored_variables: Collection[str] = ()
    """Those that the user has declared to be without effect. The fingerprints lack them."""


class KeptSuite(NamedTuple):
    """A suite that has ended in an earlier run."""
    parts: list[Part]
    reports: list[Path]
    run: str = ''
    failure: str | None = None
    """What PyTorch's runner said of it, if it has failed."""
    is_whole: bool = True
    """Whether all of it has run."""
    has_listed_skips: bool = False
    standing: Sequence[Any] = ()
    """The fields of the runner's Standing, if the suite adds anything to the verdict."""

    @property
    def is_a_plain_pass(self) -> bool:
        """Whether any resume can take it. The next run may have another skip list."""
        return not (self.failure or self.has_listed_skips or self.standing)


def builds_folder(store: Path, name: str) -> Path:
    """Return the folder with the kept results of an easyconfig. Each user has one, so a store can be shared."""
    return store / f'passed-{os.getuid()}' / quote(name, safe='')


def _format_1_folder(store: Path, name: str) -> Path:
    return store / 'passed' / quote(name, safe='')


def entries(build: Path, kind: str) -> Iterable[tuple[str, str, Path]]:
    """Yield the suite, the digest of its sources and the folder of each entry of one kind, `suite` or `cases`."""
    for folder in build.glob(f'{kind}-*'):
        suite, _, sources = folder.name.removeprefix(f'{kind}-').partition('@')
        yield unquote(suite), sources, folder


class KeptResults:
    """The kept results of one build. Opening them tells other runs that this one may want them."""

    def __init__(self, store: Path, name: str, built: Identity, run_id: str, purpose: str) -> None:
        """Open the results. `purpose` is where the run installs, and on a second line the suites that it has chosen."""
        self._name, self._sources_of, self._run_id, self._purpose = name, built.sources_of, run_id, purpose
        self._builds = builds_folder(store, name)
        self._folder = self._builds / identity.digest(_text(built.build))
        self._format_1_builds = _format_1_folder(store, name)
        if not self._folder.exists():
            self._take_over(fitting(self._builds, BUILD, built.build, built.ignored_variables))
        self.why_new = None if self._folder.exists() else why_none_fits(store, name, BUILD, built.build,
                                                                        built.ignored_variables)
        """Why nothing of this build had been kept, if so."""
        (self._folder / 'runs').mkdir(parents=True, exist_ok=True)
        (self._folder / 'runs' / run_id).write_text(purpose)
        (self._folder / BUILD).write_text(_text(built.build))
        (self._folder / BEFORE_THE_COMPILE).write_text(_text(built.before_the_compile))

    def keep(self, ended: KeptSuite, reports_folder: Path) -> None:
        """Keep a suite that has ended. If it has simply passed, its single cases are no longer needed."""
        suite = ended.parts[0].suite
        self.drop(suite)
        if not (ended.reports or ended.failure):
            return
        target = self._entry('suite' if ended.is_a_plain_pass else 'ended', suite)
        draft = self._folder / f'.{os.urandom(4).hex()}.tmp'
        try:
            draft.mkdir()
            sums = {str(file.relative_to(reports_folder)): _sha256(file) for file in ended.reports}
            for name in sums:
                _copy(reports_folder / name, draft / 'reports' / name)
            (draft / 'sha256.json').write_text(json.dumps(sums))
            (draft / 'parts').write_bytes(
                record.header_line(Header(self._run_id, '')) + b''.join(map(record.line_of, ended.parts)))
            if not ended.is_a_plain_pass:
                (draft / 'end.json').write_text(json.dumps(ended[ended._fields.index('failure'):]))
            draft.rename(target)
        except OSError:
            if not target.exists():  # else another job with the same build has kept this suite first
                raise
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        if ended.is_a_plain_pass:
            shutil.rmtree(self._entry('cases', suite), ignore_errors=True)

    def drop(self, suite: str) -> None:
        """Forget how a suite has ended. Its single cases stay."""
        for kind in ('suite', 'ended'):
            shutil.rmtree(self._entry(kind, suite), ignore_errors=True)

    def claim(self, group: str, suite: str) -> bool:
        """Return whether this run is the first of its group to ask for the suite."""
        (claims := self._folder / 'claims' / group).mkdir(parents=True, exist_ok=True)
        try:
            (claims / quote(suite, safe='')).symlink_to(self._run_id)  # which is atomic on NFS too
        except FileExistsError:
            return False
        return True

    def runs_of(self, group: str) -> set[str]:
        """Return the runs of a group that have taken suites of this very build, on this kind of hardware."""
        with suppress(FileNotFoundError):
            return set(map(os.readlink, (self._folder / 'claims' / group).iterdir()))
        return set()

    def add_cases(self, suite: str, ended: Sequence[CaseEnd], suspects: Collection[str] = ()) -> None:
        """Keep results of single cases. The `suspects` lose their passes: any of them may have caused a failure."""
        if any(one.outcome == model.FAILED for one in ended):
            self.drop(suite)
        kept_cases.take_back(self._entry('cases', suite), suspects)
        kept_cases.add(self._entry('cases', suite), self._run_id, ended)

    def cases(self, suite: str, runs: Collection[str] | None = None) -> KeptCases:
        return kept_cases.read(self._entry('cases', suite), runs)

    def counts(self) -> tuple[int, int]:
        """Return how many passed suites are kept, and how many reusable cases of the others."""
        whole, partial = ([folder for suite, sources, folder in entries(self._folder, kind)
                           if sources == self._sources_of(suite)] for kind in ('suite', 'cases'))
        return len(whole), sum(len(kept_cases.read(folder).done) for folder in partial)

    def find(self, suite: str) -> KeptSuite | None:
        """Return how a suite has ended, without its reports. Return None if that is not kept, or is damaged."""
        with suppress(OSError, ValueError, TypeError, record.BadRecord):
            is_plain = (folder := self._folder_of(suite)) == self._entry('suite', suite)
            kept = record.RecordReader((folder / 'parts').read_bytes())
            found = KeptSuite([part._replace(start=None, reused_from=kept.header.id) for part in kept.parts], [],
                              kept.header.id, *([] if is_plain else json.loads((folder / 'end.json').read_text())))
            counted = {(part.suite, part.status) for part in kept.parts if not part.run_again_because}
            if counted and (counted != {(suite, model.PASSED)}) == bool(found.failure):
                return found
        return None

    def restore(self, suite: str, reports_folder: Path) -> KeptSuite | None:
        """Put a suite's reports where the verdict reads them. Return None if any is missing or changed."""
        found, folder, restored = self.find(suite), self._folder_of(suite), []
        try:
            sums = json.loads((folder / 'sha256.json').read_text())
            if not (found and (sums or found.failure)):
                return None
            for name, expected in sums.items():
                if os.path.isabs(name) or '..' in Path(name).parts:
                    raise ValueError(name)
                restored.append(_copy(folder / 'reports' / name, reports_folder / name))
                if _sha256(restored[-1]) != expected:
                    raise ValueError(name)
        except (OSError, ValueError, AttributeError):
            for file in restored:
                file.unlink()
            return None
        return found._replace(reports=restored)

    def clear(self, running: Collection[Header]) -> None:
        """Remove the results after a success, unless another run may want them. Results that have expired go too.

        A run of chosen suites speaks only for earlier runs of the same choice, and a whole run for all.
        """
        if any(header.name == self._name and header.id != self._run_id for header in running):
            return  # it may be a resume that is still compiling, and has yet to open them
        for claim in list(self._folder.glob('runs/*')):
            if f'{claim.read_text()}\n'.startswith(f'{self._purpose}\n'):
                claim.unlink()
        unwanted = [] if any(self._folder.glob('runs/*')) else [self._folder]
        for folder in filter(_is_a_build, (*self._builds.glob('*'), *self._format_1_builds.glob('*'))):
            with suppress(OSError):
                if folder in unwanted or time.time() - folder.stat().st_mtime > FORGET_AFTER_SECONDS:
                    shutil.rmtree(folder, ignore_errors=True)

    def _take_over(self, folders: Sequence[Path]) -> None:
        """Take the latest results that differ only in ignored variables.

        They are moved, as a run that does not ignore those must never get what this one adds.
        """
        with suppress(IndexError, OSError):  # there are none, or another job of this build was first
            folders[0].rename(self._folder)

    def _folder_of(self, suite: str) -> Path:
        return ended if (ended := self._entry('ended', suite)).exists() else self._entry('suite', suite)

    def _entry(self, kind: str, suite: str) -> Path:
        return self._folder / f'{kind}-{quote(suite, safe="")}@{self._sources_of(suite)}'


def withdraw(store: Path, name: str, failed: Collection[str]) -> None:
    """Forget the passes that a run has contradicted. `failed` has the id of each failure, as in a skip list.

    This is for a run that keeps no results itself. It does not know which build is its own, so all of them are meant.
    """
    suites = set(map(case_lists.suite_of, failed))
    for build in builds_folder(store, name).glob('*'):
        for suite, _, folder in list(entries(build, 'suite')):
            if suite in suites:
                shutil.rmtree(folder)
        for suite, _, folder in entries(build, 'cases'):
            passes = kept_cases.read(folder).done if suite in suites else ()
            kept_cases.take_back(folder, [case for case in passes if any(
                case_lists.id_of(suite, named) in failed for named in (None, junit.name_of(suite, case)))])


def all_builds(store: Path) -> Iterator[Path]:
    """Yield the folder of each build that has results in the store, of any user and any release."""
    return (folder for folder in store.glob('passed*/*/*')
            if re.fullmatch(r'passed(-\d+)?', folder.parts[-3]) and _is_a_build(folder))


def unwanted(store: Path, before: float, running: Collection[Header]) -> Iterator[Path]:
    """Yield the builds whose results were last added to `before` that time, but not of an easyconfig that is running.

    A resume opens its results only after its compile.
    """
    in_use = {header.name for header in running}
    return (folder for folder in all_builds(store)
            if folder.stat().st_mtime < before and unquote(folder.parent.name) not in in_use)


def _is_a_build(folder: Path) -> bool:
    return bool(re.fullmatch(r'[0-9a-f]{20}', folder.name)) and (folder / BUILD).is_file()


def fingerprints(builds: Path, which: str, ignored: Collection[str] = ()) -> dict[Path, Fingerprint]:
    """Return the fingerprint in file `which` of each build that has results, latest first, less `ignored` variables."""
    found: dict[Path, Fingerprint] = {}
    for file in sorted(builds.glob(f'*/{which}'), key=os.path.getmtime, reverse=True):
        with suppress(OSError, ValueError, TypeError, AttributeError):
            if any(file.parent.glob('*@*')):
                found[file.parent] = identity.without_variables(json.loads(file.read_text()), ignored)
    return found


def fitting(builds: Path, which: str, fingerprint: Fingerprint, ignored: Collection[str]) -> list[Path]:
    """Return the folders of results that have this fingerprint in file `which`, the latest first."""
    return [folder for folder, other in fingerprints(builds, which, ignored).items() if other == fingerprint]


def why_none_fits(store: Path, name: str, which: str, fingerprint: Fingerprint, ignored: Collection[str] = ()) -> str:
    """Return why no results of this build are kept. `which` is the file that `fingerprint` is compared with."""
    kept, topic = fingerprints(builds_folder(store, name), which, ignored).values(), identity.FORMAT_TOPIC
    for latest in (other for other in kept if other.get(topic) == fingerprint.get(topic)):
        return f'this build differs from the unfinished one in {identity.differences(latest, fingerprint)}'
    if kept or any(_format_1_folder(store, name).glob('*/suite-*')):
        return ('the results that an earlier release of easybuild-pytorch saved cannot be reused, because that release '
                'did not record enough to show that they are still valid')
    return 'the store has no results of an unfinished run of this build'


def _sha256(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _text(fingerprint: Fingerprint) -> str:
    return json.dumps(fingerprint, sort_keys=True, indent=1)


def _copy(source: Path, target: Path) -> Path:
    target.parent.mkdir(parents=True, exist_ok=True)
    return shutil.copyfile(source, target)
