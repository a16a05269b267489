"""`triage` on faults that published releases really have."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.diagnose.real import install
from tests.diagnose.real import real as real


@pytest.fixture
def yard_with_models(warm_yard, real):
    real.python(Path(__file__).with_name("make_models.py"), warm_yard.folder)
    return warm_yard


def found(yard):
    return json.loads((yard.artifact("triage") / "triage.json").read_bytes())


def names(result):
    return [each["name"] for each in result["nodes"]]


def runs_of(yard, session):
    files = sorted((yard.workdir / "runs").glob(f"*-{session}/run.json"))
    return [json.loads(each.read_bytes()) for each in files]


@pytest.mark.slow
@pytest.mark.needs("network")
def test_an_optimizers_fault_inside_a_branch_is_taken_to_its_releases(yard_with_models, tmp_path):
    yard, call = yard_with_models, ("triage", "nested.onnx", "--wheel", "pypi:1.20.1")
    said = yard.fails(*call).output
    result = found(yard)
    assert (result["symptom"], result["optimizers"]) == ("wrong", ["Pad_Fusion"])
    assert names(result) == ["frame", "average"]
    assert result["releases"] == {
        "last_good": "1.19.2",
        "first_bad": "1.20.0",
        "first_fixed": "1.21.0",
    }
    assert 'disabled_optimizers=["Pad_Fusion"]' in said
    assert "of your weights" not in said
    page = yard.workdir / "runs" / yard.record("triage")["id"] / "report.html"
    assert page.read_text("utf-8").count("data:image/svg+xml") == 3

    tries = len(runs_of(yard, "run_model"))
    yard.fails(*call)
    assert found(yard) == result
    assert len(runs_of(yard, "run_model")) == tries
    stages = {step["name"]: step["status"] for step in runs_of(yard, "triage_study")[-1]["steps"]}
    assert {stages[each] for each in ("symptom", "optimizer", "nodes")} == {"skipped"}

    reduced = yard.artifact("triage") / "reduced"
    assert (reduced / "data.npz").stat().st_size < 2000, "its shapes are smaller"
    for release, is_sound in (("1.20.1", False), ("1.21.0", True)):
        ran = yard.nox("run_model", reduced, "--wheel", f"pypi:{release}")
        assert (ran.code == 0) == is_sound, ran.output
        wheel = install(tmp_path / release, f"onnxruntime=={release}")
        env = {"PYTHONPATH": str(wheel), "ORT_DISABLE_TELEMETRY": "1"}
        ran = subprocess.run([sys.executable, reduced / "repro.py"], env=env, capture_output=True)
        assert (ran.returncode == 0, b"Mismatched" in ran.stderr) == (is_sound, not is_sound)


@pytest.mark.slow
@pytest.mark.needs("network")
def test_a_kernels_fault_is_found_by_the_evaluator_and_a_sound_release_passes(yard_with_models):
    yard = yard_with_models
    yard.fails("triage", "kernel.onnx", "--wheel", "pypi:1.28.0")
    result = found(yard)
    assert (result["reference"], result["optimizers"], names(result)) == ("evaluator", [], ["pool"])
    assert result["releases"]["first_fixed"] == "1.29.0"

    yard.passes("triage", "kernel.onnx", "--wheel", "pypi:1.32.0")
    assert (found(yard)["symptom"], found(yard)["sound"]) == ("none", True)
    assert not (yard.artifact("triage") / "reduced").exists()

    for model in ("nan.onnx", "unfit.onnx"):  # Their seeded inputs do not suit them.
        assert "Could not tell" in yard.fails("triage", model, "--wheel", "pypi:1.32.0").output
        assert (found(yard)["symptom"], found(yard)["sound"]) == ("none", False)


@pytest.mark.slow
@pytest.mark.needs("network")
def test_a_crash_costs_a_worker_and_its_smaller_model_is_still_valid(yard_with_models):
    said = yard_with_models.fails("triage", "crash.onnx", "--wheel", "pypi:1.21.0").output
    result = found(yard_with_models)
    assert (result["symptom"], names(result)) == ("crash", ["cut"])
    assert "already in 1.15.0" in said


@pytest.mark.slow
@pytest.mark.needs("network")
def test_at_its_time_limit_it_gives_what_it_has(yard_with_models):
    yard = yard_with_models
    call = ("triage", "endless.onnx", "--wheel", "pypi:1.32.0", "--set", "run_model.timeout_s=1")
    said = yard.fails(*call, "--set", "triage.max_seconds=0.01").output
    assert "Could not tell. It reached triage.max_seconds" in said
    assert not found(yard)["finished"]
    yard.fails(*call, "--set", "triage.max_seconds=15")
    assert found(yard)["symptom"] == "hang"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "triage needs one ONNX model"),
        (("missing.onnx",), "missing.onnx"),
        (("--set", "triage.max_seconds=0"), "leaves no time"),
    ],
)
def test_a_call_that_cannot_work_is_refused(yard, arguments, message):
    assert message in yard.fails("triage", *arguments).output
    assert not (yard.workdir / "artifacts" / "triage").exists()
