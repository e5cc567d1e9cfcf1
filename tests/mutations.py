"""Break each rule that can change a verdict, in a copy of the project, and check that a fast test notices.

usage: python tests/mutations.py      Exit status 1: a broken rule went unnoticed.
"""
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[1]
TESTS = ['tests/unit/runner', 'tests/unit/resume/test_kept.py', 'tests/unit/planning/test_schedule.py',
         'tests/unit/install/test_test_step.py']
# What is broken: the file, the text, and what takes its place.
MUTATIONS = {
    'the scheduler ignores locks': ('planning/schedule.py', 'held.isdisjoint(job.needs.locks)', 'True'),
    'no job has a lock': ('planning/jobs.py', 'locks=traits.locks', 'locks=frozenset()'),
    'no job runs alone': ('planning/schedule.py', 'not any(one.alone for one in needs)', 'True'),
    'no limit on CPUs': ('planning/schedule.py', 'sum(one.cpus for one in needs) <=', '0 <='),
    'no limit on memory': ('planning/schedule.py', 'sum(one.memory_bytes for one in needs) <=', '0 <='),
    'nothing is split': ('planning/jobs.py', 'if count <= 1:', 'if True:'),
    'everything is split': ('planning/jobs.py', '(splittable if can_split else fixed)', 'splittable'),
    'a shard is left out': ('planning/jobs.py', 'range(1, count + 1)', 'range(1, count)'),
    'no second attempt after an eviction': ('runner/policy.py', 'if conditions.evicted:', 'if False:'),
    'none after the OOM killer': ('runner/policy.py', 'outcome.oom_killer_struck', 'False'),
    'none for lack of processes': ('runner/policy.py', 'outcome.lacked_resources', 'False'),
    'none after a split': ('runner/policy.py', 'if job.is_our_shard and', 'if False and'),
    "one after the runner's own split": ('runner/policy.py', 'if job.is_our_shard and', 'if selected.shards > 1 and'),
    'attempts have no cap': ('runner/policy.py', 'again.earlier_attempts < MOST_ATTEMPTS', 'True'),
    'a case without a result is forgotten': ('runner/policy.py', 'if not found and job', 'if False and job'),
    'a case is kept before its process has ended': ('runner/node/journal.py', 'self.held.append', 'self._ended.append'),
    'an abort at the exit is overlooked': ('runner/node/executor.py', 'logged.bad_exits <=', '0 <='),
    'a failure leaves an earlier pass': ('resume/kept_cases.py', '_remove_passes(file, failed)', 'pass'),
    'none after a memory skip': ('runner/policy.py', 'outcome) if lacked_memory else', 'outcome) if False else'),
    'none after a failure on a small share': ('runner/policy.py', 'if less_gpu or lacked_memory:', 'if False:'),
    'a second attempt has no cap': ('runner/policy.py', 'None if _is_alone_in_stock(job, selected)', 'None if True'),
    'no limit on a GPU': ('planning/schedule.py', '_taken(needs) <= 1', 'True'),
    "stock's share has any company": ('planning/schedule.py', 'not wants_stocks_company', 'True'),
    'none after a hang': ('runner/policy.py', 'if outcome.hangs and (', 'if False and ('),
    'none for what stock runs alone': ('runner/policy.py', 'if shared and selected.stock_alone:', 'if False:'),
    'one for any failure in company': ('runner/policy.py', 'if shared and selected.stock_alone:', 'if shared:'),
    "one under stock's own conditions": ('runner/dispatcher.py', 'if self._terms.is_our_order else 1', ''),
    'serial tests are left out': ('runner/policy.py', 'outcome.serial_cases > 0', 'False'),
    'a replaced attempt counts': ('runner/events.py', 'not self.part.run_again_because', 'True'),
    'fail-fast drops a second attempt': ('runner/dispatcher.py', 'in self._queue if job.is_second_attempt', 'in ()'),
    'a killed suite is whole': ('runner/dispatcher.py', 'is_whole=ran_through and', 'is_whole='),
    'an unpublished suite is not missed': ('runner/result.py', 'set(result.selected) -', 'set() -'),
    'a dead runner is not noticed': ('runner/result.py', 'result.ending is not Ending.FINISHED', 'False'),
    "stock's loop is not checked": ('runner/result.py', '(command) if command else', '(command) if False else'),
    'a half-run is left to stock': ('install/test.py', 'if not tested.shortfall:', 'if True:'),
    "stock's failure is dropped": ('install/test.py', 'return stock_failure', 'return None'),
}


def is_noticed(copy, name, text, replacement):
    file = copy / 'eb_pytorch' / name
    original = file.read_text()
    if original.count(text) != 1:
        sys.exit(f'{name} no longer has {text!r} once')
    file.write_text(original.replace(text, replacement))
    status = subprocess.run([sys.executable, '-B', '-m', 'pytest', '-x', *TESTS], cwd=copy, capture_output=True,
                            timeout=600).returncode
    file.write_text(original)
    return status == 1


def main(copy):
    shutil.copytree(PROJECT, copy, ignore=shutil.ignore_patterns('.*', '__pycache__'))
    if is_noticed(copy, 'runner/policy.py', 'import annotations', 'import annotations'):
        sys.exit('the tests fail with nothing broken')
    noticed = []
    for what, mutation in MUTATIONS.items():
        noticed.append(is_noticed(copy, *mutation))
        print('noticed:' if noticed[-1] else 'NOT NOTICED:', what, flush=True)
    return int(not all(noticed))


if __name__ == '__main__':
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(main(Path(folder, 'copy')))
