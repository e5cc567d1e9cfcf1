"""Real eb and PyTorch's real runner with declared GPUs. The CUDA module is a placeholder, and no GPU is used."""
import pytest
import rig

EIGHT_CPUS = {'EASYBUILD_PARALLEL': '8', 'EB_PYTORCH_CPUS': '8', 'EB_PYTORCH_MEMORY': '256G'}
OPTIONS = ('--stop=test', '--cuda-compute-capabilities=8.0')
NVIDIA_SMI = """#!/bin/sh
case $1 in *=index*) echo '0, GPU-a, 81920, Exclusive_Process, A100';; *=uuid*) echo 'GPU-a, 50, 1024';; esac
"""
WAITS = """from planted import TestCase, noted, run_tests, times_reached, wait_for_the_test
class TestPlanted(TestCase):
    def test_it(self):
        with noted(__file__.rpartition('/test/')[2][:-3]):
            times_reached('started')
            if 'nn' not in __file__:
                wait_for_the_test()
run_tests()
"""
POOLED = [f'test_planted_waits_{number}' for number in range(7)]
DISTRIBUTED = ['test_planted_distributed_a', 'test_planted_distributed_b']


@pytest.fixture(scope='module')
def world(tmp_path_factory):
    made = rig.make_world(tmp_path_factory.mktemp('cuda'),
                          extra_files={f'test/{name}.py': WAITS for name in (*POOLED, *DISTRIBUTED, 'test_nn')})
    rig.depend_on_cuda(made)
    return made


def overlap(one, other):
    return one['start'] < other['end'] and other['start'] < one['end']


def test_the_width_the_share_the_rotation_and_the_exclusive_suites(site):
    process = site.start(*OPTIONS, suites=' '.join([*POOLED, *DISTRIBUTED, 'test_nn', 'test_planted_serial']),
                         EB_PYTORCH_GPUS='2x30G', CUDA_VISIBLE_DEVICES='GPU-b,GPU-a', **EIGHT_CPUS)
    try:
        # test_nn has ended, and each GPU has two suites and a share of both distributed ones.
        rig.wait_for(lambda: (started := site.folder / 'notes/started.count').exists() and started.stat().st_size >= 7)
        (status,) = site.command('status')
        (site.folder / 'notes/go').touch()
        assert process.wait(300) == 0, site.output
    finally:
        process.kill()
    assert 'GPUs: 2 x 30.0 GiB; up to 4 suites share each GPU, with 6.6 GiB for a suite' in site.output
    assert [len(gpu['running']) for gpu in status['gpus']] == [2, 2] and len(status['running']) == 6
    notes = {name: note for name, (note,) in site.notes().items()}
    assert {(notes[name]['NUM_PARALLEL_PROCS'], notes[name]['CUDA_VISIBLE_DEVICES']) for name in POOLED} == {
        ('4', 'GPU-b,GPU-a'), ('4', 'GPU-a,GPU-b')}
    assert {notes[name]['NUM_PARALLEL_PROCS'] for name in ('test_nn', 'marked', *DISTRIBUTED)} == {None}
    assert overlap(*map(notes.get, DISTRIBUTED))
    for alone in map(notes.get, ('test_nn', 'marked')):
        assert [note for note in notes.values() if overlap(note, alone)
                and note['CUDA_VISIBLE_DEVICES'] == alone['CUDA_VISIBLE_DEVICES']] == [alone]


def test_after_a_memory_skip_or_an_out_of_memory_error_the_cases_are_stocks(world, site, tmp_path):
    stock = rig.Site(world, tmp_path / 'stock', None)
    given = {'suites': 'test_planted_gpu', 'EB_PYTORCH_GPUS': '1x80G', **EIGHT_CPUS}
    assert stock.eb(*OPTIONS, **given) == site.eb(*OPTIONS, **given) == 0, site.output
    assert site.test_cases() == stock.test_cases() and 'test failure' not in site.output
    again = [f'TestPlanted::test_{name}' for name in ('greedy', 'large', 'too_large_for_stock')]
    assert site.suites()['test_planted_gpu']['cases_run_again'] == again and ', '.join(again) in site.output

    assert site.eb(*OPTIONS, **given) == 0 and 'will run again' not in site.output
    assert [note['NUM_PARALLEL_PROCS'] for note in site.notes()['small']] == ['8', '3']


def test_without_a_gpu_there_is_a_warning_a_mark_and_the_cpu_scheduler(site):
    assert site.eb(*OPTIONS, suites='test_planted_pass', CUDA_VISIBLE_DEVICES='', EB_PYTORCH_CHECK='warn') == 0
    assert site.output.index('the job has no GPU') < site.output.index('== building...')
    facts = site.command('report')['facts']
    assert (facts['gpus'], facts['runner']) == (0, 'parallel') and 'had no GPU' in site.command_text('report')


def test_a_gpu_in_exclusive_mode_keeps_stocks_order_and_is_sampled(site):
    rig.write_program(site.folder / 'tools/nvidia-smi', NVIDIA_SMI)
    assert site.eb(*OPTIONS, suites='test_planted_pass test_planted_serial', EB_PYTORCH_RUNNER='parallel') == 0
    notes = site.notes()
    assert site.output.count('compute mode Exclusive_Process') == 1
    assert site.command('report')['facts']['runner'] == 'stock-order'
    assert notes['marked'][0]['end'] < notes['shared'][0]['start']
    assert (notes['marked'][0]['NUM_PARALLEL_PROCS'], notes['shared'][0]['NUM_PARALLEL_PROCS']) == (None, '3')
    assert '"gpus_busy":[0.5]' in next(site.store.glob('*.jsonl')).read_text()
