import json
import shutil

import pytest
import rig

from eb_pytorch.records.model import Part
from eb_pytorch.runner.kept import KeptPasses

BUILD, OLD = {'options': {'A': '1'}}, {'options': {'A': 'old'}}


@pytest.fixture
def kept(tmp_path):
    (report := tmp_path / 'first/python-pytest/test_a/1.xml').parent.mkdir(parents=True)
    report.write_text('<testsuite/>')
    passes = KeptPasses(tmp_path, 'PyTorch', BUILD, OLD)
    passes.keep('run1', [Part(0, 'test_a', status='passed', start=5.0)], [report], tmp_path / 'first')
    return passes


def test_a_pass_comes_back_with_its_reports(kept, tmp_path):
    found = kept.restore('test_a', tmp_path / 'second')
    assert found.parts == [Part(0, 'test_a', status='passed', reused_from='run1')] and not kept.caveat()
    assert [file.read_text() for file in tmp_path.glob('second/python-pytest/test_a/1.xml')] == ['<testsuite/>']


def test_another_build_gets_nothing_and_is_told_what_differs(kept, tmp_path):
    other = KeptPasses(tmp_path, 'PyTorch', {'options': {'A': '1'}, 'environment': {'DEBUG': '1'}}, OLD)
    assert other.restore('test_a', tmp_path / 'second') is None
    assert other.why_nothing_is_kept().endswith('in environment (DEBUG)')


@pytest.mark.parametrize('name, damage', [('1.xml', lambda text: ''), ('sha256.json', lambda text: '{}'),
                                          ('parts', lambda text: text.replace('passed', 'failed'))])
def test_a_damaged_pass_leaves_nothing_for_the_verdict(kept, tmp_path, name, damage):
    (file,) = tmp_path.glob(f'passed/**/{name}')
    file.write_text(damage(file.read_text()))
    assert kept.restore('test_a', tmp_path / 'second') is None and not list(tmp_path.glob('second/**/*.xml'))


def test_passes_of_format_1_are_still_reused_and_then_cleared(tmp_path):
    shutil.copytree(rig.PROJECT / 'tests/data/format-1-passed', tmp_path / 'passed')
    (build,) = tmp_path.glob('passed/*/*/build.json')
    passes = KeptPasses(tmp_path, build.parents[1].name, BUILD, json.loads(build.read_text()))
    found = passes.restore('test_planted_pass', tmp_path / 'reports')
    assert [part.status for part in found.parts] == ['passed'] and 'test_pass' in found.reports[0].read_text()
    assert 'An earlier release' in passes.caveat()
    passes.clear()
    assert not build.exists()
