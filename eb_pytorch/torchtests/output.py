"""The parser of run_test.py's output, for a live run and for an old log alike."""
from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from datetime import datetime, timezone
from typing import Callable

from eb_pytorch.errors import UserError
from eb_pytorch.records import model
from eb_pytorch.records.model import Part
from eb_pytorch.torchtests import failure_lines

MOST_LAUNCHES = 100_000  # a full run has about 1,100
# Output is searched for these, and only the lines around them are parsed. That is what makes a 1 GB log quick.
NEEDLES = (b' ... [', b'Finished ', b' was successful, full logs', b' failed!', b'PRINTING LOG FILE of ',
           b'Got exit code ', b'Running test batch ', b'(file granularity)', *failure_lines.NEEDLES,
           b'Name: tests to run')
_LISTING = NEEDLES[-1]
# Lines reach 450,000 characters, and processes that share the output glue theirs together.
_BEFORE, _AFTER, _AFTER_A_LIST = 1500, 4000, 2**21

_COLOUR = re.compile(r'\x1b\[[0-9;?]*[A-Za-z]')
_TIME = r'\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d(?:[.,]\d+)?'
_LINE_STAMP = re.compile(rf'(?:[^\t]*\t[^\t]*\t)?\ufeff?\[?({_TIME})(Z?)\]? ')
_TEST = r'([\w/.+-]{1,300})(?: (\d{1,4})/(\d{1,4}))?'
_EVENTS = {
    'running': rf'Running {_TEST} \.\.\. \[({_TIME})\]',
    'executing': rf"Executing \[(.*?)\] \.\.\. \[({_TIME})\]",
    'finished': rf'Finished {_TEST} (?:in (\d{{1,6}}) minutes|\.\.\. \[({_TIME})\])',
    'took': rf'Ran {_TEST} for (\d{{1,9}}\.\d+) seconds \.\.\. \[eb-pytorch\]',
    'log': rf'(FINISHED )?PRINTING LOG FILE of {_TEST}',
    'exit': r'Got exit code (-?\d{1,3})',
    'pool': r'parallel \(file granularity\) tests',
    'batch': r"Running test batch '.{0,40}' cost",
    'result': rf'(?<![\w/.+-]){_TEST} (?:was successful, full logs|(failed!)( Received signal)?)',
}
_PATTERNS = {kind: re.compile(pattern) for kind, pattern in _EVENTS.items()}
_ANY_EVENT = re.compile('|'.join(f'(?P<{kind}>{pattern})' for kind, pattern in _EVENTS.items()))
_LISTED = re.compile(rf'\s*(?:(Serial|Parallel) tests \(\d+\):|{_TEST})\s*')
# A worker of the pool imports torch before it says that it runs its suite.
_POOL_START_SECONDS = 3.0
_MOST_GAPS_IN_A_LISTING = 3


def parse_time(text: str, utc: bool = False) -> float | None:
    try:
        moment = datetime.fromisoformat(text[:19])
        return (moment.replace(tzinfo=timezone.utc) if utc else moment).timestamp() + float(f'0.{text[20:]}')
    except (ValueError, OverflowError, OSError):
        return None


def timing_line(test: str, seconds: float) -> str:
    """Return the line that says how long a suite took.

    Our runner prints suites out of order, so the time stamps would not tell.
    """
    return f'Ran {test} for {seconds:.2f} seconds ... [eb-pytorch]'


def _find_needles(chunk: bytes) -> Iterator[int]:
    for needle in NEEDLES:
        # A search for one byte is ten times as fast, and often ends the matter.
        position = chunk.find(needle) if needle[0] in chunk and needle[-1] in chunk else -1
        while position >= 0:
            yield position
            position = chunk.find(needle, position + len(needle))


