import xml.etree.ElementTree as ET

from eb_pytorch.planning.jobs import Job
from eb_pytorch.runner.node.workspace import Folders, Workspace

REPORT = """<testsuites><testsuite name="pytest" tests="2" failures="1" errors="0" skipped="0">
<testcase classname="TestIt" name="test_a"/><testcase classname="TestIt" name="test_b"><failure/></testcase>
</testsuite></testsuites>"""


def test_the_verdict_gets_no_first_result_of_a_case_that_ran_again(tmp_path):
    folders = Folders(tmp_path, 'python-unittest')
    (own := folders.attempts / '0/reports/python-pytest/test_it').mkdir(parents=True)
    (own / 'one.xml').write_text(REPORT)
    (published,) = Workspace(folders, 0, Job('test_it', 1)).publish_reports(without=['TestIt::test_b'])
    assert published == folders.reports / 'python-pytest/test_it/one.xml'
    assert [case.get('name') for case in ET.parse(published).iter('testcase')] == ['test_a']
