import csv
import io
import re
import sys

import pytest
import rig
import samples
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys

from eb_pytorch.cli import common

HOSTILE = '=cmd|<img src=x onerror="document.title=1"></script>$\\frac{ @all \x1b[2J\n#1'


@pytest.fixture
def runs(tmp_path):
    times = {f'dir/test_{number}': 1 + number * 7 % 699 for number in range(699)}
    return samples.stored(tmp_path, samples.run({**times, HOSTILE: 5000}, 16),
                          samples.run({**times, HOSTILE: 9000}, 16, options={'A': HOSTILE}))


@pytest.mark.parametrize('name, pictures, column', [('report', 1, 'wall'), ('compare', 3, 'new')])
def test_the_page_in_a_browser(command, runs, browser, tmp_path, name, pictures, column):
    assert command(name, '--format=html', '-o', tmp_path / 'page.html').status == 0
    browser.get((tmp_path / 'page.html').as_uri())
    assert browser.execute_script('return performance.getEntriesByType("resource").length') == 0
    assert browser.get_log('browser') == [] and not browser.find_elements(By.TAG_NAME, 'img')
    assert [svg.size['height'] > 50 for svg in browser.find_elements(By.TAG_NAME, 'svg')] == [True] * pictures
    section = browser.find_element(By.XPATH, '//section[h2="Suites"]')

    def visible():
        return browser.execute_script('return [...arguments[0].querySelectorAll("tbody tr")]'
                                      '.filter(row => row.offsetHeight).map(row => row.cells[0].textContent)', section)

    assert len(visible()) == 700
    heading = section.find_element(By.XPATH, f'.//button[.="{column}"]')
    heading.click()
    assert visible()[0].startswith('=cmd|<img')
    heading.click()
    assert visible()[0] == 'dir/test_0'
    section.find_element(By.TAG_NAME, 'input').send_keys('TEST_69')
    assert sorted(visible()) == ['dir/test_69', *(f'dir/test_69{digit}' for digit in range(9))]


@pytest.mark.parametrize('name', ['report', 'compare'])
def test_names_stay_text_in_every_format(command, runs, name):
    assert '\x1b' not in command(name).out
    markdown = command(name, '--format=markdown').out
    assert len(markdown) < 65536 and 'dir/test_' in markdown
    assert not any(markup in markdown for markup in ('<img', '@all', 'cmd|', '\n#1'))
    rows = list(csv.DictReader(io.StringIO(command(name, '--format=csv').out)))
    assert len(rows) == 700 and rows[0]['name'].startswith("'=cmd")


def test_the_trace_has_every_suite_and_no_overlap_in_a_row(command, runs):
    spans = [event for event in command('report', '--format=trace').json['traceEvents'] if event['ph'] == 'X']
    assert len(spans) == 702 and len({span['tid'] for span in spans}) == 17
    spans.sort(key=lambda span: (span['tid'], span['ts']))
    assert all(a['ts'] + a['dur'] <= b['ts'] for a, b in zip(spans, spans[1:]) if a['tid'] == b['tid'])


def test_the_command_starts_without_easybuild(tmp_path):
    samples.stored(tmp_path, *(samples.run({'a': 9, 'b': seconds}) for seconds in (50, 900)))
    code = ('import sys; from eb_pytorch.cli import main\n'
            'for name in "list report compare plan advise status history budget".split(): assert main([name]) == 0\n'
            'assert not {"easybuild", "psutil", "matplotlib"} & set(sys.modules)')
    assert 'Likely causes' in rig.check(sys.executable, '-c', code)


@pytest.mark.parametrize('name', ['report', 'compare', 'list', 'advise'])
def test_on_a_terminal_tables_fit_its_width_and_names_stay_text(command, tmp_path, monkeypatch, name):
    odd = '[red]:smile:\x1b[2J'
    samples.stored(tmp_path, *(samples.run({'a/' * 50: 9, odd: seconds}, name=odd) for seconds in (50, 900)))
    monkeypatch.setattr(common, 'is_on_screen', lambda arguments: True)
    monkeypatch.setenv('COLUMNS', '120')
    shown = command(name).out
    assert r'[red]:smile:\x1b[2J' in shown and '\x1b' not in shown
    assert max(map(len, shown[shown.index('\u2500'):].splitlines())) <= 120


def test_the_timeline_zooms_and_short_suites_keep_their_colour(command, runs, browser, tmp_path):
    assert command('report', '--format=html', '-o', tmp_path / 'page.html').status == 0
    browser.get((tmp_path / 'page.html').as_uri())
    bar = browser.find_element(By.XPATH, '//*[*[starts-with(text(), "dir/test_1: 8")]]/*[name()="path"]')
    assert bar.value_of_css_property('stroke') != 'rgb(255, 255, 255)'
    tick = browser.find_element(By.CSS_SELECTOR, '[id^=xtick] text')

    def widths():
        return [browser.execute_script('return arguments[0].getBoundingClientRect().width', one) for one in (bar, tick)]

    bar_before, tick_before = widths()
    browser.find_element(By.CSS_SELECTOR, 'input.zoom').send_keys(Keys.END)
    assert widths() == [pytest.approx(256 * bar_before, rel=0.1), pytest.approx(tick_before, rel=0.2)]
    assert 'dir/test_1' in browser.execute_script(
        'return [...document.querySelectorAll(".labels text")].map(label => label.textContent)')
    assert browser.get_log('browser') == []


def test_a_long_table_shows_its_top_and_options_give_the_rest(command, runs):
    def rows(*options):
        return command('report', *options).out.count('\ndir/test_')

    assert (rows(), rows('--top=5'), rows('--all')) == (19, 4, 699)
    assert '680 more, which --all shows' in command('report').out


def test_a_headline_is_one_line_and_ends_between_words(command, tmp_path):
    run = samples.run({'test_a': 5}, status='failed')
    samples.stored(tmp_path, run._replace(end=run.end._replace(reason='unbroken ' * 60 + '\nsecond line')))
    assert command('report').out.splitlines()[2].endswith(' unbroken ...')


def test_a_name_is_no_link_in_markdown(command, tmp_path):
    samples.stored(tmp_path, samples.run({'www.example.com': 5, 'a WWW.example.com': 5, 'http://example.com': 5}))
    assert not re.search(r'(?i)www\.|://', command('report', '--format=markdown').out)