def lines_of(chunk: bytes, take_all: Callable[[], bool], more_positions: Iterable[int] = ()) -> Iterator[str]:
    """Yield the lines that matter, cut to a sane length, and every line for as long as `take_all` says so."""
    done = 0
    positions = sorted([*_find_needles(chunk), *more_positions], reverse=True)
    while done < len(chunk) and (positions or take_all()):
        position = done if take_all() else positions.pop()
        if position >= done:
            earliest = max(done, position - _BEFORE)
            start = chunk.rfind(b'\n', earliest, position) + 1 or earliest
            latest = position + (_AFTER_A_LIST if chunk.startswith(failure_lines.STOCK_LIST, position) else _AFTER)
            done = chunk.find(b'\n', position, latest) + 1 or latest
            text = chunk[start:done].decode('utf-8-sig', 'replace').rstrip()
            yield _COLOUR.sub('', text) if '\x1b' in text else text


class Launch:
    """What the output has told so far about one `Running X n/m` line."""
    tests = model.ALL_TESTS
    end: float | None = None
    exact_seconds: float | None = None
    minutes: int | None = None
    ended = failed = signalled = overlapped = False
    ended_in_silence = before_any_pool = False
    retries = 0
    # Without a time on the line that ends it, the times printed before and after that line are bounds.
    not_before: float | None = None
    not_after: float | None = None
    successor: Launch | None = None

    def __init__(self, number: int, suite: str, shard: int, shards: int, start: float, stamp: str) -> None:
        self.number, self.suite, self.shard, self.shards = number, suite, shard, shards
        self.start, self.stamp = start, stamp

    def part(self, origin: float) -> Part:
        status = (model.RUNNING if not self.ended else model.PASSED if not self.failed
                  else model.KILLED if self.signalled else model.FAILED)
        seconds, precision, error = self._duration() if self.ended else (None, model.ESTIMATED, 0.0)
        return Part(self.number, self.suite, self.shard, self.shards, self.tests, status, max(0.0, self.start - origin),
                    None if seconds is None else round(max(0.0, seconds), 3), precision=precision,
                    error_seconds=error, retries=self.retries)

    def _duration(self) -> tuple[float | None, str, float]:
        if self.exact_seconds is not None:
            return self.exact_seconds, model.MEASURED, 0.0
        if self.end is not None:
            return self.end - self.start, model.MEASURED, 0.0
        low = max(0.0, (self.not_before or self.start) - self.start)
        high = None if self.not_after is None else max(low, self.not_after - self.start)
        stated = None if self.minutes is None else (max(0, self.minutes * 60 - 30), self.minutes * 60 + 30)
        if stated and (low > stated[1] or (high is not None and high < stated[0])):  # the clock was set meanwhile
            return (self.minutes or 0) * 60, model.MINUTES, 30.0
        after = self.successor
        one_at_a_time = after and not self.overlapped and model.OTHER_TESTS not in (self.tests, after.tests)
        if (one_at_a_time or self.before_any_pool) and high is not None and (not stated or high <= stated[1] + 1):
            return high, model.MEASURED, 0.0  # the next started the moment that this ended
        if stated:
            low, high = max(low, stated[0]), stated[1] if high is None else min(high, stated[1])
        if high is None:
            return None, model.ESTIMATED, 0.0
        guess = max((low + high) / 2, high - _POOL_START_SECONDS)
        if stated:
            return min(guess, low + 30), model.MINUTES, 30.0
        return guess, model.ESTIMATED, guess - low


