"""Name a build by what really went into it: its files, commands and compilers, the software below it, and the hardware.

A build is looked at twice: just before the compile, and once PyTorch's test runner has started.
"""
from __future__ import annotations

import os
import shutil
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from eb_pytorch.compiling.inputs import Inputs
from eb_pytorch.compiling.launcher import compiler_identity
from eb_pytorch.machine import budget, gpus, host
from eb_pytorch.resume import contents, identity
from eb_pytorch.resume.identity import Command, Fingerprint, Places
from eb_pytorch.resume.kept import Identity, KeptResults
from eb_pytorch.resume.sources import TestSources

COMPILERS = {'CC': 'gcc', 'CXX': 'g++'}
Description = Mapping[str, Mapping[str, str]]
"""Values by topic and name. A fingerprint is made of their digests."""


class Subject(NamedTuple):
    """The build to look at."""
    name: str
    build_folder: Path
    source_folder: Path
    purpose: str
    """The installation folder, or `test` for a run that installs nothing."""
    places: Places
    user_environment: Mapping[str, str]
    """The environment before any module was loaded."""
    ignored_variables: Sequence[str] = ()


class Sighting(NamedTuple):
    """What was seen of a build just before its compile."""
    subject: Subject
    seen: Description
    source: contents.Source
    test_sources: TestSources
    fingerprint: Fingerprint

    @property
    def identity(self) -> Identity:
        """The part of the build's identity that is known this early."""
        return Identity({}, self.fingerprint, self.test_sources.digest_of, self.subject.ignored_variables)


class Witness(NamedTuple):
    """All that the install has seen of a build when its test command starts."""
    sighting: Sighting
    build_commands: Sequence[Command]
    test_commands: Sequence[Command]
    """The trial install, and last the test command. They are added as eb starts them."""
    inputs: Inputs
    environment_before_the_tests: Mapping[str, str]
    """The stock test step sets its own number of threads, and the user's is the one that counts."""


def before_the_compile(subject: Subject, declared: Description, written: Command) -> Sighting:
    """Look at the patched source, and at what the easyconfig has `declared` and `written`.

    Sources and patches count by what they left, so a patch to one test costs the results of that suite alone.
    """
    source_folder = subject.source_folder.resolve()
    tests = f'{source_folder}/test/'
    source = contents.Source(subject.build_folder.resolve(), source_folder, subject.places,
                             left_out=lambda path: path.suffix == '.py' and str(path).startswith(tests))
    test_sources = TestSources(subject.source_folder / 'test', None)
    seen = {identity.FORMAT_TOPIC: identity.FORMAT, **declared, 'source files': source.before_the_build(),
            **_software(subject, written.environment)}
    text, environment = identity.of_commands([_for_any_suites(written)], subject.places)
    return Sighting(subject, seen, source, test_sources, _fingerprint(subject, {
        **seen, 'files of all suites': test_sources.common(), 'commands': {'as written': text},
        identity.VARIABLES_TOPIC: environment, 'hardware': _hardware(written.environment)}))


def kept_results(witness: Witness, runner_environment: Mapping[str, str], store: Path, run_id: str) -> KeptResults:
    """Open the kept results of the build. `runner_environment` is the one in which PyTorch's runner was started."""
    subject = witness.sighting.subject
    purpose = '\n'.join([subject.purpose, *identity.chosen_suites(witness.test_commands[-1].text)[-1:]])
    return KeptResults(store, subject.name, whole_identity(witness, runner_environment), run_id, purpose)


def whole_identity(witness: Witness, runner_environment: Mapping[str, str]) -> Identity:
    """Return the identity of a build that is compiled. Raise LookupError if it was seen only in part."""
    sighting, inputs, before = witness.sighting, witness.inputs, witness.environment_before_the_tests
    subject, places = sighting.subject, sighting.subject.places
    if not inputs.is_whole:
        raise LookupError('not all that went into the compile was seen')
    *trial_install, test_command = witness.test_commands
    build_text, build_environment = identity.of_commands([*witness.build_commands, *trial_install], places)
    test_text, test_environment = identity.of_commands(
        [_for_any_suites(Command(test_command.text, runner_environment))], places)
    test_sources = TestSources(subject.source_folder / 'test', sighting.test_sources)
    seen_now = {
        'source files': sighting.source.after_the_build(), **_software(subject, runner_environment),
        'files of all suites': test_sources.common(),
        'files that the compile read': sighting.source.others_read(inputs.files),
        'commands': {'build': build_text, 'test': test_text,
                     'of the compile': '\n'.join(sorted(map(places.removed_from, inputs.commands)))},
        identity.VARIABLES_TOPIC: {name: f'{build_environment.get(name)}\n{test_environment.get(name)}'
                                   for name in {*build_environment, *test_environment}},
        'threads': {**budget.thread_variables(before),
                    'TORCHINDUCTOR_COMPILE_THREADS': before.get('TORCHINDUCTOR_COMPILE_THREADS', '')},
        'hardware': _hardware(runner_environment)}
    seen_now['compilers']['of the compile'] = ' '.join(sorted(inputs.tools))
    return Identity(_fingerprint(subject, identity.joined(sighting.seen, seen_now)), sighting.fingerprint,
                    cache(test_sources.digest_of), subject.ignored_variables)


def _fingerprint(subject: Subject, described: Description) -> Fingerprint:
    return identity.without_variables(identity.fingerprint(described), subject.ignored_variables)


def _for_any_suites(command: Command) -> Command:
    return command._replace(text=identity.without_the_choice_of_suites(command.text))


def _software(subject: Subject, environment: Mapping[str, str]) -> dict[str, dict[str, str]]:
    """Return the digests of what the modules provide, and of the compilers that the tests would call."""
    folders = identity.folders_of_modules(environment, subject.user_environment, subject.places)
    compilers = filter(shutil.which, (environment.get(name, default) for name, default in COMPILERS.items()))
    return {'installed dependencies': {name: contents.of_installation(folder) for name, folder in folders.items()},
            'compilers': {os.path.basename(name): compiler_identity.digest([name]) for name in compilers}}


def _hardware(environment: Mapping[str, str]) -> dict[str, str]:
    return {'CPU type': host.cpu_type(), 'GPU': gpus.kinds_in_sight(environment), 'GPU driver': gpus.driver()}
