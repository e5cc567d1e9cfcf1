"""The bench command with real processes, in which a script stands in for Python and torch."""
import math
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import rig
from installs import Heard, request, settled

from eb_pytorch.bench import load, timing
from eb_pytorch.bench.torches import Finder
from eb_pytorch.errors import UserError
from eb_pytorch.install import speed

PYTHON = """#!/bin/bash
[ "$1" = -c ] && exec echo /lib/torch/__init__.py
answer() {{ printf 'a warning\\nBENCH: {{%s, "cpu_seconds": 0}}\\n' "$1"; }}
{start}
answer '"features": {{"folder": "'$0'"}}, "names": ["FFT", "add"]'
while read name; do
  echo "${{0##*/}} $name $OMP_NUM_THREADS" >> "${{0%/*}}/turns"
  {each}
  answer '"seconds": {seconds}'
done
"""


@pytest.fixture
def python(tmp_path, monkeypatch):
    monkeypatch.setenv('EB_PYTORCH_CPUS', '2')
    monkeypatch.setattr(load, 'LOOK_SECONDS', 0.001)
    monkeypatch.setattr(load, 'visible_cpus', lambda: 10**6)

    def make(name, seconds=1, start='', each=''):
        rig.write_program(tmp_path / name, PYTHON.format(seconds=seconds, start=start, each=each))
        return str(tmp_path / name)
    return make


def test_the_torches_take_turns_with_one_thread_and_with_all(command, python, tmp_path):
    data = command('bench', python('a', 0.2), '--against', python('b', 0.1), '--format=json').json
    assert data['ratio'] == pytest.approx(0.5) and data['is_slower']
    assert [(one['name'], one['threads']) for one in data['workloads']] == [('FFT', 1), ('add', 1), ('FFT', 2),
                                                                            ('add', 2)]
    turns = (tmp_path / 'turns').read_text().splitlines()
    assert turns[:6] == ['a FFT 1', 'b FFT 1', 'a add 1', 'b add 1', 'b FFT 1', 'a FFT 1'] and turns[-1] == 'a add 2'
    assert not psutil.Process().children()


@pytest.mark.parametrize('form, words', [('table', '2 workloads timed'), ('markdown', '| FFT |'), ('csv', 'FFT,1,1.0,'),
                                         ('html', 'milliseconds for one call'), ('json', '"ratio": null')])
def test_one_torch_alone(command, python, monkeypatch, form, words):
    monkeypatch.setenv('EB_PYTORCH_CPUS', '1')
    assert words in command('bench', python('a'), f'--format={form}').out


def test_times_of_threads_that_had_to_share_their_cpus_are_not_used(command, python, monkeypatch):
    monkeypatch.setattr(load, 'other_cpus_now', lambda: 0)
    monkeypatch.setattr(load.OtherWork, 'cpus', lambda self: 10**7)
    data = command('bench', python('a'), '--format=json').json
    assert {one['threads'] for one in data['workloads']} == {1} and 'Other processes' in data['note']


@pytest.mark.parametrize('how, words', [
    ({'start': 'echo Traceback; echo "ImportError: libmkl.so.2"; exit 1'}, 'cannot be imported (ImportError: libmkl'),
    ({'each': 'kill -ILL $$'}, 'cannot run the workload "FFT" (Illegal instruction)')])
def test_a_broken_torch_gets_one_line(command, python, how, words):
    ended = command('bench', python('a'), '--against', python('b', **how))
    assert (ended.status, ended.out, ended.err.count('\n')) == (2, '', 1) and '/b ' in ended.err and words in ended.err


def test_a_torch_that_hangs_is_stopped_and_the_times_before_are_kept(python):
    torch = Finder(os.environ, '/', 60).find(python('a', each='[ $name = add ] && sleep 600'))
    result = timing.measure([torch], 1, False, timing.Length(8, 1, 3))
    assert [one.name for one in result.timings] == ['FFT'] and 'too long to run the workload "add"' in result.speed.note
    assert result.speed.mean_microseconds is None and not psutil.Process().children()


