from eb_pytorch.install import choice


def test_a_reinstall_without_a_skip_list_does_not_inherit_one(tmp_path):
    choice.save_with_the_installation({'test_a::T.test_it': 'known'}, tmp_path)
    assert (tmp_path / choice.SAVED_LIST).read_text() == 'test_a::T.test_it  # known\n'
    choice.save_with_the_installation({}, tmp_path)
    assert not list(tmp_path.iterdir())
