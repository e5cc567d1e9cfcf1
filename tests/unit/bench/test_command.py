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
from eb_pytorch.bench.results import INSTALLED
from eb_pytorch.bench.torches import Finder, Torch
from eb_pytorch.checks import running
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


def test_a_benchmark_that_runs_out_of_time_keeps_the_times_before(python, monkeypatch):
    monkeypatch.setattr(timing, 'SHARE_OF_A_HANG', math.inf)
    torch = Finder(os.environ, '/', 60).find(python('a', each='[ $name = add ] && sleep 600'))
    result = timing.measure([torch], 1, False, timing.Length(8, 1, 3))
    assert [one.name for one in result.timings] == ['FFT'] and 'too long to run the workload "add"' in result.speed.note
    assert result.speed.mean_microseconds is None and not psutil.Process().children()


HANGS_LATER = {'each': '[ $name = add ] && sleep 600'}
CRASHES_ONCE = {'each': 'mkdir "$0.crashed" && kill -SEGV $$'}


@pytest.mark.parametrize('own, reference, blamed, words', [
    ({}, {'start': 'sleep 600'}, 'reference', '/b took too long'),
    ({}, HANGS_LATER, 'reference', '/b has not ended the workload "add"'),
    (HANGS_LATER, {}, 'speed', 'This torch has not ended the workload "add"'),
    (CRASHES_ONCE, {}, 'speed', 'This torch cannot run the workload "FFT" (Segm')])
def test_an_install_blames_the_torch_that_broke_and_can_do_without_the_reference(python, monkeypatch, tmp_path, own,
                                                                                 reference, blamed, words):
    monkeypatch.setattr(timing, 'SHORT', timing.Length(2, 1, 3))
    heard, installed = Heard(tmp_path / 'store'), Torch(INSTALLED, [python('a', **own)], os.environ)
    (check,) = speed.measure(settled(request(), REFERENCE=python('b', **reference)), installed, {}, math.inf, heard.out)
    assert (check.check, check.status) == (blamed, 'warning') and words in check.text
    assert {one.name for one in heard.record().timings} == (set() if own else {'FFT', 'add'})


def test_a_reference_that_gives_no_answer_stops_no_install_and_leaves_no_process(monkeypatch, tmp_path):
    monkeypatch.setattr(running, 'LONGEST_SECONDS', 2)
    rig.write_program(tmp_path / 'python', f'#!/bin/sh\nsleep 600 & echo $! > {tmp_path}/pid\nwait\n')
    assert speed.check_the_reference(settled(request(), REFERENCE=str(tmp_path / 'python')), {}).status == 'unknown'
    pid = int((tmp_path / 'pid').read_text())
    assert rig.wait_for(lambda: not any(rig.command_of(one) for one in psutil.process_iter() if one.pid == pid), 30)


def test_a_module_must_bring_the_torch_that_is_timed(tmp_path):
    for folder in ('of_the_module', 'of_the_user'):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / 'torch.py').touch()
    rig.write_program(tmp_path / 'lmod', f'#!/bin/sh\n[ "$3" != PyTorch ] || echo PYTHONPATH={tmp_path}/of_the_module')
    environment = {**os.environ, 'LMOD_CMD': f'{tmp_path}/lmod', 'PYTHONPATH': f'{tmp_path}/of_the_user'}
    finder = Finder(environment, '/', 60)
    assert finder.find('PyTorch').folder == f'{tmp_path}/of_the_module'
    with pytest.raises(UserError, match='of_the_user, which it finds without that module too'):
        finder.find('zlib')
    environment['LOADEDMODULES'] = 'GCC/13:sticky/1'
    assert finder.find('sticky').folder == f'{tmp_path}/of_the_user'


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
    (own / 'dataclasses.py').write_text('raise ImportError("an old backport")')
    loaded = {'PYTHONPATH': f'{tmp_path}/module', 'LD_LIBRARY_PATH': f'{tmp_path}/module/torch/lib'}
    for folder in (tmp_path / 'module', own):
        (folder / 'torch/__init__.py').write_text('import dataclasses, needed')
        torch = Finder(loaded, str(tmp_path), 60).find(name)
        assert torch.environment['LD_LIBRARY_PATH'].startswith(f'{folder}/torch/lib')
        assert rig.check(*torch.python, '-c', 'import torch; print(torch.__file__)',
                         env=torch.environment).startswith(str(folder))
    assert 'PYTHONPATH' not in Finder({}, str(tmp_path), 60).find(name).environment  # a wrapper may be another Python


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


@pytest.mark.parametrize('waiting', ['os.kill(0, signal.SIGSTOP)', 'signal.pause()'])
@pytest.mark.parametrize('start', ['exec', ''])
def test_a_worker_that_is_stopped_or_hangs_ends_with_the_command(tmp_path, start, waiting):
    (tmp_path / 'torch.py').write_text(f'import os, signal\nos.mkdir("{tmp_path}/begun")\n{waiting}\nraise ImportError')
    rig.write_program(tmp_path / 'python', f'#!/bin/sh\n{start} {sys.executable} "$@"\nexit\n')
    process = subprocess.Popen([sys.executable, '-m', 'eb_pytorch', 'bench', tmp_path / 'python'],
                               env={**os.environ, 'PYTHONPATH': str(tmp_path)}, start_new_session=True)
    rig.wait_for((tmp_path / 'begun').exists)
    workers = psutil.Process(process.pid).children(recursive=True)
    rig.wait_for(lambda: 'SIGSTOP' not in waiting or all(one.status() == 'stopped' for one in workers))
    process.send_signal(signal.SIGKILL)
    assert process.wait() and workers and rig.wait_for(lambda: not any(map(rig.command_of, workers)), 30)
