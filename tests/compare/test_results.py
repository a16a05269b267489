"""compare.json, the verdicts on it, and the session's plan."""

import json
from types import SimpleNamespace

import pytest

from noxyard.errors import NoxyardError
from noxyard.ort.diagnose import compare as results
from noxyard.pipelines.compare import compare
from tests.ort import standins
from tests.ort.planning import plan_of

RIGHT = {"data": "m", "name": "y", "difference": 0.0, "problem": "", "reference": "the base's"}


def case(verdict, **more):
    times = {
        "ratio": 1.1,
        "interval": [0.9, 1.3],
        "base_ms": 1,
        "tested_ms": 1.1,
        "rounds": [1] * 9,
    }
    outputs = {"outputs": [RIGHT], "never_finite": [], "wrong_on_base": []}
    return {"name": "m", "verdict": verdict, **times, **outputs, **more}


@pytest.fixture
def ctx(tmp_path):
    warnings = []
    return SimpleNamespace(out=tmp_path, warnings=warnings, warn=warnings.append)


def written(ctx, *cases):
    (ctx.out / "measured.json").write_text(json.dumps({"cases": cases}))
    results.write_result(ctx, [ctx.out / "measured.json"], [c["name"] for c in cases], {})
    return ctx.out / results.RESULT_FILE


def test_by_default_a_regression_fails_and_so_does_an_inconclusive_case(ctx):
    usual = results.Compare().fail_on
    assert results.judge_speed(ctx, written(ctx, case("improved"), case("unchanged")), usual).passed
    verdict = results.judge_speed(ctx, written(ctx, case("regressed")), usual)
    assert (verdict.passed, verdict.symptom) == (False, "slow")
    file = written(ctx, case("inconclusive"))
    verdict = results.judge_speed(ctx, file, usual)
    assert (verdict.passed, verdict.symptom) == (False, "")
    assert "raise compare.max_seconds" in verdict.summary
    assert not ctx.warnings
    assert results.judge_speed(ctx, file, ["regressed"]).passed
    assert "inconclusive" in ctx.warnings[0]


def test_a_case_that_was_not_measured_fails_whatever_fail_on_says(ctx):
    verdict = results.judge_speed(ctx, written(ctx, {"name": "n", "error": "No."}), [])
    assert (verdict.passed, verdict.summary) == (False, "n: No.")


@pytest.mark.parametrize(
    ("verdict", "must_hold", "passes", "warns"),
    [
        ("regressed", True, False, False),
        ("regressed", False, True, True),
        ("inconclusive", True, True, True),
        ("within limits", True, True, False),
    ],
)
def test_only_a_cost_that_is_clearly_worse_fails(ctx, verdict, must_hold, passes, warns):
    cost = {"verdict": verdict, "base": 100, "tested": 260, "interval": [2.5, 2.7]}
    file = written(ctx, case("unchanged", costs={"mean_ms": cost}, runs=50))
    found = results.judge_cost(ctx, file, "mean_ms", must_hold)
    assert (found.passed, bool(ctx.warnings)) == (passes, warns)
    assert "m from 100 to 260 ms" in found.summary


def test_a_provider_that_took_no_node_on_one_wheel_fails(tmp_path):
    cuda, cpu = "CUDAExecutionProvider", "CPUExecutionProvider"
    (tmp_path / results.CASES_FILE).write_text('{"cases": [{"name": "m", "inputs": "x [2]"}]}')
    for side, taker in (("base", cuda), ("tested", cpu)):
        session = {"asked": [cuda], "used": [cuda, cpu], "nodes": {taker: 3}}
        (folder := tmp_path / "0" / side).mkdir(parents=True)
        record = {"available": [cuda, cpu], "sessions": [session]}
        (folder / "providers.json").write_text(json.dumps(record))
    verdict = results.judge_runs(tmp_path, cuda)
    assert not verdict.passed
    assert f"On the wheel under test: {cuda} was registered, but took no node" in verdict.summary


def test_outputs_that_differ_fail_or_warn(ctx):
    file = written(ctx, case("unchanged", outputs=[{**RIGHT, "problem": "1 of 2 values"}]))
    assert not results.judge_outputs(ctx, file, True).passed
    assert results.judge_outputs(ctx, file, False).passed
    assert ctx.warnings == ["1 of 1 output differed from the base's."]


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
    assert "outputs" in plan["measure"].follows


def test_a_base_that_is_missing_or_unusable_is_named_as_the_setting(tmp_path):
    assert "compare.base is not set" in str(plan_of(compare, tmp_path).problems[0])
    with pytest.raises(NoxyardError, match=r"compare\.base: There is no .* compare\.base takes"):
        plan_of(compare, tmp_path, "compare.base=nowhere.whl")
