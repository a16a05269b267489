"""How full installs a checkout's requirements."""

import subprocess

import pytest

from noxyard.core.actions.base import action_of
from noxyard.ort import releases
from noxyard.ort.model_tools import TOOLS
from noxyard.pipelines.llama2 import llama2
from noxyard.pipelines.stable_diffusion import DEMO, stable_diffusion
from noxyard.pipelines.whisper import whisper
from tests.ort import standins
from tests.ort.planning import plan_of


def full(pipeline, folder, source, python="311", cuda="11.8", *settings):
    info = {"onnxruntime/capi/build_and_package_info.py": f"cuda_version = '{cuda}'"}
    tag = f"cp{python}-cp{python}-linux_x86_64"
    wheel = standins.wheel(folder, "onnxruntime_gpu", tag=tag, files=info)
    inputs = plan_of(whisper, folder, *settings, profile="full", source=source, wheel=wheel).inputs
    return pipeline.plan("full", None, "fp32" if pipeline is llama2 else None, inputs)


@pytest.mark.parametrize(
    ("version", "row"), [("1.21.0", releases.OLDEST), ("2.0", releases.NEWEST)]
)
def test_with_no_history_the_date_is_the_releases(tmp_path, version, row):
    plan = full(stable_diffusion, tmp_path, standins.checkout(tmp_path / "ort", version=version))
    assert plan["environment"].action.exclude_newer == row.date
    assert plan["checker"].action.exclude_newer == row.date


@pytest.mark.parametrize(
    ("settings", "date"),
    [((), "2025-02-03"), (("packages.exclude_newer=2025-06-01",), "2025-06-01")],
)
@pytest.mark.needs("git")
def test_the_date_is_the_commits_unless_it_is_set(tmp_path, monkeypatch, settings, date):
    source = standins.checkout(tmp_path / "ort")
    monkeypatch.setenv("GIT_COMMITTER_DATE", "2025-02-03T12:00:00Z")
    who = ("-c", "user.name=test", "-c", "user.email=test@example.com")
    for words in (["init"], ["commit", "--allow-empty", "-m", "All"]):
        subprocess.run(["git", *who, *words], cwd=source, check=True)
    plan = plan_of(whisper, tmp_path, *settings, profile="full", source=source)
    assert plan["environment"].action.exclude_newer == date
    assert ("as of 2025-02-03, the date of its commit" in " ".join(plan.notes)) == (not settings)


def test_lite_has_no_cut_off(tmp_path):
    plan = plan_of(whisper, tmp_path, profile="lite", source=standins.checkout(tmp_path / "ort"))
    assert not plan["environment"].action.exclude_newer


@pytest.mark.needs("ort-source")
@pytest.mark.parametrize(
    ("pipeline", "python", "cuda", "replaced"),
    [
        (whisper, "311", "12.2", []),
        (whisper, "312", "12.2", ["numpy"]),
        (stable_diffusion, "310", "11.8", []),
        (stable_diffusion, "310", "12.2", ["torchvision", "cuda-python"]),
        (stable_diffusion, "311", "11.8", ["tensorrt", "nvtx"]),
        (llama2, "312", "12.2", []),
    ],
)
def test_the_real_pins_that_cannot_install_are_replaced(
    tmp_path, ort_source, pipeline, python, cuda, replaced
):
    plan = full(pipeline, tmp_path, ort_source, python, cuda)
    overrides = [each for each in plan["environment"].action.overrides if "never" not in each]
    assert [each.replace(">", "=").partition("=")[0] for each in overrides] == replaced
    assert all(each in " ".join(plan.notes) for each in overrides)


def test_a_pin_is_recognised_however_it_is_saved(tmp_path):
    saved = b"\xef\xbb\xbfTensorRT == 8.5.1.7  # Old.\r\n# torchvision==0.15.2\r\n"
    source = standins.checkout(tmp_path / "ort", {f"{DEMO}/requirements/requirements.txt": saved})
    overrides = full(stable_diffusion, tmp_path, source, cuda="12.2")[
        "environment"
    ].action.overrides
    assert overrides == ("tensorrt==10.8.0.43",)


