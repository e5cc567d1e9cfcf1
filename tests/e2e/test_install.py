"""The unchanged stock easyconfig, installed through the plugin."""
import json
import re
import shutil
import signal
import subprocess
import sys

import pytest
import rig

from eb_pytorch import paths
from eb_pytorch.torchtests import exclusions


def build_environment(site):
    """What setup.py saw."""
    return re.search(r'BUILD-ENV (.*)', site.log_file.read_text())[1].split()


@pytest.mark.parametrize('version, options', [('5.2.0', ['--read-only-installdir']),
                                              pytest.param('5.4.1', [], marks=pytest.mark.slow)])
def test_from_a_wheel(world, tmp_path, distributions, version, options):
    target = tmp_path / 'outside the checkout'
    rig.check(sys.executable, '-m', 'pip', 'install', '--no-deps', '--target', target, *distributions.glob('*.whl'))
    plugin = [rig.check(sys.executable, '-S', '-m', 'eb_pytorch', 'path', what, cwd=target).strip()
              for what in ('easyblock', 'hooks')]
    assert all(path.startswith(str(target)) for path in plugin)
    site = rig.Site(world, tmp_path, plugin, rig.easybuild(version))
    suites = ['test_type_info', 'test_planted_fail', 'test_planted_pass']
    status = site.eb(*options, suites=' '.join(suites), MY_TOKEN='s3cret', EB_PYTORCH_MEMORY='64G',
                     **rig.TWO_CPUS,
                     EB_PYTORCH_CUSTOM_OPTS="USE_MKLDNN_CBLAS=OFF USE_TEXT='$(exit);x' USE_MKLDNN_CBLAS=ON")
    assert status == 0, site.output
    assert '1 test failure' in site.output and re.search(r'\[\d/3\] test_planted_fail: failed', site.output)

    assert 'MAX_JOBS=2 for the build (EB_PYTORCH_CPUS;' in site.output and 'MAX_JOBS=1 for a test suite' in site.output
    assert {'MAX_JOBS=2', 'USE_MKLDNN_CBLAS=ON', 'USE_TEXT=$(exit);x'} <= set(build_environment(site))
    log = site.log_file.read_text()
    names = [word.partition('=')[0] for word in rig.build_command(site)]
    assert (names.count('MAX_JOBS'), names.count('USE_MKLDNN_CBLAS')) == (1, 1)
    assert re.findall(r'CASE-ENV MAX_JOBS=(\S*)', log) == ['2', '2']
    (seen,) = site.notes()['pass']
    assert (seen['MAX_JOBS'], seen['TORCHINDUCTOR_COMPILE_THREADS'], seen['OMP_NUM_THREADS']) == ('1', '2', '4')

    report = site.command('report')
    assert (report['status'], report['facts']['easybuild'], report['facts']['acl']) == ('success', version, 'off')
    assert {name: (suite['status'], suite['tests']) for name, suite in site.suites().items()} == dict(
        zip(suites, [('passed', 5), ('failed', 3), ('passed', 1)]))
    assert {'build', 'test', 'testcases'} <= {step['name'] for step in report['steps']}
    assert 's3cret' not in next(site.store.glob('*.jsonl')).read_text()
    assert not list(site.store.rglob('*.xml')) and 'has not been run with' not in site.output

    logs = site.log_file.parent
    assert {'pytorch.py', 'pytorch_stock.py'} <= {file.name for file in (logs / 'reprod/easyblocks').iterdir()}
    (devel,) = (file.read_text() for file in logs.glob('*-devel'))
    assert 'SANDCASTLE' in devel and not re.search('EBPYTORCH|CCACHE|TORCHINDUCTOR_COMPILE|eb-pytorch/', devel)
    assert re.findall(r'"MAX_JOBS", "(\d+)', devel) == ([] if version == '5.2.0' else ['2'])
    assert [run['added'] for run in site.command('import', logs.parent)] == [False]
    shutil.rmtree(site.store)
    assert site.command('report', logs.parent) == report
    from_log_alone = site.suites(shutil.copy(site.log_file, tmp_path))
    for suite in report['suites']:
        assert from_log_alone[suite['name']]['wall_seconds'] == pytest.approx(suite['wall_seconds'], abs=0.02)


def test_from_a_plain_clone_with_a_glob_and_an_unwritable_store(world, tmp_path):
    (tmp_path / 'file').touch()
    site = rig.Site(world, tmp_path, (rig.PROJECT / 'easyblocks/*.py', None), rig.easybuild('5.4.1'))
    status = site.eb('--try-amend=custom_opts=MAX_JOBS=$((3+4)),', suites='test_planted_pass', OMP_NUM_THREADS='3',
                     MAX_JOBS='5', EB_PYTORCH_STORE=str(tmp_path / 'file/store'))
    assert status == 0, site.output
    assert site.output.count('The install continues') == 1
    assert 'MAX_JOBS=7' in build_environment(site) and 'CASE-ENV MAX_JOBS=7' in site.log_file.read_text()
    assert [(note['MAX_JOBS'], note['OMP_NUM_THREADS']) for note in site.notes()['pass']] == [('7', '3')]


