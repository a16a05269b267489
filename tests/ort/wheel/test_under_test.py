"""Which wheel a session tests, and the environment that follows from it."""

import contextlib
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from noxyard.core.files import sha256_file
from noxyard.core.records import Manifest, ManifestFile
from noxyard.errors import NoxyardError
from noxyard.ort import releases
from noxyard.ort.under_test import under_test
from noxyard.pipelines.smoke import smoke
from noxyard.pipelines.whisper import whisper
from tests.ort import standins
from tests.ort.planning import plan_of

NEWEST = releases.NEWEST.version
LINUX = "manylinux_2_28_x86_64"


def lite(folder, wheel=None, *settings, **more):
    return plan_of(whisper, folder, *settings, profile="lite", wheel=wheel, **more)


def asked_for(plan):
    return plan.steps.get("wheel:resolve", plan["wheel"]).action.args[1]


def gpu_wheel(folder, cuda):
    info = {"onnxruntime/capi/build_and_package_info.py": f"cuda_version = '{cuda}'\n"}
    return standins.wheel(folder, "onnxruntime_gpu", tag=f"cp310-cp310-{LINUX}", files=info)


def test_with_nothing_given_it_is_the_newest_release_in_the_table(tmp_path):
    plan = lite(tmp_path)
    assert asked_for(plan) == (f"onnxruntime=={NEWEST}",)
    assert "The model tools come from the wheel." in plan.notes
    assert "This does not use the CUDA provider, so it tests no CUDA code." in plan.notes


def test_with_a_checkout_it_is_built_and_the_tools_are_the_checkouts(tmp_path):
    plan = lite(tmp_path, source=standins.checkout(tmp_path / "ort"))
    assert all(name.startswith("build") for name in plan["wheel"].uses)
    assert plan["wheel"].uses
    assert "--tools" in plan["convert"].action.argv
    assert "The wheel under test is release 1.21.0, built from the checkout." in plan.notes


def test_a_given_wheel_outranks_the_checkout_and_the_summary_says_so(tmp_path):
    source = standins.checkout(tmp_path / "ort", version="1.22.0")
    plan = lite(tmp_path, standins.wheel(tmp_path), source=source)
    assert not [name for name in plan.steps if name.startswith("build")]
    notes = " ".join(plan.notes)
    assert "The checkout is not built" in notes
    assert "tools are release 1.22.0, and may not work with a 1.21.0 wheel" in notes


def test_a_wheel_in_its_artifact_is_traced_to_its_commit(tmp_path):
    file = standins.wheel(tmp_path / "drop")
    listed = ManifestFile(file.name, sha256_file(file), file.stat().st_size, "644")
    Manifest("drop", "run", "build_wheel_cpu", (listed,), "ab" * 20, True).write(file.parent)
    notes = " ".join(lite(tmp_path, "drop").notes)
    assert "built from commit abababababab with local changes" in notes


def test_plain_pypi_is_the_release_of_the_checkout(tmp_path):
    plan = lite(tmp_path, "pypi", source=standins.checkout(tmp_path / "ort", version="1.23.2-rc"))
    assert asked_for(plan) == ("onnxruntime==1.23.2", "onnxruntime<1.24")
    assert "wheel:resolve" not in plan.steps


@pytest.mark.parametrize(
    ("reference", "requirement", "asks_each_time"),
    [
        ("pypi:latest", "onnxruntime", True),
        (" PyPI: Latest", "onnxruntime", True),
        ("pypi:onnxruntime_gpu==latest", "onnxruntime-gpu", True),
        ("pypi:1.24", "onnxruntime==1.24.*", True),
        ("pypi:1.24.2", "onnxruntime==1.24.2", False),
        ("pypi:v1.24.2", "onnxruntime==1.24.2", False),
        ("pypi:onnxruntime==1.21", "onnxruntime==1.21", False),
    ],
)
def test_the_forms_of_pypi(tmp_path, reference, requirement, asks_each_time):
    plan = lite(tmp_path, reference)
    assert asked_for(plan) == (requirement,)
    assert any(not step.remember for step in plan.steps.values()) == asks_each_time


def test_a_version_alone_means_the_providers_project(tmp_path):
    plan = lite(tmp_path, "pypi:1.26.0", "whisper.provider=cuda")
    assert asked_for(plan) == ("onnxruntime-gpu==1.26.0",)


@pytest.mark.parametrize("newer", ["wheel", "checkout"])
def test_what_is_newer_than_the_table_gets_the_last_row_and_a_note(tmp_path, newer):
    source = standins.checkout(tmp_path / "ort", version="1.99.0") if newer == "checkout" else None
    plan = lite(tmp_path, "pypi" if source else "pypi:1.99.0", source=source)
    assert set(releases.NEWEST.pins) <= set(plan["environment"].action.packages)
    assert [note for note in plan.notes if "1.99 is newer than noxyard's table" in note]
    assert not plan.problems


def test_the_pins_follow_the_checkouts_tools_and_not_the_wheel(tmp_path):
    plan = lite(tmp_path, f"pypi:{NEWEST}", source=standins.checkout(tmp_path / "ort"))
    assert set(releases.OLDEST.pins) <= set(plan["environment"].action.packages)


def test_a_plan_can_hold_a_second_wheel(tmp_path):
    plan = lite(tmp_path)
    with plan.group("base"):
        base = under_test(plan, False, lambda _: ("3.14",), ref="pypi:1.30.0", role="The base")
    assert (str(base.version), base.python, base.file.root.name) == ("1.30.0", "3.14", "base:wheel")
    assert "The base is the published onnxruntime 1.30.0." in plan.notes


