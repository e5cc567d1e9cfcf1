"""What each earlier release offered and stored, against today's code: its options, its records and its kept passes."""
import json
import sys

import pytest
import rig

from eb_pytorch import paths

# It prints each command's options, and what each setting makes of a value.
OFFERED = """
import argparse, json, os, sys
from eb_pytorch import cli, settings

def look(parser, *_, **__):
    (commands,) = (action.choices for action in parser._actions if isinstance(action, argparse._SubParsersAction))
    offered.extend(f'{name} {option} {choice}' for name, command in commands.items() for action in command._actions
                   for option in action.option_strings or [''] for choice in action.choices or [''])
    raise SystemExit

offered, argparse.ArgumentParser.parse_args = [], look
try:
    cli.main(['--help'])
except SystemExit:
    values = json.loads(sys.argv[1])
    assert cli.__file__.startswith(os.getcwd())
    print(json.dumps(offered + [f'{one.variable} {one.per_build and one.parameter} {one.parse(values[one.name])}'
                                for one in settings.TABLE if one.name in values]))
"""
SUITES = 'test_planted_pass test_planted_fail'


@pytest.fixture(params=['34b253a', 'c8351b8', 'bcd027b'])
def release(request, needs):
    """The easyblock and the hooks."""
    needs("the project's git history", plugin := rig.released_plugin(request.param))
    return plugin


def lost(old, new, where=''):
    """The places at which `new` lacks a field of `old`, or has another value."""
    if isinstance(old, dict) and isinstance(new, dict):
        return [place for key in old for place in lost(old[key], new.get(key, ...), f'{where}.{key}')]
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return [place for number, pair in enumerate(zip(old, new)) for place in lost(*pair, f'{where}[{number}]')]
    return [] if old == new else [f'{where}: {old} became {new}']


def test_every_option_and_setting_is_still_there(release, tmp_path):
    (estimator := tmp_path / 'estimator.py').touch()
    values = json.dumps({
        'store': '/store', 'cpus': '8', 'memory': '64G', 'max_jobs': '4', 'custom_opts': 'A=1 B="c d"', 'acl': 'off',
        'runner': 'stock', 'idle_timeout': '10m', 'time_limit': '1-12:00:00', 'resume': '1', 'ccache': '/cache',
        'estimator': str(estimator), 'requeue': '3', 'gpus': '2x80G'})
    old, new = (set(json.loads(rig.check(sys.executable, '-c', OFFERED, values, cwd=folder)))
                for folder in (release[1].parents[1], paths.PACKAGE.parent))
    assert len(old) > 60 and 'compare --fail-if-slower ' in old and old - new == set()


def test_its_record_opens_whole_and_its_kept_passes_are_set_aside(release, site):
    site.plugin = release
    options = ('--try-amend=max_failed_tests=0', '--try-amend=eb_pytorch_runner=parallel')
    assert site.eb(*options, suites=SUITES, **rig.TWO_CPUS) != 0 and list(site.store.rglob('*.xml')), site.output
    for command in ('list', 'report', 'history'):
        old = rig.check(sys.executable, '-m', 'eb_pytorch', command, '--format=json', env=site.env,
                        cwd=release[1].parents[1])
        assert lost(json.loads(old), site.command(command)) == []
    assert repr(site.command('report')['facts']['plugin']) in release[1].with_name('__init__.py').read_text()

    site.plugin = rig.PLUGIN
    assert site.eb(*options, suites='test_planted_pass', EB_PYTORCH_RESUME='1', **rig.TWO_CPUS) == 0, site.output
    assert 'saved cannot be reused' in site.output and len(site.notes()['pass']) == 2
    assert '(measured here' in site.output  # the estimate is from its record
    both = [run['id'] for run in site.command('list')]
    assert site.command('compare', *both)['suites'][0]['name'] == 'test_planted_pass'
