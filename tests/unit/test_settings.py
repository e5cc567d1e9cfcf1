import subprocess

import pytest
import rig
from hypothesis import given
from hypothesis import strategies as st

from eb_pytorch import settings, units
from eb_pytorch.compiling import options


@pytest.mark.parametrize('text, seconds', [('90s', 90), ('30m', 1800), ('1.5h', 5400), ('1h30m', 5400), ('2d', 172800),
                                           ('1-12:00:00', 129600), ('1-12', 129600), ('10:30', 630), ('2:00:01', 7201)])
def test_durations(text, seconds):
    assert units.parse_duration(text) == seconds


@given(st.integers(1, 10**7))
def test_a_slurm_time_is_rounded_up_to_the_minute(seconds):
    assert 0 <= units.parse_duration(units.slurm_time(seconds)) - seconds < 60


def test_the_variable_wins_over_the_easyconfig():
    chosen = settings.load({'EB_PYTORCH_CPUS': '3', 'EB_PYTORCH_ACL': ''},
                           {'eb_pytorch_cpus': 8, 'eb_pytorch_acl': 'off', 'eb_pytorch_resume': True})
    assert (chosen.cpus, chosen.acl, chosen.resume) == (3, 'off', True)


def test_the_store_follows_xdg():
    assert str(settings.load({'XDG_STATE_HOME': '/state'}).store) == '/state/eb-pytorch'


def test_every_setting_is_in_the_manual():
    manual = (rig.PROJECT / 'docs/settings.rst').read_text()
    assert [setting.name for setting in settings.TABLE if f'``{setting.name.upper()}``' not in manual] == []


def test_options_merge_by_name():
    merged = options.merge(['A=1 B="x y"', 'AB=$(echo 1 2)', 'A=2'], ['B=3', 'C=4'])
    assert merged == ['A=2', 'B=3', 'AB=$(echo 1 2)', 'C=4']


@given(st.text(' \'"$`\\;&|(){}*~#a\n', max_size=12))
def test_a_value_stays_text_in_the_shell(value):
    merged = ' '.join(options.merge(options.merge(['A=1'], [options.quoted(f'X={value}')]), ['B=2']))
    assert subprocess.check_output(['bash', '-c', f'{merged} printenv X'], text=True) == f'{value}\n'


def test_relative_paths_start_from_the_folder_in_which_eb_began(tmp_path):
    (tmp_path / 'a file').touch()
    given = {'EB_PYTORCH_STORE': 'store', 'EB_PYTORCH_CCACHE': './cache', 'EB_PYTORCH_ESTIMATOR': 'a file'}
    found = settings.load(given, {'eb_pytorch_skip': 'a file'}, str(tmp_path))
    assert [found.store, found.ccache, found.estimator, found.skip] == [
        tmp_path / name for name in ('store', 'cache', 'a file', 'a file')]
    assert settings.load({'EB_PYTORCH_CCACHE': 'off'}, {}, str(tmp_path)).ccache == 'off'
