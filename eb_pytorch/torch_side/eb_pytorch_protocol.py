"""What eb and the shim say to each other. Both sides import this file, each in its own Python.

    shim: Selected                eb: Start, Stop and Publish, in any number, and then Finish
    shim: Started or Refused for each Start, Ended for each Started, and Finished for Finish

The shim says Unfit, first or at any later time, when it goes over to PyTorch's own loop. eb can ask for that with
HandOver. When either side dies, the other reads the end of the stream.
"""
from __future__ import annotations

import json
import os
import socket
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, Union

# The plugin may be upgraded between eb's start and the test step, when the shim is copied.
VERSION = 7
# The file, beside the shim, that has the address of eb's socket.
ADDRESS = 'address'
REPORTS_VARIABLE = 'TEST_REPORT_SOURCE_OVERRIDE'
CUDA, ROCM = 'CUDA', 'ROCm'
# How the runner starts a suite: as a plain file, with --subprocess, or through a function that does more.
PLAIN, SUBPROCESS, OWN_HANDLER = 'plain', 'subprocess', 'own'


class SelectedSuite(NamedTuple):
    """A suite that PyTorch's runner chose, or one shard of it if that has split it already."""
    suite: str
    stock_alone: bool
    handler: str
    shard: int = 1
    shards: int = 1

    @property
    def is_divisible(self) -> bool:
        """Whether it can be run case by case. A handler of its own may run each case several times, or none."""
        return self.handler != OWN_HANDLER


class Selected(NamedTuple):
    version: int
    pid: int
    test_folder: str
    suites: list[SelectedSuite]
    pool_size: int
    keep_going: bool
    all_alone: bool
    own_marker: bool
    variables: dict[str, str]
    """The variables that we would set, as the test command has left them."""
    unknown_runner: str | None
    """Why this is not a runner that we know, if so."""
    built_for: str | None = None
    """CUDA or ROCM, if torch says that it is built for one."""
    environment: dict[str, str] = {}
    """The environment in which the test command started the runner."""


class Started(NamedTuple):
    number: int
    keeper_pid: int


class Refused(NamedTuple):
    """The system had no process or file descriptor left."""
    number: int
    reason: str


class Ended(NamedTuple):
    number: int
    wall_seconds: float
    cpu_seconds: float
    largest_process_bytes: int
    ran_to_its_end: bool
    failure: str | None


class Finished(NamedTuple):
    pass


class Unfit(NamedTuple):
    reason: str
    built_for: str | None = None


class Start(NamedTuple):
    number: int
    suite: str
    shard: int
    shards: int
    arguments: list[str]
    variables: dict[str, str]
    log: str


class Stop(NamedTuple):
    number: int


class Output(NamedTuple):
    """What is to be printed of one attempt that counts."""
    log: str
    failure: str | None
    last_line: str


class Publish(NamedTuple):
    """The order to print what the verdict reads of a suite. Nothing of the suite runs after this."""
    suite: str
    outputs: list[Output]


class Finish(NamedTuple):
    pass


class HandOver(NamedTuple):
    reason: str


Message = Union[Selected, Started, Refused, Ended, Finished, Unfit, Start, Stop, Publish, Finish, HandOver]
_TYPES = {kind.__name__: kind for kind in (*Message.__args__, SelectedSuite, Output)}  # type: ignore[attr-defined]


class Channel:
    """One side's end of the connection."""

    def __init__(self, connected: socket.socket) -> None:
        self.connection = Connection(connected.detach())

    def send(self, message: Message) -> None:
        self.connection.send_bytes(json.dumps(_encoded(message)).encode())

    def receive(self) -> Message:
        """Return the next message. Raise EOFError or OSError when the other side is gone."""
        message: Message = json.loads(self.connection.recv_bytes(), object_hook=_decoded)
        return message


def connect(folder: str) -> Channel:
    with open(os.path.join(folder, ADDRESS)) as address, socket.socket(socket.AF_UNIX) as own:
        own.connect(f'\0{address.read()}')
        return Channel(own)


def _encoded(value: Any) -> Any:
    if hasattr(value, '_fields'):
        return {'=': type(value).__name__, **{name: _encoded(field) for name, field in zip(value._fields, value)}}
    return [_encoded(item) for item in value] if isinstance(value, list) else value


def _decoded(fields: dict[str, Any]) -> Any:
    """Return the message that a JSON object stands for, or the object itself.

    No variable is called "=", so a dict of variables is never taken for a message.
    """
    return _TYPES[fields.pop('=')](**fields) if '=' in fields else fields
