"""Logs that the stock easyblock of older EasyBuild releases really wrote."""
import pytest
import rig

from eb_pytorch import demo

SUITES = ['test_planted_distributed_port', 'test_planted_pass', 'test_planted_pass_too']


@pytest.fixture(scope='module')
def sandbox(tmp_path_factory):
    torch = rig.slim_torch(demo.VERSION)
    # EasyBuild 5.0 insists on editing lines that only older runners have.
    runner = (torch.tree / 'test/run_test.py').read_text()
    runner += 'if IS_CI:\n # Add the option to generate XML test report\n 0'
    return demo.make_sandbox(tmp_path_factory.mktemp('demo'), torch, {**rig.PLANTED, 'test/run_test.py': runner})


@pytest.mark.parametrize('version, options', [
    ('4.9.4', ['--zip-logs=bzip2']), pytest.param('5.0.0', ['--debug'], marks=pytest.mark.slow),
    pytest.param('5.4.1', ['--zip-logs'], marks=pytest.mark.slow)])
def test_every_suite_is_there_with_a_time_inside_its_precision(sandbox, tmp_path, version, options):
    site = rig.Site(sandbox, tmp_path, None, rig.easybuild(version))
    (tmp_path / 'notes/port.count').write_text('...')
    assert site.eb(*options, easyconfig=demo.EASYCONFIG, suites=' '.join(SUITES), PLANTED_SLEEP='2') == 0, site.output
    (imported,) = site.command('import', tmp_path / 'prefix/software/PyTorch/2.8.0-demo')
    assert [run['id'] for run in site.command('import', site.output_file)] == [imported['id']]
    report, suites = site.command('report'), site.suites()
    assert (report['name'], report['status']) == ('PyTorch-2.8.0-demo', 'success')
    assert report['facts']['easybuild'] == version
    assert {name: (suite['status'], suite['precision']) for name, suite in suites.items()} == dict(
        zip(SUITES, [('passed', 'measured'), ('passed', 'minutes'), ('passed', 'minutes')]))
    # The suite notes its time before it exits, which takes longer on a busy machine.
    noted = site.notes()['port'][0]['process_wall']
    assert noted - 0.5 < suites[SUITES[0]]['wall_seconds'] < 2 * noted
    # Whole minutes alone would make it 0 or up to 60 s. The stamps around it must narrow that.
    (step,) = (step for step in report['steps'] if step['name'] == 'test')
    assert 2 < suites[SUITES[2]]['wall_seconds'] < step['wall_seconds'] - suites[SUITES[0]]['wall_seconds']
