"""What is known about a run. What is not known is None. Times are seconds since the run began.

These are named tuples: they are immutable, and much cheaper than frozen dataclasses to build by the thousand.
"""
from __future__ import annotations

import re
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from eb_pytorch import units

if TYPE_CHECKING:
    from eb_pytorch.machine.gpus import Gpus

RUNNING, SUCCESS, FAILED, INTERRUPTED = 'running', 'success', 'failed', 'interrupted'
PASSED, KILLED, TIMEOUT, UNFINISHED = 'passed', 'killed', 'timeout', 'unfinished'
BAD_ENDS = (TIMEOUT, KILLED, FAILED)
MEASURED, MINUTES, ESTIMATED = PRECISIONS = ('measured', 'minutes', 'estimated')
# Which tests of a file a process runs.
ALL_TESTS, SERIAL_TESTS, OTHER_TESTS = 'all', 'serial', 'not serial'
# Who orders the suites: our scheduler; stock's order under our supervision; PyTorch's own loop.
PARALLEL, STOCK_ORDER, STOCK = 'parallel', 'stock-order', 'stock'
# How a try at compiling a file ends, besides FAILED, KILLED and UNFINISHED. We stop one to keep within the memory.
COMPILED, CACHED, STOPPED = 'compiled', 'cached', 'stopped'
# The kinds of cause for which a build fails.
COMPILE_ERROR, LINK_ERROR, CONFIGURE_ERROR, MEMORY_ERROR, DISK_ERROR = 'compile', 'link', 'configure', 'memory', 'disk'
# What can be found of a case, besides PASSED and FAILED. A flaky one passed only on a later try.
ERROR, SKIPPED, CRASHED, HUNG, FLAKY = 'error', 'skipped', 'crashed', 'hung', 'flaky'
# How a second attempt runs.
ALONE, AMONG_FEWER, BY_ITSELF, WHOLE = 'alone', 'beside fewer suites', 'without its other pieces', 'whole and in order'
AS_IN_STOCK = 'with the resources that PyTorch normally gives it'
HAD_LESS_THAN_IN_STOCK = 'it failed or lacked memory, with less of the machine than stock gives'
KNOWN_FAILURE = 'it failed in an earlier run, and failures are ignored, so it was not run again'
UNCONFIRMED = ('unconfirmed: it failed without the cases before it, and counts as failed without a run of its '
               'whole file, as the verdict did not depend on it')
PASSED_ON_RESUME = 'failed in an earlier run, and passed on this resume'
# Notes of findings. Records hold these words, and the kind of a failure is told by them, so they must stay.
ONLY_AFTER_OTHERS = 'It failed after the cases before it in its file, and passed alone. It counts as passed.'
NO_CASE_RAN = 'None of the cases of this file ran.'
# How the message of a finding begins if pytest could not collect the file, and if the process died.
NOT_COLLECTED, DIED = 'collection failure', 'its process '
# What stands between the messages of a case's subtests, and where a long message is cut.
NEXT_MESSAGE, CUT = '\n\nAnd also:\n', '\n[cut]\n'
# What a failed case does on another torch.
FAILS_THERE, ONLY_HERE, COULD_NOT_RUN = 'fails there too', 'only here', 'could not run there'
COPIED_BEFORE_ITS_END, STOPPED_AFTER = 'its record was copied without an end', 'stopped after'
KNOWN_SKIPS = 'Skipped, because they are known to fail under the ACL that the plugin added'
NO_GPU_MARK = 'This CUDA build had no GPU, so its CUDA tests were skipped.'
NOT_ON_A_GPU = 'This CUDA build was not tested on a GPU.'
# How a check comes out.
OK, WARNING, UNKNOWN = 'ok', 'warning', 'unknown'
SPEED = 'speed'  # the name of the check that compares torch with EB_PYTORCH_REFERENCE
FULL = 'full '  # how the name of a check begins that has seen a disk fill up
# What a run is, and which tests stand behind it.
INSTALL, TEST, DOWNSTREAM = 'install', 'test', 'downstream'  # the last installs software that depends on PyTorch
ALL, SOME, NONE, IGNORED = 'all', 'some', 'none', 'ignored'
_MARKS = {SOME: 'some suites', NONE: 'no tests', IGNORED: 'failures ignored'}
# The options with which PyTorch's runner leaves out more than excluded_tests.
CHOICE_OF_TESTS = re.compile(r'''(?<![^\s='"])(-[ikm]|--(include|core|jit|shard|first|last|pytest-k-expr|functorch|'''
                             r'distributed-tests|exclude-[\w-]+))(?![\w-])')


