"""The launcher, and the provider gate that reads its record."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from noxyard.errors import NoxyardError
from noxyard.ort.runtime import judge_provider
from tests.ort import standins

LAUNCH = Path(__file__).parents[2] / "scripts/ort/launch.py"
CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"


@pytest.fixture
def launch(tmp_path):
    def launch(*arguments, files):
        for name, text in {
            "site/onnxruntime/__init__.py": standins.SILENT_FALLBACK,
            **files,
        }.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(textwrap.dedent(text))
        env = {**os.environ, "PYTHONPATH": str(tmp_path / "site")}
        argv = [sys.executable, LAUNCH, *arguments]
        return subprocess.run(argv, cwd=tmp_path, env=env, capture_output=True, text=True)

    return launch


def test_tools_come_from_the_wheel_unless_a_checkout_is_given(launch, tmp_path):
    files = {
        "site/onnxruntime/transformers/models/x/tool.py": "import sys; print('whl', sys.argv[1:])",
        "checkout/models/x/tool.py": "import helper; print('checkout')",
        "checkout/helper.py": "",
    }
    assert launch("models.x.tool", "--tools", "a", files=files).stdout == "whl ['--tools', 'a']\n"
    assert launch("--tools", "checkout", "models.x.tool", files={}).stdout == "checkout\n"
    assert not list((tmp_path / "checkout").rglob("__pycache__"))


def test_a_checkouts_tool_imports_the_checkouts_python_and_not_the_wheels(launch):
    modules = ("transformers.fusion", "quantization.quantizer", "tools.symbolic_shape_infer")
    files = {"python/transformers/tool.py": "\n".join(f"import onnxruntime.{m}" for m in modules)}
    for module in modules:
        folder, name = module.split(".")
        theirs = "python" if folder == "tools" else f"python/{folder}"
        files |= {f"site/onnxruntime/{folder}/__init__.py": "", f"{theirs}/__init__.py": ""}
        files[f"site/onnxruntime/{folder}/{name}.py"] = "print('wheel')"
        files[f"{theirs}/{name}.py"] = "print('checkout')"
    result = launch("--tools", "python/transformers", "tool", files=files)
    assert result.stdout.split() == ["checkout"] * 3


def test_the_export_patches_that_a_wheel_lacks_can_be_imported_but_not_called(launch):
    tools = "site/onnxruntime/transformers/models"
    converter = """
        from models.torch_export_patches import bypass_export_some_errors
        from models.torch_export_patches.cache_helper import make_dynamic_cache
        print("imported")
        make_dynamic_cache([])
    """
    result = launch("models.llama.convert", files={f"{tools}/llama/convert.py": converter})
    assert (result.stdout, result.returncode) == ("imported\n", 1)
    assert "which the wheel leaves out. Give a checkout" in result.stderr

    real = {
        f"{tools}/torch_export_patches/__init__.py": "bypass_export_some_errors = None",
        f"{tools}/torch_export_patches/cache_helper.py": "make_dynamic_cache = print",
    }
    assert launch("models.llama.convert", files=real).stdout == "imported\n[]\n"


def test_a_tool_given_as_a_file_imports_its_siblings_and_its_status_is_kept(launch):
    files = {"checkout/demo/run.py": "import sibling", "checkout/demo/sibling.py": "exit(7)"}
    assert launch("--tools", "checkout", "demo/run.py", files=files).returncode == 7


def test_tools_get_the_tracing_exporter_unless_they_choose(launch):
    files = {
        "site/torch/__init__.py": "from . import onnx",
        "site/torch/onnx.py": "def export(model, dynamo=True): print(dynamo)",
        "site/tool.py": "import torch; torch.onnx.export(0); torch.onnx.export(0, dynamo=True)",
    }
    assert launch("tool", files=files).stdout.split() == ["False", "True"]


def test_a_tool_can_fetch_no_data_set_and_install_nothing(launch):
    tool = """
        import datasets, logging, os
        print(os.environ["PIP_NO_INDEX"])
        for check in (lambda: datasets.load_dataset("x"), lambda: 1 / 0):
            try:
                check()
            except Exception as error:
                logging.warning(f"An error occurred: {error}", exc_info=True)
    """
    result = launch("--no-data-sets", "tool", files={"site/tool.py": tool})
    assert result.stdout == "1\n"
    assert "own parity check is left out" in result.stderr
    assert result.stderr.count("Traceback") == result.stderr.count("ZeroDivisionError") == 1


@pytest.mark.parametrize(
    ("program", "wanted", "passes", "words"),
    [
        (f"Session('m.onnx', providers=['{CPU}'])", CPU, True, "ran the model"),
        ("Session('m.onnx')", CPU, True, "ran the model"),
        (f"Session('m.onnx', None, [('{CUDA}', {{}})])", CUDA, False, f"but {CPU} ran. Its lib"),
        (
            "Session('m.onnx', providers=['DmlExecutionProvider'])",
            "DmlExecutionProvider",
            False,
            "without it",
        ),
        (f"Session('m.onnx', providers=['{CPU}'])", CUDA, False, "No inference session asked"),
        ("pass", CPU, False, "No inference session asked"),
    ],
)
def test_the_gate_judges_live_sessions(launch, tmp_path, program, wanted, passes, words):
    files = {"mine.py": f"from onnxruntime import InferenceSession as Session\n{program}"}
    assert launch("--providers", "p.json", "--script", "mine.py", files=files).returncode == 0
    verdict = judge_provider(tmp_path / "p.json", wanted)
    assert verdict.passed == passes
    assert words in verdict.summary


@pytest.mark.parametrize(("then", "passes"), [("", True), (f"s.set_providers(['{CPU}'])", False)])
def test_a_session_that_starts_on_cuda_must_stay_there(launch, tmp_path, then, passes):
    working = """
        def get_available_providers(): return []
        class InferenceSession:
            def __init__(self, model, providers=None): self.now = providers
            def set_providers(self, providers=None): self.now = providers
            def get_providers(self): return self.now
    """
    program = f"""
        from onnxruntime import InferenceSession
        InferenceSession('optimising.onnx', ['{CPU}'])
        s = InferenceSession('m.onnx', ['{CUDA}', '{CPU}'])
        {then}
    """
    files = {"site/onnxruntime/__init__.py": working, "mine.py": program}
    assert launch("--providers", "p.json", "--script", "mine.py", files=files).returncode == 0
    assert judge_provider(tmp_path / "p.json", CUDA).passed == passes


@pytest.mark.parametrize("content", [None, "", "[]", json.dumps({"sessions": None})])
def test_no_record_is_a_failure(tmp_path, content):
    if content is not None:
        (tmp_path / "p.json").write_text(content)
    with pytest.raises(NoxyardError, match="No verdict"):
        judge_provider(tmp_path / "p.json", CPU)
