import installs
import pytest
from installs import NODE, Heard, request, settled

from eb_pytorch import settings
from eb_pytorch.errors import UserError
from eb_pytorch.install import configure
from eb_pytorch.machine import gpus
from eb_pytorch.records import model

CUDA = {'CUDA': '12.6.0'}


@pytest.mark.parametrize('changes, node, max_jobs', [
    ({}, NODE, 16),
    ({'variables': {'USE_NINJA': '0'}}, NODE, 9),
    ({}, NODE._replace(has_ninja=False), 9),
    ({'dependencies': {'Ninja': '1.12'}}, NODE._replace(has_ninja=False), 16),
    ({'dependencies': CUDA}, NODE._replace(gpus=gpus.Gpus()), 3),
    ({'dependencies': {**CUDA, 'NCCL': '2'}}, NODE._replace(gpus=gpus.Gpus()), 16),
    ({'dependencies': CUDA, 'variables': {'USE_DISTRIBUTED': '0'}}, NODE._replace(gpus=gpus.Gpus()), 16),
    ({'toolchain': 'rfoss/2025a'}, NODE._replace(gpus=gpus.FOR_ROCM), 3),
    ({'variables': {'USE_NINJA': '0'}}, NODE._replace(build_filesystem='tmpfs'), 4),
    ({'max_jobs': '40', 'variables': {'USE_NINJA': '0'}}, NODE, 40),
], ids=['Ninja', 'make', 'no Ninja', 'Ninja as a dependency', 'own NCCL', 'NCCL', 'not distributed', 'HIP', 'tmpfs',
        'given'])
def test_max_jobs_allows_for_the_largest_compiler_unless_each_is_admitted(changes, node, max_jobs):
    asked = request(custom_opts=['A=1', 'MAX_JOBS=$(nproc)'], **changes)
    assert configure.custom_opts(asked, settled(asked, node)) == ['A=1', f'MAX_JOBS={max_jobs}']


def test_without_the_launcher_max_jobs_allows_for_the_largest_compiler():
    assert configure.custom_opts(request(), configure.without_the_launcher(settled())) == ['MAX_JOBS=9']


def test_max_jobs_is_taken_from_the_user_and_not_from_a_module():
    assert settled(request(variables={'MAX_JOBS': '7'})).decisions.budget.max_jobs.amount == 16
    assert settled(user_environment={'MAX_JOBS': '7'}).decisions.budget.max_jobs.amount == 7


@pytest.mark.parametrize('changes, environment, expected', [
    ({}, {}, None), ({'dependencies': CUDA}, {}, 2), ({}, {'EBROOTCUDA': '/cuda'}, 2),
    ({'dependencies': {'HIP': '6'}}, {}, 0),
    ({'dependencies': {'HIP': '6'}, 'variables': {'USE_ROCM': '0'}}, {}, None)])
def test_gpus_are_looked_for_only_in_a_build_for_them(tmp_path, changes, environment, expected):
    node = configure.probe(request(tmp_path, **changes), settings.load({'EB_PYTORCH_GPUS': '2x80G'}), environment)
    assert (node.gpus and node.gpus.amount) == expected


def test_the_file_system_is_that_of_the_folder_behind_a_link(tmp_path):
    (tmp_path / 'link').symlink_to('/proc/self')
    assert configure.mount_of(tmp_path / 'link') == ('/proc', 'proc') != configure.mount_of(tmp_path)


def test_a_test_command_of_another_shape_runs_the_stock_way_and_the_user_is_told():
    heard, decided = Heard(), settled(request(commands={'runtest': 'pytest test'}))
    configure.announce(decided, heard.out)
    assert decided.decisions.mode == model.STOCK and 'runtest is not one call' in heard.said[1]
    assert heard.said[0].startswith('MAX_JOBS=16 for the build') and not heard.warned


@pytest.mark.parametrize('custom_opts, warnings', [([], 1), (['A=1'], 0)])
def test_custom_opts_that_no_hook_has_merged_get_a_warning(custom_opts, warnings):
    heard = Heard()
    configure.announce(settled(request(custom_opts=custom_opts), CUSTOM_OPTS='A=1'), heard.out)
    assert len(heard.warned) == warnings


@pytest.mark.parametrize('changes, is_refused', [
    ({}, True), ({'skips_tests': True}, False),
    ({'commands': {**installs.COMMANDS, 'runtest': 'python run_test.py'}}, False)])
def test_an_unknown_excluded_test_is_refused_only_if_the_runner_would_get_it(tmp_path, changes, is_refused):
    (tests := tmp_path / 'pytorch/test').mkdir(parents=True)
    (tests / 'test_nn.py').touch()
    (tests / 'run_test.py').write_text('parser.add_argument("--exclude", nargs="+", choices=TESTS, default=[])')
    try:
        configure.check_excluded_tests(request(tmp_path, excluded_tests=['test_nn', 'test_mm'], **changes))
    except UserError as error:
        assert is_refused and 'test_mm' in str(error)
    else:
        assert not is_refused
