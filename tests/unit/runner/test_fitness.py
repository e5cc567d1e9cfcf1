import inspect
from types import SimpleNamespace

import pytest

from eb_pytorch import paths


def run_tests():
    """Stands for a loop."""


@pytest.mark.parametrize('version, is_changed, expected', [
    ('2.8.0+cpu', False, None), ('2.8.0', True, 'this changed test runner of PyTorch 2.8.0'),
    ('2.9.1', False, 'the test runner of PyTorch 2.9.1')])
def test_a_runner_is_known_by_its_release_and_its_loop(monkeypatch, version, is_changed, expected):
    monkeypatch.syspath_prepend(paths.TORCH_SIDE)
    import eb_pytorch_fitness as fitness
    known = inspect.getsource(run_tests) + ('more()' if is_changed else '    # a comment\n')
    monkeypatch.setitem(fitness.KNOWN_LOOPS, '2.8.0', fitness.loop_digest(known))
    runner = SimpleNamespace(torch=SimpleNamespace(__version__=version), run_tests=run_tests)
    assert fitness.why_unknown(runner) == expected