class Header(NamedTuple):
    id: str
    name: str
    started: float | None = None
    host: str | None = None
    pid: int | None = None
    pid_start: int | None = None
    pid_space: str | None = None
    imported_from: str | None = None
    user: str | None = None
    kind: str = INSTALL
    group: str | None = None
    """The id that the Slurm jobs of one test step have in common."""
    is_a_helper: bool = False
    """Whether it is one of those jobs that run a share of the suites, and give no verdict."""


class Facts(NamedTuple):
    easybuild: str | None = None
    plugin: str | None = None
    pytorch: str | None = None
    toolchain: str | None = None
    dependencies: dict[str, str] | None = None
    options: dict[str, str] | None = None
    environment: dict[str, str] | None = None
    acl: str | None = None
    acl_proof: str | None = None
    known_skips: list[str] | None = None
    """Tests that we skipped, because they are known to fail under the ACL that we added."""
    gpu_build: bool | None = None
    cpu_model: str | None = None
    gpu: str | None = None
    build_filesystem: str | None = None
    job_id: str | None = None
    visible_cpus: int | None = None
    cpus: int | None = None
    memory_bytes: int | None = None
    parallel: int | None = None
    max_jobs: int | None = None
    runner: str | None = None
    deadline: float | None = None
    command: str | None = None
    easyconfig: str | None = None
    max_failed_tests: int | None = None
    has_excluded_tests: bool | None = None
    continues: str | None = None
    """The run of the Slurm job that queued this one."""
    gpus: int | None = None
    """The number of GPUs that a GPU build could use. With none, its CUDA tests were skipped."""
    gpu_memory_bytes: int | None = None
    gpu_obstacle: str | None = None
    """Why suites could not be placed on the GPUs."""
    own_handlers: list[str] | None = None
    """The selected suites that PyTorch's runner starts through a handler of their own."""
    subprocess_handlers: list[str] | None = None
    """Those of them whose handler only adds --subprocess."""
    left_suites: int | None = None
    """The passed suites that a job which queued itself again has left to the next."""
    left_cases: int | None = None
    """The reusable cases of the other suites, likewise."""
    left_files: int | None = None
    """The files of the build in the compile cache, likewise."""
    driver: str | None = None
    kernel: str | None = None
    system: str | None = None
    """The name and the release of the operating system."""
    has_chosen_tests: bool | None = None
    """Whether the test command asks for only some suites or cases."""
    failures_ignored: bool | None = None
    """Whether the test step has failed, and --ignore-test-failure has let the install go on."""
    gpu_works: bool | None = None
    """Whether torch has run a kernel on every GPU of the job, before the suites and after them."""
    eb_arguments: list[str] | None = None
    """The easyconfig and the options that the user gave to eb."""
    tests_a_module: bool | None = None
    """Whether it tests an installed module, and has compiled nothing."""
    chosen_cases: list[str] | None = None
    """The patterns of the only cases that it runs."""
    is_one_look: bool | None = None
    """Whether it only shows the output of cases that the user has named."""
    not_run: list[str] | None = None
    """The suites that were asked for, and that need the build folder."""
    skips: list[str] | None = None
    """For each line of the user's skip list, the cases that it has skipped and its reason."""
    unmatched_skips: list[str] | None = None
    verdict: str | None = None
    """Whether the test step has PASSED or FAILED, before --ignore-test-failure."""
    missing_patches: list[str] | None = None
    """The patches of the easyconfig that change PyTorch itself, and that the tested module was built without."""
    features: dict[str, str] | None = None
    """How the torch was built, and which libraries it loads."""
    mkl: str | None = None
    """The version of the imkl that EB_PYTORCH_MKL=on has asked for."""
    mkl_proof: str | None = None
    cache_misses: str | None = None
    """Why most files that an earlier run had put in the cache were compiled again."""

    @property
    def usable_cpus(self) -> int | None:
        return min(filter(None, (self.cpus, self.parallel)), default=None)


