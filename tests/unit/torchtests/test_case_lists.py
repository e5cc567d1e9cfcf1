import pytest
from hypothesis import given
from hypothesis import strategies as st

from eb_pytorch.torch_side.eb_pytorch_choice import Patterns
from eb_pytorch.torchtests import case_lists

LIST = '# ours\n\nnn/test_a::TestA.test_x  # fails on A100, see #12\n  test_b::*\n'


@pytest.mark.parametrize('saved', [
    LIST.encode(), LIST.replace('\n', '\r\n').encode('utf-8-sig'), LIST.encode('utf-16'), LIST.strip().encode(),
    LIST.replace('\n', '\r').replace('  ', '\t').encode()])
def test_a_list_reads_the_same_however_it_was_saved(tmp_path, saved):
    (tmp_path / 'list').write_bytes(saved)
    assert case_lists.read(tmp_path / 'list') == {'nn/test_a::TestA.test_x': 'fails on A100, see #12',
                                                  'test_b::*': case_lists.NO_REASON}


@pytest.mark.parametrize('written, is_matched', [
    ('nn/test_a::TestA.test_x[1.5-a::b]', True), ('test/nn/test_a.py::TestA::test_x[1.5-a::b]', True),
    ('TestA::test_x*', True), ('TestA.test_x*', True), ('nn/*::*', True), ('*test_x*', True), ('nn/test_a::*', True),
    ('nn/test_a::TestA.test_x', False), ('test_a::*', False), ('nn/test_a::TestA.test_x[1]*', False)])
def test_the_ways_to_name_a_case(written, is_matched):
    patterns = Patterns([case_lists.pattern_of(written)])
    assert bool(patterns.matching('nn/test_a', 'TestA.test_x[1.5-a::b]')) == is_matched


@given(st.text(st.characters(min_codepoint=32, max_codepoint=126)), st.text())
def test_a_list_that_we_write_matches_its_case(tmp_path, parameters, reason):
    case = f'TestA.test_x[{parameters}]'
    (tmp_path / 'list').write_text(case_lists.text_of({case_lists.id_of('test_a', case): reason}), encoding='utf-8')
    assert len(Patterns(case_lists.read(tmp_path / 'list')).matching('test_a', case)) == 1
