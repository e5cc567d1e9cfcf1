"""The kind of a failure, read from its status and its message. So it is known for old records and logs too."""
from __future__ import annotations

import math
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from eb_pytorch.records import model
from eb_pytorch.records.model import Finding

GRAVEST_FIRST = ('wrong', 'crash', 'timeout', 'other', 'setup', 'missing', 'memory', 'disk', 'order', 'tolerance')
WRONG, CRASH, TIMEOUT, OTHER, SETUP, MISSING, MEMORY, DISK, ORDER, TOLERANCE = GRAVEST_FIRST
LARGEST_NEAR_MISS = 10
FULL_DISK, OOM_KILL = 'A disk was full during this run.', 'The job ran out of memory at that time.'


class Diagnosis(NamedTuple):
    kind: str
    figures: str | None = None
    """How far off a result is."""
    cause: str | None = None
    """What is wrong outside the test. Failures of any suite may have it in common."""
    remedy: str | None = None
    times: float = 0.0
    """The miss as a multiple of the tolerance, to find the worst."""

    def __str__(self) -> str:
        return ', '.join(filter(None, (self.kind, self.figures, self.cause)))

    @property
    def is_of_the_node(self) -> bool:
        """Whether any suite would have failed in that place, so that leaving this one out is no cure."""
        return bool(self.cause) and self.kind in (DISK, SETUP)


_ADD_A_DEPENDENCY = 'Add it to builddependencies. The compile then comes from the cache.'
# The first that matches. {} is the pattern's group.
_CAUSES = (
    (rf'No space left on device|Disk quota exceeded|StreamWriter failed writing file|{FULL_DISK}',
     Diagnosis(DISK, cause='a disk is full', remedy='Make room in the build folder, TMPDIR and /dev/shm.')),
    (r'(?:error:|Error:) unrecognized arguments: .*--(?:reruns|flake|shard|num-shards|numprocesses)',
     Diagnosis(SETUP, cause="pytest lacks the plugins that PyTorch's runner needs",
               remedy='Unset PYTEST_DISABLE_PLUGIN_AUTOLOAD, and check that the easyconfig has pytest-rerunfailures, '
                      'pytest-shard, pytest-flakefinder and pytest-xdist.')),
    (r'AF_UNIX path too long', Diagnosis(SETUP, cause='TMPDIR is too long for a socket',
                                         remedy='Give eb a shorter --tmpdir.')),
    (r'failed to map segment from shared object',
     Diagnosis(SETUP, cause='a library cannot be loaded from its folder',
               remedy="Give eb a --tmpdir and a --buildpath that are not mounted noexec, and check 'ulimit -v'.")),
    (r'Too many open files', Diagnosis(SETUP, cause='too few files may be open', remedy="Raise 'ulimit -n'.")),
    (r'([\w.+-]{1,200})(?=: cannot open shared object file)|(?<=Could not load this library: )\S*?([\w.+-]+)(?:\s|$)',
     Diagnosis(MISSING, cause='the library {} is missing', remedy='Add the software that has it to the dependencies.')),
    (r"No module named '(torch[\w.]*)'", Diagnosis(MISSING, cause='this torch has no {}')),
    (r"[Nn]o module named '([\w.]+)",
     Diagnosis(MISSING, cause='the Python module {} is missing', remedy=_ADD_A_DEPENDENCY)),
    (r"fixture '(\w+)' not found",
     Diagnosis(MISSING, cause='the pytest plugin with the fixture {} is missing', remedy=_ADD_A_DEPENDENCY)),
    (r'(Ninja) is required', Diagnosis(MISSING, cause='{} is missing', remedy=_ADD_A_DEPENDENCY)),
    (r'(?:CUDA|HIP)(?: error:)? out of memory|CU\w+_ALLOC_FAILED|torch\.(?:cuda\.)?OutOfMemoryError',
     Diagnosis(MEMORY, remedy='Try it on a GPU that has more memory, and that nothing else uses.')),
    (r"\bMemoryError|bad_alloc|(?:Cannot|can't) allocate memory|not enough memory|virtual memory exhausted"
     rf'|Killed signal terminated program|{OOM_KILL}', Diagnosis(MEMORY, remedy='Give the job more memory.')),
)
_TIMED_OUT = re.compile(r'(?i)\btimed out\b|Timeout(Error|Expired)\b|\bTimeout >')
_NUMBER = r'(nan|inf|\d+\.?\d*(?:e[+-]?\d+)?)'
_OF_TORCH = re.compile(rf'(?is)absolute difference: {_NUMBER}([^\n]*?)(?: \(up to {_NUMBER} allowed\))?\n'
                       rf'[\w ]*relative difference: {_NUMBER}([^\n]*?)(?: \(up to {_NUMBER} allowed\))?(?:\n|$)')
