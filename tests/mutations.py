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
    'a piece loses a case': ('runner/round.py', 'cases=tuple(cases)))', 'cases=tuple(cases)[1:] or tuple(cases)))'),
    'a case that has begun is taken': ('runner/node/journal.py', 'self._is_ours.setdefault(case, False)',
                                       'self._is_ours[case] = False'),
    'a taken case still runs': ('torch_side/eb_pytorch_journal.py', "case, kind != 'take')", 'case, True)'),
    'a case may lack a result': ('runner/round.py', 'not self.ledger.count(State.WAITING)', 'True'),
    'a case without a result is forgotten': ('runner/rule.py', 'if one.lacks_results', 'if False'),
    'an unconfirmed failure stands': ('runner/rule.py', 'if one.unconfirmed and is_open', 'if False'),
    'a crash in a piece stands': ('runner/rule.py', 'and allowed.failures < math.inf', 'and False'),
    'reused cases are no matter': ('runner/round.py', 'attempt.is_in_order &= all(progress.listed.values())', 'pass'),
    'a donor is in order': ('runner/round.py', 'attempt.is_in_order = False', 'pass'),
    'files in a piece are no matter': ('runner/rule.py', 'comes_too_late or not attempt.is_in_order', 'comes_too_late'),
    'files of a serial pass are no matter': ('runner/rule.py', '(comes_too_late or not', '(not'),
    'twins are no matter': ('runner/round.py', 'len(names) < len(progress.listed)', 'False'),
    'a changed file is not seen': ('torch_side/eb_pytorch_copy.py', 'if now.get(name) != clean[name]', 'if False'),
    'a dirty copy is used again': ('torch_side/eb_pytorch_copy.py', 'or self.left_behind())', ')'),
    'no look before a gap': ('torch_side/eb_pytorch_probe.py', 'report.nodeid in self._before_a_gap', 'False'),
    'any earlier failure confirms': ('runner/rule.py', 'not in ended_well)', 'in FAILURES)'),
    'a case that ran again counts twice': ('runner/node/workspace.py', 'if without else ()', 'if False else ()'),
    'no second attempt after an eviction': ('runner/rule.py', 'EVICTED: conditions.evicted', 'EVICTED: False'),
    'none after the OOM killer': ('runner/rule.py', 'outcome.oom_killer_struck', 'False'),
    'none for lack of processes': ('runner/rule.py', 'AGAIN: shared and', 'AGAIN: False and'),
    'none beside a sibling': ('runner/rule.py', 'conditions.had_sibling and', 'False and'),
    'one for a failure before the split': ('runner/rule.py', 'had_sibling and is_in_doubt', 'had_sibling'),
    'attempts have no cap': ('runner/rule.py', 'job.earlier_attempts + 1 >= MOST_ATTEMPTS', 'False'),
    'a case is kept before its process ends': ('runner/node/journal.py', 'self.held.append(', 'self._to_keep.append('),
    'an abort at the exit is overlooked': ('runner/node/journal.py', 'if is_orderly and', 'if True and'),
    'a failure leaves an earlier pass': ('resume/kept_cases.py', 'start not in starts or', 'True or'),
    'none after a memory skip': ('runner/rule.py', 'if lacked_memory else None', 'if False else None'),
    'none after a failure on a small share': ('runner/rule.py', 'lacked_memory or had_less_gpu', 'lacked_memory'),
    'a second attempt has no cap': ('runner/rule.py', 'None if _is_alone_in_stock(job, selected)', 'None if True'),
    'no limit on a GPU': ('planning/schedule.py', '_taken(needs) <= 1', 'True'),
    "stock's share has any company": ('planning/schedule.py', 'not wants_stocks_company', 'True'),
    'none after a hang': ('runner/rule.py', 'outcome.hangs and (', 'False and ('),
    'none for what stock runs alone': ('runner/rule.py', 'shared and selected.stock_alone', 'False'),
    'one for any failure in company': ('runner/rule.py', 'shared and selected.stock_alone', 'shared'),
    "one under stock's own conditions": ('runner/dispatcher.py', 'if self._terms.is_our_order:', 'if True:'),
    'serial tests are left out': ('runner/round.py', 'if self.has_serial_cases or (', 'if ('),
    'a replaced attempt counts': ('runner/round.py', 'if not attempt.part.run_again_because]', ']'),
    'a killed suite is whole': ('runner/round.py', 'return ran_through and', 'return'),
    'an unpublished suite is not missed': ('runner/result.py', 'set(result.selected) -', 'set() -'),
    'a dead runner is not noticed': ('runner/result.py', 'result.ending is not Ending.FINISHED', 'False'),
    "stock's loop is not checked": ('runner/result.py', '(command) if command else', '(command) if False else'),
    "a helper's doubt is dropped": ('runner/reuse.py', 'is_complete and not rule', 'is_complete or not rule'),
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
    if is_noticed(copy, 'runner/rule.py', 'import annotations', 'import annotations'):
        sys.exit('the tests fail with nothing broken')
    noticed = []
    for what, mutation in MUTATIONS.items():
        noticed.append(is_noticed(copy, *mutation))
        print('noticed:' if noticed[-1] else 'NOT NOTICED:', what, flush=True)
    return int(not all(noticed))


if __name__ == '__main__':
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(main(Path(folder, 'copy')))
