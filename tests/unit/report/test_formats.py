import csv
import io
import os
import shutil
import sys

import pytest
import rig
import samples
from selenium import webdriver
from selenium.webdriver.common.by import By

from eb_pytorch.cli import common

HOSTILE = '=cmd|<img src=x onerror="document.title=1"></script>$\\frac{ @all \x1b[2J\n#1'


@pytest.fixture
def runs(tmp_path):
    times = {f'dir/test_{number}': 1 + number * 7 % 699 for number in range(699)}
    return samples.stored(tmp_path, samples.run({**times, HOSTILE: 5000}, 16),
                          samples.run({**times, HOSTILE: 9000}, 16, options={'A': HOSTILE}))


@pytest.fixture
def browser(needs, tmp_path):
    needs('chromium and chromedriver', shutil.which('chromium') and shutil.which('chromedriver'))
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which('chromium')
    for flag in ('headless', 'disable-gpu', 'disable-background-networking', 'disable-component-update', 'disable-sync',
                 'no-first-run', f'user-data-dir={tmp_path / "profile"}', *['no-sandbox'] * (os.geteuid() == 0)):
        options.add_argument(f'--{flag}')
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which('chromedriver'))) as driver:
        yield driver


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


def test_the_command_starts_without_easybuild(runs):
    code = ('import sys; from eb_pytorch.cli import main\n'
            'for name in "list report compare plan advise status history budget".split(): assert main([name]) == 0\n'
            'assert not {"easybuild", "psutil", "matplotlib"} & set(sys.modules)')
    assert 'Likely causes' in rig.check(sys.executable, '-c', code)


@pytest.mark.parametrize('name', ['report', 'compare', 'list', 'advise'])
def test_on_a_terminal_tables_fit_its_width_and_names_stay_text(command, tmp_path, monkeypatch, name):
    odd = '[red]:smile:\x1b[2J'
    samples.stored(tmp_path, *(samples.run({'a/' * 50: 9, odd: seconds}, name=odd) for seconds in (50, 900)))
    monkeypatch.setattr(common, 'is_on_screen', lambda arguments: True)
    monkeypatch.setenv('COLUMNS', '100')
    shown = command(name).out
    assert r'[red]:smile:\x1b[2J' in shown and '\x1b' not in shown
    assert max(map(len, shown[shown.index('\u2500'):].splitlines())) <= 100
