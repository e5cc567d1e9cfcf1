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
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, Union

# The plugin may be upgraded between eb's start and the test step, when the shim is copied.
VERSION = 8
# The file, beside the shim, that has the address of eb's socket.
ADDRESS = 'address'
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
    is_pooled_whole: bool = False
    """Whether it runs in the pool with its `serial` tests, as before PyTorch 2.4."""

    @property
    def has_serial_pass(self) -> bool:
        """Whether stock starts the file twice: for its `serial` tests, and then for the others."""
        return not (self.stock_alone or self.is_pooled_whole)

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
    variables: dict[str, str]
    """The variables that we would set, as the test command has left them."""
    built_for: str | None = None
    """CUDA or ROCM, if torch says that it is built for one."""
    environment: dict[str, str] = {}
    """The environment in which the test command started the runner."""


class Started(NamedTuple):
    number: int
    keeper_pid: int


class Refused(NamedTuple):
    """The system had no process, file descriptor or disk space left."""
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
    is_serial_pass: bool
    assignment: str
    """The file of its Assignment."""
    variables: dict[str, str]
    log: str


class Assignment(NamedTuple):
    """What one attempt is to run, and where. eb writes it to a file, for the shim and each test process."""
    journal: str
    reports: str
    copy: str
    """The folder of its copy of the test folder."""
    temporary_folder: str
    other_copies: int = 0
    keeps_the_files: bool = False
    """Whether it starts with what the last attempt in that copy has left."""
    only: Sequence[str] = ()
    without: Sequence[str] = ()
    serial: bool | None = None
    """Whether it runs only the `serial` cases, only the others, or (None) both."""

    @classmethod
    def read(cls, path: str) -> Assignment:
        with open(path) as file:
            return cls(*json.load(file))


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
