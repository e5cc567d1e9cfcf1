"""Split a log into builds, and make a run of each build of PyTorch."""
from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from eb_pytorch.eblog import cpus, wrapped
from eb_pytorch.errors import UserError
from eb_pytorch.records import model, record, store
from eb_pytorch.records.model import End, Facts, Header, Run, Step, SuiteFindings
from eb_pytorch.torchtests.output import RunnerOutput, lines_of, parse_time

# What eb calls each step on the terminal.
_STEP_OF = {
    'fetching files': 'fetch', 'creating build dir': 'ready', 'unpacking': 'extract', 'patching': 'patch',
    'preparing': 'prepare', 'configuring': 'configure', 'building': 'build', 'testing': 'test', 'installing': 'install',
    'taking care of extensions': 'extensions', 'restore after iterating': 'postiter', 'postprocessing': 'postproc',
    'sanity checking': 'sanitycheck', 'cleaning up': 'cleanup', 'creating module': 'module',
    'permissions': 'permissions', 'packaging': 'package', 'running test cases': 'testcases',
}
_LOGGED = (r'This is EasyBuild |Build dir set to |building and installing |Setting parallelism|Starting \w+ step|'
           r'Stopping after |Build stats: |Closing log for |\.\.\. \(took |eb-pytorch records ')
_SHOWN = (r'processing EasyBuild easyconfig|Temporary log file in case|Results of the build|COMPLETED: |FAILED: |'
          r'building and installing|\.\.\. \(took |eb-pytorch records |' + '|'.join(_STEP_OF))
_LOG_PREFIX = r'(\d{4}-\d\d-\d\d \d\d:\d\d:\d\d,\d+) \S+ INFO '
# Two patterns that each start with plain text are searched much faster than one for both.
_EB_NEEDLES = [re.compile(f'INFO (?:{_LOGGED})'.encode()), re.compile(f'== (?!2)(?:{_SHOWN})'.encode())]
_EB_LINE = re.compile(rf'(?:^|(?<=[\d\]Z:] ))== (?:{_LOG_PREFIX})?((?:{_LOGGED}|{_SHOWN}).*)')
_ANY_STAMP = re.compile(rb'== (\d{4}-\d\d-\d\d \d\d:\d\d:\d\d,\d+) ')
_MOST_STEPS = 1000
_PYTORCH = re.compile(r'(?i)PyTorch-v?\d+(\W|$)')  # and not PyTorch-bundle or PyTorch-Lightning


class ImportedRun(NamedTuple):
    """A run that was read from a file, with what the file tells of its record and of eb's own log."""
    run: Run
    recorded_as: str | None = None
    """The id of the record, if the plugin made this build."""
    log_file: str | None = None


def read(chunks: Iterable[bytes], source: str) -> Iterator[ImportedRun]:
    """Yield a run for each build of PyTorch in the chunks of a log. Raise UserError if there is none."""
    build, count, saw_easybuild = _Build(), 0, False

    def needs_every_line() -> bool:
        return build.output.in_listing() or build.unfinished_message is not None

    for chunk in chunks:
        needles = _EB_NEEDLES if b'=' in chunk and b'== ' in chunk else []
        positions = (match.start() for needle in needles for match in needle.finditer(chunk))
        for line in lines_of(chunk, needs_every_line, positions):
            own = _EB_LINE.search(line) if '== ' in line else None
            if not own:
                build.feed_other(line)
                continue
            saw_easybuild = True
            build.end_message()
            moment = parse_time(own[1]) if own[1] else None
            if build.is_over_at(own[2]):
                finished, build = build, build.successor()
                for found in finished.result(source):
                    count += 1
                    yield found
            build.feed(own[2], moment, own[1])
        build.note_last_stamp(chunk)
    last = list(build.result(source))
    yield from last
    if not count and not last:
        raise UserError('has no PyTorch tests in it: it is the log of other software, or of a run of eb that built '
                        'nothing' if saw_easybuild else
                        'is no log of EasyBuild or of run_test.py, so it has no PyTorch tests in it')