class RunnerOutput:
    """What PyTorch's runner has printed so far: which suites it listed, and how each launch went."""

    def __init__(self) -> None:
        self.launches: list[Launch] = []
        self.failures = failure_lines.FailureLines()
        self._changed: set[Launch] = set()
        self.listed: dict[str, set[tuple[int, int]]] = {}
        self.stock_alone: dict[str, bool] = {}
        self.ends_without_start = 0
        self.complete = False
        self.has_a_pool = False
        """Whether the runner has a pool. Up to 1.12 it takes one suite at a time, and says nothing of a pass."""
        self.last_time: float | None = None
        self._by_suite: dict[str, list[Launch]] = {}
        self._latest: dict[tuple[str, int], Launch] = {}
        self._open: list[Launch] = []
        self._unbounded: list[Launch] = []
        self._printing: Launch | None = None
        self._seen: set[tuple[str, int, str]] = set()
        self._repeating = False
        self._listing: str | None = None
        self._gaps = 0

    def feed(self, chunk: bytes, now: float | None = None) -> None:
        """Read more whole lines. For a live run, `now` is when they were printed."""
        for line in lines_of(chunk, self.in_listing):
            self.feed_line(line, now)

    def in_listing(self) -> bool:
        return self._listing is not None

    def feed_line(self, line: str, now: float | None = None) -> None:
        if stamp := _LINE_STAMP.match(line):
            line, now = line[stamp.end():], now or parse_time(stamp[1], utc=bool(stamp[2]))
        if _LISTING.decode() in line:
            self._listing, self._gaps = '', 0
            self._on_pool(now)
        elif self._listing is None or not self._list(line):
            self._listing = None
            owner = self._owner()
            self.failures.feed(line, owner.suite if owner else None)
            for found in _ANY_EVENT.finditer(line):
                event = _PATTERNS[found.lastgroup or ''].match(line, found.start())
                if event and (found.lastgroup == 'running' or not self._repeating):
                    getattr(self, f'_on_{found.lastgroup}')(now, *event.groups())

    def clock(self, moment: float | None, starting: Launch | None = None) -> None:
        """Note a time stamp: everything that has ended so far ended before `moment`."""
        if moment is not None:
            for ended in self._unbounded:
                ended.not_after, ended.successor = moment, starting
            self._unbounded.clear()
            self.last_time = max(moment, self.last_time or moment)

    def close(self, moment: float | None) -> None:
        """End the open launches, as the runner has ended by itself.

        Without --pipe-logs, old runners say nothing of a suite that passes.
        """
        for still_open in list(self._open):
            self._end(still_open, None)
            still_open.overlapped = still_open.ended_in_silence = True
            still_open.not_before = None
        self.clock(moment)

    def is_done(self, suite: str) -> bool:
        """Return whether no launch of the suite is still to come."""
        own = self._by_suite.get(suite, [])
        main = {(one.shard, one.shards) for one in own if one.tests != model.SERIAL_TESTS}
        if not main or not all(one.ended for one in own):
            return False
        shards, listed = max(main)[1], self.listed.get(suite, main)
        return listed <= main if max(listed)[1] == shards else len(main) == shards

    def not_run_through(self) -> set[str]:
        """Return the listed suites of which some tests never started, or never ended."""
        # A runner that says nothing of a suite that passes cannot show that it has ended.
        tells_of_passes = any(one.ended and not (one.failed or one.ended_in_silence) and one.tests == model.OTHER_TESTS
                              for one in self.launches)
        if not tells_of_passes and self.complete:
            return {suite for suite in self.listed if not self.is_done(suite)}
        silent = {one.suite for one in self.launches if one.ended_in_silence}
        return {suite for suite in self.listed if suite in silent or not self.is_done(suite)}

    def take_changed(self, ended_before: float) -> list[Launch]:
        """Return the launches that have changed since the last call, but for those that ended only just now."""
        taken = {one for one in self._changed if not one.ended or (one.end or 0) < ended_before}
        self._changed -= taken
        return sorted(taken, key=lambda one: one.number)

    def _list(self, line: str) -> bool:
        entry = _LISTED.fullmatch(line)
        if entry and entry[1]:
            self._listing = entry[1]
        elif entry and entry[3]:
            self.listed.setdefault(entry[2], set()).add((int(entry[3]), int(entry[4])))
            self.stock_alone[entry[2]] = self._listing == 'Serial'
        self._gaps = 0 if entry and (entry[1] or entry[3]) else self._gaps + 1
        return (bool(entry) or not line) and self._gaps <= _MOST_GAPS_IN_A_LISTING

    def _find(self, suite: str, shard: str | None) -> Launch | None:
        return self._latest.get((suite, int(shard or 1)))

    def _end(self, ending: Launch | None, now: float | None) -> None:
        if ending is None:
            self.ends_without_start += 1
        elif not ending.ended:
            ending.ended, ending.end, ending.not_before = True, now, self.last_time
            self._open.remove(ending)
            self._unbounded.append(ending)
            self._changed.add(ending)
        self.clock(now)

    def _on_running(self, now: float | None, suite: str, shard: str | None, shards: str | None, time: str) -> None:
        printed, key = parse_time(time), (suite, int(shard or 1), time)
        self._repeating = key in self._seen  # EasyBuild 5.0.0 logs the output twice
        if self._repeating or printed is None:
            return
        if len(self.launches) >= MOST_LAUNCHES:
            raise UserError(f'starts more than {MOST_LAUNCHES:,} suites in one build, which no real run does')
        self._seen.add(key)
        self.complete = False
        if shard:
            self._on_pool(now)
        for earlier in list(self._open):
            earlier.ended_in_silence = earlier.before_any_pool
            runs_alone = (earlier.before_any_pool or earlier.tests == model.SERIAL_TESTS
                          or self.stock_alone.get(earlier.suite))
            if runs_alone or (earlier.suite, earlier.shard) == key[:2] or len(self._open) > 256:
                self._end(earlier, now)
                earlier.overlapped |= not runs_alone
        new = Launch(len(self.launches), suite, key[1], int(shards or 1), now or printed, time)
        new.before_any_pool = not self.has_a_pool
        self.clock(new.start, new)
        self._open.append(new)
        for sharing in self._open:
            sharing.overlapped |= len(self._open) > 1
        self.launches.append(new)
        self._by_suite.setdefault(suite, []).append(new)
        self._latest[key[:2]] = new
        self._changed.add(new)

    def _on_pool(self, _: object) -> None:
        """Note that the runner uses a pool.

        In a part of a log, the first sign of it can come late. What we took for ended may then still run.
        """
        if not self.has_a_pool:
            self.has_a_pool = True
            for one in self.launches:
                one.before_any_pool = False
                if one.ended_in_silence and not one.failed and self._latest[one.suite, one.shard] is one:
                    one.ended = one.ended_in_silence = False
                    one.end = one.not_after = one.successor = None
                    self._open.append(one)
                    self._changed.add(one)
            for sharing in self._open:
                sharing.overlapped |= len(self._open) > 1

    def _on_executing(self, now: float | None, command: str, time: str) -> None:
        file, shard = re.search(r"'([^']+)\.py'", command), re.search(r"'--shard-id=(\d{1,4})'", command)
        if file and (started := self._find(file[1], shard[1] if shard else None)):
            if marker := re.search(r"'-m', '\(?(serial|not serial)\)?'", command):
                started.tests = marker[1]
            if started.ended:  # a handler that runs its file once for each backend
                started.ended, started.end = False, None
                self._open.append(started)
            self._changed.add(started)
        self.clock(now or parse_time(time))

    def _on_finished(self, now: float | None, suite: str, shard: str | None, _: object, minutes: str | None,
                     time: str | None) -> None:
        printed = parse_time(time) if time else None
        self._end(finished := self._find(suite, shard), now)
        if finished:
            finished.minutes = None if minutes is None else int(minutes)
            finished.exact_seconds = None if printed is None else printed - (parse_time(finished.stamp) or 0)
        self.clock(now or printed)

    def _on_took(self, now: float | None, suite: str, shard: str | None, _: object, seconds: str) -> None:
        self._end(finished := self._find(suite, shard), now)
        if finished:
            finished.exact_seconds = float(seconds)

    def _on_log(self, now: float | None, at_end: str | None, suite: str, shard: str | None, _: object) -> None:
        self._on_pool(now)
        self._printing = None if at_end else self._find(suite, shard)
        if at_end:
            self._end(self._find(suite, shard), now)

    def _owner(self) -> Launch | None:
        """Return the launch that prints now, if that can be told."""
        return self._printing or (self._open[0] if len(self._open) == 1 else None)

    def _on_exit(self, _: object, code: str) -> None:
        if (owner := self._owner()) and int(code):
            owner.retries += 1
            owner.signalled |= int(code) < 0

    def _on_batch(self, now: float | None) -> None:
        self.complete = True
        self.close(now)

    def _on_result(self, now: float | None, suite: str, shard: str | None, _: object, failed: str | None,
                   signalled: str | None) -> None:
        ending = self._find(suite, shard)
        if failed and (ending is None or self.complete):  # any test may print that, and the runner repeats it
            return
        if ending and ending.failed and not self.has_a_pool:  # the failures are repeated at the very end
            self.close(now)
        self._end(ending, now)
        if ending and failed:
            ending.failed = True
            ending.signalled |= bool(signalled)
            self._changed.add(ending)
