"""The session, the supervisor and the executor, with this test in the place of the shim."""
import json
import math
import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from eb_pytorch import settings
from eb_pytorch.analysis import triage
from eb_pytorch.errors import Guard
from eb_pytorch.machine import gpus
from eb_pytorch.machine.budget import Parallelism
from eb_pytorch.machine.deadline import Deadline
from eb_pytorch.machine.limits import Limit, Limits
from eb_pytorch.planning import decisions, estimate, forecast, jobs
from eb_pytorch.records import attachments, model, store
from eb_pytorch.records.recorder import Recorder
from eb_pytorch.resume import witness
from eb_pytorch.resume.kept import Identity
from eb_pytorch.runner import listeners
from eb_pytorch.runner.context import Context
from eb_pytorch.runner.dispatcher import Dispatcher
from eb_pytorch.runner.events import Allowed
from eb_pytorch.runner.result import Ending
from eb_pytorch.runner.session import Session
from eb_pytorch.torch_side import eb_pytorch_protocol as protocol
from eb_pytorch.torchtests import junit
from eb_pytorch.units import GIB

SEEN = SimpleNamespace(sighting=SimpleNamespace(subject=SimpleNamespace(name='PyTorch', purpose='install')),
                       test_commands=[SimpleNamespace(text='python run_test.py')])
# A TMPDIR that is only just short enough for a socket would be refused.
LONG_NAME = 'tmp' * 25
GOOD = '<testcase classname="T" name="good"/>'


@pytest.fixture(autouse=True)
def one_build(monkeypatch):
    monkeypatch.setattr(witness, 'whole_identity', lambda *_: Identity({}, {}, lambda suite: 'sources'))


def count_failures(folder):
    return sum(case.outcome == 'failed' for case in junit.read(folder.rglob('*.xml')).values())


class Shim:
    def __init__(self, folder, suites=('test_a', 'test_b'), environment=(), selection=(), gpus=None,
                 declared_gpus=None, role=(), variables=(), **given):
        self.folder, self.said = folder, []
        self.tests = folder / 'test'
        self.tests.mkdir(parents=True)
        chosen = settings.load({'EB_PYTORCH_STORE': str(folder.parent / 'store')})._replace(gpus=declared_gpus, **given)
        limits = Limits(64, [Limit(64, '')], [Limit(512 * GIB, '')], [])
        decided = decisions.decide(decisions.Situation(chosen, limits, Parallelism(64), {}, '', gpus, True))
        guard = Guard(self.said.append)
        self.recorder = Recorder(guard)
        self.recorder.begin(chosen.store, 'PyTorch')
        self.deadline = Deadline(None, {}, pytest.fail)
        context = Context(decided, self.deadline, estimate.rough, SEEN, self.recorder,
                          dict(environment), self.said.append, self.said.append, guard, count_failures,
                          Allowed(10))
        self.session = Session(context._replace(**dict(role)), folder, folder / 'output', self.tests / 'test-reports')
        self.session.start()
        self.channel = protocol.connect(str(folder))
        self.channel.send(protocol.Selected(
            protocol.VERSION, os.getpid(), str(self.tests), list(map(jobs.assumed_selection, suites)), pool_size=3,
            keep_going=True, all_alone=False, variables={'TMPDIR': str(folder / LONG_NAME), **dict(variables)},
        )._replace(**dict(selection)))

    def receive(self):
        assert self.channel.connection.poll(30)
        return self.channel.receive()

    def run(self, order, failure=None, log='', journal=(), cases='<testcase name="a"/>', has_ended=True):
        """`journal` has the lines between the collection and the exit of the last process."""
        assignment = protocol.Assignment.read(order.assignment)
        (reports := Path(assignment.reports, 'python-pytest', order.suite.replace('/', '.'))).mkdir(parents=True)
        Path(reports, f'{order.number}.xml').write_text(f'<testsuite>{cases}</testsuite>')
        Path(order.log).write_text(log)
        own = assignment.only or [line[1] for line in journal if line[0] == 'start']
        lines = [['collected', False], *(['case', case, False] for case in assignment.without),
                 *(['case', case, True] for case in own), ['listed'], *journal]
        if has_ended and not any(line[0] == 'exit' for line in lines[-1:]):
            lines += exited(int(bool(failure)))
        Path(assignment.journal).write_text(''.join(f'{json.dumps(line) if isinstance(line, list) else line}\n'
                                                    for line in lines))
        self.channel.send(protocol.Started(order.number, 1))
        if has_ended:
            self.channel.send(protocol.Ended(order.number, 1.0, 1.0, 0, True, failure))

    def serve(self, failures=(), log=''):
        """To the end. `failures` are the numbers of the attempts that fail. Returns the orders."""
        orders = []
        while not isinstance(order := self.receive(), protocol.Finish):
            orders.append(order)
            if isinstance(order, protocol.Start):
                self.run(order, 'failed!' if order.number in failures else None, log)
        self.channel.send(protocol.Finished())
        return orders

    def end(self):
        self.channel.connection.close()
        result = self.session.finish()
        self.recorder.end('success')
        return result

    def record(self):
        return store.read(self.folder.parent / f'store/{self.recorder.id}.jsonl')


