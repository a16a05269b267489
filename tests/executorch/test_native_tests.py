"""The verdict on what ExecuTorch's test script prints, with the real marks from a real bash."""

import os
import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from noxyard.executorch import webgpu
from tests.executorch import standin as executorch

MARKS = Path(__file__).parents[2] / "scripts/webgpu/mark_tests.sh"

pytestmark = pytest.mark.needs("posix", "bash", "git", "webgpu_standin")

UPSTREAM = webgpu.UPSTREAM_SKIPS


@pytest.fixture
def judged(tmp_path):
    def judge(revision, *faults, allow=(), marks=MARKS, **variables):
        source = executorch.checkout(tmp_path / "execu torch", revision)
        for name in faults:
            executorch.fault(source, name)
        env = {"Dawn_DIR": "/", "VK_ICD_FILENAMES": "/", "PYTHON_EXECUTABLE": "true"}
        with (tmp_path / "log").open("w") as log:
            script = subprocess.run(
                ["bash", source / executorch.TEST_SCRIPT],
                env={**os.environ, **env, **variables, "BASH_ENV": str(marks)},
                stdout=log,
                stderr=log,
            )
        return webgpu.judge_native_tests(tmp_path / "log", (*allow, *UPSTREAM), script.returncode)

    return judge


def named(verdict, status):
    return [case.name for case in verdict.cases if case.status == status]


@pytest.mark.parametrize(
    ("revision", "tests"), [("early", executorch.EARLY), ("late", [*executorch.LATE, "op"])]
)
def test_each_test_has_a_line(judged, revision, tests):
    verdict = judged(revision)
    assert verdict.passed
    assert named(verdict, "passed") == [f"webgpu_{name}_test" for name in tests]


def test_upstreams_own_skips_are_allowed_and_listed_with_their_reasons(judged, tmp_path):
    verdict = judged("late", GTEST_BRIEF="1", GTEST_TOTAL_SHARDS="9", GTEST_SHARD_INDEX="8")
    assert (verdict.passed, verdict.summary.endswith("8 allowed skips.")) == (True, True)
    reasons = {row[0]: row[3] for row in verdict.table.rows}
    assert reasons["webgpu_native_test: Always.Half"] == "shader-f16 unavailable"
    assert not webgpu.judge_native_tests(tmp_path / "log", ()).passed
    assert judged("early", "case-skipped-webgpu_native_test").passed


@pytest.mark.parametrize("pattern", ["Ops.*", "*: ops.add", "optional .pte missing*", "index"])
def test_another_skip_needs_a_pattern_over_its_name_or_reason(judged, tmp_path, pattern):
    verdict = judged("late", "case-skipped-webgpu_index_test", allow=["scratch_buffer", "Op.*"])
    assert verdict.summary.startswith("Skipped: webgpu_index_test: Ops.Add. To accept")
    assert "webgpu_index_test" not in named(verdict, "passed")
    assert webgpu.judge_native_tests(tmp_path / "log", (pattern, *UPSTREAM)).passed


@pytest.mark.parametrize(
    ("fault", "name"), [("no-device", "index"), ("no-device", "op"), ("device-lost", "native")]
)
def test_no_pattern_accepts_a_missing_device(judged, tmp_path, fault, name):
    verdict = judged("late", f"{fault}-webgpu_{name}_test", allow=["*"])
    assert not verdict.passed
    assert f"no WebGPU device for webgpu_{name}_test" in verdict.summary
    assert webgpu.judge_native_tests(tmp_path / "log", (name, *UPSTREAM)).passed


@pytest.mark.parametrize("marks", [MARKS, os.devnull])
@pytest.mark.parametrize("chosen", ["Nothing.*", "Always.*"])
def test_a_run_in_which_no_case_passed_fails_whatever_is_allowed(judged, chosen, marks):
    verdict = judged("late", allow=["*"], marks=marks, GTEST_FILTER=chosen)
    assert (verdict.passed, verdict.summary) == (False, "No native test ran a case to its end.")


@pytest.mark.parametrize(
    ("revision", "fault", "skipped", "allowance"),
    [
        ("early", "export-rms_norm", ["rms_norm export", "webgpu_rms_norm_test"], ["rms_norm"]),
        ("early", "export-add", ["add export", "webgpu_native_test"], ["add", "Native"]),
        (
            "early",
            "undefined-webgpu_update_cache_test",
            ["webgpu_update_cache_test"],
            ["webgpu_update_cache_test"],
        ),
        ("early", "forgotten", ["webgpu_dispatch_order_test"], ["dispatch_order"]),
    ],
)
def test_a_skip_fails_unless_it_is_named(judged, tmp_path, revision, fault, skipped, allowance):
    verdict = judged(revision, fault, allow=["scratch_buffer"])
    assert not verdict.passed
    assert named(verdict, "skipped") == skipped
    assert "webgpu.allow_skips" in verdict.summary
    assert webgpu.judge_native_tests(tmp_path / "log", allowance).passed
    assert webgpu.judge_native_tests(tmp_path / "log", skipped).passed


@pytest.mark.parametrize("revision", ["early", "late"])
@pytest.mark.parametrize("name", ["native", "dispatch_order"])
def test_the_failing_test_is_named_and_cannot_be_allowed(judged, revision, name):
    verdict = judged(revision, f"fail-webgpu_{name}_test", allow=executorch.EARLY + executorch.LATE)
    assert not verdict.passed
    failed, *_ = (case for case in verdict.cases if case.status == "failed")
    assert failed.name == f"webgpu_{name}_test"
    assert "off by 0.25" in failed.detail
    assert "webgpu_scratch_buffer_test" in named(verdict, "skipped")


@pytest.mark.parametrize("fault", ["export-all", "export-op_tests"])
def test_a_script_that_stops_before_or_after_its_tests_fails(judged, fault):
    assert named(judged("late", fault), "failed") == ["test script"]


def test_allowing_everything_does_not_pass_a_run_without_tests(judged):
    faults = [f"no-device-webgpu_{name}_test" for name in executorch.EARLY]
    verdict = judged("early", *faults, allow=executorch.EARLY)
    assert (verdict.passed, verdict.summary) == (False, "No native test ran a case to its end.")


def test_without_marks_the_script_is_taken_at_its_word(judged):
    assert len(named(judged("early", marks=os.devnull), "passed")) == 5
    assert not judged("early", "no-device-webgpu_native_test", marks=os.devnull).passed


PIECES = [
    "--- webgpu_a_test starts",
    "--- webgpu_a_test exited 0 after 1 ms",
    "built webgpu_b_test",
    "WARN: ",
    "(skipping ",
    "SKIP",
    "[ RUN      ] A.b",
    "[  FAILED  ] A.b",
]


@given(st.lists(st.lists(st.sampled_from(PIECES) | st.text(max_size=5), max_size=2).map("".join)))
def test_no_output_passes_without_the_closing_line(lines):
    assert "failed" in {case.status for case in webgpu.cases_in(lines)}
