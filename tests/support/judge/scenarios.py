"""Seeded scenarios: a few small suites, and what the plugin does to them.

A case, and each set-up and tear-down, is a list of acts:

    ('end', HOW)                fail, skip, crash, hang, or quit the process with status 0
    ('flaky', UNTIL, HOW)       end so until the next 'try' or 'process'
    ('set' or 'unset', PLACE)   leave or remove the suite's mark, in the process or in a file
    ('need', PLACE, HOW)        end so without that mark; 'dread' does with it
    ('at exit', 'abort' or 'hang'), ('subtests', ENDINGS), ('sleep', SECONDS), ('temporary file',)
    ('greedy',)                 hold more memory than a scenario that is short of it has
    ('port',)                   hold a socket until the process ends, so that another piece fails
    ('leave a port open',)      start a process that outlives the suite's and holds that socket; never drawn
    ('to be mended',)           fail in the plugin's first run, and 'be killed' there
"""
import random
from typing import NamedTuple

FILES = ('working folder', 'TMPDIR', 'beside the suite', 'subfolder', 'source folder', 'data file')
ODD_IDS = (' a b', '_é☃', '_x::y', '[p.q]', '_<&">', '_new\nline', '_\x1b[0m', '_*', "_'q'")
# PyTorch's runner treats a suite by its name.
POOLED, ALONE, SUBPROCESS = (('test_one', 'test_two', 'dynamo/test_three'),
                             ('distributed/test_four', 'test_dispatch', 'distributed/test_five'),
                             ('test_cuda_trace', 'distributed/test_pg_wrapper', 'test_cuda_primary_ctx'))


class Case(NamedTuple):
    owner: str = 'TestA'
    suffix: str = ''
    acts: tuple = ()
    marks: tuple = ()


class Suite(NamedTuple):
    name: str
    cases: tuple
    fixtures: dict = {}
    """The acts of 'import', 'setUpModule', 'TestA.tearDownClass' and the like."""


class Scenario(NamedTuple):
    suites: tuple
    allowed: int = 0
    cpus: int = 4
    split: bool = True
    short_of_memory: bool = False
    slow_node: bool = False
    first_run: str = ''
    """Whether the plugin's run is a resume, of one that 'ended' or that got SIGTERM or SIGKILL."""

    def acts(self):
        return [act for suite in self.suites
                for acts in (*suite.fixtures.values(), *(case.acts for case in suite.cases)) for act in acts]


class Draft:
    """A suite while it is drawn. Each trait is a method that adds to it."""

    def __init__(self, chance):
        self.chance, size = chance, chance.randint(3, 9)
        first_of_b = chance.choice([size, chance.randrange(1, size)])
        self.cases = [Case('TestA' if number < first_of_b else 'TestB') for number in range(size)]
        self.fixtures = {}

    def add(self, *acts, at=None):
        at = self.chance.randrange(len(self.cases)) if at is None else at
        self.cases[at] = self.cases[at]._replace(acts=self.cases[at].acts + acts)

    def some(self, most):
        return self.chance.sample(range(len(self.cases)), self.chance.randint(1, min(most, len(self.cases))))

    def in_order(self, count):
        return sorted(self.chance.sample(range(len(self.cases)), count))

    def how(self):
        return self.chance.choice(['fail', 'fail', 'fail', 'crash'])

    def fail(self):
        for at in self.some(2):
            self.add(('end', 'fail'), at=at)

    def skip(self):
        self.add(('end', 'skip'))

    def crash(self):
        self.add(('end', self.chance.choice(['crash', 'crash', 'crash', 'quit'])))

    def hang(self):
        self.add(self.chance.choice([('end', 'hang'), ('flaky', 'process', 'hang'), ('at exit', 'hang')]))

    def flaky(self):
        for at in self.some(2):
            self.add(('flaky', self.chance.choice(['try', 'process']), self.how()), at=at)

    def all_flaky(self):
        for at in range(len(self.cases)):
            self.add(('flaky', 'process', 'fail'), at=at)

    def abort_at_exit(self):
        if self.chance.random() < 0.5:
            self.fixtures['import'] = (('at exit', 'abort'),)
        else:
            self.add(('at exit', 'abort'))

    def bad_fixture(self):
        owner = self.chance.choice(self.cases).owner
        name = self.chance.choice(['import', 'setUpModule', 'tearDownModule', f'{owner}.setUpClass',
                                   f'{owner}.tearDownClass', f'{owner}.tearDownClass'])
        self.fixtures[name] = (('end', self.chance.choice(['fail', 'fail', 'fail', 'skip', 'crash'])),)

    def need_in_the_process(self):
        self.relate('need', 'process')

    def spoil_the_process(self):
        self.relate('dread', 'process')

    def need_a_file(self):
        self.relate('need', self.chance.choice(FILES))

    def spoil_by_a_file(self):
        self.relate('dread', self.chance.choice(FILES))

    def relate(self, verb, place):
        first, second, third = self.in_order(3)
        self.add(('set', place), at=first)
        self.add((verb, place, self.how()), at=self.chance.choice([second, third]))
        if self.chance.random() < 0.25:
            self.add(('unset', place), at=third)

    def dread_a_later_file(self):
        (first, second), place = self.in_order(2), self.chance.choice(FILES)
        self.add(('dread', place, self.how()), at=first)
        self.add(('set', place), at=second)

    def pass_once(self):
        place = self.chance.choice(FILES)
        self.add(('dread', place, 'fail'), ('set', place), at=self.chance.randrange(2))

    def file_of_a_fixture(self):
        place, owner = self.chance.choice(FILES), self.chance.choice(self.cases).owner
        if self.chance.random() < 0.5:
            self.fixtures['import'] = (('dread', place, 'fail'), ('set', place))[self.chance.randrange(2):]
        else:
            self.fixtures.update({f'{owner}.setUpClass': (('set', place),),
                                  f'{owner}.tearDownClass': (('unset', place),)})

    def temporary_file(self):
        self.add(('temporary file',))

    def port(self):
        for at in self.some(9):
            self.add(('port',), at=at)

    def subtests(self):
        self.add(('subtests', tuple(self.chance.choices(['pass', 'pass', 'skip', 'fail'], k=3))))

    def mark(self, mark, most):
        for at in self.some(most):
            self.cases[at] = self.cases[at]._replace(marks=(*self.cases[at].marks, mark))

    def serial(self):
        self.mark('serial', 2)

    def xfail(self):
        self.mark('xfail', 1)

    def odd_ids(self):
        for at in self.some(9):
            self.cases[at] = self.cases[at]._replace(suffix=self.chance.choice(ODD_IDS))