_OF_NUMPY = re.compile(rf'Max absolute difference[\w ]*: {_NUMBER}\s+Max relative difference[\w ]*: {_NUMBER}')
_OF_UNITTEST = re.compile(rf' != \S+ within {_NUMBER} (places|delta) \({_NUMBER} difference\)')
_DIFFERS = re.compile(r'(Tensor-likes|Scalars|Arrays|Items) are not (close|equal|almost equal)|Not equal to tolerance'
                      r"|Jacobian mismatch|The values for attribute '\w+' do not match")


def of(finding: Finding) -> Diagnosis:
    if finding.status == model.HUNG:
        return Diagnosis(TIMEOUT)
    if finding.status == model.CRASHED or finding.message.startswith(model.DIED):
        # A process prints much that it survives. Only its very last line can explain its death, and only in few ways.
        found = _of_the_message(finding.message.rpartition('\n')[2])
        return found if found.kind in (MEMORY, DISK) or (found.cause or '').startswith('the library') else (
            Diagnosis(CRASH))
    found = min(map(_of_the_message, finding.message.split(model.NEXT_MESSAGE)),
                key=lambda one: (GRAVEST_FIRST.index(one.kind), -one.times))
    if finding.note == model.ONLY_AFTER_OTHERS:
        return Diagnosis(ORDER, found.figures)
    if found.kind == TOLERANCE and model.CUT in finding.message and model.NEXT_MESSAGE in finding.message:
        return Diagnosis(OTHER)  # a subtest that is cut out may be graver
    has_not_begun = finding.note == model.NO_CASE_RAN or (finding.status == model.ERROR and finding.case)
    return Diagnosis(SETUP) if found.kind == OTHER and has_not_begun and 'teardown' not in finding.message else found


@lru_cache(1000)
def _of_the_message(message: str) -> Diagnosis:
    if miss := _of_a_comparison(message):
        return miss
    # A test of an error quotes the words that it has hoped for.
    message = re.sub(r'(?s)^AssertionError: (".*?" does not match |[^\n]* not raised.*)', '', message)
    for pattern, diagnosis in _CAUSES:
        if found := re.search(pattern, message):
            names = filter(None, found.groups())
            return diagnosis._replace(cause=diagnosis.cause and diagnosis.cause.format(*names))
    return Diagnosis(TIMEOUT if _TIMED_OUT.search(message) else OTHER)


def _of_a_comparison(message: str) -> Diagnosis | None:
    counted = re.search(r'Mismatched elements: (\d+) / (\d+)', message)
    where = f' in {counted[1]} of {counted[2]} elements' if counted else ''
    if 'nan location mismatch' in message:
        return Diagnosis(WRONG, f'NaN{where}', times=math.inf)
    if found := _OF_TORCH.search(message):
        absolute, one_place, atol, relative, other_place, rtol = found.groups('0')
        return _of_a_miss((absolute, atol, relative, rtol), where, one_place == other_place)
    if found := _OF_NUMPY.search(message):
        allowed = re.search(rf'rtol={_NUMBER}, atol={_NUMBER}', message)
        decimals = re.search(r'almost equal to (\d{1,2}) decimals', message)
        rtol, atol = allowed.groups() if allowed else ('0', f'1.5e-{decimals[1]}' if decimals else '0')
        # NumPy's relative difference leaves out the elements that should be 0, so it tells only of a single one.
        is_of_one = bool(counted and counted[1] == '1' and 'among violations' in message)
        if not is_of_one and float(rtol) and not float(atol):
            return Diagnosis(WRONG, f'off by up to {float(found[1]):.3g}{where}')
        return _of_a_miss((found[1], atol, found[2] if is_of_one else math.inf, rtol), where, is_of_one)
    if found := _OF_UNITTEST.search(message):
        most = float(found[1]) if found[2] == 'delta' else 0.5 * 0.1 ** float(found[1])
        return _of_a_miss((found[3], most, math.inf, 0), '', True)
    return Diagnosis(WRONG) if _DIFFERS.search(message) else None


def _of_a_miss(figures: Sequence[str | float], where: str, is_exact: bool) -> Diagnosis:
    """An element may be off by atol + rtol * |expected|, and |expected| is its absolute over its relative difference.

    If the two greatest differences are of different elements, this gives an upper bound.
    """
    absolute, atol, relative, rtol = map(float, figures)
    if not math.isfinite(absolute):
        return Diagnosis(WRONG, f'{"NaN" if math.isnan(absolute) else "infinite"}{where}', times=math.inf)
    allowed = atol + (rtol * absolute / relative if relative > 0 else 0)
    if not allowed:
        return Diagnosis(WRONG, f'off by {"" if is_exact else "up to "}{absolute:.3g}{where}, where it must be exact')
    times = absolute / allowed
    shown = f'{times:,.0f}' if 100 <= times < 1e6 else f'{times:.3g}'
    return Diagnosis(TOLERANCE if times <= LARGEST_NEAR_MISS else WRONG,
                     f'off by {"" if is_exact else "up to "}{shown} times the tolerance{where}', times=times)