def test_a_reference_that_hangs_leaves_time_for_the_installed_torch(python, monkeypatch, tmp_path):
    monkeypatch.setattr(timing, 'SHORT', timing.Length(2, 1, 1))
    heard, installed = Heard(tmp_path / 'store'), Finder(os.environ, '/', 60).find(python('a'))
    (check,) = speed.measure(settled(request(), REFERENCE=python('b', start='sleep 600')), installed, {}, math.inf,
                             heard.out)
    assert check.check == 'reference' and 'took too long' in check.text
    assert {one.name for one in heard.record().timings} == {'FFT', 'add'}


@pytest.mark.parametrize('name, words', [('./gone', 'is not a Python'), (sys.executable, 'has no torch'),
                                         ('PyTorch/9', 'no modules tool'), ('X.eb', 'eb cannot be started')])
def test_what_is_no_torch(tmp_path, name, words):
    with pytest.raises(UserError, match=words):
        Finder({'PATH': str(tmp_path)}, str(tmp_path), 60).find(name)


@pytest.mark.parametrize('name', ['venv', 'venv/bin/python'])
def test_a_python_has_its_own_torch_first_and_keeps_the_packages_of_modules(tmp_path, name):
    subprocess.run([sys.executable, '-m', 'venv', '--without-pip', tmp_path / 'venv'], check=True)
    own = next(tmp_path.glob('venv/lib/*/site-packages'))
    for folder in (tmp_path / 'module', own):
        (folder / 'torch').mkdir(parents=True)
    (tmp_path / 'module/needed.py').touch()
    loaded = {'PYTHONPATH': f'{tmp_path}/module', 'LD_LIBRARY_PATH': f'{tmp_path}/module/torch/lib'}
    for folder in (tmp_path / 'module', own):
        (folder / 'torch/__init__.py').write_text('import needed')
        torch = Finder(loaded, str(tmp_path), 60).find(name)
        assert torch.environment['LD_LIBRARY_PATH'].startswith(f'{folder}/torch/lib')
        assert rig.check(*torch.python, '-c', 'import torch; print(torch.__file__)',
                         env=torch.environment).startswith(str(folder))


def test_a_torch_of_the_user_does_not_hide_that_of_a_python(tmp_path):
    python = os.path.realpath(sys.executable)
    rig.write_program(tmp_path / 'python', f"""#!/bin/sh
exec {python} -c "import sys; sys.path.append('{tmp_path}/own'); $2"
""")
    environment = {'PYTHONUSERBASE': str(tmp_path / 'user')}
    for folder in (rig.check(python, '-m', 'site', '--user-site', env=environment).strip(), tmp_path / 'own'):
        os.makedirs(folder)
        Path(folder, 'torch.py').touch()
    torch = Finder(environment, str(tmp_path), 60).find('./python')
    assert '/own/' in rig.check(*torch.python, '-c', 'import torch; print(torch.__file__)', env=torch.environment)


def test_no_more_threads_are_timed_than_there_are_cpus(command, python, monkeypatch):
    monkeypatch.setattr(load, 'visible_cpus', lambda: 1)
    assert command('bench', python('a'), '--format=json').json['note'] is None


@pytest.mark.parametrize('start', ['exec', ''])
def test_a_stopped_worker_ends_with_the_command(tmp_path, start):
    (tmp_path / 'torch.py').write_text('import os, signal\nos.kill(0, signal.SIGSTOP)\nraise ImportError')
    rig.write_program(tmp_path / 'python', f'#!/bin/sh\n{start} {sys.executable} "$@"\nexit\n')
    process = subprocess.Popen([sys.executable, '-m', 'eb_pytorch', 'bench', tmp_path / 'python'],
                               env={**os.environ, 'PYTHONPATH': str(tmp_path)}, start_new_session=True)
    workers = rig.wait_for(lambda: [one for one in psutil.Process(process.pid).children(recursive=True)
                                    if 'workloads' in ' '.join(rig.command_of(one)) and one.status() == 'stopped'])
    process.send_signal(signal.SIGKILL)
    assert process.wait() and rig.wait_for(lambda: not any(map(rig.command_of, workers)), 30)