@pytest.mark.parametrize("reference", ["dist", "drop.zip"])
def test_no_absolute_path_joins_the_key(tmp_path, reference):
    file = standins.wheel(tmp_path / "dist")
    with zipfile.ZipFile(tmp_path / "drop.zip", "w") as archive:
        archive.write(file, file.name)
    plan = lite(tmp_path, reference)
    assert str(tmp_path) not in repr(plan["wheel"].action.args[1:])
    assert f"from {tmp_path / reference}" in " ".join(plan.notes)


@pytest.mark.parametrize(
    ("version", "pin"),
    [
        ("1.21.0", "transformers==4.41.2"),
        ("1.22.1", "transformers==4.41.2"),
        ("1.23.0", "transformers==4.52.3"),
        ("1.40.0.dev20270101", "transformers==4.52.3"),
    ],
)
def test_the_pins_follow_the_release_and_the_python_follows_the_wheel(tmp_path, version, pin):
    file = standins.wheel(tmp_path, version=version, tag=f"cp312-cp312-{LINUX}")
    install = lite(tmp_path, file)["environment"].action
    assert (install.python, install.torch_backend) == ("3.12", "cpu")
    assert pin in install.packages


def test_a_python_that_the_pins_lack_is_refused_but_smoke_takes_it(tmp_path):
    file = standins.wheel(tmp_path, tag=f"cp313-cp313-{LINUX}")
    with pytest.raises(NoxyardError, match=r"is for Python 3.13, not 3.10, 3.11 or 3.12"):
        lite(tmp_path, file)
    assert plan_of(smoke, tmp_path, wheel=file)["install"].action.python == "3.13"


def test_a_python_that_no_release_has_is_not_chosen_for_a_published_wheel(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.version_info", (3, 15, 0))
    assert plan_of(smoke, tmp_path)["install"].action.python == "3.11"


@pytest.mark.parametrize(("installed", "chosen"), [(True, "3.11"), (False, "3.10")])
def test_the_pins_first_python_wins_where_it_is_installed(tmp_path, monkeypatch, installed, chosen):
    monkeypatch.setattr("sys.version_info", (3, 10, 0))
    monkeypatch.setattr("shutil.which", lambda name: name if installed else None)
    assert lite(tmp_path, "pypi:1.21.0")["environment"].action.python == chosen


def test_only_the_layer_and_what_needs_the_wheel_depend_on_it(tmp_path):
    plan = lite(tmp_path)
    assert [step.name for step in plan.ordered() if "wheel" in step.uses] == ["install-wheel"]
    assert "install-wheel" not in plan["audio"].uses


def test_lite_on_a_gpu_still_has_torch_for_the_cpu(tmp_path):
    plan = lite(tmp_path, None, "whisper.provider=cuda")
    assert asked_for(plan) == (f"onnxruntime-gpu=={NEWEST}",)
    assert plan["environment"].action.torch_backend == "cpu"
    assert "nvidia-cudnn-cu13~=9.0" in plan["environment"].action.packages
    assert [step.name for step in plan.ordered() if step.needs.gpu] == ["transcribe", "score"]


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize(
    ("cuda", "base", "torch"),
    [
        ("11.8", ":11.8.0-", "cu118"),
        ("12.2", ":12.6.3-", "cu126"),
        ("12.8", ":12.8.1-", "cu128"),
        ("12.9", ":12.8.1-", "cu128"),
        ("13.0", ":13.0.1-", "cu130"),
    ],
)
def test_the_image_and_torch_follow_the_wheels_cuda(tmp_path, zipped, cuda, base, torch):
    file = gpu_wheel(tmp_path, cuda)
    if zipped:
        with zipfile.ZipFile(tmp_path / "drop.zip", "w") as archive:
            archive.write(file, f"drop-ort-linux-gpu/{file.name}")
    plan = plan_of(whisper, tmp_path, profile="full", wheel="drop.zip" if zipped else file)
    assert base in plan["image"].action.build_args["BASE_IMAGE"]
    assert plan["environment"].action.torch_backend == torch


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        (" ", "--wheel is empty"),
        ("nothing.whl", "There is no .*nothing.whl. --wheel takes a file"),
        (".", "holds no wheel"),
        ("pypi:onnxruntime", "Write it as pypi:latest, pypi:1"),
        ("pypi:1", "does not name one release"),
        ("pypi:newest", "does not name one release"),
        ("pypi:onnxruntime>=1.21", "does not name one release"),
        ("pypi:numpy==2.2.6", "does not name one release of ONNX Runtime"),
        ("run:yesterday", "There is no run yesterday"),
        ("s3://bucket/a.whl", "Use http or https"),
        ("http://127.0.0.1/onnxruntime-1.21.0-cp311-cp311-win_amd64.whl", "is for win_amd64"),
    ],
)
def test_a_bad_reference_says_what_to_type(tmp_path, reference, message):
    with pytest.raises(NoxyardError, match=message):
        lite(tmp_path, reference)


def test_a_download_that_is_no_wheel_is_refused(tmp_path):
    file = tmp_path / "onnxruntime-1.21.0-py3-none-any.whl"
    file.write_text("<html>Sign in</html>")
    with pytest.raises(NoxyardError, match="is a web page"):
        lite(tmp_path, file)


@given(st.sampled_from(["", "pypi:", "run:", "http://", "file:", "pypi:onnxruntime=="]), st.text())
def test_any_reference_gives_a_plan_or_a_message(tmp_path_factory, start, rest):
    folder = tmp_path_factory.getbasetemp() / "empty"
    folder.mkdir(exist_ok=True)
    reference = start + rest.replace("/", "").replace("~", "").replace("..", "")
    with contextlib.suppress(NoxyardError):
        assert "wheel" in plan_of(smoke, folder, wheel=reference).steps
