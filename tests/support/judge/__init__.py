"""The judge: it runs a scenario through real `eb` with the plugin and without, and names each difference."""
import hashlib
import json
import os
import re
import shutil
import signal
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import rig

from judge import light_world, scenarios
from judge.scenarios import SUBPROCESS

SUITE = Path(__file__).with_name('suite.py.in').read_text()
PASSES, FAILS, ENDLESS = 'passes', 'fails', 'never ends'
LONGEST_SECONDS = 900
# So that a few hundred MB are a shortage, and suites still share the machine.
SMALL_COMPILERS = ('def start_hook():\n    from eb_pytorch.machine import budget\n'
                   '    budget.COMPILER_BYTES[False] = 2**25\n')


class Result(NamedTuple):
    verdict: str
    cases: dict
    """The outcome of each case. It is None if the stock easyblock refuses the reports."""
    unconfirmed: int = 0
    """The number of failures that the plugin has marked so."""


def make_site(scenario, folder, plugin):
    files = {}
    for name, cases, fixtures in scenario.suites:
        files[f'test/{name}.py'] = f'{SUITE}define({list(map(tuple, cases))!a}, {fixtures!a})\nrun_tests()\n'
        files[f'test/assets/{name.rpartition("/")[2]}.txt'] = 'no'
    site = light_world.make_site(folder, plugin and (plugin[0], folder / 'hooks.py'), files,
                                 [suite.name for suite in scenario.suites], scenario.allowed)
    (folder / 'hooks.py').write_text(SMALL_COMPILERS)
    expected = {'memory_bytes': 2**25, 'cpus': 1, 'seconds': 1e5 if scenario.split else 1}
    (folder / 'estimator.py').write_text(f'estimate = lambda suite, default: {expected}\n')
    site.env.update(EB_PYTORCH_ESTIMATOR=str(folder / 'estimator.py'), EB_PYTORCH_CPUS=str(scenario.cpus),
                    EB_PYTORCH_MEMORY='800M' if scenario.short_of_memory else '64G', EASYBUILD_PARALLEL='8',
                    PLANTED_PAUSE='2' if scenario.slow_node else '0')
    if hanging := suites_with(scenario, 'hang'):
        # With --subprocess, a case times out long before its suite does.
        of_stock = {'PLANTED_CASE_TIMEOUT': '15', 'PLANTED_TIMEOUT': '90' if hanging & set(SUBPROCESS) else '20'}
        site.env.update({'EB_PYTORCH_IDLE_TIMEOUT': '9s'} if plugin else of_stock)
    return site


def suites_with(scenario, *endings):
    return {suite.name for suite in scenario.suites for act in scenario._replace(suites=[suite]).acts()
            if set(endings) & set(act)}


def install(site, stop=signal.SIGKILL, **env):
    """Run eb, and return its verdict. It gets the signal `stop` when a suite asks for that."""
    process = site.start('--stop=test', '--ignore-locks', easyconfig=site.easyconfig, launcher=['setsid'], **env)
    notes, give_up = site.folder / 'notes', time.monotonic() + LONGEST_SECONDS
    try:
        while process.poll() is None:
            if (notes / 'endless').exists() or time.monotonic() > give_up:
                return ENDLESS
            if (notes / 'kill now').exists():
                (os.killpg if stop == signal.SIGKILL else os.kill)(process.pid, stop)
                process.wait(LONGEST_SECONDS)
            time.sleep(0.1)
        return FAILS if process.returncode else PASSES
    finally:
        if process.poll() is None or not site.plugin:  # stock can leave a hung test behind
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        rig.wait_for(lambda: not rig.processes_in(site.folder), 60)


def run(scenario, folder, plugin):
    shutil.rmtree(folder, ignore_errors=True)
    site, is_a_resume = make_site(scenario, folder, plugin), bool(plugin and scenario.first_run)
    if is_a_resume:
        (folder / 'notes/first run').touch()
        if install(site, getattr(signal, scenario.first_run, signal.SIGKILL)) == ENDLESS:
            return Result(ENDLESS, None)
        site.output_file.rename(folder / 'first-eb.out')
        for note in (folder / 'notes').iterdir():
            note.unlink()
    verdict, cases = install(site, EB_PYTORCH_RESUME=str(is_a_resume)), None
    fault = re.search('xmlrunner|eb-pytorch could not|own loop runs', site.output)
    assert '== testing' in site.output and not fault, site.output
    with suppress(ValueError):
        cases = None if verdict == ENDLESS else site.outcomes()
    is_mixed = plugin and cases and {'failure', 'error'} & set(cases.values())
    notes = [one['note'] or '' for one in site.command('failures')] if is_mixed else []
    return Result(verdict, cases, sum('without a run of its whole file' in note for note in notes))


def differences(scenario, stock, ours):
    """Return the ways in which the plugin's result is not stock's. Where stock never ends, the plugin must fail."""
    if ours.verdict != (FAILS if stock.verdict == ENDLESS else stock.verdict):
        return [f'stock {stock.verdict}, and ours {ours.verdict}']
    if stock.cases is None or ours.cases is None:
        return []
    # A process that dies leaves no report of the cases before, and those are not the same in a piece.
    may_die = suites_with(scenario, 'crash', 'quit')
    # Stock ends a --subprocess suite at its first failure, and a piece may have passed later cases by then.
    has_ended = {case.split('::')[0] for case, outcome in stock.cases.items()
                 if outcome in ('failure', 'error')}
    has_ended = (has_ended | suites_with(scenario, 'abort')) & set(SUBPROCESS)
    # pytest calls a case skipped if it is the last of its process before a tear-down that skips.
    may_skip = {suite.name for suite in scenario.suites for name, acts in suite.fixtures.items()
                if 'tearDown' in name and ('end', 'skip') in acts}
    found, extra_failures = [], []
    for case in sorted(stock.cases.keys() | ours.cases.keys()):
        theirs, mine = stock.cases.get(case), ours.cases.get(case)
        is_lost = None in (theirs, mine) and {theirs, mine} & {'success', 'skipped'} and case.split('::')[0] in may_die
        is_later = theirs is None and mine in ('success', 'skipped') and case.split('::')[0] in has_ended
        is_last = {theirs, mine} == {'success', 'skipped'} and case.split('::')[0] in may_skip
        if theirs != mine and not (is_lost or is_later or is_last):
            is_extra = mine in ('failure', 'error') and theirs not in ('failure', 'error')
            (extra_failures if is_extra else found).append(f'{case!r}: stock {theirs}, ours {mine}')
    return found + (extra_failures if len(extra_failures) > ours.unconfirmed else [])


def result_of_stock(scenario, folder, memory):
    """`memory` is a folder in which results are kept, so that judging another commit takes half the time."""
    recipe = repr((scenario, *(file.read_text() for file in sorted(Path(__file__).parent.glob('light_*'))), SUITE))
    file = memory / f'{hashlib.sha256(recipe.encode()).hexdigest()[:16]}.json'
    if not file.exists():
        result = run(scenario, folder, None)
        memory.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(result))
    return Result(*json.loads(file.read_text()))


def judge(scenario, folder, plugin=rig.PLUGIN, memory=None):
    """Return stock's verdict, and the differences."""
    stock = result_of_stock(scenario, folder / 'stock', memory or folder)
    return stock.verdict, differences(scenario, stock, run(scenario, folder / 'ours', plugin))


def shrink(scenario, differs):
    """Return a scenario that still `differs`, and of which nothing more can go."""
    while simpler := next(filter(differs, scenarios.smaller(scenario)), None):
        scenario = simpler
    return scenario
