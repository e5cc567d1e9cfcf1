import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import rig
from hypothesis import HealthCheck, settings
from selenium import webdriver

from eb_pytorch import cli

settings.register_profile('seeded', derandomize=True, deadline=None, database=None, max_examples=100,
                          suppress_health_check=list(HealthCheck))
settings.register_profile('few', settings.get_profile('seeded'), max_examples=10)
settings.load_profile('seeded')


def pytest_addoption(parser):
    parser.addoption('--slow', action='store_true', help='also run the tests that are marked slow')


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    # Else the run would end with one long test and idle CPUs.
    items.sort(key=lambda item: not item.get_closest_marker('first'))
    for item in items:
        if item.get_closest_marker('slow') and not config.getoption('slow'):
            item.add_marker(pytest.mark.skip(reason='needs --slow'))
        if item.path.parent.name == 'e2e':
            item.add_marker(pytest.mark.e2e)
        if 'browser' in item.fixturenames:
            item.add_marker(pytest.mark.browser)
        if item.get_closest_marker('quiet') and hasattr(config, 'workerinput'):
            item.add_marker(pytest.mark.skip(reason='needs the machine to itself: run pytest -m quiet -n0'))


@pytest.fixture(autouse=True)
def own_settings(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.startswith(('EB_PYTORCH_', 'EASYBUILD_', 'SLURM_', 'PBS_', 'LSB_')) or name == 'MAX_JOBS':
            monkeypatch.delenv(name)
    monkeypatch.setenv('EB_PYTORCH_STORE', str(tmp_path / 'store'))


class Result:
    def __init__(self, status, out, err):
        self.status, self.out, self.err = status, out, err

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def command(capfd):
    """Runs eb-pytorch in this process, so a traceback fails the test."""
    def run(*arguments):
        capfd.readouterr()
        try:
            status = cli.main(list(map(str, arguments)))
        except SystemExit as error:
            status = error.code
        return Result(status, *capfd.readouterr())
    return run


@pytest.fixture
def needs():
    """Skips a test that this machine cannot run. In CI, that is a failure."""
    def require(what, available):
        if not available:
            (pytest.fail if os.environ.get('CI') else pytest.skip)(f'needs {what}')
    return require


@pytest.fixture
def browser(needs, tmp_path):
    needs('chromium and chromedriver', shutil.which('chromium') and shutil.which('chromedriver'))
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which('chromium')
    for flag in ('headless', 'disable-gpu', 'disable-background-networking', 'disable-component-update', 'disable-sync',
                 'no-first-run', f'user-data-dir={tmp_path / "profile"}', *['no-sandbox'] * (os.geteuid() == 0)):
        options.add_argument(f'--{flag}')
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which('chromedriver'))) as driver:
        yield driver


@pytest.fixture(scope='session')
def world(tmp_path_factory):
    return rig.make_world(tmp_path_factory.mktemp('world'))


@pytest.fixture
def site(world, tmp_path):
    """With the plugin from the checkout."""
    yield rig.Site(world, tmp_path, rig.PLUGIN)
    shutil.rmtree(tmp_path / 'prefix/build', ignore_errors=True)


@pytest.fixture(scope='session')
def distributions(tmp_path_factory):
    """The folder with the source archive and the wheel that is built from it."""
    folder = tmp_path_factory.mktemp('dist')
    shutil.copytree(rig.PROJECT, folder / 'clone', ignore=shutil.ignore_patterns('.*', 'build', '*.egg-info'))
    rig.check(sys.executable, '-m', 'build', '--outdir', folder, folder / 'clone')
    return Path(folder)