class Step(NamedTuple):
    number: int
    name: str
    status: str = RUNNING
    start: float | None = None
    wall_seconds: float | None = None
    cpu_seconds: float | None = None
    peak_memory_bytes: int | None = None
    compiler_memory_bytes: int | None = None
    error_seconds: float = 0.0


class Part(NamedTuple):
    """The record of one attempt: one run of one job."""
    number: int
    suite: str
    shard: int = 1
    shards: int = 1
    tests: str = ALL_TESTS
    status: str = RUNNING
    start: float | None = None
    wall_seconds: float | None = None
    cpu_seconds: float | None = None
    peak_memory_bytes: int | None = None
    precision: str = MEASURED
    error_seconds: float = 0.0
    max_jobs: int | None = None
    idle: bool = False
    hangs: int = 0
    retries: int = 0
    run_again_because: str | None = None
    reused_from: str | None = None
    alone_again: bool = True
    """Whether the attempt that replaced it had the machine to itself."""
    reused_cases: int = 0
    """The number of its suite's cases that count from an earlier run, and did not run in this one."""
    gpu: int | None = None
    cases_run_again: list[str] | None = None
    """The cases that a later part ran again. The other cases of this one count."""
    needed_stocks_conditions: bool = False
    cases_run_again_because: str = HAD_LESS_THAN_IN_STOCK
    how_run_again: str | None = None
    piece: int = 0
    """Its number, from 1, among the parts of its suite that took their cases from running ones."""
    needed_its_whole_file: bool = False
    """Whether it ran the file whole, and cases then ended otherwise than apart from it."""
    left_behind: list[str] | None = None
    """Some of the files that it made, changed or removed in the test folder or in its TMPDIR."""


class Cases(NamedTuple):
    """How far the cases were at `time`, in the suites that had begun."""
    time: float
    ended: int
    left: int
    parts: list[int] = []
    """The numbers of the running parts whose pace was known."""
    left_in_parts: list[int] = []
    seconds_left: list[float] = []


class Sample(NamedTuple):
    """Averages over the `seconds` before `time`. CPUs are in cores, the others a share of the time."""
    time: float
    seconds: float
    cpus: float | None = None
    memory_bytes: int | None = None
    other_cpus: float | None = None
    throttled: float | None = None
    io_pressure: float | None = None
    memory_pressure: float | None = None
    oom_kills: int | None = None
    gpus_busy: list[float] | None = None
    gpus_memory_bytes: list[int] | None = None
    other_gpu_memory_bytes: int | None = None
    """The GPU memory that other jobs hold. The GPUs are read at `time`, and not in every sample."""


class Compile(NamedTuple):
    """How far the compile was at `time`, in object files."""
    time: float = 0.0
    done: int = 0
    total: int | None = None
    cached: int = 0
    seconds_left: float | None = None
    cache: str | None = None
    """The folder of ccache, if it was used."""
    error_file: str | None = None
    error_text: str | None = None
    error_kind: str | None = None

    @property
    def error(self) -> str | None:
        """Where and why the build failed, as a sentence without its first word, "the"."""
        return self.error_file and f'compile failed in {self.error_file}: {self.error_text}'


class CompiledFile(NamedTuple):
    """One try at one object file, or at one link. Paths start from the top of the source."""
    name: str
    output: str
    status: str
    start: float
    wall_seconds: float
    cpu_seconds: float | None = None
    peak_memory_bytes: int | None = None
    waited_seconds: float = 0.0
    """The time that the file waited for memory before its first try."""
    architectures: int = 1
    threads: int = 1
    """The number of a CUDA file's architectures that nvcc compiled at once."""
    key: str | None = None
    """A checksum for each part of its cache key that is not its text: the machine, the compiler and the options."""


class CaseEnd(NamedTuple):
    """How one case ended, for a resume. `case` is pytest's id without the file; None is the suite itself."""
    case: str | None
    outcome: str
    seconds: float = 0.0
    lacked_memory: bool = False
    is_on_a_skip_list: bool = False


