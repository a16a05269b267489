"""The launcher, and the provider gate that reads its record."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from noxyard.errors import NoxyardError
from noxyard.ort.runtime import judge_nodes, judge_provider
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
        import os
        def get_available_providers(): return []
        class SessionOptions: log_severity_level, enable_profiling = 2, False
        class InferenceSession:
            def __init__(self, model, options=None, providers=None):
                self.now = providers
                os.write(2, b"] Node placements\\n")
                for each in providers:
                    os.write(2, f" Node(s) placed on [{each}]. Number of nodes: 2\\n".encode())
            def set_providers(self, providers=None): self.now = providers
            def get_providers(self): return self.now
    """
    program = f"""
        from onnxruntime import InferenceSession
        InferenceSession('optimising.onnx', None, ['{CPU}'])
        s = InferenceSession('m.onnx', None, ['{CUDA}', '{CPU}'])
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


def test_one_idle_session_is_not_hidden_by_the_others():
    assert judge_nodes([{CUDA: 7, CPU: 1}, {CUDA: 2}], CUDA).summary.endswith(
        f"Nodes: 9 on {CUDA}, 1 on {CPU}."
    )
    verdict = judge_nodes([{CUDA: 7}, {CPU: 300}], CUDA)
    assert not verdict.passed
    assert "took no node in 1 of 2 sessions" in verdict.summary


def test_a_crash_while_nodes_are_counted_keeps_its_message(launch):
    crashing = """
        import os
        def get_available_providers(): return []
        class SessionOptions: log_severity_level, enable_profiling = 2, False
        class InferenceSession:
            def __init__(self, model, options=None):
                os.write(2, b"0 [V:onnxruntime] chatter\\nterminate called\\n")
                os._exit(9)
            set_providers = None
    """
    program = "import onnxruntime; onnxruntime.InferenceSession('m.onnx')"
    files = {"site/onnxruntime/__init__.py": crashing, "mine.py": program}
    result = launch("--providers", "p.json", "--script", "mine.py", files=files)
    assert (result.returncode, result.stderr) == (9, "terminate called\n")


@pytest.mark.slow
@pytest.mark.needs("network")
@pytest.mark.parametrize("release", ["1.19.2", "1.32.0"])
def test_a_real_provider_that_takes_no_node_fails(tmp_path, release):
    from uv import find_uv_bin

    azure, site = "AzureExecutionProvider", tmp_path / "site"
    install = ["pip", "install", "--python", sys.executable, "--target", site]
    subprocess.run([find_uv_bin(), *install, f"onnxruntime=={release}"], check=True)
    program = f"""
        import onnxruntime
        model = {str(LAUNCH.parents[1] / "smoke/model.onnx")!r}
        options = onnxruntime.SessionOptions()
        session = onnxruntime.InferenceSession(model, options, ["{azure}"])
        session.set_providers(["{azure}"])
        assert session.get_session_options().log_severity_level != 0
        onnxruntime.InferenceSession(path_or_bytes=open(model, "rb").read(), providers=["{CPU}"])
    """
    (tmp_path / "mine.py").write_text(textwrap.dedent(program))
    argv = [sys.executable, LAUNCH, "--providers", "p.json", "--script", "mine.py"]
    env = {**os.environ, "PYTHONPATH": str(site), "ORT_DISABLE_TELEMETRY": "1"}
    result = subprocess.run(argv, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "[V:" not in result.stderr
    idle, used = (judge_provider(tmp_path / "p.json", each) for each in (azure, CPU))
    assert (idle.passed, used.passed) == (False, True)
    assert f"took no node in 2 of 2 sessions. Nodes: 10 on {CPU}." in idle.summary
    assert used.summary.endswith(f"Nodes: 5 on {CPU}.")