TRAITS = {
    Draft.fail: 6, Draft.skip: 2, Draft.crash: 2, Draft.hang: 0.7, Draft.flaky: 3, Draft.all_flaky: 1,
    Draft.abort_at_exit: 1, Draft.bad_fixture: 3, Draft.need_in_the_process: 5, Draft.spoil_the_process: 3,
    Draft.need_a_file: 3, Draft.spoil_by_a_file: 6, Draft.dread_a_later_file: 3, Draft.pass_once: 3,
    Draft.file_of_a_fixture: 2, Draft.temporary_file: 1, Draft.port: 2, Draft.subtests: 2, Draft.serial: 8,
    Draft.xfail: 1, Draft.odd_ids: 4}


def is_fair(suite):
    """Return False for a suite that stock fails only because of where its runner happens to start a new process.

    There, a case needs an earlier one in its process, and a case between them makes stock start a new one, though not
    in every order. No run in pieces can know that; docs/runner.rst says so.
    """
    def places(verb):
        return [at for at, case in enumerate(suite.cases) if any(act[:2] == (verb, 'process') for act in case.acts)]

    if not places('need'):
        return True
    between = suite.cases[min(places('set'), default=0):max(places('need'))]
    may_be_left_out = any(act[0] in ('flaky', 'dread') or 'serial' in case.marks
                          for case in between for act in case.acts)
    return not (may_be_left_out or places('unset') or places('dread'))


def draw_suite(chance, name, treatment):
    while True:
        draft = Draft(chance)
        for trait in chance.choices(list(TRAITS), list(TRAITS.values()), k=chance.choice([1, 2, 2, 3, 3, 4])):
            trait(draft)
        for act in treatment:
            draft.add(act, at=chance.randrange(2) if act == ('greedy',) else None)
        # Such a case would pass in the first run, and then fail though nothing that a resume can see has changed.
        is_broken_by_the_mend = any(('to be mended',) in case.acts and 'xfail' in case.marks for case in draft.cases)
        if is_fair(suite := Suite(name, tuple(draft.cases), draft.fixtures)) and not is_broken_by_the_mend:
            break
    # The plugin reads a journal twice a second, and can split only a suite that it finds running.
    slow = {0, chance.randrange(len(suite.cases))}
    return suite._replace(cases=tuple(case._replace(acts=(('sleep', 0.9),) * (at in slow) + case.acts)
                                      for at, case in enumerate(suite.cases)))


def draw(seed):
    chance = random.Random(seed)
    first_run = chance.choice(['', '', '', 'ended', 'SIGTERM', 'SIGKILL'])
    short_of_memory = chance.random() < 0.15
    treatment = [*[('greedy',)] * short_of_memory,
                 *([('be killed',)] if 'SIG' in first_run else [('to be mended',)] * bool(first_run))]
    kinds = chance.choices([POOLED, ALONE, SUBPROCESS], [5, 4, 1.5], k=chance.choice([1, 1, 2, 2, 3]))
    suites = [draw_suite(chance, names[number], [] if number else treatment) for number, names in enumerate(kinds)]
    return Scenario(tuple(suites), chance.choice([0, 0, 0, 1, 2, 10]), chance.choice([1, 2, 4, 4, 8]),
                    chance.random() < 0.8, short_of_memory, chance.random() < 0.15, first_run)


def smaller(scenario):
    """Yield the scenarios that lack one thing of this one, the largest things first."""
    def without_each(items):
        return [items[:at] + items[at + 1:] for at in range(len(items))]

    def with_each(items, simpler):
        return [(*items[:at], one, *items[at + 1:]) for at, item in enumerate(items) for one in simpler(item)]

    def of_a_case(case):
        return [*(case._replace(acts=acts) for acts in without_each(case.acts)),
                *(case._replace(marks=marks) for marks in without_each(case.marks)),
                *([case._replace(suffix='')] if case.suffix else [])]

    def of_a_suite(suite):
        found = [*(suite._replace(cases=cases) for cases in without_each(suite.cases) if cases),
                 *(suite._replace(fixtures=dict(rest)) for rest in without_each(tuple(suite.fixtures.items()))),
                 *(suite._replace(cases=cases) for cases in with_each(suite.cases, of_a_case))]
        return filter(is_fair, found)

    yield from (scenario._replace(suites=suites) for suites in without_each(scenario.suites) if suites)
    for field, plain in (('first_run', ''), ('short_of_memory', False), ('slow_node', False), ('split', False)):
        if getattr(scenario, field):
            yield scenario._replace(**{field: plain})
    yield from (scenario._replace(suites=suites) for suites in with_each(scenario.suites, of_a_suite))