class Finding(NamedTuple):
    """A case that did not simply pass, by its name in the reports. None is a suite with no case to blame."""
    case: str | None
    status: str
    message: str = ''
    log: str | None = None
    """A file among the run's attachments, or an absolute path."""
    note: str | None = None

    @property
    def is_counted(self) -> bool:
        """Whether it counts against max_failed_tests."""
        return self.case is not None and self.status in (FAILED, ERROR)

    @property
    def own_case(self) -> str | None:
        """The case, if it can be run or skipped. pytest reports a file that it cannot collect as a case too."""
        return None if self.message.startswith(NOT_COLLECTED) else self.case


class Elsewhere(NamedTuple):
    """What a failed case did on another torch."""
    suite: str
    case: str | None
    torch: str
    answer: str
    detail: str | None = None

    def __str__(self) -> str:
        return self.answer + (f' ({self.detail})' if self.detail else '')


class SuiteFindings(NamedTuple):
    suite: str
    findings: Sequence[Finding]
    is_whole: bool
    """Whether the suite has ended, so that its other cases have not failed."""


class Statuses(NamedTuple):
    """The status of each finding of a suite, which is all that the history of a case needs."""
    by_case: Mapping[str | None, str]
    is_whole: bool
    skipped: bytes = b''
    """A text with the `checksum` of each skipped case."""

    def of_other_cases(self) -> str | None:
        """The status of the cases that have no finding and were not skipped.

        It is None if the suite may never have got to them: it has not ended, or has failed with no case to blame.
        """
        return PASSED if self.is_whole and self.by_case.get(None, FLAKY) == FLAKY else None


class End(NamedTuple):
    status: str
    wall_seconds: float | None = None
    reason: str | None = None
    tests: str | None = None
    tested_on_gpu: bool | None = None
    has_skips: bool | None = None
    """These three repeat what the rest of the record tells, for those who read only its end."""

    @property
    def was_stopped(self) -> bool:
        """Whether the run was ended by eb --stop."""
        return self.status == SUCCESS and (self.reason or '').startswith(STOPPED_AFTER)

    def marks(self) -> list[str]:
        """Return what makes the run less than its status says."""
        marks = (self.was_stopped and self.reason, _MARKS.get(self.tests or ''), self.has_skips and 'skip list',
                 self.tested_on_gpu is False and 'not tested on a GPU')
        return [mark for mark in marks if mark]


class Check(NamedTuple):
    """What one check has found. With a warning, the text has the way out."""
    check: str
    status: str
    text: str


class Space(NamedTuple):
    """What one of the install's folders has taken."""
    folder: str
    bytes: int
    inodes: int


class Timing(NamedTuple):
    """The time of one call of a workload of the benchmark."""
    name: str
    threads: int
    microseconds: float | None = None
    ratio: float | None = None
    """Its speed against the reference: 1 is equal, and less is slower."""
    is_slower: bool = False
    error: str | None = None
    error_of_the_reference: str | None = None


class Speed(NamedTuple):
    """The sum of a benchmark."""
    machine: str
    """The CPU, the threads and the version of the workloads. Times are only comparable where this is equal."""
    mean_microseconds: float | None = None
    """The geometric mean of the workloads on the CPU, if all of them ran."""
    reference: str | None = None
    reference_features: dict[str, str] | None = None
    ratio: float | None = None
    note: str | None = None


