import pytest

from eb_pytorch.analysis import repeat


@pytest.mark.parametrize('given, wanted', [
    ('own/a.eb --rebuild', '@/own/a.eb --rebuild'),
    ('PyTorch-2.9.1.eb', 'PyTorch-2.9.1.eb'),  # eb finds it on its robot path
    ('--robot own --stop test', '--robot @/own --stop test'),
    ('--robot-paths=own:/absent: test', '--robot-paths=@/own:/absent: test'),
    ('--include-easyblocks=own/*.py,absent.py', '--include-easyblocks=@/own/*.py,absent.py'),
    ('--try-amend=runtest=test', '--try-amend=runtest=test')])
def test_only_paths_are_made_whole(tmp_path, given, wanted):
    folder = tmp_path / 'with [brackets]'
    for name in ('own/a.eb', 'own/block.py', 'test/x'):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    assert list(repeat.from_any_folder(given.split(), str(folder))) == [
        word.replace('@', str(folder)) for word in wanted.split()]
