"""A step's own JUnit file joins the run's."""

import sys
from xml.etree import ElementTree

import pytest

from noxyard import OUT, join
from noxyard.core import verdict as junit

CASES = """
import pytest
def test_good(): pass
def test_bad(): assert 1 == 2
def test_later(): pytest.skip("not today")
"""


def test_pytest_s_cases_are_in_the_run_s_file(desk):
    tests = desk.write("test_ours.py", CASES)

    def job(plan):
        pytest_call = (sys.executable, "-m", "pytest", "-p", "no:cacheprovider", tests)
        env = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        plan.run("tests", *pytest_call, join("--junitxml=", OUT / "a.xml"), junit="a.xml", env=env)

    run = desk.run(job)
    assert run["tests"].error == "1 of 3 cases failed."
    root = ElementTree.parse(desk.workdir / "runs" / run.record.id / "junit.xml")
    cases = root.findall("testsuite[@name='job.tests']/testcase")
    marks = {case.get("name").rpartition(".")[2]: [each.tag for each in case] for case in cases}
    assert marks == {"test_good": [], "test_bad": ["failure"], "test_later": ["skipped"]}


@pytest.mark.parametrize(
    ("content", "status", "summary"),
    [
        ('\ufeff<testsuite><testcase name="a" time="1,5"/></testsuite>', 0, "1 case passed."),
        (
            '<s><testcase name="a"/><testcase name="b"><skipped/></testcase></s>',
            0,
            "1 case passed, 1 skipped.",
        ),
        ('<testsuite><testcase name="a"/></testsuite>', 3, "failed outside its cases"),
        ('<s xmlns="x"><testcase name="a"><error/></testcase></s>', 0, "1 of 1 case failed"),
        ('<testsuite><testcase name="a" status="notrun"/></testsuite>', 0, "every case was"),
        ("<testsuites/>", 0, "no case ran"),
        ("<testsuite>", 0, "not a JUnit file"),
        (None, 2, "no JUnit file *.xml (exit status 2)"),
    ],
)
def test_only_a_file_with_a_pass_and_no_failure_passes(tmp_path, content, status, summary):
    if content:
        (tmp_path / "a.xml").write_text(content, "utf-8")
    verdict = junit.judge_junit(tmp_path, "*.xml", status)
    assert summary in verdict.summary
    assert verdict.passed == ("passed" in summary)


@pytest.mark.parametrize(
    ("counts", "status", "expected"),
    [
        ('failures="0" errors="0"', 0, "skipped"),
        ('failures="1" errors="0"', 0, "failed"),
        ("", 0, "skipped"),
        ("", 1, "failed"),
    ],
)
def test_a_skipped_case_with_a_failure_is_what_its_runner_counts(
    tmp_path, counts, status, expected
):
    both = '<testcase name="b"><skipped/><failure message="3 == 4"/></testcase>'
    (tmp_path / "a.xml").write_text(f'<testsuite {counts}><testcase name="a"/>{both}</testsuite>')
    verdict = junit.judge_junit(tmp_path, "a.xml", status)
    assert (verdict.cases[1].status, verdict.cases[1].detail) == (expected, "3 == 4")
    assert verdict.passed == (expected == "skipped")
