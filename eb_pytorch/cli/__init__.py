"""The eb-pytorch command. Each subcommand imports what it needs, so that the command starts quickly."""
from __future__ import annotations

import argparse
import gc
import importlib
import os
import sys
from collections.abc import Sequence
from typing import Any, Callable

import eb_pytorch
from eb_pytorch import units
from eb_pytorch.errors import UserError

_RUN_HELP = 'an id or a unique prefix of one, a record file, an install folder or a log'
_PLAIN, _RICH = ('table', 'json'), ('table', 'json', 'markdown', 'html', 'csv', 'trace')
_OTHER_NAMES = {'md': 'markdown', 'text': 'table', 'xml': 'junit'}


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments = parser.parse_args(argv)
    module, function = arguments.handler.split('.')
    gc.set_threshold(100_000)  # reading records makes many objects and no cycles
    try:
        status: int | None = getattr(importlib.import_module(f'eb_pytorch.cli.{module}'), function)(arguments)
        sys.stdout.flush()
    except UserError as error:
        print(f'eb-pytorch: {error}', file=sys.stderr)
        return 2
    except ModuleNotFoundError as error:  # a plain clone has no dependencies
        print(f"eb-pytorch: this needs {error.name}. In the project's folder, run: pip install .", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as under `| head`; without this Python complains again as it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    return status or 0


def _checked(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    def convert(text: str) -> Any:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(f'{text!r} is not valid: {error}') from None
    return convert


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog='eb-pytorch', description='Install PyTorch with EasyBuild, and see where '
                                     'the time went.', epilog='EB_PYTORCH_STORE sets the folder of run records.')
    parser.add_argument('--version', action='version', version=f'eb-pytorch {eb_pytorch.__version__}')
    commands = parser.add_subparsers(required=True, metavar='COMMAND')

    def command(name: str, handler: str, text: str, formats: Sequence[str] = _PLAIN) -> Callable[..., object]:
        subparser = commands.add_parser(name, help=text, description=f'{text[0].upper()}{text[1:]}.')
        subparser.set_defaults(handler=handler, output=None)
        if formats:
            subparser.add_argument('--format', choices=formats, default='table',
                                   type=lambda given: _OTHER_NAMES.get(given, given))
        if len(formats) > len(_PLAIN):
            subparser.add_argument('-o', '--output', metavar='FILE', help='write to this file')
        return subparser.add_argument

    count, size = _checked(units.parse_count), _checked(units.parse_size)
    gpus = {'type': _checked(units.parse_gpus), 'metavar': 'NxSIZE'}
    add = command('path', 'setup.path', 'print the path of a file that eb needs', ())
    add('what', choices=('easyblock', 'hooks', 'easyconfigs'))
    add = command('demo', 'setup.demo', 'install a prebuilt PyTorch twice with real eb, and compare the runs', ())
    add('--folder', metavar='DIR', help='work in this folder and keep it; by default a temporary one is used')
    add = command('budget', 'setup.show_budget', 'show the CPUs, memory and MAX_JOBS that a build here would get')
    add('--root', metavar='DIR', help='read proc/ and sys/ under this folder')
    add('--max-parallel', type=count, metavar='N', help="as eb's option; default: $EASYBUILD_MAX_PARALLEL, or 16")
    add('--cuda', action='store_true', help='for a GPU build')
    add('--gpus', **gpus, help='for a GPU build with these, such as 4x80G; default: those detected')
    command('list', 'runs.list_runs', 'list the recorded runs, oldest first')
    add = command('report', 'runs.report', 'show what each step and suite of a run cost', _RICH)
    add('run', nargs='?', metavar='RUN', help=f'{_RUN_HELP}; default: the latest')
    add = command('failures', 'runs.failures', 'name every test that did not simply pass, and the ways out',
                  (*_PLAIN, 'markdown', 'junit'))
    add('run', nargs='?', metavar='RUN', help=f'{_RUN_HELP}; default: the latest')
    add = command('compare', 'runs.compare_runs', 'explain the difference between two runs', _RICH)
    add('old', nargs='?', metavar='OLD', help=f'{_RUN_HELP}; default: the last two runs of the same easyconfig')
    add('new', nargs='?', metavar='NEW')
    add('--fail-if-slower', type=_checked(units.parse_percentage), metavar='N%',
        help='exit with 1 if the new run is slower by more than this, or did not succeed where the old one did')
    add = command('history', 'runs.history', 'show an easyconfig, or one suite, across all runs')
    add('name', nargs='?', metavar='NAME', help="an easyconfig or a suite; default: the latest run's easyconfig")
    add('--suite', help='this suite, in the runs of NAME or in all runs')
    add = command('import', 'runs.import_logs', 'read old logs and install folders into the store')
    add('paths', nargs='+', metavar='PATH')
    add = command('status', 'planning.status', 'show the installs that are running, here or on another node')
    add('--watch', action='store_true', help='keep showing them until none is left')
    add = command('plan', 'planning.plan', 'model the test step for any CPUs and memory')
    add('run', nargs='?', metavar='RUN', help=f'{_RUN_HELP}; default: the latest')
    add('--times', metavar='FILE', help="JSON of {suite: seconds}, or PyTorch's test-times.json, in place of a run")
    add('--cpus', type=count, metavar='N', help='default: what the run had')
    add('--memory', type=size, metavar='SIZE', help='default: what the run had, or no limit if --cpus is given')
    add('--gpus', **gpus, help='such as 4x80G, or 0; default: what the run had')
    add = command('advise', 'planning.give_advice', 'tell what CPUs, memory and time to ask for')
    add('run', nargs='?', metavar='RUN', help=f'{_RUN_HELP}; default: the latest')
    add('--cpus', type=count, metavar='N', help='the most that a node has')
    add('--memory', type=size, metavar='SIZE', help='the most that a node has')
    add('--gpus', **gpus, help='those to ask for, such as 4x80G; default: what the run had, and at least one')
    return parser