@pytest.mark.quiet
@pytest.mark.parametrize('runner', ['parallel', pytest.param('stock', marks=pytest.mark.slow)])
def test_a_known_cost_is_measured_beside_another_suite(site, runner):
    """The plain suite gives the cost of starting. Each notes its own times, for a machine that is slow or busy."""
    assert site.eb('--stop=test', suites='test_planted_pass test_planted_pass_too', EB_PYTORCH_RUNNER=runner,
                   PLANTED_BURN='5', PLANTED_SLEEP='2', PLANTED_MEBIBYTES='1000',
                   PLANTED_PASS_SLEEP='7', **rig.TWO_CPUS) == 0, site.output
    (plain_note,), (costly_note,) = site.notes()['pass'], site.notes()['pass_too']
    assert plain_note['start'] < costly_note['end'] and costly_note['start'] < plain_note['end']
    assert f'MAX_JOBS={plain_note["MAX_JOBS"]} for a test suite' in site.output
    parts = {event['suite']: event for event in map(json.loads, next(site.store.glob('*.jsonl')).open())
             if event.get('tests') == 'not serial' and event.get('status') == 'passed'}
    plain, costly = parts['test_planted_pass'], parts['test_planted_pass_too']
    # What a suite notes of itself lies inside what we measure, and starting it is the rest.
    assert plain['cpu_seconds'] < costly_note['cpu'] < costly['cpu_seconds']
    assert costly['cpu_seconds'] < costly_note['cpu'] + 2 * plain['cpu_seconds']
    for part, note in ((plain, plain_note), (costly, costly_note)):
        assert note['end'] - note['start'] < part['wall_seconds'] < 1.5 * note['process_wall']
    held = costly['peak_memory_bytes'] - plain['peak_memory_bytes']
    assert held / 2**20 == pytest.approx(1000, rel=0.1)


@pytest.mark.parametrize('runner, stop', [('parallel', signal.SIGKILL), ('stock', signal.SIGTERM),
                                          pytest.param('parallel', signal.SIGTERM, marks=pytest.mark.slow)])
def test_a_signal_loses_no_finished_suite_and_leaves_nothing_running(site, runner, stop):
    process = site.start(suites='test_planted_pass test_planted_hang', EB_PYTORCH_RUNNER=runner, **rig.TWO_CPUS)
    try:
        rig.wait_for(lambda: site.hung_processes() and 'test_planted_pass: passed' in site.output)
        (status,) = site.command('status')
        assert (status['step'], status['done'], status['total'], status['running']) == (
            'test', 1, 2, ['test_planted_hang'])
        assert status['eta_seconds'] > 0 and site.command('list')[0]['status'] == 'running'
        with subprocess.Popen([sys.executable, '-m', 'eb_pytorch', 'status', '--watch'], env=site.env, text=True,
                              stdout=subprocess.PIPE) as watcher:
            assert '1 of 2 suites done' in watcher.stdout.readline() + watcher.stdout.readline()
            process.send_signal(stop)
            assert process.wait(60) != 0
            assert 'No install is running' in watcher.stdout.read()
    finally:
        process.kill()
    assert site.command('list')[0]['status'] == 'interrupted'
    assert {name: suite['status'] for name, suite in site.suites().items()} == {
        'test_planted_pass': 'passed', 'test_planted_hang': 'unfinished'}
    rig.wait_for(lambda: not rig.processes_in(site.folder), 30)


def test_a_dry_run_works_and_records_nothing(site):
    assert site.eb('--extended-dry-run') == 0 and 'for the build' in site.output
    assert not site.store.exists()


@pytest.mark.parametrize('options, env, complaint', [
    (['--try-amend=eb_pytorch_runner=fast'], {}, "eb_pytorch_runner='fast' is not valid"),
    ([], {'EB_PYTORCH_ESTIMATOR': str(paths.PACKAGE / 'units.py')}, 'has no function estimate')])
def test_a_bad_setting_stops_eb_before_it_builds(site, options, env, complaint):
    assert site.eb(*options, **env) != 0
    assert complaint in site.output and 'Traceback' not in site.output and 'unpacking' not in site.output


def test_an_easybuild_that_is_too_old(world, tmp_path):
    site = rig.Site(world, tmp_path, (paths.EASYBLOCK, None), rig.easybuild('4.9.4'))
    assert site.eb() != 0
    assert 'needs EasyBuild 5.2 or later' in site.output and 'Traceback' not in site.output
    (tmp_path / 'Other-1.eb').write_text("easyblock = 'Bundle'\nname = 'Other'\nversion = '1'\ntoolchain = SYSTEM\n"
                                         "homepage = description = 'x'\n")
    assert site.eb(f'--hooks={paths.HOOKS}', easyconfig='Other-1.eb') == 0, site.output


def test_a_wrong_name_in_excluded_tests_stops_before_the_compile(site):
    stock = (site.world.folder / 'easyconfigs' / rig.EASYCONFIG).read_text()
    (site.folder / rig.EASYCONFIG).write_text(stock.replace("'doctests',", "'doctests', 'test_optm',"))
    assert site.eb() != 0
    assert "names 'test_optm', which PyTorch 2.9.1 does not have. Did you mean 'test_optim'?" in site.output
    assert '== building...' not in site.output and site.command('report')['status'] == 'failed'


@pytest.mark.parametrize('version', [
    '2.8.0', *(pytest.param(old, marks=pytest.mark.slow) for old in ('2.7.1', '2.6.0'))])
def test_no_name_that_the_runner_accepts_is_refused(version):
    tree = rig.torch(version).tree
    accepted = rig.check(sys.executable, '-B', '-c', 'from tools.testing.discover_tests import TESTS; print(*TESTS)',
                         cwd=tree).split()
    assert len(accepted) > 500
    source = exclusions.in_folder(tree)
    (complaint,) = exclusions.complaints(source, version, [*accepted, 'cpp/built_later', 'test_optm'])
    assert "Did you mean 'test_optim'?" in complaint