class _Build:
    """One build of a log while it is read. It is fed line by line, and `result` then makes a run of it."""

    def __init__(self) -> None:
        self.output = RunnerOutput()
        self.name: str | None = None
        self.host: str | None = None
        self.facts: dict[str, Any] = {}
        self.recorded_as: str | None = None
        self.log_file: str | None = None
        self.first_stamp: str | None = None
        self.started: float | None = None
        self.last: float | None = None
        self.steps: list[Step] = []
        self.status: str | None = None
        self.reason: str | None = None
        self.stated_seconds: float | None = None
        self.tests_ended: float | None = None
        self.unfinished_message: wrapped.Message | None = None

    def successor(self) -> _Build:
        following = _Build()
        following.log_file = None if self.steps else self.log_file
        return following

    def is_over_at(self, text: str) -> bool:
        """Tell whether this message of eb begins the next build."""
        begins_a_build = text.startswith(('This is EasyBuild', 'processing EasyBuild', 'building and installing'))
        # eb also logs "This is EasyBuild" for each extension and its sanity check, and that begins no build.
        in_mid_build = text.startswith('This is') and self.status is None and bool(self.steps) \
            and self.steps[-1].name in ('extensions', 'sanitycheck', 'module')
        return begins_a_build and bool(self.steps or self.output.launches) and not in_mid_build

    def note_last_stamp(self, chunk: bytes) -> None:
        """Note the chunk's last time stamp. If the log is cut off, that is how far the build got."""
        if self.started and self.status is None and (stamps := _ANY_STAMP.findall(chunk[-4096:])):
            self.last = max(self.last or 0, parse_time(stamps[-1].decode()) or 0)

    def feed(self, text: str, moment: float | None, stamp: str | None) -> None:
        if moment:
            self.first_stamp, self.started, self.last = self.first_stamp or stamp, self.started or moment, moment
            self._feed_whole(text, moment)
        else:
            self.unfinished_message = wrapped.Message(text)
            self.end_message(only_if_whole=True)

    def feed_other(self, line: str) -> None:
        self.output.feed_line(line)
        if self.unfinished_message and not line.startswith('== '):
            self.unfinished_message.add(line)
        self.end_message(only_if_whole=not line.startswith('== '))

    def end_message(self, only_if_whole: bool = False) -> None:
        if (message := self.unfinished_message) and (message.is_whole or not only_if_whole):
            self.unfinished_message = None
            self._feed_whole(message.text, None)

    def _feed_whole(self, text: str, moment: float | None) -> None:
        if found := re.match(r'This is EasyBuild (\S+).* on host (\S+?)\.?$', text):
            self.facts['easybuild'], self.host = found.groups()
        elif found := re.match(r'Build dir set to .*/([^/]+)/([^/]+)/([^/]+?)$', text):
            self.name = self.name or '{}-{}-{}'.format(*found.groups()).replace('-system-system', '')
        elif found := re.match(r'processing EasyBuild easyconfig (?:.*/)?(.+)\.eb$', text):
            self.name = found[1]
        elif found := re.match(r'building and installing (\S+/)?([^/\s]+)/([^/\s]+?)\.\.\.$', text):
            # In a hierarchy of modules the name lacks the toolchain, so an earlier line is better.
            self.name = (self.name if found[1] else None) or f'{found[2]}-{found[3]}'
        elif found := re.match(r'Setting parallelism: (\d{1,6})', text):
            self.facts['parallel'] = int(found[1])
        elif found := re.match(rf'eb-pytorch records this run as ({record.ID_PATTERN.pattern})(?![\w-])', text):
            self.recorded_as = found[1]
        elif found := re.search(r'(?:in case of crash|in the log file\(s\)) ([^,]+)', text):
            self.log_file = found[1]
        elif moment:
            self._feed_logged(text, moment)
        elif not self.started:
            self._feed_shown(text)

    def _feed_logged(self, text: str, moment: float) -> None:
        found = re.match(r'Starting (\w+) step$', text)
        if found or text.startswith(('... (took', 'Stopping after', 'Build stats', 'Closing log')):
            if self.steps and (self.steps[-1].name, self.steps[-1].status) == ('test', model.RUNNING):
                self.tests_ended = moment
            self._end_step(moment - (self.started or moment))
            self.output.clock(moment)
        if found:
            self._begin_step(found[1], moment - (self.started or moment))
        elif text.startswith(('Build stats', 'Stopping after')):
            self.status = model.SUCCESS
            if stop := re.match(r'Stopping after (\w{1,30})', text):
                self.reason = f'{model.STOPPED_AFTER} {stop[1]}'
            self.facts['cpu_model'] = cpus.model_in(text)
        elif text.startswith('Closing log for') and self.steps and self.steps[-1].name != 'extensions':
            self.status = self.status or model.FAILED

    def _feed_shown(self, text: str) -> None:
        """Take in a message of eb's terminal output, which has no time stamps and cuts durations to whole seconds."""
        took = re.search(r'\(took (<)?(.*)\)', text)
        units = {'day': 86400, 'hour': 3600, 'min': 60, 'sec': 1}
        seconds = sum(int(count) * units[unit] for count, unit in
                      re.findall(r'(\d{1,9}) (day|hour|min|sec)', took[2])) if took and not took[1] else 0
        step = next((name for shown, name in _STEP_OF.items() if text.startswith(shown)), None)
        elapsed = sum(step.wall_seconds or 0 for step in self.steps)
        if text.startswith(('COMPLETED', 'FAILED')):
            self.status = model.SUCCESS if text.startswith('COMPLETED') else model.FAILED
            self.stated_seconds = seconds if took else None
        elif step and text.endswith('...'):
            self._end_step(elapsed, error=1.0)  # eb says nothing of a step under a second
            self._begin_step(step, elapsed)
        elif took:
            self._end_step(elapsed + seconds, error=1.0)

    def _begin_step(self, name: str, start: float) -> None:
        if len(self.steps) < _MOST_STEPS:
            # EasyBuild 4 calls the extract step "source".
            self.steps.append(Step(len(self.steps), 'extract' if name == 'source' else name, start=max(0.0, start)))

    def _end_step(self, end: float, error: float = 0.0) -> None:
        if self.steps and (step := self.steps[-1]).status == model.RUNNING:
            self.steps[-1] = step._replace(status=model.SUCCESS, error_seconds=error,
                                           wall_seconds=round(max(0.0, end - (step.start or 0)), 3))

    def result(self, source: str) -> Iterator[ImportedRun]:
        self.end_message()
        output = self.output
        if not (output.launches or self._is_of_pytorch()):
            return
        if self.steps and self.steps[-1].name != 'test':
            output.close(None if output.has_a_pool else self.tests_ended)
        origin = self.started or (output.launches[0].start if output.launches else None)
        done = dict.fromkeys(filter(output.is_done, {one.suite for one in output.launches}))
        suites = model.gather_suites((one.part(origin or 0) for one in output.launches), done, False)
        end, steps = self._ending(origin, suites.values())
        header = Header(self._id(), self.name or 'run_test', origin, self.host, imported_from=source)
        facts = Facts(**self.facts, runner=None if self.recorded_as or not suites else 'stock',
                      gpu_build='CUDA' in self.name if self.name else None, max_failed_tests=output.failures.allowed)
        run = Run(header, end, facts, steps, suites, selected=output.stock_alone or None,
                  findings=self._findings(suites, source))
        yield ImportedRun(run, self.recorded_as, self.log_file)

    def _is_of_pytorch(self) -> bool:
        """Tell whether a build in which no suite started still counts as a run of PyTorch."""
        if not self.name:
            return bool(self.output.ends_without_start)
        has_built = any(step.name in ('configure', 'build', 'test') for step in self.steps)
        return bool(_PYTORCH.match(self.name)) and (has_built or (bool(self.steps) and self.status != model.SUCCESS))

    def _findings(self, suites: Mapping[str, model.Suite], log: str) -> dict[str, SuiteFindings]:
        found = self.output.failures.as_the_verdict_counted(
            [name for name, suite in suites.items() if suite.status != model.PASSED])
        # Leave out a suite that did not pass and has no named cases: nothing is known of them.
        return {name: SuiteFindings(name, [finding._replace(log=log) for finding in found.get(name, ())],
                                    is_whole=name in suites and suites[name].status != model.UNFINISHED)
                for name in {**suites, **found} if name in found or suites[name].status == model.PASSED}

    def _ending(self, origin: float | None, suites: Iterable[model.Suite]) -> tuple[End, list[Step]]:
        last = max(filter(None, (self.last, self.output.last_time)), default=None)
        wall = round(max(0.0, last - origin), 3) if origin and last else None
        status, steps = self.status, list(self.steps)
        if not steps:  # bare output of the runner
            ends = {suite.status for suite in suites}
            listed = self.output.listed
            whole = self.output.complete or (bool(listed) and all(map(self.output.is_done, listed)))
            status = status or (model.FAILED if ends & set(model.BAD_ENDS) else model.SUCCESS if whole else None)
            steps = [Step(0, 'test', model.SUCCESS, 0.0, wall)]
        elif not self.started:
            wall = self.stated_seconds or model.total(step.wall_seconds for step in steps)
        if status != model.SUCCESS:
            steps[-1] = steps[-1]._replace(status=status or model.INTERRUPTED)
        elif steps[-1].status == model.RUNNING:  # eb says nothing of a step under a second
            steps[-1] = steps[-1]._replace(status=status, wall_seconds=0.0, error_seconds=1.0)
        return End(status or model.INTERRUPTED, wall, self.reason if status else 'the log is cut off'), steps

    def _id(self) -> str:
        """Make the run's id from what the log says, so that no way of saving it, and no time zone, gives another."""
        told = (self.name, self.first_stamp, self.status,
                [(step.name, step.wall_seconds) for step in self.steps], self.output.ends_without_start,
                [(one.suite, one.shard, one.stamp, one.ended, one.minutes) for one in self.output.launches])
        stamp = self.first_stamp or (self.output.launches[0].stamp if self.output.launches else None)
        return store.new_id(parse_time(stamp) if stamp else None, hashlib.sha256(repr(told).encode()).hexdigest()[:8])