@pytest.fixture
def folder(tmp_path):
    return tmp_path / 'run'


def of_kind(kind, orders):
    return [order for order in orders if isinstance(order, kind)]


def test_only_the_attempt_that_counts_reaches_the_verdict_and_it_is_named(folder):
    shim = Shim(folder, ['distributed/test_a', 'test_b'])
    published = {order.suite: order.outputs for order in of_kind(protocol.Publish, shim.serve(failures=[0]))}
    result = shim.end()
    assert [output.failure for output in published['distributed/test_a']] == [None]
    assert sorted(file.name for file in shim.tests.glob('test-reports/**/*.xml')) == ['1.xml', '2.xml']
    assert (result.ending, result.published) == (Ending.FINISHED, {'test_b': True, 'distributed/test_a': True})
    assert result.second_attempts['alone'][0].startswith('distributed/test_a (it failed beside')


@pytest.mark.parametrize('log, starts', [
    ('BlockingIOError: [Errno 11] Resource temporarily unavailable\n', 3),
    ("RuntimeError: can't start new thread\n", 3),
    ('DistNetworkError: recv failed: Resource temporarily unavailable\n', 2)])
def test_what_counts_as_a_lack_of_processes(folder, log, starts):
    shim = Shim(folder)
    assert len(of_kind(protocol.Start, shim.serve(failures=[0], log=log))) == starts
    shim.end()


def test_a_resume_runs_only_what_has_not_passed(tmp_path):
    first = Shim(tmp_path / 'first')
    first.serve(failures=[1])
    first.end()
    for name, resume, started in (('plain', False, ['test_a', 'test_b']), ('resumed', True, ['test_b'])):
        shim = Shim(tmp_path / name, resume=resume)
        assert [order.suite for order in of_kind(protocol.Start, shim.serve(failures=[1]))] == started
        assert shim.end().published == {'test_a': True, 'test_b': True}
    assert shim.record().suites['test_a'].reused_from and len(list(shim.tests.glob('test-reports/**/*.xml'))) == 2


def ended(case, outcome='passed'):
    return [['start', case], ['end', case, outcome, 1.0]]


def exited(status):
    return [['finished'], ['exit', status, False]]


def left_out(order):
    return protocol.Assignment.read(order.assignment).without


def findings(shim):
    return [(one.case, one.status, one.message, one.note)
            for suite in attachments.findings(shim.record()).values() for one in suite.findings]


@pytest.mark.parametrize('suite, without', [('test_a', ['T::good']), ('test_autoload_enable', [])],
                         ids=['by case', 'a handler of its own'])
