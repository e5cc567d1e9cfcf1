"""Plain values for the tests of an install's steps."""
from pathlib import Path

from eb_pytorch import settings
from eb_pytorch.errors import Guard
from eb_pytorch.install import configure
from eb_pytorch.install.values import Outputs, Request
from eb_pytorch.machine.budget import Parallelism
from eb_pytorch.machine.limits import Limit, Limits
from eb_pytorch.records import store
from eb_pytorch.records.recorder import Recorder
from eb_pytorch.units import GIB

RUNTEST = 'cd test && PYTHONUNBUFFERED=1 %(python)s run_test.py --continue-through-error --verbose %(excluded_tests)s'
COMMANDS = {'prebuildopts': '', 'preinstallopts': '', 'pretestopts': '', 'runtest': RUNTEST, 'testopts': ''}
NODE = configure.Node(Limits(16, [Limit(16, 'the job')], [Limit(16 * GIB, 'the job')], []))


def request(folder=Path('/build'), **changes):
    return Request('PyTorch-2.9.1-foss-2024a', '2.9.1', 'foss/2024a', {'Python': '3.12.3'}, folder, folder / 'pytorch',
                   '/software/PyTorch', Parallelism(16), 'x86_64', commands=COMMANDS)._replace(**changes)


def settled(asked=None, node=NODE, user_environment=(), **variables):
    """`variables` are settings, without their EB_PYTORCH_."""
    given = settings.load({'EB_PYTORCH_STORE': '/store',
                           **{f'EB_PYTORCH_{name}': str(value) for name, value in variables.items()}})
    return configure.settle(asked or request(), given, node, dict(user_environment))


class Heard:
    """Outputs that keep what they are told. With a store, they write a real record."""

    def __init__(self, folder=None):
        self.said, self.warned = [], []
        guard = Guard(self.warned.append)
        self.out = Outputs(Recorder(guard), guard, self.said.append, self.warned.append, self.said.append, print)
        if folder:
            self.out.recorder.begin(folder, request().name)

    def record(self, status='success', reason=None):
        self.out.recorder.end(status, reason)
        return store.read(self.out.recorder.path)
