"""The values that pass from step to step: Request, then Settled, Built and Tested."""
from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from eb_pytorch import paths
from eb_pytorch.compiling import cache
from eb_pytorch.compiling.libraries import Library
from eb_pytorch.compiling.session import Folders
from eb_pytorch.errors import Guard, Say
from eb_pytorch.machine.budget import Budget, Parallelism
from eb_pytorch.planning.decisions import Decisions
from eb_pytorch.records.recorder import Recorder
from eb_pytorch.resume.identity import Command
from eb_pytorch.resume.kept import KeptResults
from eb_pytorch.resume.witness import Sighting
from eb_pytorch.settings import Settings

# A module of PyTorch sets this to its install folder.
PYTORCH_VARIABLE = 'EBROOTPYTORCH'


class Software(NamedTuple):
    """What eb is asked to install, as far as any easyblock tells. `Request` explains the fields."""
    name: str
    toolchain: str
    dependencies: Mapping[str, str]
    build_folder: Path
    parallelism: Parallelism
    options: Mapping[str, str]
    easybuild: str


class Request(NamedTuple):
    """What eb is asked to do. Each step reads it anew, because a site's hooks may change it between steps."""
    name: str
    """The easyconfig's full name, as in PyTorch-2.9.1-foss-2024a."""
    version: str
    toolchain: str
    """Its name and version, as in foss/2024a."""
    dependencies: Mapping[str, str]
    """The version of each dependency's module, by the dependency's name."""
    build_folder: Path
    source_folder: Path
    install_folder: str
    parallelism: Parallelism
    architecture: str
    variables: Mapping[str, str] = {}
    """The variables that the build command will see. Those from the easyconfig are still shell text."""
    custom_opts: Sequence[str] = ()
    commands: Mapping[str, Any] = {}
    """The parameters from which eb makes its commands, such as `prebuildopts` and `runtest`, as they are written."""
    options: Mapping[str, str] = {}
    """The options of eb and of the toolchain that shape the result."""
    max_jobs: str = ''
    """The value of MAX_JOBS in custom_opts."""
    ccache_folder: str = ''
    ccache_is_disabled: bool = False
    libraries: Mapping[str, str | None] = {}
    """The version of each fast library that is a dependency, by the name of its module."""
    added_libraries: Sequence[str] = ()
    """Those of them that our hooks have added."""
    stock_sets_acl_flags: bool = False
    excluded_tests: Sequence[str] = ()
    max_failed_tests: int | str = 0
    ignores_failures: bool = False
    allows_missing_suites: bool = False
    python: str = 'python'
    easyconfig_file: str = ''
    easyconfig_text: str = ''
    easybuild: str = ''
    arguments: Sequence[str] = ()
    """The command line of eb, without the program."""
    stop: str | None = None
    is_dry_run: bool = False
    builds: bool = True
    """False if eb only fetches, writes a module, checks an installation, or makes a dry run."""
    keeps_the_installation: bool = False
    """Whether eb has --module-only, --sanity-check-only or --skip."""
    skips_tests: bool = False
    """Whether eb is told to skip the test step, or to stop before it."""
    compute_capabilities: Sequence[str] = ()
    is_debug: bool = False
    """Whether the easyconfig asks for a build that is not optimised."""
    is_debug_unasked: bool = False
    """Whether the stock easyblock will make such a build only because of eb's --keep-debug-symbols."""
    working_folder: str = '/'
    """The folder in which eb was started."""

    @property
    def reports_folder(self) -> Path:
        """The folder in which the stock verdict reads the XML reports."""
        return self.source_folder / 'test/test-reports'

    @property
    def runs_tests(self) -> bool:
        return not (self.is_dry_run or self.skips_tests)

    @property
    def excluded_suites(self) -> tuple[str, ...]:
        """The names in `excluded_tests`, where one entry may hold several."""
        return tuple(' '.join(self.excluded_tests).split())

    @property
    def allowed_failures(self) -> float:
        """How many tests may fail in an install that passes."""
        return math.inf if self.ignores_failures else int(self.max_failed_tests)

    def command_text(self, *names: str) -> str:
        """Return these parameters of `commands` as one text."""
        return ' '.join(str(self.commands.get(name, '')) for name in names)


class FastLibrary(NamedTuple):
    """The library that a build gets for its CPU, if any, and what the user is to be told of that."""
    library: Library | None = None
    version: str | None = None
    stock_has_it: bool = False
    """Whether the same build would have it without the plugin."""
    warning: str | None = None
    note: str | None = None
    root: Path | None = None
    """The folder of its installation, once the configure step has checked that."""

    @property
    def short(self) -> str | None:
        return self.library.short if self.library else None

    def fact(self, library: Library) -> str:
        """Return what the record says of a library: its version, `on` or `off`."""
        return (self.version or 'on') if self.library is library else 'off'


class Compilation(NamedTuple):
    """What the compile of any software needs to know."""
    name: str
    toolchain: str
    folders: Folders
    settings: Settings
    budget: Budget
    ccache_folder: str = ''
    ccache_is_disabled: bool = False
    uses_any_ccache: bool = False
    """Whether the software, without the plugin, would use a ccache that it finds in PATH."""

    @property
    def wants_a_cache(self) -> bool:
        return self.settings.ccache != 'off' and not self.ccache_is_disabled

    @property
    def cache_folders(self) -> tuple[Path | None, Path]:
        """The folder that our setting or CCACHE_DIR gives the cache, and the default one."""
        settings, of_the_site = self.settings, self.ccache_folder
        given = settings.ccache if isinstance(settings.ccache, Path) else of_the_site and Path(of_the_site).absolute()
        return given or None, settings.store / cache.NAME


class Settled(NamedTuple):
    """All that is decided before the compile, and the request that it was decided from."""
    request: Request
    decisions: Decisions
    fast: FastLibrary

    @property
    def is_checked(self) -> bool:
        return self.request.builds and self.decisions.settings.check != 'off'

    @property
    def compilation(self) -> Compilation:
        request, top = self.request, self.request.build_folder.resolve()
        # Not in tmp, where a cleaner may take it during the hours of the compile.
        folders = Folders(top, request.source_folder.resolve(), top / paths.OWN_FOLDER)
        return Compilation(request.name, request.toolchain, folders, self.decisions.settings, self.decisions.budget,
                           request.ccache_folder, request.ccache_is_disabled, uses_any_ccache=True)


class Built(NamedTuple):
    """What was seen of the build step. It is empty if that step was skipped, or could not be followed."""
    sighting: Sighting | None = None
    commands: Sequence[Command] = ()


class Tested(NamedTuple):
    """What the test command has left. It is empty if that command has not run."""
    returned: Any = None
    """The command's output and exit status, for the stock verdict."""
    shortfall: str | None = None
    """Why the test step is incomplete, if it is."""
    kept: KeptResults | None = None
    has_tried_torch: bool = False
    """Whether the features of the built torch are recorded."""


class Outputs(NamedTuple):
    """Where a step tells what happens: the record, the terminal, and eb's log."""
    recorder: Recorder
    guard: Guard
    say: Say
    warn: Say
    show: Say
    """Prints lines that the user may want to paste."""
    log: Say