def test_a_resume_leaves_out_the_cases_that_passed_and_names_those_that_pass_now(tmp_path, suite, without):
    first = Shim(tmp_path / 'first', [suite])
    first.run(first.receive(), 'failed!', journal=[*ended('T::good'), *ended('T::bad', 'failed')],
              cases='<testcase classname="T" name="bad"><failure message="planted"/></testcase>')
    first.serve()
    first.end()
    assert findings(first) == [('T.bad', 'failed', 'planted', None)]
    second = Shim(tmp_path / 'second', [suite], resume=True)
    assert left_out(order := second.receive()) == without
    second.run(order, journal=ended('T::bad'), cases='<testcase classname="T" name="bad"/>')
    second.serve()
    second.end()
    assert second.record().suites[suite].counts['passed'] == 1 + len(without)
    assert [(case, 'passed on this resume' in note) for case, _, _, note in findings(second)] == [
        ('T.bad' if without else None, True)]


@pytest.mark.parametrize('ending, without', [
    (exited(0), ['T::early', 'T::last']), ([], ['T::early']), (exited(-6), ['T::early']), (exited(1), ['T::early']),
    ([['start', 'T::crash'], ['exit', -11, False]], ['T::early']),
    ([['start', 'T::crash'], ['exit', -11, False], *exited(0)], ['T::early', 'T::last']),
    ([['left', ['a file']], *exited(0)], [])
], ids=['it has ended well', 'it has not ended', 'it has aborted at its exit', 'it has failed at its exit',
        'a case has crashed it', 'the next has ended well', 'it has left a file'])
def test_a_case_is_reused_only_if_its_process_has_ended_in_order_and_left_nothing(tmp_path, ending, without):
    first = Shim(tmp_path / 'first', ['test_a'])
    first.run(first.receive(), 'failed!', has_ended=bool(ending), cases=BAD,
              journal=[*ended('T::early'), *ended('T::bad', 'failed'), *exited(1), *ended('T::last'), *ending])
    if ending:
        first.serve()
    first.end()
    second = Shim(tmp_path / 'second', ['test_a'], resume=True)
    assert left_out(second.receive()) == without
    second.end()


def test_a_torch_that_turns_out_to_be_for_gpus_is_scheduled_on_them(folder):
    shim = Shim(folder, ['test_a'], selection={'built_for': protocol.CUDA}, declared_gpus=(1, 80 * GIB))
    assert shim.serve()[0].variables['NUM_PARALLEL_PROCS'] == '11'
    shim.end()
    assert (shim.record().facts.gpu_build, shim.record().facts.gpus) == (True, 1)


def test_a_plan_takes_the_handlers_from_the_runner_of_its_run(folder):
    suites = [protocol.SelectedSuite('test_new', True, protocol.OWN_HANDLER),
              protocol.SelectedSuite('test_newer', True, protocol.SUBPROCESS),
              protocol.SelectedSuite('doctests', False, protocol.PLAIN)]
    shim = Shim(folder, selection={'suites': suites})
    shim.serve()
    shim.end()
    assert forecast.selection_of(shim.record()) == suites


def test_a_failure_with_no_case_to_blame_costs_the_kept_cases_of_its_attempt_and_no_others(tmp_path):
    first = Shim(tmp_path / 'first', ['test_a'])
    first.run(first.receive(), 'failed!', 'Got exit code 1\n',
              journal=[*ended('T::good'), *ended('T::suspect'), *ended('T::bad', 'failed')],
              cases='<testcase classname="T" name="bad"><failure message="planted"/></testcase>')
    first.serve()
    first.end()
    second = Shim(tmp_path / 'second', ['test_a'])
    second.run(second.receive(), 'failed!', 'OSError: at exit\n', journal=ended('T::suspect'))
    second.serve()
    second.end()
    assert findings(second) == [(None, 'error', 'OSError: at exit', None)]
    third = Shim(tmp_path / 'third', ['test_a'], resume=True)
    assert left_out(third.receive()) == ['T::good']
    third.end()


