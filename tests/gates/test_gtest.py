import pytest
from hypothesis import given
from hypothesis import strategies as st

from noxyard.core.verdict import Case
from noxyard.ml import gtest

PASS = "[ RUN      ] Model.Loads\nno line end[       OK ] Model.Loads (1250 ms)\n"
FAIL = (
    "[ RUN      ] Sizes/Model.Runs/0\nmodel.cpp(7): error: 5 is not 4\n"
    "[  FAILED  ] Sizes/Model.Runs/0, where GetParam() = (1, 2) (5 ms)\n"
)
SKIP = "[ RUN      ] Model.Phi2\nno model\n[  SKIPPED ] Model.Phi2 (0 ms)\n"
END = "[==========] 3 tests from 2 test suites ran. (7 ms total)\n"


@pytest.fixture
def judged(tmp_path):
    def judge(text, status=0):
        (tmp_path / "log").write_bytes(text.encode("cp1252"))
        return gtest.judge(tmp_path / "log", status)

    return judge


@pytest.mark.parametrize(
    "printed",
    [
        lambda text: text,
        lambda text: "caf\xe9\r\n" + text.replace("\n", "\r\n"),
        lambda text: text.replace("[", "\x1b[0;32m[").replace("] ", "] \x1b[m"),
    ],
    ids=["plain", "windows", "coloured"],
)
def test_each_case_is_read_once(judged, printed):
    verdict = judged(printed(PASS + FAIL + SKIP + END + "[  FAILED  ] Sizes/Model.Runs/0\n"))
    assert (verdict.passed, verdict.summary) == (False, "1 of 3 cases failed.")
    assert verdict.cases == (
        Case("Model.Loads", "passed", 1.25),
        Case("Sizes/Model.Runs/0", "failed", 0.005, "model.cpp(7): error: 5 is not 4"),
        Case("Model.Phi2", "skipped", 0.0, "no model"),
    )


def test_some_skips_pass(judged):
    assert judged(PASS + SKIP + END).passed


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "ran no GoogleTest case"),
        ("[==========] 0 tests from 0 test suites ran.\n[  PASSED  ] 0 tests.\n", "ran no"),
        (SKIP + END, "Nothing was tested"),
        (PASS, "stopped early"),
    ],
    ids=["silent", "zero", "all-skipped", "cut"],
)
def test_an_exit_status_of_zero_is_not_enough(judged, text, said):
    verdict = judged(text)
    assert not verdict.passed
    assert said in verdict.summary


def test_a_crash_outside_any_case_fails(judged):
    assert not judged(PASS + END, status=3).passed
    assert "0xC0000135: a DLL that it needs is missing" in judged("", status=0xC0000135).summary


def test_a_crash_is_laid_to_the_case_that_was_running(judged):
    crashed = judged(PASS + "[ RUN      ] Model.Crashes\nbad access\n").cases[-1]
    assert (crashed.name, crashed.status) == ("Model.Crashes", "failed")
    assert "bad access" in crashed.detail


@given(st.lists(st.sampled_from((PASS + FAIL + SKIP).splitlines()) | st.text()))
def test_any_output_gives_at_most_a_case_for_each_start(lines):
    assert len(list(gtest.cases_in(lines))) <= sum("[ RUN" in line for line in lines)


NONE = "[==========] 0 tests from 0 test suites ran.\n"


@pytest.mark.parametrize(
    ("programs", "passed", "failed_cases"),
    [
        ([(PASS + END, 0), (NONE, 0)], True, []),
        ([(NONE, 0), (NONE, 0)], False, []),
        ([(SKIP + END, 0)], False, []),
        ([(FAIL + END, 1), (PASS + END, 0)], False, ["p0::Sizes/Model.Runs/0"]),
        ([(PASS + END, 0), (PASS, 0)], False, ["p1"]),
        ([(PASS + END + PASS, 0)], False, ["p0"]),
        ([(PASS + END, 23)], False, ["p0"]),
    ],
    ids=["one-has-cases", "none", "all-skipped", "failed", "cut", "cut-in-a-repeat", "leak"],
)
def test_several_programs_are_judged_together(tmp_path, programs, passed, failed_cases):
    (tmp_path / "log").write_text(
        "".join(
            f"[ SUITE    ] p{index}\n{text}\n[ EXIT     ] {status}\n"
            for index, (text, status) in enumerate(programs)
        )
    )
    verdict = gtest.judge_suites(tmp_path / "log")
    assert verdict.passed == passed
    assert [case.name for case in verdict.cases if case.status == "failed"] == failed_cases
