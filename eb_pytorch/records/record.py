"""The record format: JSON Lines, a header and then events. docs/record.rst describes it."""
from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from operator import itemgetter
from typing import Any, Callable, NamedTuple, TypeVar

from eb_pytorch.records import model, upgrade
from eb_pytorch.records.model import CaseEnd, Cases, Compile, CompiledFile, End, Facts, Header, Part, Run, Sample, Step

FORMAT = 1
MAGIC = b'{"eb_pytorch_format":'
ID_PATTERN = re.compile(r'[0-9A-Za-z][0-9A-Za-z_-]{0,99}')
_STARTED = re.compile(rb'\{"eb_pytorch_format":%d,[^\n]*?"started":([0-9]+(?:\.[0-9]+)?)[,}]' % FORMAT)
_EVENT_NAMES = {Facts: 'facts', Step: 'step', Part: 'part', Sample: 'sample', End: 'end',
                Compile: 'compile', CompiledFile: 'file', CaseEnd: 'case', Cases: 'cases',
                model.Check: 'check', model.Space: 'space', model.Speed: 'speed', model.Timing: 'timing',
                model.Elsewhere: 'against'}
_BULK = (b'{"event":"sample"', b'{"event":"part"', b'{"event":"cases"')
_NUMBERS = (int, float)
_JSON_TYPES = {'float': _NUMBERS, 'int': (int,), 'str': (str,), 'bool': (bool,), 'dict': (dict,),
               'list': (list,), 'None': (type(None),)}
_CHOICES = {
    End: (model.SUCCESS, model.FAILED, model.INTERRUPTED),
    CompiledFile: (model.COMPILED, model.CACHED, model.STOPPED, model.FAILED, model.KILLED, model.UNFINISHED),
    Part: (model.RUNNING, model.PASSED, model.UNFINISHED, *model.BAD_ENDS),
}
_LARGEST_NUMBER = 1e15
_LATEST_START = 1e11
Item = TypeVar('Item', bound=NamedTuple)
_log_path = cache(os.path.join)  # the cases of a suite share their log
Getter = Callable[[list[Any]], tuple[Any, ...]]


class BadRecord(Exception):
    """The message completes "The record FILE ..."."""


def line(event: str, fields: Mapping[str, object]) -> bytes:
    return _dump({'event': event, **fields})


def line_of(item: NamedTuple, **extra: object) -> bytes:
    return line(_EVENT_NAMES[type(item)], {**_without_defaults(item), **extra})


def header_line(header: Header) -> bytes:
    return _dump({'eb_pytorch_format': FORMAT, **_without_defaults(header)})


def _without_defaults(item: NamedTuple) -> dict[str, object]:
    defaults = item._field_defaults
    return {name: round(value, 3) if isinstance(value, float) else value
            for name, value in item._asdict().items() if name not in defaults or defaults[name] != value}


def _dump(fields: Mapping[str, object]) -> bytes:
    return json.dumps(fields, separators=(',', ':'), allow_nan=False).encode() + b'\n'


def dump(run: Run) -> bytes:
    """Return the record of a run that has ended."""
    def lines() -> Iterator[bytes]:
        yield header_line(run.header)
        yield line_of(run.facts)
        if run.selected is not None:
            yield line('selected', {'suites': run.selected})
        yield from map(line_of, run.steps)
        yield from map(line_of, run.checks)
        yield from map(line_of, run.space)
        yield from map(line_of, run.timings)
        if run.speed:
            yield line_of(run.speed)
        yield from map(line_of, run.samples)
        if run.compile:
            yield line_of(run.compile)
        for suite in run.suites.values():
            yield from map(line_of, suite.parts)
            if suite.status not in (model.RUNNING, model.UNFINISHED):
                yield line('done', {'suite': suite.name, 'counts': suite.counts})
    body = b''.join(lines())
    return body + line_of(run.summary().end, offset=len(body))


def parse_header(first_line: bytes) -> Header:
    try:
        fields = json.loads(first_line)
        version = fields['eb_pytorch_format']
        if version > FORMAT:
            raise BadRecord(f'has format {version}, and this eb-pytorch reads up to {FORMAT}: upgrade eb-pytorch')
        header = _build(Header, fields)
        if not ID_PATTERN.fullmatch(header.id) or not 0 <= (header.started or 0) < _LATEST_START:
            raise ValueError(header)
    except (ValueError, LookupError, TypeError, RecursionError):
        raise BadRecord('is damaged in line 1') from None
    return header


def peek_start(head: bytes) -> float | None:
    """Return when a run began, from the first bytes of its record, without parsing them."""
    found = _STARTED.match(head)
    return float(found[1]) if found else None


