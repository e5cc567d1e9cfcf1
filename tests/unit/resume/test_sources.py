import pytest

from eb_pytorch.resume import sources

FILES = {
    'run_test.py': "TESTS = ['test_a', 'test_b', 'test_c']", 'conftest.py': 'import plugin', 'plugin.py': '',
    'test_a.py': 'from torch.testing import utils\nfrom jit.test_part import TestPart',
    'jit/test_part.py': 'import utils',
    'utils.py': '', 'test_b.py': "run([python, 'script.py'])", 'script.py': '', 'found_by_a_glob.py': '',
    'test_c.py': 'try:\n    from . import (\n        test_b,\n    )\nexcept ImportError:\n    pass', 'test_d.py': '',
}
SUITES = ('test_a', 'test_b', 'test_c', 'test_d', 'doctests')


@pytest.mark.parametrize('patched, affected', [
    ('test_d.py', ['test_d']), ('test_b.py', ['test_b', 'test_c']), ('script.py', ['test_b', 'test_c']),
    ('jit/test_part.py', ['test_a']), ('utils.py', ['test_a']),
    ('conftest.py', 'all'), ('plugin.py', 'all'), ('run_test.py', 'all'), ('found_by_a_glob.py', 'all')])
def test_which_suites_a_patch_can_affect(tmp_path, patched, affected):
    """doctests has no file, so its handler may run any."""
    (tmp_path / 'jit').mkdir()
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    before = sources.TestSources(tmp_path)
    (tmp_path / patched).write_text(FILES[patched] + '\n# patched')
    after = sources.TestSources(tmp_path, before)
    changed = [suite for suite in SUITES if after.digest_of(suite) != before.digest_of(suite)]
    assert (after.common() != before.common()) if affected == 'all' else (
        changed == [*affected, 'doctests'] and after.common() == before.common())


@pytest.mark.parametrize('code, is_affected', [
    ("importlib.import_module('ut' + 'ils')", True), ("__import__(f'{name}_helper')", True),
    ('import_module(\n    name)', True), ("run([python, name + '.py'])", True), ("open(f'{name}.py')", True),
    ('spec_from_file_location(name, path)', True), ('runpy.run_path(path)', True),
    ("run([python, '-m', 'utils'])", True), ("run([python, '-c', 'import utils'])", True),
    ("pytest.importorskip('utils')", True), ("mock.patch('utils.name')", True), ('import torch_utils', True),
    ('import torch.utils', False), ("import_module('numpy')", False),
    ("import_module(f'torch.{name}')", False)])
def test_a_helper_counts_for_each_suite_that_may_load_it_in_any_way(tmp_path, code, is_affected):
    for name, text in {'test_a.py': 'import utils, torch_utils', 'utils.py': '', 'torch_utils.py': 'import utils',
                       'test_b.py': 'import loader', 'loader.py': f'{code}\n'}.items():
        (tmp_path / name).write_text(text)
    before = sources.TestSources(tmp_path)
    (tmp_path / 'utils.py').write_text('# patched')
    assert (sources.TestSources(tmp_path, before).digest_of('test_b') != before.digest_of('test_b')) is is_affected