def test_a_flaky_case_is_named_though_a_later_one_crashes_its_process(folder):
    shim = Shim(folder, ['test_a'])
    shim.run(shim.receive(), 'failed!', cases='', journal=[
        ['start', 'T::flaky'], ['end', 'T::flaky', 'passed', 1.0, False, 'OSError: once'], ['start', 'T::crash'],
        ['exit', -11, False]])
    shim.serve()
    shim.end()
    assert [one[:3] for one in findings(shim)][0] == ('T.flaky', 'flaky', 'OSError: once')


def test_a_skipped_case_is_no_pass_in_the_history(tmp_path):
    failing = '<testcase classname="T" name="{}"><failure message="planted"/></testcase>'
    first = Shim(tmp_path / 'first', ['test_a'])
    first.run(first.receive(), cases=GOOD + '<testcase classname="T" name="skipped"><skipped/></testcase>')
    first.serve()
    first.end()
    second = Shim(tmp_path / 'second', ['test_a'])
    second.run(second.receive(), 'failed!', cases=failing.format('good') + failing.format('skipped'))
    second.serve()
    second.end()
    failures = triage.in_the_store(store.Store(tmp_path / 'store', pytest.fail), second.record())
    assert [(one.finding.case, one.history) for one in failures] == [('T.good', triage.NEW), ('T.skipped', None)]


@pytest.mark.parametrize('stack, status, message', [
    ([], 'crashed', 'its process got SIGSEGV (signal 11)'), (['  File "test_a.py"'], 'hung', '  File "test_a.py"')])
def test_a_case_that_never_ended_is_named_and_its_log_is_kept(folder, stack, status, message):
    shim = Shim(folder, ['test_a'])
    log = "Got exit code -11 (SIGSEGV)\nThe following tests failed consistently: ['test/test_a.py::T::bad']\n"
    shim.run(shim.receive(), 'failed!', log, journal=[['start', 'T::bad'], *stack, ['exit', -11, False]], cases='')
    shim.serve()
    shim.end()
    assert findings(shim) == [('T.bad', status, message, None)]
    assert log in Path(attachments.findings(shim.record())['test_a'].findings[0].log).read_text()


def test_a_kept_log_has_the_start_and_the_end_within_its_size(folder):
    shim = Shim(folder, ['test_a'])
    shim.serve(failures=[0], log='first\n' + 'x\n' * 2**20 + 'last\n')
    shim.end()
    kept = Path(attachments.findings(shim.record())['test_a'].findings[0].log).read_text()
    assert kept.startswith('first') and kept.endswith('last\n') and len(kept) <= 2**20


def test_a_case_that_had_less_gpu_runs_again_and_only_that_attempt_reaches_the_verdict(folder):
    shim = Shim(folder, ['test_a', 'test_b'], gpus=gpus.declared(2, 80 * GIB))
    first, other = shim.receive(), shim.receive()
    assert [(one.variables['NUM_PARALLEL_PROCS'], one.variables['CUDA_VISIBLE_DEVICES']) for one in (first, other)] == [
        ('11', '0,1'), ('11', '1,0')]
    shim.run(first, 'failed!', cases=GOOD + '<testcase classname="T" name="bad"><failure/></testcase>', journal=[
        *ended('T::good'), *ended('T::bad', 'failed'), ['start', 'T::large'], ['end', 'T::large', 'skipped', 0, True]])
    again = shim.receive()
    assert again.variables['NUM_PARALLEL_PROCS'] == '3'
    shim.run(again, journal=[*ended('T::bad'), *ended('T::large')],
             cases='<testcase classname="T" name="bad"/><testcase classname="T" name="large"/>')
    shim.run(other)
    assert [[output.failure for output in order.outputs] for order in shim.serve()] == [[None], [None]]
    assert 'T::bad, T::large' in shim.end().second_attempts[model.AS_IN_STOCK][0]
    suite = shim.record().suites['test_a']
    assert (suite.status, suite.cases_run_again) == ('passed', ['T::bad', 'T::large'])
    assert (suite.counts['tests'], suite.counts['passed']) == (3, 3)
    assert [one[:2] for one in findings(shim)] == [('T.bad', 'flaky')]


