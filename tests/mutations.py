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
    'the scheduler ignores locks': ('planning/schedule.py', 'lock in holders and', 'False and'),
    'no job has a lock': ('planning/jobs.py', 'locks=traits.locks', 'locks=frozenset()'),
    'no job runs alone': ('planning/schedule.py', 'not any(one.alone for one in needs)', 'True'),
    'no limit on CPUs': ('planning/schedule.py', 'sum(one.cpus for one in needs) <=', '0 <='),
    'no limit on memory': ('planning/schedule.py', 'sum(one.memory_bytes for one in needs) <=', '0 <='),
    'nothing is split': ('runner/dispatcher.py', 'if left < 2 or', 'if True or'),
    'everything is split': ('planning/jobs.py', 'may_split=expected.may_split and', 'may_split=True or'),
    'a piece loses a case': ('runner/account.py', 'tuple(cases)), piece', 'tuple(cases)[1:]), piece'),
    'a case that has begun is taken': ('runner/node/journal.py', 'if case not in self.last_words and', 'if True or'),
    'a taken case still runs': ('torch_side/eb_pytorch_probe.py', "case, kind != 'take')", 'case, True)'),
    'a case may lack a result': ('runner/account.py', 'not self.ledger.cases_left', 'True'),
    'a failure apart from its file stands': ('runner/whole_runs.py', 'if too_many > 0 and', 'if False and'),
    'a pass by itself is trusted': ('runner/account.py', 'self._replaced_failures - self._failed_in_order()', 'set()'),
    'a crash apart from its file stands': ('runner/whole_runs.py', 'and allowed < math.inf', 'and False'),
    'reused cases are no condition': ('runner/account.py', 'self._donors or self.ledger.reused', 'self._donors'),
    'a case that ran again counts twice': ('runner/node/workspace.py', 'if without else ()', 'if False else ()'),
    'no second attempt after an eviction': ('runner/policy.py', 'if conditions.evicted:', 'if False:'),
    'none after the OOM killer': ('runner/policy.py', 'outcome.oom_killer_struck', 'False'),
    'none for lack of processes': ('runner/policy.py', 'outcome.lacked_resources', 'False'),
    'none beside a sibling': ('runner/policy.py', 'if conditions.had_sibling and', 'if False and'),
    'one for a failure before the split': ('runner/policy.py', '.items() if is_apart', '.items()'),
    'attempts have no cap': ('runner/policy.py', 'job.earlier_attempts + 1 >= MOST_ATTEMPTS', 'False'),
    'a case without a result is forgotten': ('runner/account.py', 'lacks_cases=is_apart and', 'lacks_cases=False and'),
    'a case is kept before its process has ended': ('runner/node/journal.py', 'else self.held)', 'else self._certain)'),
    'an abort at the exit is overlooked': ('runner/node/executor.py', 'logged.bad_exits <=', '0 <='),
    'a failure leaves an earlier pass': ('resume/kept_cases.py', 'start not in starts or', 'True or'),
    'none after a memory skip': ('runner/policy.py', 'if lacked_memory or (', 'if False or ('),
    'none after a failure on a small share': ('runner/policy.py', 'outcome.failure and less_gpu', 'False'),
    'a second attempt has no cap': ('runner/policy.py', 'None if _is_alone_in_stock(job, selected)', 'None if True'),
    'no limit on a GPU': ('planning/schedule.py', '_taken(needs) <= 1', 'True'),
    "stock's share has any company": ('planning/schedule.py', 'not wants_stocks_company', 'True'),
    'none after a hang': ('runner/policy.py', 'if outcome.hangs and (', 'if False and ('),
    'none for what stock runs alone': ('runner/policy.py', 'if shared and selected.stock_alone:', 'if False:'),
    'one for any failure in company': ('runner/policy.py', 'if shared and selected.stock_alone:', 'if shared:'),
    "one under stock's own conditions": ('runner/dispatcher.py', 'if not self._terms.is_our_order:', 'if False:'),
    'serial tests are left out': ('runner/policy.py', 'outcome.serial_cases > 0', 'False'),
    'a replaced attempt counts': ('runner/events.py', 'not self.part.run_again_because', 'True'),
    'fail-fast drops a second attempt': ('runner/dispatcher.py', 'in self._queue if job.is_second_attempt', 'in ()'),
    'a killed suite is whole': ('runner/account.py', 'return ran_through and', 'return'),
    'an unpublished suite is not missed': ('runner/result.py', 'set(result.selected) -', 'set() -'),
    'a dead runner is not noticed': ('runner/result.py', 'result.ending is not Ending.FINISHED', 'False'),
    "stock's loop is not checked": ('runner/result.py', '(command) if command else', '(command) if False else'),
    "a helper's doubt is dropped": ('runner/reuse.py', 'and not whole_runs.wanted(', 'and not 0 * whole_runs.wanted('),
    "another run's pass counts": ('runner/reuse.py', 'settings.resume and (suite', 'settings and (suite'),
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
