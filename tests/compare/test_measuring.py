"""scripts/compare on the real runtime."""

import json
import shutil
from types import SimpleNamespace

import pytest

from noxyard.ort.diagnose import compare
from tests.diagnose.real import SCRIPTS

pytestmark = pytest.mark.needs("network")

# A second wheel: the real one, but each session that it makes loads another model.
SWAPS_THE_MODEL = """
_made = InferenceSession.__init__
InferenceSession.__init__ = lambda self, path, *a, **k: _made(self, {!r}, *a, **k)
"""


def measure(real, folder, swapped_for, model, provider="CPUExecutionProvider"):
    other = folder / "wheel/onnxruntime"
    shutil.copytree(
        real.wheel / "onnxruntime", other, ignore=shutil.ignore_patterns("transformers")
    )
    with (other / "__init__.py").open("a") as file:
        file.write(SWAPS_THE_MODEL.format(str(real.models / swapped_for)))
    real.python(
        *(SCRIPTS / "compare/measure.py", "--base", real.wheel, "--tested", other.parent),
        *("--provider", provider, "--threads", 1, "--min-change", 0.05, "--max-seconds", 120),
        *("--output", "measured.json", "--case", "m", real.models / model, "--dim=batch=8"),
        cwd=folder,
    )
    ctx = SimpleNamespace(out=folder, warn=print)
    compare.write_result(ctx, folder / "measured.json", ["m"], {})
    return ctx, folder / compare.RESULT_FILE


@pytest.mark.slow
def test_a_wheel_that_does_more_work_regresses_and_the_operator_is_named(real, tmp_path):
    ctx, file = measure(real, tmp_path, "heavy.onnx", "light.onnx")
    (case,) = json.loads(file.read_bytes())["cases"]
    assert case["verdict"] == "regressed"
    assert 1 < case["interval"][0] <= case["ratio"] <= case["interval"][1]
    assert not compare.judge_speed(file, ["regressed"]).passed
    assert not compare.judge_outputs(ctx, file, True).passed
    operators = compare.judge_operators(ctx, file)
    assert (operators.table.rows[0][0], operators.table.rows[0][-1]) == ("MatMul", "1 -> 20")
    assert operators.charts[0].rows[0][0] == "MatMul"


def test_a_wheel_that_cannot_load_the_model_is_named_with_its_message(real, tmp_path):
    verdict = compare.judge_speed(measure(real, tmp_path, "future.onnx", "light.onnx")[1], [])
    assert not verdict.passed
    assert "On the wheel under test: ONNX Runtime" in verdict.summary
    assert "Opset 999" in verdict.summary


def test_a_provider_that_falls_back_is_not_timed(real, tmp_path):
    file = measure(real, tmp_path, "light.onnx", "light.onnx", "CUDAExecutionProvider")[1]
    verdict = compare.judge_speed(file, [])
    assert not verdict.passed
    assert "CUDAExecutionProvider was asked for, but CPUExecutionProvider ran" in verdict.summary


@pytest.mark.slow
def test_two_published_releases_are_compared_in_one_command(warm_yard, real):
    settings = (f"run_model.file={real.models / 'dense.onnx'}", "compare.base=pypi:1.21.0")
    settings += ("compare.max_seconds=0", "compare.fail_on=outputs")
    said = warm_yard.passes("compare", *(word for each in settings for word in ("--set", each)))
    assert "1 output matched the base wheel's" in said.output
    assert "MatMul" in said.output
    (case,) = json.loads((warm_yard.artifact("compare") / "compare.json").read_bytes())["cases"]
    assert len(case["rounds"]) == 6
