"""What eb tells the command about an easyconfig, in a run that goes no further."""
from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from eb_pytorch.checks import cuda, running, space, surroundings
from eb_pytorch.compiling import cache
from eb_pytorch.compiling.libraries import MKL
from eb_pytorch.exchange import Answer
from eb_pytorch.install import build, configure
from eb_pytorch.install.fast_library import MKL_ADVICE
from eb_pytorch.install.values import Settled
from eb_pytorch.machine import disks, host
from eb_pytorch.records import model
from eb_pytorch.records.model import Check
from eb_pytorch.resume import identity, preview
from eb_pytorch.torchtests import exclusions

CCACHE, EXCLUDED, RESUME = 'ccache', 'excluded_tests', 'resume'
OF_THE_NODE = (disks.BUILD, disks.TEMPORARY, disks.SHARED_MEMORY, space.MEMORY, cuda.GPU, cuda.CAPABILITIES,
               cuda.DRIVER, surroundings.PROGRAMS)
ARCHIVE_SECONDS = 300.0
ONLY_ON_THE_NODE = 'This can only be checked on the compute node.'


def about(settled: Settled) -> Answer:
    request = settled.request
    settings, budget, mode, why = settled.decisions
    why_not_shared = (why or "PyTorch's own loop is to run them") if mode == model.STOCK else None
    return Answer(request.name, budget.is_gpu_build, list(request.excluded_suites), str(settings.store), why_not_shared,
                  version=request.version)


def checks_from_afar(settled: Settled, of_this_machine: Sequence[Check], ccache: cache.Program | None,
                     archive: Path | None, patches: Sequence[Path], environment: Mapping[str, str]) -> list[Check]:
    """Return all that can be known before an install. Outside a job, the install may be for another node."""
    own = running.answers({CCACHE: lambda: of_ccache(settled.compilation.wants_a_cache, ccache,
                                                     settled.request.dependencies),
                           RESUME: lambda: _of_resuming(settled),
                           EXCLUDED: lambda: _of_the_exclusions(settled, archive, patches)}, ARCHIVE_SECONDS)
    advice = [Check(MKL.short, model.OK, MKL_ADVICE)] if settled.fast.note == MKL_ADVICE else []
    return [*own.values(), *advice,
            *(of_this_machine if host.job_id(environment) else map(for_another_node, of_this_machine))]


def for_another_node(check: Check) -> Check:
    """Return what a check of this machine tells of the node of a job."""
    if check.check not in OF_THE_NODE:
        return check
    if check.check == cuda.GPU or check.status == model.UNKNOWN:
        return Check(check.check, model.UNKNOWN, ONLY_ON_THE_NODE)
    if check.status == model.WARNING:
        return check._replace(text=f'{check.text} The compute node may differ from this machine.')
    return Check(check.check, model.UNKNOWN, f'{ONLY_ON_THE_NODE} On this machine: {check.text}')


def of_ccache(is_wanted: bool, program: cache.Program | None, dependencies: Collection[str]) -> Check:
    if not is_wanted:
        return Check(CCACHE, model.OK, 'The compile cache is switched off.')
    if program or cache.NAME in dependencies:
        return Check(CCACHE, model.OK, f'The compile is cached by {program.path if program else "a dependency"}.')
    return Check(CCACHE, model.WARNING, 'ccache was not found, so a second attempt would compile everything again. '
                                        f'{cache.HOW_TO_GET_IT}.')


def _of_the_exclusions(settled: Settled, archive: Path | None, patches: Sequence[Path]) -> Check:
    request = settled.request
    if not (request.excluded_suites and configure.passes_exclusions_on(request)):
        return Check(EXCLUDED, model.OK, 'No suite is excluded.')
    if not archive:
        return Check(EXCLUDED, model.UNKNOWN, "The source is not downloaded yet. 'eb --fetch' gets it.")
    makers = ' '.join([configure.commands_before_the_tests(request),
                       *(patch.read_text(errors='replace') for patch in patches)])
    if found := exclusions.complaints(exclusions.in_archive(archive), request.version, request.excluded_tests, makers):
        return Check(EXCLUDED, model.WARNING, ' '.join(found))
    return Check(EXCLUDED, model.OK, f'All {len(request.excluded_suites)} excluded suites exist in the source.')


def _of_resuming(settled: Settled) -> Check:
    request = settled.request
    declared = identity.fingerprint({identity.FORMAT_TOPIC: identity.FORMAT, **build.declared(request, settled)})
    return Check(RESUME, model.OK, preview.from_the_easyconfig(settled.decisions.settings.store, request.name, declared,
                                                               request.excluded_suites))