def peek_machine(facts_line: bytes) -> tuple[str | None, str | None]:
    """Return the CPU and the GPU, without parsing the dependencies and options before them."""
    return _peek(facts_line, b'"cpu_model":"'), _peek(facts_line, b'"gpu":"')


def _peek(text: bytes, key: bytes) -> str | None:
    start = text.rfind(key)
    return None if start < 0 else _string_at(text[start + len(key) - 1:].partition(b'",')[0])


@cache
def _string_at(text: bytes) -> str | None:
    try:
        return str(json.JSONDecoder().raw_decode(text.decode() + '"')[0])
    except ValueError:
        return None


def parse_end(last_line: bytes, offset: int) -> End | None:
    """Return the end event, if this is one and it stands where it was written."""
    try:
        fields = json.loads(last_line)
        return _build(End, fields) if fields['event'] == 'end' and fields['offset'] == offset else None
    except (ValueError, LookupError, TypeError, RecursionError):
        return None


def parse_line(cls: type[Item], text: bytes) -> Item:
    try:
        return _build(cls, json.loads(text))
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise BadRecord('is damaged') from None


def findings_line(found: model.SuiteFindings) -> bytes:
    return _dump({**found._asdict(), 'findings': list(map(_without_defaults, found.findings))})


def skipped_line(suite: str, cases: Iterable[str]) -> bytes:
    return _dump({'suite': suite, 'skipped': b' '.join(map(model.checksum, cases)).decode()})


@cache
def findings_prefix(suite: str) -> bytes:
    """Return what that suite's lines have before their findings, or their skipped cases."""
    return _dump({'suite': suite})[:-2] + b','


def parse_findings(text: bytes, folder_of_logs: str) -> model.SuiteFindings:
    try:
        fields = json.loads(text)
        found = [_build(model.Finding, {**one, 'log': _log_path(folder_of_logs, one['log'])} if one.get('log') else one)
                 for one in fields['findings']]
        return model.SuiteFindings(str(fields['suite']), found, bool(fields['is_whole']))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise BadRecord('is damaged') from None


def parse_statuses(text: bytes) -> model.Statuses:
    """Return the statuses in a line of findings. That is several times faster than parsing all of it."""
    try:
        fields = json.loads(text)
        return model.Statuses({one['case']: str(one['status']) for one in fields['findings']}, bool(fields['is_whole']))
    except (ValueError, LookupError, TypeError, RecursionError):
        raise BadRecord('is damaged') from None


class RecordReader:
    """The events of a record, applied in order."""

    def __init__(self, data: bytes, outcomes_only: bool = False) -> None:
        """Read a record.

        `outcomes_only` halves the work: it leaves out the samples, and the parts that have not ended.
        """
        lines = data.split(b'\n')
        if outcomes_only:
            lines = [text for text in lines if not text.startswith(_BULK) or text.find(b'"status":') > 0]  # beats `in`
        self.header = parse_header(lines[0])
        self.end: End | None = None
        self.compile: Compile | None = None
        self.cases: Cases | None = None
        self.facts = Facts()
        self.checks: dict[str, model.Check] = {}
        self.space: list[model.Space] = []
        self.speed: model.Speed | None = None
        self.timings: list[model.Timing] = []
        self.steps: dict[int, Step] = {}
        self.samples: list[Sample] = []
        self.selected: dict[str, bool] | None = None
        self.done: dict[str, dict[str, int] | None] = {}
        latest_parts = {}
        number = 1
        try:
            for number, event in _events(lines):
                if (kind := event['event']) == 'part':  # most are replaced by a later line, so they are built last
                    latest_parts[event['number']] = number, event
                elif kind == 'done':
                    counts = event.get('counts')
                    self.done[event['suite']] = None if counts is None else _only(int, counts)
                else:
                    self._apply(event)
            self.parts: list[Part] = []
            for number, event in latest_parts.values():  # noqa: B007 (the error names the line)
                self.parts.append(_build(Part, event))
        except (ValueError, LookupError, TypeError, AttributeError):
            raise BadRecord(f'is damaged in line {number}') from None
        self.facts, self.parts = upgrade.facts(self.facts), upgrade.parts(self.parts)

    def _apply(self, event: dict[str, Any]) -> None:
        kind = event['event']
        if kind == 'sample':
            self.samples.append(_build(Sample, event))
        elif kind == 'step':
            self.steps[event['number']] = _build(Step, event)
        elif kind == 'facts':
            self.facts = _build(Facts, {**self.facts._asdict(), **event})
        elif kind == 'selected':
            self.selected = _only(bool, event['suites'])
        elif kind == 'compile':
            self.compile = _build(Compile, event)
        elif kind == 'check':
            self.checks[event['check']] = _build(model.Check, event)
        elif kind == 'space':
            self.space.append(_build(model.Space, event))
        elif kind == 'timing':
            self.timings.append(_build(model.Timing, event))
        elif kind == 'speed':
            self.speed = _build(model.Speed, event)
        elif kind == 'cases':
            self.cases = _build(Cases, event)
        elif kind == 'end':
            self.end = _build(End, upgrade.end(event))

    def run(self, live: bool) -> Run:
        """Return the run. Without an end event, a run whose process is gone was interrupted."""
        items: list[Step | Part] = [*self.steps.values(), *self.parts]
        end = self.end
        if end is None:
            last = max([*((item.start or 0) + (item.wall_seconds or 0) for item in items),
                        *(sample.time for sample in self.samples[-1:]), self.compile.time if self.compile else 0.0])
            end = End(model.RUNNING, last) if live else End(model.INTERRUPTED, last, 'its process was killed')
        live = end.status == model.RUNNING
        steps = [step if step.status != model.RUNNING else
                 step._replace(status=end.status, wall_seconds=max(0.0, (end.wall_seconds or 0) - (step.start or 0)))
                 for step in self.steps.values()]
        return Run(self.header, end, self.facts, steps, model.gather_suites(self.parts, self.done, live),
                   self.samples, self.selected, self.compile, cases=self.cases, checks=list(self.checks.values()),
                   space=self.space, speed=self.speed, timings=self.timings)


