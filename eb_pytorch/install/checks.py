"""Look at the node before an install, tell what the checks find, and go on watching while it runs."""
from __future__ import annotations

import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Callable

from eb_pytorch import settings as our_settings
from eb_pytorch.checks import cuda, features, first_use, running, space, surroundings
from eb_pytorch.compiling import cache, options
from eb_pytorch.errors import UserError
from eb_pytorch.install import configure, test_command
from eb_pytorch.install.values import Outputs, Settled
from eb_pytorch.machine import disks, gpus, host, nvidia
from eb_pytorch.machine.polling import Poller
from eb_pytorch.records import model
from eb_pytorch.records.model import Check, Space

SETTINGS = 'settings'
LOOK_SECONDS = 0.5
MEASURING_SECONDS = 60.0


def folders_of(settled: Settled) -> dict[str, Path]:
    """Return the folders that the install writes to, by the names of their checks."""
    request, compilation, of_the_cache = settled.request, settled.compilation, None
    with suppress(UserError):  # a damaged ccache.conf, of which the configure step tells
        of_the_cache = compilation.wants_a_cache and cache.folder_of(cache.in_path(), *compilation.cache_folders)
    return {disks.BUILD: request.build_folder, disks.TEMPORARY: Path(tempfile.gettempdir()),
            disks.SHARED_MEMORY: Path('/dev/shm'), **({disks.CACHE: of_the_cache} if of_the_cache else {}),
            disks.INSTALL: Path(request.install_folder)}


def before_the_compile(settled: Settled, folders: Mapping[str, Path], needs: Mapping[str, space.Need], nvcc: str | None,
                       environment: Mapping[str, str]) -> list[Check]:
    """Probe the node, and return every check."""
    budget = settled.decisions.budget
    probes: dict[str, Callable[[], space.Folder | Check]] = {
        name: partial(_look_at, name, path, needs[name]) for name, path in folders.items()}
    probes.update({surroundings.SOCKETS: partial(surroundings.of_sockets, folders[disks.TEMPORARY]),
                   surroundings.PROGRAMS: partial(surroundings.of_programs, folders),
                   surroundings.OPEN_FILES: surroundings.of_open_files})
    if budget.gpus and budget.gpus != gpus.FOR_ROCM:
        probes.update(_of_cuda(settled, budget.gpus, nvcc, environment))
    found = running.answers(probes)
    seen = [one for one in found.values() if isinstance(one, space.Folder)]
    memory = budget.whole_memory or budget.memory
    return [*(space.of_folder(one, seen) if isinstance(one, space.Folder) else one for one in found.values()),
            space.of_memory(seen, memory.amount, memory.reason, budget.compiler_bytes),
            of_the_settings(environment)]


def of_the_settings(environment: Mapping[str, str]) -> Check:
    if misspelt := our_settings.misspellings(environment):
        return Check(SETTINGS, model.WARNING, ' '.join(misspelt))
    return Check(SETTINGS, model.OK, f'Every {our_settings.PREFIX} variable is a setting.')


def _look_at(name: str, path: Path, need: space.Need) -> space.Folder:
    mount = configure.mount_of(existing := disks.nearest_existing(path))
    folder = space.Folder(name, str(path), need, disks.free(path), disks.left_of_the_quota(*mount),
                          existing.stat().st_dev, is_in_memory=mount[1] == 'tmpfs')
    if name in (disks.BUILD, disks.INSTALL) and space.of_folder(folder, [folder]).status == model.WARNING:
        old = disks.taken_by(path)  # eb removes what an earlier run has left there
        return folder._replace(free=disks.Room(*map(sum, zip(folder.free, old))),
                               quota=disks.Room(*map(sum, zip(folder.quota, old))))
    return folder


def _of_cuda(settled: Settled, own: gpus.Gpus, nvcc: str | None,
             environment: Mapping[str, str]) -> dict[str, Callable[[], Check]]:
    request = settled.request
    built_for, version = request.compute_capabilities, request.dependencies.get('CUDA')
    has_compatibility = 'CUDAcompat' in request.dependencies or 'EBROOTCUDACOMPAT' in environment
    nvcc = nvcc or (None if version else shutil.which('nvcc'))
    return {
        cuda.GPU: lambda: cuda.of_the_gpus(own, not request.skips_tests),
        cuda.CAPABILITIES: lambda: cuda.against_the_gpus(built_for, nvidia.compute_capabilities(own.uuids)),
        cuda.NVCC: lambda: cuda.against_nvcc(built_for, nvcc and host.output_of(nvcc, '--list-gpu-code'), version,
                                             request.version),
        cuda.DRIVER: lambda: cuda.of_the_driver(nvidia.driver_version(), version, has_compatibility)}


