"""The eb-pytorch command. Each subcommand imports what it needs, so that the command starts quickly."""
from __future__ import annotations

import argparse
import atexit
import gc
import importlib
import shlex
import sys
from collections.abc import Sequence
from typing import Any, Callable, NoReturn

import eb_pytorch
from eb_pytorch import units
from eb_pytorch.cli import output
from eb_pytorch.errors import UserError

_RUN_HELP = 'a run id or its start, an easyconfig (its latest run), a record file, an install folder or a log'
_INSTALL_HELP = f'{_RUN_HELP}, or an easyconfig that has never run; default: the latest whole install'
_PLAIN, _RICH = ('table', 'json'), ('table', 'json', 'markdown', 'html', 'csv', 'trace')
_OTHER_NAMES = {'md': 'markdown', 'text': 'table', 'xml': 'junit', 'htm': 'html'}
# These pass what follows -- on to eb.
_THROUGH_EB = ('check', 'test')


class _Parser(argparse.ArgumentParser):
    """An argument parser that escapes its errors, and notices when its help cannot be written."""

    def error(self, message: str) -> NoReturn:
        super().error(units.printable(message))

    def exit(self, status: int = 0, message: str | None = None) -> NoReturn:
        if not status:
            output.write('')  # flush the help or the version, so that a failure to write it is reported
        super().exit(status, message)


def main(argv: Sequence[str] | None = None) -> int:
    gc.set_threshold(100_000)  # collect garbage rarely: reading records makes many objects and no cycles
    atexit.register(gc.freeze)  # and skip the collection at exit
    try:
        argv = sys.argv[1:] if argv is None else argv
        arguments = _parsed(list(argv))
        module, function = arguments.handler.split('.')
        return getattr(importlib.import_module(f'eb_pytorch.cli.{module}'), function)(arguments) or 0
    except UserError as error:
        output.complain(str(error))
    except ModuleNotFoundError as error:  # a plain clone has no dependencies
        output.complain(f"this needs {error.name}. In the project's folder, run: pip install .")
    except OSError as error:
        output.complain(f'Cannot use {error.filename or "the working folder"}: {error.strerror}. Check that path.')
    except KeyboardInterrupt:
        return 130
    return 2


def _parsed(words: list[str]) -> argparse.Namespace:
    split = words.index('--') if '--' in words and words[0] in _THROUGH_EB else len(words)
    arguments = _parser().parse_args(words[:split])
    arguments.eb_options = words[split + 1:]
    if arguments.formats and not arguments.format:
        by_name = _format_called((arguments.output or '').rpartition('.')[2].lower())
        arguments.format = by_name if by_name in arguments.formats else 'table'
    return arguments


def _format_called(name: str) -> str:
    return _OTHER_NAMES.get(name, name)


