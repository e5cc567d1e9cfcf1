import pytest
import samples

from eb_pytorch.analysis import skips


def run(tests, skipped, **part):
    made = samples.run({'test_a': {'wall_seconds': 10, **part}})
    return made._replace(suites={'test_a': made.suites['test_a']._replace(counts={'tests': tests, 'skipped': skipped})})


@pytest.mark.parametrize('tests, before, now, is_named', [
    (31, 1, 30, True), (31, 30, 30, False), (31, 0, 5, False), (3, 0, 3, True), (2, 0, 2, False),
    (30_000, 50, 400, True), (30_000, 9000, 9400, False)])
def test_far_more_skips(tests, before, now, is_named):
    assert bool(skips.since([run(tests, before)], run(tests, now))) == is_named


def test_the_reports_show_skips_and_a_resume_does_not_hide_their_increase(command, tmp_path):
    sound, stopped = run(31, 1), run(31, 30)
    old, _, new = samples.stored(tmp_path, sound, stopped, run(31, 30, reused_from=stopped.header.id))
    named = 'test_a (30 of 31, up from 1)'
    assert '30 of their 31 cases were skipped' in (text := command('report').out) and named in text
    assert named in command('compare', old, new).out and 'up from' not in command('report', old).out
    assert command('report', '--format=json').json['skipping_more'][0]['earlier_run'] == old
