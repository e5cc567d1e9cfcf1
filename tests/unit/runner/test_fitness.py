import pytest

from eb_pytorch import paths

LOOP = """
def run_tests(tests: List[Test]):
    def done(failure):
        if IS_CI and options.upload:
            upload(failure)
        failures.append(failure)
    try:
        pool = start(tests)
    finally:
        pool.terminate()
"""


@pytest.mark.parametrize('text, changed, is_harmless', [
    ('    try:', '    # a comment\n    pool = None\n    try:', True), ('List', 'list', True),
    ('        pool.terminate()', '        if pool:\n            pool.terminate()', True),
    ('upload(failure)', 'upload(failure)\n            upload_more()', True),
    ('IS_CI and', 'IS_CI or', False), ('IS_CI and', 'not IS_CI and', False),
    ('upload(failure)', 'upload(failure)\n        else:\n            more()', False),
    ('start(tests)', 'start(tests[1:])', False)])
def test_a_loop_is_known_apart_from_what_cannot_change_a_result(monkeypatch, text, changed, is_harmless):
    monkeypatch.syspath_prepend(paths.TORCH_SIDE)
    from eb_pytorch_fitness import loop_digest
    assert text in LOOP and (loop_digest(LOOP.replace(text, changed)) == loop_digest(LOOP)) is is_harmless