def _checked(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    def convert(text: str) -> Any:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(f'{text!r} is not valid: {error}') from None
    return convert


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog='eb-pytorch', description='Install PyTorch with EasyBuild, and see where the time went.',
                     epilog='EB_PYTORCH_STORE sets the folder of run records.')
    parser.add_argument('--version', action='version', version=f'eb-pytorch {eb_pytorch.__version__}')
    commands = parser.add_subparsers(required=True, metavar='COMMAND')

    def command(name: str, handler: str, text: str, formats: Sequence[str] = _PLAIN) -> Callable[..., object]:
        subparser = commands.add_parser(name, help=text, description=f'{text[0].upper()}{text[1:]}.')
        subparser.set_defaults(handler=handler, output=None, top=None, formats=formats)
        if formats:
            subparser.add_argument('--format', choices=formats, type=_format_called,
                                   help='default: table' + ', or as the name of FILE ends' * (formats != _PLAIN))
        if len(formats) > len(_PLAIN):
            subparser.add_argument('-o', '--output', metavar='FILE', help='write to this file')
        if formats is _RICH:
            subparser.add_argument('--top', type=count, metavar='N', help='show this many rows of each long table')
            subparser.add_argument('--all', dest='top', action='store_const', const=sys.maxsize, help='show every row')
        return subparser.add_argument

    def by_machine(add: Callable[..., object]) -> None:
        for name, what in (('host', 'host'), ('cpu', 'CPU model'), ('gpu', 'GPU')):
            add(f'--{name}', metavar='TEXT', help=f'only runs with this in the name of their {what}')

    def by_size(add: Callable[..., object]) -> None:
        add('--cpus', type=count, metavar='N', help='the most that one of your nodes has')
        add('--memory', type=size, metavar='SIZE', help='the most that one of your nodes has')

    count, size = _checked(units.parse_count), _checked(units.parse_size)
    gpus = {'type': _checked(units.parse_gpus), 'metavar': 'NxSIZE'}
    add = command('path', 'setup.path', 'print the path of a file that eb needs', ())
    add('what', choices=('easyblock', 'hooks', 'easyconfigs'))
    add = command('demo', 'setup.demo', 'install a prebuilt PyTorch twice with real eb, and compare the runs', ())
    add('--folder', metavar='DIR', help='work in this folder and keep all; by default only the records are kept')
    add = command('budget', 'setup.show_budget', 'show the CPUs, memory and MAX_JOBS that a build here would get')
    add('--root', metavar='DIR', help='read proc/ and sys/ under this folder')
    add('--max-parallel', type=count, metavar='N', help="as eb's option; default: $EASYBUILD_MAX_PARALLEL, or 16")
    add('--cuda', action='store_true', help='for a GPU build')
    add('--gpus', **gpus, help='for a build with these GPUs, such as 4x80G; default: those detected')
    add = command('check', 'check.check', 'find problems before you queue an install; options for eb follow --')
    add('easyconfig', nargs='?', metavar='EASYCONFIG', help="default: the latest run's")
    by_size(add)
    add = command('test', 'testing.test', 'run the test step on the installed module; options for eb follow --', ())
    add('easyconfig', metavar='EASYCONFIG')
    add('--suites', nargs='+', default=[], metavar='NAME', help='only these suites')
    add('--case', action='append', default=[], metavar='ID', help='one case, with its output: test_nn::TestNN.test_to')
    add('--failed', action='store_true', help='only the cases that failed in the last run')
    add('--in-order', action='store_true', help='with --case: first run the cases that come before it in its file')
    add('--against', metavar='TORCH', help='try the cases that fail on this torch too, such as the official wheel')
    add('--build', action='store_true', help='test a torch that is compiled for this, as after an install that failed')
    add('--no-installed-skips', action='store_true', help='also run the cases that the install has skipped by a list')
    add('--jobs', type=count, metavar='N', help='share the suites among this many Slurm jobs')
    add('--sbatch', type=_checked(shlex.split), default=[], metavar='OPTIONS',
        help="what each job asks for, as in --sbatch='-c 48 --gres=gpu:4'")
    # What those jobs are told.
    add('--group', help=argparse.SUPPRESS)
    add('--no-verdict', action='store_true', help=argparse.SUPPRESS)
    add = command('bench', 'bench.bench', 'time a torch on fixed workloads, and show how it was built',
                  [name for name in _RICH if name != 'trace'])
    add('torch', metavar='TORCH', help='a module, an easyconfig whose module is installed, or the path of a Python')
    add('--against', metavar='TORCH', help='compare it with this one, such as the official wheel')
    by_machine(command('list', 'runs.list_runs', 'list the recorded runs, oldest first'))
    add = command('report', 'runs.report', 'show the time and memory of each step and test suite of a run', _RICH)
    add('run', nargs='?', metavar='RUN', help=f'{_RUN_HELP}; default: the latest')
    add = command('failures', 'runs.failures', 'list the tests that failed, and what you can do about them',
                  (*_PLAIN, 'markdown', 'html', 'junit', 'skip'))
    add('run', nargs='?', metavar='RUN', help=f'{_RUN_HELP}; default: the latest')
    add = command('compare', 'runs.compare_runs', 'explain the difference between two runs', _RICH)
    add('old', nargs='?', metavar='OLD', help=f'{_RUN_HELP}; default: the last comparable pair, of OLD if that '
        'is an easyconfig and stands alone')
    add('new', nargs='?', metavar='NEW')
    add('--fail-if-slower', type=_checked(units.parse_percentage), metavar='N%',
        help='exit with 1 if the new run is slower by more than this, or did not succeed where the old one did')
    add = command('history', 'runs.history', 'show an easyconfig, or one suite, across all runs')
    add('name', nargs='?', metavar='NAME', help="an easyconfig or a suite; default: the latest run's easyconfig")
    add('--suite', help='this suite, in the runs of NAME or in all runs')
    by_machine(add)
    add = command('import', 'runs.import_logs', 'read old logs, and those below a folder, into the store')
    add('paths', nargs='+', metavar='PATH')
    add = command('status', 'planning.status', 'show the installs that are running, here or on another node')
    add('--watch', action='store_true', help='keep showing them until none is left')
    add = command('plan', 'planning.plan', 'estimate the time of the test step for any CPUs and memory')
    add('run', nargs='?', metavar='RUN', help=_INSTALL_HELP)
    add('--times', metavar='FILE', help="JSON of {suite: seconds}, or PyTorch's test-times.json, in place of a run")
    add('--cpus', type=count, metavar='N', help='default: what the run had')
    add('--memory', type=size, metavar='SIZE', help='default: what the run had, or no limit if --cpus is given')
    add('--gpus', **gpus, help='such as 4x80G, or 0; default: what the run had')
    add('--jobs', type=count, metavar='N', help='also estimate it on this many nodes; default: 2 and 4')
    add = command('advise', 'planning.give_advice', 'suggest the CPUs, memory and time to ask Slurm for')
    add('run', nargs='?', metavar='RUN', help=_INSTALL_HELP)
    by_size(add)
    add('--gpus', **gpus, help='the GPUs to ask for, such as 4x80G; default: as in the run, and at least one')
    add = command('clean', 'clean.clean', 'show the disk space that the plugin uses, and remove old data')
    add('--older-than', type=_checked(units.parse_days), metavar='DAYS',
        help='remove older runs and saved test results; default: only results over 60 days old')
    add('--cache', action='store_true', help='also empty the compile cache, or its part that is --older-than')
    add('--yes', action='store_true', help='really remove the files; without this, they are only listed')
    return parser
