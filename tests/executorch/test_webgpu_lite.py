import json
from pathlib import Path

import pytest

from noxyard.core.facts import Facts
from noxyard.errors import NoxyardError
from noxyard.executorch import webgpu
from noxyard.pipelines.webgpu_native import webgpu_native
from tests.ort.planning import inputs_in, plan_of

ON_WEBGPU = [["MatMul", webgpu.DAWN_PROVIDER]]


def judged(tmp_path, *models):
    reports = [{"name": "m", "seconds": 1, "error": error, "nodes": n} for error, n in models]
    (tmp_path / "models.json").write_text(json.dumps({"models": reports}))
    return webgpu.judge_dawn(tmp_path / "models.json")


@pytest.mark.parametrize(
    ("error", "nodes", "said"),
    [
        (0.0, [*ON_WEBGPU, ["Tanh", "CPUExecutionProvider"]], "Tanh fell back to the CPU"),
        (0.0, [], "no node"),
        (0.01, ON_WEBGPU, "0.01 away from NumPy"),
        (float("nan"), ON_WEBGPU, "nan away"),
    ],
)
def test_one_bad_model_fails(tmp_path, error, nodes, said):
    assert judged(tmp_path, (1e-6, ON_WEBGPU)).passed
    verdict = judged(tmp_path, (1e-6, ON_WEBGPU), (error, nodes))
    assert not verdict.passed
    assert said in verdict.summary
    assert [case.status for case in verdict.cases] == ["passed", "failed"]


def test_no_models_is_no_pass(tmp_path):
    assert not judged(tmp_path).passed


def test_a_driver_that_is_no_manifest_is_refused(tmp_path):
    (tmp_path / "driver.so").write_bytes(b"\x7fELF")
    with pytest.raises(NoxyardError, match="not a Vulkan driver's manifest"):
        plan_of(webgpu_native, tmp_path, "webgpu.vulkan_driver=driver.so", profile="lite")


@pytest.mark.parametrize(
    ("own", "on_path", "setting", "used"),
    [
        ("3.12", ["3.11", "3.12"], "", "3.12"),
        ("3.10", ["3.10", "3.13"], "", "3.13"),
        ("3.14", [], "", "3.14"),
        ("3.12", ["3.12"], "3.13", "3.13"),
    ],
)
def test_no_one_python_is_insisted_on(tmp_path, own, on_path, setting, used):
    facts = Facts()
    facts.python, facts.which = own, lambda program: program.removeprefix("python") in on_path
    inputs = inputs_in(tmp_path, [f"webgpu.python={setting}"], facts, None)
    assert webgpu_native.plan("lite", None, None, inputs)["webgpu-python"].action.python == used


def test_a_driver_outside_the_key_is_checked_every_time(tmp_path, monkeypatch):
    monkeypatch.setenv("VK_DRIVER_FILES", "mine.json")
    step = plan_of(webgpu_native, tmp_path, profile="lite")["models"]
    assert (step.env, step.remember) == ({}, False)


@pytest.mark.slow
@pytest.mark.needs("posix", "network", "chromium")
def test_real_dawn_on_swiftshader_and_without_a_driver(warm_yard):
    said = warm_yard.passes("webgpu_native").output
    assert "ExecuTorch is not tested" in said
    cases = warm_yard.steps("webgpu_native")["models"]["verdict"]["cases"]
    assert [case["name"] for case in cases] == ["rms_norm", "chained_dispatches", "cache_update"]

    # ONNX Runtime then takes the CPU, gets the right numbers and exits 0.
    absent = dict.fromkeys(webgpu.DRIVER_VARIABLES, str(Path(warm_yard.folder, "absent.json")))
    said = warm_yard.fails("webgpu_native", env=absent).output
    assert "fell back to the CPU" in said
    assert "webgpu.vulkan_driver" in said
