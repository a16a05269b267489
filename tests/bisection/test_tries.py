"""Which runs count as good, bad or untestable."""

import json

import numpy as np
import pytest

from noxyard.core.records import RunRecord, StepRecord
from noxyard.core.verdict import Case, Verdict, judge_junit
from noxyard.ort.diagnose.model import RunModel, lacks_expected_outputs
from noxyard.tools.search import Criterion, Try, faults


def step(name, outcome):
    """An outcome is a status, a way to fail, a verdict's symptom, or a verdict."""
    if outcome in ("ran", "skipped", "blocked"):
        return StepRecord(name, outcome, "")
    if outcome in ("exit status", "signal", "timeout"):
        return StepRecord(name, "failed", "", error=f"It ended by {outcome}.", failure=outcome)
    verdict = Verdict(False, "No.", symptom=outcome) if isinstance(outcome, str) else outcome
    return StepRecord(name, "failed", "", verdict=verdict, failure="verdict")


def run(**outcomes):
    steps = [step(*each) for each in outcomes.items()]
    failed = any(each.status in ("failed", "blocked") for each in steps)
    return RunRecord("1", "session", None, "failed" if failed else "passed", steps)


def side(bad, found, pattern="", **options):
    criterion = Criterion(pattern, **options)
    criterion.choose(Try.of("bad", bad, pattern), None)
    return criterion.side(Try.of("try", found, pattern))


def suite(**statuses):
    return run(tests=Verdict(False, "No.", cases=tuple(Case(*each) for each in statuses.items())))


NO_WHEEL = run(build="exit status", wheel="blocked", run="blocked")


@pytest.mark.parametrize(
    ("bad", "found", "expected"),
    [
        (NO_WHEEL, NO_WHEEL, "skipped"),
        (run(wheel="ran", run="load"), NO_WHEEL, "skipped"),
        (run(run="load"), run(run="load"), "bad"),
        (run(run="load"), run(run="skipped"), "good"),
        (run(run="load"), run(run="crash"), "skipped"),
        (run(outputs="wrong"), run(outputs="inconclusive"), "skipped"),
        (run(outputs="inconclusive"), run(outputs="inconclusive"), "skipped"),
        (run(run="signal"), run(run="timeout"), "skipped"),
        (run(run="ran", outputs="wrong"), run(run="load", outputs="blocked"), "skipped"),
        (run(run="load", outputs="blocked"), run(run="ran", outputs="wrong"), "good"),
        (run(build="exit status"), run(build="exit status"), "bad"),
        (suite(a="failed"), suite(a="passed", b="failed"), "good"),
        (suite(a="failed"), suite(a="skipped", b="failed"), "skipped"),
        (suite(a="failed"), run(tests="ran"), "skipped"),
    ],
)
def test_only_the_same_failure_is_bad_and_only_its_pass_is_good(bad, found, expected):
    assert side(bad, found) == expected


@pytest.mark.parametrize(
    ("found", "expected"),
    [
        (run(other="signal"), "bad"),
        (run(run="exit status"), "good"),
        (run(install="exit status", run="blocked"), "skipped"),
        (NO_WHEEL, "skipped"),
    ],
)
def test_with_a_pattern_any_other_result_is_good(found, expected):
    assert side(run(run="signal"), found, "by sig", fetching={"install"}) == expected


def test_the_red_jobs_failure_is_followed_rather_than_the_first():
    bad, found = suite(a="failed", b="failed"), suite(a="failed", b="passed")
    assert side(bad, found) == "bad"
    assert side(bad, found, reported=list(faults(suite(b="failed")))) == "good"


def test_a_case_that_raises_is_another_failure_than_one_that_asserts(tmp_path):
    def junit(mark):
        (tmp_path / "a.xml").write_text(
            f'<testsuite><testcase name="a"><{mark}/></testcase></testsuite>'
        )
        return run(tests=judge_junit(tmp_path / "a.xml", "", 1))

    assert side(junit("failure"), junit("failure")) == "bad"
    assert side(junit("failure"), junit("error")) == "skipped"


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ({"verdict": "regressed", "interval": [1.9, 2.1]}, "bad"),
        ({"verdict": "unchanged", "interval": [0.99, 1.01]}, "good"),
        ({"verdict": "inconclusive", "interval": [0.8, 1.2]}, "good"),
        ({"verdict": "inconclusive", "interval": [0.8, 2.2]}, "skipped"),
        ({"verdict": "inconclusive", "error": "It does not load."}, "skipped"),
    ],
)
def test_an_inconclusive_comparison_is_not_taken_for_a_fast_one(tmp_path, case, expected):
    def compared(name, case):
        (folder := tmp_path / name).mkdir()
        (folder / "compare.json").write_text(json.dumps({"cases": [{"name": "m", **case}]}))
        record = run(speed={"regressed": "slow", "unchanged": "ran"}.get(case["verdict"], ""))
        record.artifacts["compare"] = str(folder)
        return record

    bad = compared("bad", {"verdict": "regressed", "interval": [1.8, 2.2]})
    assert side(bad, compared("try", case)) == expected


def test_the_good_ends_outputs_never_take_the_place_of_the_users(tmp_path):
    (model := tmp_path / "m.onnx").write_bytes(b"\x3a\x05\x62\x03\x0a\x01y")  # Its output is y.
    np.savez(tmp_path / "inputs.npz", x=1)
    np.savez(tmp_path / "both.npz", x=1, y=2)
    assert lacks_expected_outputs(RunModel(file=model, dims={"n": 2}))
    assert lacks_expected_outputs(RunModel(file=model, data=tmp_path / "inputs.npz"))
    assert not lacks_expected_outputs(RunModel(file=model, data=tmp_path / "both.npz"))
    assert not lacks_expected_outputs(RunModel(file=model, reference=model))
    (tmp_path / "test_data_set_0").mkdir()
    (tmp_path / "test_data_set_0/output_0.pb").touch()
    assert not lacks_expected_outputs(RunModel(file=model))
