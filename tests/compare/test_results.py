"""compare.json, the verdicts on it, and the session's plan."""

import json
from types import SimpleNamespace

import pytest

from noxyard.errors import NoxyardError
from noxyard.ort.diagnose import compare as results
from noxyard.pipelines.compare import compare
from tests.ort import standins
from tests.ort.planning import plan_of

RIGHT = {"data": "m", "name": "y", "difference": 0.0, "problem": ""}


def case(verdict, **more):
    times = {
        "ratio": 1.1,
        "interval": [0.9, 1.3],
        "base_ms": 1,
        "tested_ms": 1.1,
        "rounds": [1] * 9,
    }
    return {"name": "m", "verdict": verdict, **times, "outputs": [RIGHT], **more}


@pytest.fixture
def ctx(tmp_path):
    warnings = []
    return SimpleNamespace(out=tmp_path, warnings=warnings, warn=warnings.append)


def written(ctx, *cases):
    (ctx.out / "measured.json").write_text(json.dumps({"cases": cases}))
    results.write_result(ctx, ctx.out / "measured.json", ["m"], {})
    return ctx.out / results.RESULT_FILE


def test_a_regression_fails_and_an_inconclusive_case_passes_with_a_warning(ctx):
    assert not results.judge_speed(
        written(ctx, case("improved"), case("regressed")), ["regressed"]
    ).passed
    assert not ctx.warnings
    file = written(ctx, case("inconclusive"))
    assert results.judge_speed(file, ["regressed"]).passed
    assert "inconclusive after 9 rounds: the ratio is 0.900 to 1.300" in ctx.warnings[0]
    assert not results.judge_speed(file, ["inconclusive"]).passed


def test_a_case_that_was_not_measured_fails_whatever_fail_on_says(ctx):
    verdict = results.judge_speed(
        written(ctx, case("unchanged"), {"name": "n", "error": "No."}), []
    )
    assert (verdict.passed, verdict.summary) == (False, "n: No.")


def test_outputs_that_differ_fail_or_warn(ctx):
    file = written(ctx, case("unchanged", outputs=[{**RIGHT, "problem": "1 of 2 values"}]))
    assert not results.judge_outputs(ctx, file, True).passed
    assert results.judge_outputs(ctx, file, False).passed
    assert ctx.warnings == ["1 of 1 output differed from the base wheel's."]


def test_compare_json_is_written_when_a_wheel_is_unusable(desk):
    (desk.folder / "m.onnx").touch()
    for name in ("old", "new"):
        standins.wheel(desk.folder / name)

    @compare.extend
    def broken(plan, cfg):
        plan.call("wheel", fail, replace=True)
        plan.call("requirements", fail, replace=True)

    settings = ("--set", "compare.base=old", "--set", "run_model.file=m.onnx")
    assert desk.run(broken, "--wheel", "new", *settings).status == "failed"
    (found,) = json.loads((desk.artifact("compare") / "compare.json").read_bytes())["cases"]
    assert (found["name"], found["verdict"], found["ratio"]) == ("m.onnx", "inconclusive", None)


def fail(ctx):
    raise NoxyardError("No.")


def test_with_no_model_the_cases_are_the_benchmarks(tmp_path):
    plan = plan_of(compare, tmp_path, "compare.base=pypi:1.18.0", "bench.batch_sizes=4")
    assert plan["result"].action.args[1] == ["all-MiniLM-L6-v2 4x16", "all-MiniLM-L6-v2 4x64"]
    assert "numpy<2" in plan["requirements"].action.packages
    assert "wheel" not in plan["export:all-MiniLM-L6-v2"].follows
    assert not plan["measure"].remember


def test_a_base_that_is_missing_or_unusable_is_named_as_the_setting(tmp_path):
    assert "compare.base is not set" in str(plan_of(compare, tmp_path).problems[0])
    with pytest.raises(NoxyardError, match=r"compare\.base: There is no .* compare\.base takes"):
        plan_of(compare, tmp_path, "compare.base=nowhere.whl")
