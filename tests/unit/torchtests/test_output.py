import heapq
from datetime import datetime, timedelta

from hypothesis import given
from hypothesis import strategies as st

from eb_pytorch.records import model
from eb_pytorch.torchtests.output import NEEDLES, RunnerOutput

START = datetime(2026, 1, 15, 10)
SUITES = st.lists(st.tuples(st.floats(0.5, 4000), st.booleans(), st.booleans()), min_size=1, max_size=12)


def stock_output(suites, with_minutes):
    """Stock's three phases for (seconds, alone, fails). Returns the lines and each suite's true seconds."""
    events, truth = [], {}

    def run(name, marker, start, seconds, fails):
        stamp = START + timedelta(seconds=start)
        lines = [f'FINISHED PRINTING LOG FILE of {name} 1/1 (x.log)' if fails else
                 f'{name} 1/1 was successful, full logs can be found in artifacts',
                 *[f'Finished {name} 1/1 in {round(seconds / 60)} minutes'] * with_minutes,
                 *[f'{name} 1/1 failed!'] * fails]
        events.append((start, [f'Running {name} 1/1 ... [{stamp}]',
                               f"Executing ['python', '{name}.py', {marker}'--shard-id=1'] ... [{stamp}]"]))
        events.append((start + seconds, lines))
        truth[name] = truth.get(name, 0) + seconds
        return start + seconds + 0.001

    named, now = [(f'dir/test_{number}', *suite) for number, suite in enumerate(suites)], 0.0
    for name, seconds, alone, fails in sorted(named, key=lambda suite: not suite[2]):
        now = run(name, '', now, seconds, fails) if alone else run(name, "'-m', 'serial', ", now, 3, False)
    pool = [now] * 3
    for name, seconds, alone, fails in named:
        if not alone:
            heapq.heappush(pool, run(name, "'-m', 'not serial', ", heapq.heappop(pool) + 2.5, seconds, fails))
    return [line for _, lines in sorted(events) for line in lines], truth, START.timestamp() + max(pool)


def suites_in(chunks, end=None):
    output = RunnerOutput()
    for chunk in chunks:
        output.feed(chunk.encode())
    output.clock(end)
    done = {one.suite: None for one in output.launches if output.is_done(one.suite)}
    return model.gather_suites([one.part(0) for one in output.launches], done, live=False)


@given(SUITES, st.booleans())
def test_every_time_is_within_its_stated_precision(suites, with_minutes):
    lines, truth, end = stock_output(suites, with_minutes)
    found = suites_in(['\n'.join(lines) + '\n'], end)
    for number, (_, _, fails) in enumerate(suites):
        assert found[f'dir/test_{number}'].status == ('failed' if fails else 'passed')
    for name, suite in found.items():
        assert abs(suite.wall_seconds - truth[name]) <= suite.error_seconds + 0.01
        assert (suite.precision == model.MEASURED) <= (suite.error_seconds == 0)


@given(SUITES, st.randoms(use_true_random=False))
def test_chunks_noise_and_glued_lines_change_nothing(suites, random):
    lines, _, end = stock_output(suites, True)
    noise = ['', 'x' * 9000 + '\n', 'the build failed!\n', 'Running 3 items in this shard\n', 'waited 5 minutes\n']
    noisy = [random.choice(noise) + ('test_x PASSED ' * random.choice([0, 1, 900])) * line.startswith('Running')
             + line + '\n' for line in lines]
    assert suites_in(noisy, end) == suites_in(['\n'.join(lines) + '\n'], end)


@given(SUITES, st.integers(0, 200))
def test_output_that_is_cut_off_passes_no_suite_early(suites, cut):
    lines, _, _ = stock_output(suites, True)
    for name, suite in suites_in(['\n'.join(lines[:cut]) + '\n']).items():
        if suite.status == model.PASSED:
            assert not any(line.startswith(f'Running {name} ') for line in lines[cut:])


@given(st.lists(st.sampled_from([*(needle.decode() for needle in NEEDLES), 'Running ', 'Finished ', 'a', ' 1/2', '\n',
                                 ' ... [2026-01-15 10:00:00]', ' ... [2026-13-45 10:00:00]', ' in 3', '-9',
                                 'Running a 1/2 ... [2026-01-15 10:00:00]', '  Serial tests (1):\n', '    a 0/0\n'])))
def test_scrambled_output_invents_no_suite_and_no_time(pieces):
    text = ''.join(pieces) + '\n'
    for name, suite in suites_in([text]).items():
        assert f'Running {name}' in text
        assert (suite.wall_seconds or 0) <= 60 * 3 * text.count(' in 3')  # every stamp is the same


def test_the_output_of_pytorch_1_13():
    found = suites_in(['Running test_a ... [2023-01-01 10:00:00.5]\nFINISHED PRINTING LOG FILE of test_a (x)\n'
                       'Running test_b ... [2023-01-01 10:01:00.5]\nFINISHED PRINTING LOG FILE of test_b (x)\n'
                       'test_b failed! Received signal: SIGSEGV\n'])
    assert [(suite.status, suite.wall_seconds) for suite in found.values()] == [('passed', 60), ('killed', None)]
