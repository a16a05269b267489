"""Any provider that the wheel has, and plugin providers."""

import json
import platform
import runpy
import shutil
import sys
from pathlib import Path
from types import ModuleType

import pytest

from noxyard import ort
from noxyard.core.config import field_types
from noxyard.errors import NoxyardError
from noxyard.ort.diagnose.model import RunModel
from noxyard.ort.runtime import judge_provider
from noxyard.pipelines.run_model import run_model
from noxyard.pipelines.smoke import Smoke, smoke
from noxyard.tools.trust import is_plain
from tests.ort.planning import plan_of

SCRIPTS = Path(__file__).parents[2] / "scripts"
MODEL = SCRIPTS / "smoke/model.onnx"


@pytest.mark.parametrize(
    ("typed", "name", "gpu"),
    [
        ("COREML", "CoreMLExecutionProvider", False),
        ("qnnexecutionprovider", "QNNExecutionProvider", False),
        ("TensorRT", "TensorrtExecutionProvider", True),
        ("CUDAExecutionProvider", "CUDAExecutionProvider", True),
        ("OurChip", "OurChip", False),
    ],
)
def test_a_name_in_any_form_gets_its_wheel_and_hardware(tmp_path, typed, name, gpu):
    plan = plan_of(smoke, tmp_path, f"smoke.provider={typed}")
    assert plan["provider"].action.args[1] == name
    assert plan["run"].needs.gpu == gpu == ("onnxruntime-gpu" in " ".join(plan.notes))
    assert ("--find" in plan["run"].action.argv) == (typed == "OurChip")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["provider=--script"], "not a provider's name"),
        (["plugin=onnxruntime-ep-webgpu"], "would not be tested"),
        (["provider_options.a=b"], "would have no effect"),
        (["provider=x", "plugin=libx.so"], "There is no file"),
        (["provider=x", "plugin=a b"], "neither a file nor a package"),
    ],
)
def test_a_mistake_is_named_before_anything_is_installed(tmp_path, settings, message):
    given = (f"run_model.{each}" for each in (f"file={MODEL}", *settings))
    with pytest.raises(NoxyardError, match=message):
        plan_of(run_model, tmp_path, *given)


@pytest.mark.parametrize("table", [RunModel, Smoke])
def test_a_strangers_record_may_name_a_provider_but_nothing_that_loads_code(table):
    def applies(name, value):
        return is_plain(f"{table._table}.{name}", field_types(table)[name], value)

    assert applies("provider", "openvino")
    assert not applies("provider", "./libx.so")
    assert not applies("plugin", "word")
    assert not applies("provider_options", {"backend_path": "word"})


def test_an_absent_provider_fails_with_the_wheels_own_and_the_nearest(tmp_path):
    available = ["OpenVINOExecutionProvider", "CPUExecutionProvider"]
    sessions = [{"asked": ["openvno"], "used": available[1:]}]
    (file := tmp_path / "p.json").write_text(
        json.dumps({"format": 1, "available": available, "sessions": sessions})
    )
    verdict = judge_provider(file, "openvno")
    assert not verdict.passed
    assert "It has openvino, cpu. Did you mean openvino?" in verdict.summary


def test_a_profile_counts_a_subgraph_once_and_no_run_that_was_cut_short(monkeypatch):
    monkeypatch.setitem(sys.modules, "pairs", ModuleType("pairs"))  # It needs a wheel.
    names = runpy.run_path(str(SCRIPTS / "compare/operators.py"))
    nodes = [
        {"name": f"{name}_kernel_time", "args": {"op_name": name}, "dur": 1000}
        for name in ("Add", "Add", "BeamSearch")
    ]
    run = [*nodes, {"name": "model_run"}]
    assert names["by_operator"](run * 3 + nodes[:1]) == {"Add": (1, 2.0)}
    with pytest.raises(ValueError, match="limit on events"):
        names["by_operator"](run * 2 + nodes[:1])


@pytest.mark.slow
@pytest.mark.needs("network")
@pytest.mark.skipif(platform.machine() != "x86_64" or sys.platform != "linux", reason="its wheel")
def test_openvinos_wheel_runs_a_model_and_gets_its_options(warm_yard):
    shutil.copy(MODEL, warm_yard.folder)
    call = ("run_model", "model.onnx", "--wheel", "pypi:onnxruntime-openvino==1.24.1")
    call += ("--provider", "OPENVINO", "--set")
    said = warm_yard.passes(*call, "run_model.provider_options.device_type=CPU").output
    assert "Nodes: 1 on OpenVINOExecutionProvider" in said
    said = warm_yard.fails(*call, "run_model.provider_options.device_type=ABACUS").output
    assert "OpenVINOExecutionProvider was registered, but took no node" in said


def test_a_record_may_set_a_teams_own_provider():
    assert is_plain("detector.provider", ort.Provider, "openvino")
    assert not is_plain("detector.provider", ort.Provider, "../library.so")
