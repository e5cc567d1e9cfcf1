import pytest
import samples

from eb_pytorch.compiling.misses import Misses
from eb_pytorch.records.model import CompiledFile


def files(count, status='compiled', key='cpu gcc O2'):
    return [CompiledFile(f'{number}.cpp', f'{number}.o', status, 0, 1, key=key) for number in range(count)]


def told(now, held=1000, **facts):
    misses, news = Misses([(samples.run({}), files(50))], samples.FACTS._replace(**facts), held), []
    for file in now:
        misses.add(file)
        news.append(misses.news(is_the_end=False))
    return [(place, text) for place, text in enumerate([*news, misses.news(is_the_end=True)], 1) if text]


@pytest.mark.parametrize('key, held, facts, words', [
    ('other gcc O2', 99, {'cpu_model': 'B'}, 'type of CPU or the toolchain changed. Since that run: CPU from Model A'),
    ('cpu other O3', 99, {}, 'because the compiler changed'),
    ('cpu gcc O3', 99, {'options': {'DEBUG': '1'}}, 'options changed. Since that run: DEBUG from none to 1'),
    ('cpu gcc O2', 99, {'dependencies': {'Python': '3.13'}}, 'a header changed, or the cache has evicted them. Since'),
    ('cpu gcc O2', 0, {}, 'the cache has been emptied')])
def test_what_changed_is_told_once_and_early(key, held, facts, words):
    ((place, text),) = told(files(50, key=key), held, **facts)
    assert place == 20 and text.startswith('20 of 20 files') and words in text


def test_a_small_build_is_told_at_its_end():
    assert [place for place, _ in told(files(3))] == [4]


def test_new_files_and_a_few_changed_ones_are_no_news():
    assert not told([*files(10), *files(50, 'cached')[10:], *files(500)[50:]])