@pytest.mark.parametrize('given, reason', [
    ({'variables': {'CUDA_VISIBLE_DEVICES': ''}}, 'chooses its own GPUs'),
    ({'selection': {'pool_size': 2}}, 'a pool of 2')])
def test_on_gpus_the_suites_keep_stocks_order_if_the_command_has_its_own_ideas(folder, given, reason):
    shim = Shim(folder, ['test_a'], **given, gpus=gpus.declared(2, 80 * GIB))
    assert ['CUDA_VISIBLE_DEVICES' in order.variables for order in of_kind(protocol.Start, shim.serve())] == [False] * 2
    shim.end()
    assert shim.record().facts.runner == 'stock-order' and reason in shim.said[0]


def test_a_runner_that_dies(folder):
    shim = Shim(folder)
    shim.run(shim.receive())
    shim.channel.send(protocol.Started(shim.receive().number, 1))
    shim.receive()
    result = shim.end()
    assert (result.ending, result.published) == (Ending.RUNNER_DIED, {'test_a': True})
    assert shim.record().suites['test_b'].status == 'unfinished'


def test_a_fault_of_the_scheduler_hands_the_rest_to_the_stock_loop(folder, monkeypatch):
    shim = Shim(folder)
    first, second = shim.receive(), shim.receive()
    shim.run(first)
    assert isinstance(shim.receive(), protocol.Publish)
    monkeypatch.setattr(Dispatcher, 'handle', lambda *_: 1 / 0)
    shim.run(second)
    assert isinstance(shim.receive(), protocol.HandOver)
    result = shim.end()
    assert (result.ending, result.published) == (Ending.STOCK_LOOP, {'test_a': True})
    assert any('own loop runs the remaining ones' in line for line in shim.said)


def test_a_shim_of_another_version_is_told_to_run_the_stock_way(folder):
    shim = Shim(folder, selection={'version': 1})
    assert isinstance(shim.receive(), protocol.HandOver) and shim.end().ending is Ending.STOCK_LOOP


def test_a_listener_that_fails_stops_nothing_and_silences_no_other(folder, monkeypatch):
    for listener in (listeners.Terminal, listeners.ForAResume):
        monkeypatch.setattr(listener, 'suite_ended', lambda *_: 1 / 0)
    shim = Shim(folder)
    shim.serve()
    assert shim.end().ending is Ending.FINISHED and shim.record().suites['test_b'].status == 'passed'
    assert sum('ZeroDivisionError' in line for line in shim.said) == 2


def test_the_time_limit(folder):
    shim = Shim(folder)
    assert shim.receive() != shim.receive()
    shim.deadline.reached = lambda: True
    with pytest.raises(EOFError):
        shim.receive()
    assert shim.end().ending is Ending.OUT_OF_TIME


def test_the_suites_keep_stocks_order_if_the_runner_runs_each_alone(folder):
    shim = Shim(folder, ['test_a'], selection={'all_alone': True})
    assert [order.is_serial_pass for order in of_kind(protocol.Start, shim.serve())] == [True, False]
    shim.end()
    assert shim.record().facts.runner == 'stock-order' and 'every suite' in shim.said[0]


@pytest.mark.parametrize('has_ended', [True, False])
def test_a_case_that_fails_and_then_skips_is_not_reused_because_stock_counts_its_failure(tmp_path, has_ended):
    first = Shim(tmp_path / 'first', ['test_a'])
    first.run(first.receive(), cases=BAD, has_ended=has_ended, journal=[
        ['start', 'T::bad'], ['end', 'T::bad', 'failed', 0, False, 'planted'], *exited(1),
        *ended('T::bad', 'skipped'), *exited(0)])
    if has_ended:
        first.serve()
    first.end()
    second = Shim(tmp_path / 'second', ['test_a'], resume=True)
    assert left_out(second.receive()) == []
    second.end()


