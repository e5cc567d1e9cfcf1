import pytest

from eb_pytorch.resume import identity
from eb_pytorch.resume.identity import Command, Places


def seen_in(job, text='', **environment):
    """The same build in another job, on another node, in other folders."""
    places = Places([f'/scratch/{job}/build'], f'/tmp/eb-{job}x', job)
    usual = {'PATH': f'/tmp/eb-{job}x/tmp{job[::-1]}/rpath_wrappers:/bin', 'SLURM_JOB_ID': job, 'HOSTNAME': f'n{job}',
             'SCRATCH': f'/local/job.{job}', 'MAX_JOBS': job, 'EB_PYTORCH_RESUME': job, 'MY_TOKEN': job,
             'CUDA_VISIBLE_DEVICES': job, 'GPU_DEVICE_ORDINAL': job}
    command = f'cd /scratch/{job}/build && {text} MAX_JOBS={job} python setup.py build'
    return identity.of_commands([Command(command, {**usual, **environment})], places)


def test_another_job_makes_the_same_build():
    assert seen_in('1001') == seen_in('2002')


@pytest.mark.parametrize('name', ['ATEN_CPU_CAPABILITY', 'DEBUG', 'BLAS', '_GLIBCXX_USE_CXX11_ABI', 'NEVER_THOUGHT_OF',
                                  'ROCR_VISIBLE_DEVICES', 'PATH'])
def test_any_other_variable_makes_another_build(name):
    assert len({str(seen_in('1001', **given)) for given in ({}, {name: '0'}, {name: '1'}, {name: ''})}) == 4


def test_another_command_makes_another_build():
    assert seen_in('1001', 'export A=1 &&') != seen_in('1001')


@pytest.mark.parametrize('arguments, rest', [
    (' --verbose -x test_a nn/test_b -i test_c', ' --verbose'), (' --include test_a --dynamo', ' --dynamo'),
    (' -i test_a -k slow', ' -k slow'), (' -i test_a.TestOne', ' -i test_a.TestOne')])
def test_the_choice_of_suites_is_no_part_of_it_but_a_choice_of_cases_is(arguments, rest):
    before = 'sed -i x y && python run_test.py'
    assert identity.without_the_choice_of_suites(before + arguments) == before + rest


def test_the_folders_of_the_modules_are_their_roots_and_what_else_they_add_to_the_paths():
    before = {'PATH': '/bin', 'PYTHONPATH': '/home/me'}
    loaded = {'EBROOTA': '/sw/a', 'EBROOTPYTHON': 'Python', 'PYTHONPATH': '/build/lib:/vendor/python:/home/me',
              'PATH': '/tmp/eb-1/tmp2/rpath_wrappers:/sw/a/bin:/sw/ab/bin:/bin'}
    assert identity.folders_of_modules(loaded, before, Places(['/build'], '/tmp/eb-1', None)) == {
        'A': '/sw/a', '/sw/ab/bin': '/sw/ab/bin', '/vendor/python': '/vendor/python'}