def tell(checks: Iterable[Check], out: Outputs) -> None:
    """Record the checks, and warn of what they have found."""
    for check in checks:
        out.recorder.add(check)
        if check.status == model.WARNING:
            out.warn(f'{check.check}: {check.text}')


def stop_if_asked(checks: Iterable[Check], settled: Settled) -> None:
    """Raise UserError for a warning, if the user has asked for that."""
    found = [f'{check.check}: {check.text}' for check in checks if check.status == model.WARNING]
    if found and settled.decisions.settings.check == 'stop':
        raise UserError('\n'.join(['EB_PYTORCH_CHECK=stop ends the install because of these warnings:', *found]))


@contextmanager
def repeating(look: Callable[[], None], activity: str, out: Outputs) -> Iterator[None]:
    """Call `look` in a thread, often while the block runs and once at its end."""
    def guarded() -> None:
        with out.guard(activity, 'That check is missing'):
            look()

    poller = Poller(guarded, LOOK_SECONDS, activity)
    try:
        yield
    finally:
        if poller.stop():
            running.answers({activity: guarded})  # in a thread too, which a dead file server cannot make us wait for


class DiskWatch:
    """Names each disk once, when it fills."""

    def __init__(self, folders: Mapping[str, Path], out: Outputs) -> None:
        self._watch, self._out = disks.Watch(folders), out
        self._named: set[str] = set()

    def look(self) -> None:
        by_device: dict[int, list[str]] = {}
        for name, disk in (seen := self._watch.look()).items():
            if disk.is_full and name not in self._named:
                by_device.setdefault(disk.device, []).append(name)
        for names in by_device.values():
            self._named.update(names)
            tell([space.of_a_full_disk(names, seen[names[0]].folder)], self._out)


def gpus_to_try(settled: Settled) -> int:
    """Return how many GPUs the built torch must be able to use. Where nvidia-smi does not tell, there should be one."""
    own = settled.decisions.budget.gpus
    return 0 if not (own and settled.is_checked) or own.are_missing else own.amount or 1


def asked_of(settled: Settled, environment: Mapping[str, str]) -> features.Asked:
    """Return what the easyconfig asks for. `environment` has its dependencies loaded."""
    request = settled.request
    # Without a buildcmd, it is the install command that compiles.
    of_the_install = () if request.commands.get('buildcmd') else request.commands.get('preinstallopts') or ()
    variables = {**environment, **request.variables, **options.by_name(options.as_list(of_the_install)),
                 'BLAS': request.variables.get('BLAS', '')}
    return features.Asked(variables, request.is_debug, request.compute_capabilities)


def tell_of_features(use: first_use.Use, asked: features.Asked, out: Outputs) -> None:
    """Record the features of the built torch, and warn of those that are missing or slow."""
    if use.features:
        out.recorder.add(model.Facts(features=use.features))
        tell(features.judge(use.features, asked), out)


class FirstUses:
    """Tells how the built torch has fared before the suites and after them, as soon as each is known."""

    def __init__(self, files: test_command.Files, use: test_command.FirstUse | None, asked: features.Asked,
                 out: Outputs) -> None:
        self._files, self._gpus, self._asked, self._out = files, use.gpus if use else 0, asked, out
        self._names = (first_use.BEFORE, first_use.AFTER) if use else ()
        self._uses: dict[str, first_use.Use] = {}

    @property
    def before_the_suites(self) -> list[Check]:
        return [use.check for name, use in self._uses.items() if name == first_use.BEFORE]

    @property
    def has_features(self) -> bool:
        return any(use.features for use in self._uses.values())

    def look(self) -> None:
        for name in self._names:
            file = self._files.first_use(name)
            output = file.read_text(errors='replace') if name not in self._uses and file.exists() else ''
            if use := first_use.judge(name, output, self._gpus):
                self._note(name, use)

    def _note(self, name: str, use: first_use.Use) -> None:
        is_news = all(earlier.check.text != use.check.text for earlier in self._uses.values())
        if not self.has_features:
            tell_of_features(use, self._asked, self._out)
        self._uses[name] = use
        tell([use.check] * is_news, self._out)
        if self._gpus and use.ran_a_kernel is not None:
            has_failed = any(one.ran_a_kernel is False for one in self._uses.values())
            self._out.recorder.add(model.Facts(gpu_works=not has_failed))


def measure(folders: Mapping[str, Path], of_the_cache: disks.Room | None, out: Outputs) -> None:
    """Record what the folders of a whole install have taken, for the checks of the next."""
    own = {name: partial(disks.taken_by, folders[name]) for name in (disks.BUILD, disks.TEMPORARY, disks.INSTALL)}
    for name, room in {**running.answers(own, MEASURING_SECONDS), disks.CACHE: of_the_cache}.items():
        if isinstance(room, disks.Room):
            out.recorder.add(Space(name, int(room.bytes), int(room.inodes)))