def test_reports_that_stock_refuses_cost_the_kept_passes(tmp_path):
    first = Shim(tmp_path / 'first', ['test_a'], role={'count_failures': lambda folder: int('not a number')})
    first.run(first.receive(), 'failed!', cases=BAD, journal=[*ended('T::good'), *ended('T::bad', 'failed')])
    first.serve()
    first.end()
    second = Shim(tmp_path / 'second', ['test_a'], resume=True)
    assert left_out(second.receive()) == []
    second.end()


@pytest.mark.parametrize('environment, threads, workers', [
    ({}, '4', '2'), ({'OMP_NUM_THREADS': '8', 'TORCHINDUCTOR_COMPILE_THREADS': '1'}, '8', '1'),
    ({'OMP_NUM_THREADS': '64', 'NCPUS': '64', 'PBS_JOBID': '1.x'}, '4', '2'),
    ({'OMP_NUM_THREADS': '64', 'SLURM_CPUS_PER_TASK': '64'}, '4', '2')])
def test_the_threads_of_a_suite(folder, environment, threads, workers):
    shim = Shim(folder, environment=environment)
    variables = shim.serve()[0].variables
    shim.end()
    assert (variables['OMP_NUM_THREADS'], variables['TORCHINDUCTOR_COMPILE_THREADS']) == (threads, workers)


HELPER, LAST_JOB = {'group': 'g', 'gives_verdict': False, 'allowed': Allowed(math.inf)}, {'group': 'g'}
BAD = '<testcase classname="T" name="bad"><failure message="planted"/></testcase>'


def started_by(shim):
    started = [order.suite for order in of_kind(protocol.Start, shim.serve())]
    shim.end()
    return started


def test_helpers_share_the_suites_and_the_last_job_runs_only_what_none_has_ended(tmp_path):
    suites = ['test_a', 'test_b', 'test_c', 'test_d']
    unrelated = Shim(tmp_path / 'unrelated', ['test_d'])
    assert started_by(unrelated) == ['test_d']
    killed = Shim(tmp_path / 'killed', suites[:2], role=HELPER)
    killed.run(killed.receive(), 'failed!', cases=BAD, journal=ended('T::bad', 'failed'))
    assert [type(killed.receive()) for _ in range(2)] == [protocol.Start, protocol.Publish]
    killed.end()
    assert started_by(Shim(tmp_path / 'late', suites[:3], role=HELPER)) == ['test_c']
    assert started_by(last := Shim(tmp_path / 'last', suites, role=LAST_JOB)) == ['test_b', 'test_d']
    assert findings(last) == [('T.bad', 'failed', 'planted', None)] and not last.record().was_resumed


def test_results_from_other_hardware_are_not_mixed_in(tmp_path, monkeypatch):
    assert started_by(Shim(tmp_path / 'helper', role=HELPER)) == ['test_a', 'test_b']
    monkeypatch.setattr(witness, 'whole_identity', lambda *_: Identity({'hardware': {'GPU': 'other'}}, {}, str))
    assert started_by(Shim(tmp_path / 'last', role=LAST_JOB)) == ['test_a', 'test_b']


@pytest.mark.parametrize('allowed, started', [(1, []), (0, ['distributed/test_a'])])
def test_what_a_helper_has_left_in_doubt_runs_again_only_if_the_verdict_depends_on_it(tmp_path, allowed, started):
    suites = ['distributed/test_a', 'test_b']
    helper = Shim(tmp_path / 'helper', suites, role=HELPER)
    first, other = helper.receive(), helper.receive()
    helper.run(other)
    helper.run(first, 'failed!', cases=GOOD + BAD, journal=[*ended('T::good'), *ended('T::bad', 'failed')])
    assert isinstance(helper.receive(), protocol.Publish)
    helper.run(helper.receive(), 'failed!', cases=BAD, journal=ended('T::bad', 'failed'))
    assert not started_by(helper)
    assert started_by(Shim(tmp_path / 'last', suites, role={**LAST_JOB, 'allowed': Allowed(allowed)})) == started