class Suite(NamedTuple):
    name: str
    status: str
    wall_seconds: float | None
    cpu_seconds: float | None
    peak_memory_bytes: int | None
    precision: str
    error_seconds: float
    counts: Mapping[str, int] | None
    parts: Sequence[Part]

    @property
    def reused_from(self) -> str | None:
        return self.parts[0].reused_from

    @property
    def reused_cases(self) -> int:
        return self.parts[0].reused_cases

    @property
    def is_resumed(self) -> bool:
        """Whether its time is not that of all its tests in this run."""
        first = self.parts[0]
        return bool(first.reused_from or first.reused_cases)

    @property
    def shards(self) -> int:
        """The number of jobs into which its file was split, by the runner and by us."""
        return max(part.shards for part in self.parts) + max(part.piece for part in self.parts)

    @property
    def second_chance(self) -> str | None:
        """Why a part, or some of its cases, ran again, if any did."""
        part = self._run_again
        return part and (part.run_again_because
                         or f'{units.some_of(self.cases_run_again, 20)}: {part.cases_run_again_because}')

    @property
    def cases_run_again(self) -> list[str]:
        return list(dict.fromkeys(case for part in self.parts for case in part.cases_run_again or ()))

    @property
    def how_run_again(self) -> str:
        return (self._run_again and self._run_again.how_run_again) or AS_IN_STOCK

    @property
    def needs_its_whole_file(self) -> bool:
        """Whether it leaves files behind, or running it whole made a difference after its pieces."""
        return any(part.needed_its_whole_file or part.left_behind for part in self.parts)

    @property
    def _run_again(self) -> Part | None:
        return (next((part for part in self.parts if part.run_again_because), None)
                or next((part for part in self.parts if part.cases_run_again), None))

    @property
    def hangs(self) -> int:
        return sum(part.hangs for part in self.parts)

    @property
    def retries(self) -> int:
        return sum(part.retries + bool(part.run_again_because or part.cases_run_again) for part in self.parts)


class Summary(NamedTuple):
    """What can be read of a run without reading all of its record."""
    header: Header
    end: End
    cpu_model: str | None = None
    gpu: str | None = None


class Run(NamedTuple):
    header: Header
    end: End
    facts: Facts
    steps: Sequence[Step]
    suites: Mapping[str, Suite]
    samples: Sequence[Sample] = ()
    selected: Mapping[str, bool] | None = None
    """Each suite that the runner chose, and whether stock runs it alone."""
    compile: Compile | None = None
    path: str | None = None
    """The file that it was read from, beside which its attachments lie."""
    findings: Mapping[str, SuiteFindings] | None = None
    """The findings of a run that was read from a log. Those of any other run are among its attachments."""
    cases: Cases | None = None
    checks: Sequence[Check] = ()
    space: Sequence[Space] = ()
    speed: Speed | None = None
    timings: Sequence[Timing] = ()

    def summary(self) -> Summary:
        end = self.end._replace(tests=self.end.tests or self.tests, tested_on_gpu=self.tested_on_gpu,
                                has_skips=bool(self.facts.skips or self.facts.known_skips) or None)
        return Summary(self.header, end, self.facts.cpu_model, self.facts.gpu)

    @property
    def has_chosen_tests(self) -> bool:
        return bool(self.facts.has_chosen_tests)

    @property
    def tests(self) -> str | None:
        """Which tests stand behind the run: ALL, SOME or NONE, or IGNORED if their failure was."""
        is_running = self.end.status == RUNNING
        if self.header.kind == DOWNSTREAM:
            return None
        if self.facts.failures_ignored:
            return IGNORED
        if not (self.suites or self.selected):
            return None if is_running or self.step_seconds('test') is not None else NONE
        return SOME if self.has_chosen_tests or (not is_running and self.unfinished_suites()) else ALL

    @property
    def tested_on_gpu(self) -> bool | None:
        """Whether a build for GPUs was tested on one. It is None for any other, and if that is not known."""
        if not self.facts.gpu_build or self.header.kind == DOWNSTREAM:
            return None
        return False if self.facts.gpus == 0 or self.tests == NONE else self.facts.gpu_works

    @property
    def is_partial(self) -> bool:
        """Whether it was told to do less than a whole install does."""
        is_untested = self.end.status == SUCCESS and self.tests == NONE
        return self.was_stopped or self.has_chosen_tests or is_untested or self.header.is_a_helper

    def step_seconds(self, name: str) -> float | None:
        return total(step.wall_seconds for step in self.steps if step.name == name)

    def parts_run(self) -> list[Part]:
        return [part for suite in self.suites.values() for part in suite.parts if not part.reused_from]

    def mean(self, field: str) -> float | None:
        """Return the mean of a field of the samples, over the time that they cover."""
        known = [(getattr(one, field), one.seconds) for one in self.samples if getattr(one, field) is not None]
        seconds = sum(length for _, length in known)
        return sum(value * length for value, length in known) / seconds if seconds else None

    @property
    def oom_kills(self) -> int:
        return sum(sample.oom_kills or 0 for sample in self.samples)

    @property
    def had_a_full_disk(self) -> bool:
        return any(one.check.startswith(FULL) for one in self.checks)

    @property
    def was_cached(self) -> bool:
        """Whether so much came from the cache that the build step does not tell what a compile takes."""
        return self.compile is not None and self.compile.cached > self.compile.done / 10

    @property
    def was_stopped(self) -> bool:
        """Whether the run was ended by eb --stop."""
        return self.end.was_stopped

    @property
    def was_resumed(self) -> bool:
        return any(suite.is_resumed for suite in self.suites.values())

    def shortcuts(self) -> list[str]:
        """Return the reasons why the run's time is not that of a whole install, though it may have succeeded."""
        tests = self.end.tests or self.tests if self.end.status == SUCCESS else None
        found = (self.header.kind == TEST and 'test only', self.was_stopped and 'stopped',
                 self.was_resumed and 'resumed', self.was_cached and 'cached', _MARKS.get(tests or ''))
        return [shortcut for shortcut in found if shortcut]

    def whole_step_seconds(self, name: str) -> float | None:
        """Return the time of a step, or None unless it did all its work in this run."""
        took_a_shortcut = self.was_cached if name == 'build' else name == 'test' and (
            self.was_resumed or self.has_chosen_tests)
        has_ended = all(step.status == SUCCESS for step in self.steps if step.name == name)
        return self.step_seconds(name) if has_ended and not took_a_shortcut else None

    def unfinished_suites(self) -> list[str]:
        return [name for name in {**(self.selected or {}), **self.suites}
                if name not in self.suites or self.suites[name].status == UNFINISHED]

    def suites_span(self) -> float | None:
        """Return the time from the start of the first suite to the end of the last."""
        timed = [(part.start, part.start + (part.wall_seconds or 0))
                 for part in self.parts_run() if part.start is not None]
        return max(end for _, end in timed) - min(start for start, _ in timed) if timed else None