def _events(lines: list[bytes]) -> Iterator[tuple[int, Any]]:
    whole = lines[1:-1]
    try:  # one call for all lines is several times faster
        events = json.loads(b'[' + b','.join(whole) + b']')
        yield from enumerate(events, 2)
    except (ValueError, RecursionError):
        for number, text in enumerate(whole, 2):
            try:
                if text.strip():
                    yield number, json.loads(text)
            except (ValueError, RecursionError):
                raise BadRecord(f'is damaged in line {number}') from None
    if len(lines) > 1:
        try:
            yield len(lines), json.loads(lines[-1])
        except (ValueError, RecursionError):
            return  # cut by a kill or a full disk


def _only(kind: type, mapping: dict[str, Any]) -> dict[str, Any]:
    if not {kind}.issuperset(map(type, mapping.values())):
        raise ValueError(mapping)
    return mapping


def _field_types(cls: type) -> dict[str, tuple[type, ...]]:
    written = {name: str(getattr(hint, '__forward_arg__', hint)) for name, hint in cls.__annotations__.items()}
    return {name: tuple(kind for choice in hint.split(' | ') for kind in _JSON_TYPES[choice.partition('[')[0]])
            for name, hint in written.items()}


@cache
def _check_shape(cls: Any, names: tuple[str, ...], kinds: tuple[type, ...]) -> tuple[list[str], list[str], Getter]:
    """Return the fields that are numbers and containers, and a getter of all.

    Thousands of events have the same shape.
    """
    allowed = _field_types(cls)
    known = {name: kind for name, kind in zip(names, kinds) if name in allowed}
    if any(kind not in allowed[name] for name, kind in known.items()):
        raise ValueError(known)
    return ([name for name in known if known[name] in _NUMBERS],
            [name for name in known if known[name] in (dict, list)],
            itemgetter(*map([*names, *cls._field_defaults].index, cls._fields)))


def _build(cls: type[Item], fields: dict[str, Any]) -> Item:
    """Return the item with these fields, or raise ValueError.

    Unknown fields are left out, so that a later release may add some.
    """
    numbers, containers, in_order = _check_shape(cls, tuple(fields), tuple(map(type, fields.values())))
    for name in numbers:
        if not 0 <= fields[name] < _LARGEST_NUMBER:
            raise ValueError(name)
    for name in containers:
        values = fields[name].values() if isinstance(fields[name], dict) else fields[name]
        if not all(0 <= value < _LARGEST_NUMBER if cls in (Sample, Cases) else isinstance(value, str)
                   for value in values):
            raise ValueError(name)
    if cls in _CHOICES and (fields.get('status', model.RUNNING) not in _CHOICES[cls]
                            or fields.get('precision', model.MEASURED) not in model.PRECISIONS):
        raise ValueError(fields)
    return tuple.__new__(cls, in_order([*fields.values(), *cls._field_defaults.values()]))  # keywords are far slower
