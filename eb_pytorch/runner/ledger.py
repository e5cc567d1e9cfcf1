"""Account for every selected suite: what is owed, what counts for the verdict, and what can be reused."""
from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import count

from eb_pytorch import units
from eb_pytorch.planning.schedule import Job
from eb_pytorch.records import model
from eb_pytorch.records.model import Part
from eb_pytorch.runner.context import Context
from eb_pytorch.runner.node.attempt import Attempt, Folders
from eb_pytorch.runner.node.link import Link
from eb_pytorch.runner.progress import Progress
from eb_pytorch.torchtests import junit, output


class Ledger:
    def __init__(self, context: Context, link: Link, folders: Folders, suites: Sequence[str]) -> None:
        self._context, self._link, self._folders = context, link, folders
        self._guard = context.recorder.guard
        self.progress = Progress(context.say, context.recorder.now())
        self.progress.total = len(suites)
        self.part_numbers = count()
        self.second_chances: list[str] = []
        self._owed: Counter[str] = Counter()
        self._not_run_through = set(suites)
        self._attempts: dict[str, list[Attempt]] = defaultdict(list)

    def missing(self) -> list[str]:
        """The selected suites of which a shard or a pass has not run to its end."""
        return sorted(self._not_run_through)

    def reuse(self) -> set[str]:
        kept = self._context.kept
        reused: set[str] = set()
        if not self._context.settings.resume:
            return reused
        with self._guard('reuse the suites that passed before'):
            for suite in self.missing():
                if kept and (found := kept.restore(suite, self._folders.reports)):
                    reused.add(suite)
                    self._not_run_through.discard(suite)
                    for part in found.parts:
                        self._context.recorder.add(part._replace(number=next(self.part_numbers)))
                    self._context.recorder.suite_done(suite, junit.count(found.reports))
                    self._note_second_chance(found.parts)
            if reused:
                self._context.say(f'resuming: {len(reused)} of {self.progress.total} suites passed before, '
                                  'and their reports are reused')
            else:
                reason = kept.why_nothing_is_kept() if kept else 'the build could not be identified'
                self._context.say(f'not resuming, so every suite runs: {reason}')
        self.progress.reused(reused)
        return reused

    def owe(self, job: Job) -> None:
        self._owed[job.suite] += 1

    def settle(self, attempt: Attempt) -> None:
        """Call after any job that follows from this attempt is owed."""
        suite = attempt.job.suite
        self._context.recorder.add(attempt.part)
        self._attempts[suite].append(attempt)
        self._owed[suite] -= 1
        if not self._owed[suite]:
            self._publish(suite, complete=True)

    def publish_the_rest(self) -> None:
        for suite in list(self._attempts):
            self._publish(suite, complete=False)

    def _publish(self, suite: str, complete: bool) -> None:
        attempts = self._attempts.pop(suite)
        counted = [attempt for attempt in attempts if not attempt.part.run_again_because]
        reports = [file for attempt in counted for file in attempt.publish_reports()]
        for attempt in counted:
            self._link.send('publish', test=attempt.test, log=str(attempt.log), failure=attempt.failure,
                            note=output.timing_line(str(attempt.job), attempt.part.wall_seconds or 0))
        if not complete:
            return
        if all(attempt.ran_to_its_end for attempt in counted):
            self._not_run_through.discard(suite)
        parts, recorder, kept = [attempt.part for attempt in attempts], self._context.recorder, self._context.kept
        self._note_second_chance(parts)
        with self._guard('keep the reports of a passed suite'):
            if kept and recorder.id and not any(attempt.failure for attempt in counted):
                kept.keep(recorder.id, parts, reports, self._folders.reports)
            elif kept:
                kept.drop(suite)
        counts = None
        with self._guard('count the tests of a suite'):
            counts = junit.count(reports)
        recorder.suite_done(suite, counts)
        with self._guard('show progress'):
            self.progress.suite_done(recorder.now(), parts)

    def _note_second_chance(self, parts: Sequence[Part]) -> None:
        reasons = [part.run_again_because for part in parts if part.run_again_because]
        if reasons and all(part.status == model.PASSED for part in parts if not part.run_again_because):
            self.second_chances.append(f'{units.printable(parts[0].suite)} ({reasons[0]})')