def gpu_facts(own: Gpus | None) -> Facts:
    """Return what the record says of the job's GPUs. `own` is None unless the build is for GPUs."""
    if own is None:
        return Facts(gpu_build=False)
    return Facts(gpu_build=True, gpus=own.amount if own.amount or own.are_missing else None,
                 gpu_memory_bytes=own.memory_bytes or None, gpu_obstacle=own.obstacle)


def checksum(case: str) -> bytes:
    """Return a short word for a case's name. A run skips a hundred thousand cases, whose names would take megabytes."""
    return b'%08x' % zlib.crc32(case.encode(errors='replace'))


def total(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return round(sum(known), 3) if known else None


def gather_suites(parts: Iterable[Part], done: Mapping[str, Mapping[str, int] | None],
                  live: bool) -> dict[str, Suite]:
    """Sum parts into suites. `done` has the suites of which no part is still to come, with their test counts."""
    by_suite: dict[str, list[Part]] = {}
    for part in parts:
        if part.status == RUNNING and not live:
            part = part._replace(status=UNFINISHED)
        by_suite.setdefault(part.suite, []).append(part)
    return {name: _suite(name, own, name in done, done.get(name), live) for name, own in by_suite.items()}


def _suite(name: str, parts: list[Part], done: bool, counts: Mapping[str, int] | None, live: bool) -> Suite:
    first = parts[0]
    if len(parts) == 1 and done and first.status == PASSED:  # the usual case, kept short for large stores
        return tuple.__new__(Suite, (name, PASSED, first.wall_seconds, first.cpu_seconds, first.peak_memory_bytes,
                                     first.precision, first.error_seconds, counts, parts))
    ends = {part.status for part in parts if not part.run_again_because}
    unsettled = RUNNING if live else UNFINISHED
    status = next((end for end in BAD_ENDS if end in ends), PASSED if done and ends == {PASSED} else unsettled)
    wall = total(part.wall_seconds for part in parts)
    # A sum that lacks a part is no measurement.
    precision = max((ESTIMATED if part.wall_seconds is None else part.precision for part in parts),
                    key=PRECISIONS.index)
    return Suite(name, status, wall, total(part.cpu_seconds for part in parts),
                 max((part.peak_memory_bytes for part in parts if part.peak_memory_bytes), default=None),
                 precision, sum(part.error_seconds for part in parts), counts, parts)
