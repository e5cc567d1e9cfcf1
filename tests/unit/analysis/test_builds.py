"""What report and compare make of the compile."""
import pytest
import samples

from eb_pytorch.records import attachments

FILES = {f'src/{number}.cpp': 20 for number in range(40)}


@pytest.fixture
def built(tmp_path):
    def run(files, lanes=4, outside=30, outside_cpu=None, **facts):
        seconds = [one['wall_seconds'] if isinstance(one, dict) else one for one in files.values()]
        wall = max(sum(seconds) / lanes, *seconds) + outside
        one = samples.run({'test_a': 10}, build=wall, **facts)
        cpu = sum(seconds) + (outside_cpu or outside)
        one = one._replace(steps=[one.steps[0]._replace(cpu_seconds=cpu), one.steps[1]])
        return samples.stored(tmp_path, samples.with_files(tmp_path, one, files, lanes))[0]
    return run


@pytest.mark.parametrize('changes, kind, evidence, share', [
    ({'files': {**FILES, 'src/0.cpp': 220}}, 'work', 'src/0.cpp', 'files that got slower'),
    ({'files': dict.fromkeys(FILES, 24)}, 'work', '40 files together', 'files that got slower'),
    ({'files': {name: {'wall_seconds': 40, 'cpu_seconds': 20} for name in FILES}}, 'waiting', 'src/',
     'files that got slower'),
    ({'files': {'new.cpp': 200, **FILES}}, 'files_added', 'new.cpp', 'added files'),
    ({'files': {name: {'wall_seconds': 0.1, 'status': 'cached'} for name in FILES}, 'lanes': 1}, 'cache',
     '40 files of the new run, and 0', 'the compile cache'),
    ({'files': FILES, 'lanes': 2}, 'parallelism', '2.0 files at once, against 4.0', 'how much compiled in parallel'),
    ({'files': FILES, 'lanes': 2, 'cpus': 2}, 'budget', 'Fewer CPUs', 'how much compiled in parallel'),
    ({'files': FILES, 'outside': 300}, 'work', 'outside its compiles', 'build step outside its compiles'),
], ids=['a file', 'every file', 'waiting', 'added', 'cache', 'parallelism', 'CPUs', 'link'])
def test_compare_explains_the_build_step(command, built, changes, kind, evidence, share):
    result = command('compare', built(FILES), built(**changes), '--format=json').json
    assert result['causes'][0]['kind'] == kind and evidence in result['causes'][0]['text']
    assert result['parts'][0]['name'] == share
    assert sum(part['delta_seconds'] for part in result['parts']) == pytest.approx(result['delta_seconds'], abs=0.01)


@pytest.mark.parametrize('order', [1, -1], ids=['cold first', 'cached first'])
@pytest.mark.parametrize('outside, has_waited', [(80, False), (180, True)])
def test_links_that_no_longer_run_beside_compiles_are_not_waiting(command, built, outside, has_waited, order):
    hits = {name: {'wall_seconds': 0.1, 'status': 'cached'} for name in FILES}
    runs = built(FILES, outside=30, outside_cpu=80), built(hits, outside=outside, outside_cpu=80)
    kinds = {cause['kind'] for cause in command('compare', *runs[::order], '--format=json').json['causes']}
    assert kinds == {'cache', *['waiting'] * has_waited}


def test_equal_builds_have_no_cause(command, built):
    assert command('compare', built(FILES), built(FILES), '--format=json').json['causes'] == []


def test_the_report_the_trace_and_the_page_show_the_files(command, built):
    built({**FILES, '<b>.cpp': {'wall_seconds': 50, 'peak_memory_bytes': 7},
           'hit.c': {'wall_seconds': 1, 'status': 'cached'}})
    found = command('report', '--format=json').json['compile']
    assert (found['compiled'], found['cached'], found['error']) == (41, 1, None)
    assert [found['files'][0][key] for key in ('name', 'wall_seconds', 'peak_memory_bytes')] == ['<b>.cpp', 50, 7]
    assert '41 were compiled and 1 came from the cache' in command('report').out
    spans = [event for event in command('report', '--format=trace').json['traceEvents'] if event['ph'] == 'X']
    assert {span['tid'] for span in spans if span['name'].endswith('.cpp')} == {2, 3, 4, 5} and len(spans) == 45
    assert '<title>&lt;b&gt;.cpp: 50.0 s (compiled' in command('report', '--format=html').out


def test_a_cut_or_deleted_list_of_files_leaves_the_counts(command, built, tmp_path):
    path = attachments.folder_of(tmp_path / f'store/{built(FILES)}.jsonl') / attachments.COMPILED_FILES
    path.write_bytes(path.read_bytes()[:-9])
    assert len(command('report', '--format=json').json['compile']['files']) == 39
    path.unlink()
    assert command('report', '--format=json').json['compile']['compiled'] == 40