def test_a_pin_that_the_user_overrides_is_not_said_to_be_replaced(tmp_path):
    source = standins.checkout(
        tmp_path / "ort", {"models/whisper/requirements.txt": "numpy==1.23.3"}
    )
    plan = full(whisper, tmp_path, source, "312", "12.2", "packages.overrides=numpy==1.26.4")
    assert not plan["environment"].action.overrides
    assert "replaced" not in " ".join(plan.notes)


def test_a_later_llama_gets_a_transformers_that_exports(tmp_path):
    plan = full(llama2, tmp_path, standins.checkout(tmp_path / "ort", version="1.30.0"))
    assert plan["environment"].action.overrides == releases.NEWEST.llama_pins


@pytest.mark.parametrize(
    ("has", "cuda", "taken"),
    [
        ((11, 12), "11.8", 11),
        ((11, 12), "13.0", 12),
        ((11, 12, 13), "13.0", 13),
        ((12,), "11.8", 11),
    ],
)
def test_the_cuda_requirements_are_the_nearest_that_are_not_newer(tmp_path, has, cuda, taken):
    files = {f"{DEMO}/requirements/cuda{each}/requirements.txt": "" for each in has}
    plan = full(stable_diffusion, tmp_path, standins.checkout(tmp_path / "ort", files), cuda=cuda)
    assert plan["environment"].action.requirements[0].parts[-2] == f"cuda{taken}"


@pytest.mark.parametrize(("cuda", "replaced"), [("12.8", ()), ("13.0", ("torch==2.9.1",))])
def test_torch_is_replaced_only_for_a_cuda_that_it_has_no_build_for(tmp_path, cuda, replaced):
    files = {"models/whisper/requirements.txt": "torch==2.7.0"}
    source = standins.checkout(tmp_path / "ort", files, version="1.30.0")
    install = full(whisper, tmp_path, source, cuda=cuda)["environment"].action
    assert install.overrides == replaced
    assert "onnx-ir" in install.packages


def test_no_second_runtime_is_installed_even_from_an_included_file(tmp_path):
    files = {
        "models/whisper/requirements.txt": "-r more.txt",
        "models/whisper/more.txt": "onnxruntime_gpu >= 1.19.2",
    }
    plan = full(whisper, tmp_path, standins.checkout(tmp_path / "ort", files))
    assert plan["environment"].action.overrides == ("onnxruntime-gpu; sys_platform == 'never'",)


def test_preflight_names_a_requirements_file_that_the_checkout_lacks(tmp_path):
    def missing():
        plan = full(whisper, tmp_path, source)
        return [each.message for each in action_of(plan["environment"]).problems(plan)]

    source = standins.checkout(tmp_path / "ort")
    file = source / TOOLS / "models/whisper/requirements.txt"
    assert missing() == [f"Step environment installs from {file}, and there is no such file."]
    file.parent.mkdir(parents=True)
    file.touch()
    assert not missing()


@pytest.mark.parametrize(
    ("line", "overrides"),
    [
        ("openai-whisper==20240927", ("openai-whisper==20250625",)),
        ("optimum", ("optimum[onnx]==2.1.0", "optimum-onnx==0.1.0")),
        ("optimum<=1.21.2", ()),
        ("transformers==4.50.0", ("transformers==4.41.2",)),
        ("mediapipe", ("mediapipe; sys_platform == 'never'",)),
    ],
)
def test_lines_that_fail_on_any_python_are_mended(tmp_path, line, overrides):
    source = standins.checkout(tmp_path / "ort", {"models/whisper/requirements.txt": line})
    assert full(whisper, tmp_path, source)["environment"].action.overrides == overrides
