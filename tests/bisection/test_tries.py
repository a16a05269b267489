"""Which runs count as passed, failed or untestable."""

import json

import pytest

from noxyard.core.records import RunRecord, StepRecord
from noxyard.core.verdict import Verdict
from noxyard.tools.bisect.search import judge


def run(**statuses):
    """A step whose status is `red` failed by its verdict."""
    steps = [
        StepRecord(name, "failed", "", verdict=Verdict(False, "No."))
        if status == "red"
        else StepRecord(name, status, "")
        for name, status in statuses.items()
    ]
    failed = any(step.status in ("failed", "blocked") for step in steps)
    return RunRecord("1", "session", None, "failed" if failed else "passed", steps)


NO_WHEEL = run(build="failed", wheel="blocked", run="blocked")


@pytest.mark.parametrize(
    ("bad", "found", "status"),
    [
        (None, NO_WHEEL, "skipped"),
        (None, run(wheel="blocked"), "skipped"),
        (run(wheel="ran", run="red"), NO_WHEEL, "skipped"),
        (run(wheel="ran", run="red"), run(wheel="ran", run="failed"), "failed"),
        (run(run="ran", outputs="red"), run(run="red", outputs="blocked"), "failed"),
        (run(build="ran", tests="red"), run(build="failed", tests="blocked"), "skipped"),
        (run(build="failed"), run(build="failed"), "failed"),
    ],
)
def test_a_build_that_fails_is_skipped_unless_the_build_is_the_question(bad, found, status):
    assert judge("try", found, bad and judge("bad", bad, None)).status == status


@pytest.mark.parametrize(
    ("case", "status"),
    [
        ({"verdict": "regressed", "interval": [1.9, 2.1]}, "failed"),
        ({"verdict": "unchanged", "interval": [0.99, 1.01]}, "passed"),
        ({"verdict": "inconclusive", "interval": [0.8, 1.2]}, "passed"),
        ({"verdict": "inconclusive", "interval": [0.8, 2.2]}, "skipped"),
        ({"verdict": "inconclusive", "error": "It does not load."}, "skipped"),
    ],
)
def test_an_inconclusive_comparison_is_not_taken_for_a_fast_one(tmp_path, case, status):
    def compared(case):
        (tmp_path / "compare.json").write_text(json.dumps({"cases": [{"name": "m", **case}]}))
        record = run(speed="red" if case["verdict"] == "regressed" or "error" in case else "ran")
        record.artifacts["compare"] = str(tmp_path)
        return record

    bad = judge("bad", compared({"verdict": "regressed", "interval": [1.8, 2.2]}), None)
    assert judge("try", compared(case), bad).status == status
