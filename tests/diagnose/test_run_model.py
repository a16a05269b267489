"""The `run_model` session."""

import ast
import re
import shutil
from pathlib import Path

import pytest

from noxyard.core.config import field_types
from noxyard.errors import NoxyardError
from noxyard.ort.diagnose.model import RunModel
from noxyard.pipelines.run_model import run_model
from noxyard.tools.trust import _takes_input_files, is_plain
from tests.ort.planning import plan_of

ROOT = Path(__file__).parents[2]


def planned(folder, *settings):
    return plan_of(run_model, folder, *(f"run_model.{each}" for each in settings))


def test_data_sets_beside_the_model_are_taken_in_order_unless_a_seed_is_given(tmp_path):
    (tmp_path / "model.onnx").touch()
    for name in ("test_data_set_10", "test_data_set_2", "test_data_set_old"):
        (tmp_path / name).mkdir()
    argv = planned(tmp_path, "file=.")["run"].action.argv
    paths = [each.name for each in argv if isinstance(each, Path)]
    assert paths == ["model.onnx", "test_data_set_2", "test_data_set_10"]
    argv = planned(tmp_path, "file=model.onnx", "seed=3", "dims.Batch=2")["run"].action.argv
    assert {"--seed=3", "--dim=Batch=2"} <= set(argv)
    assert "--data" not in argv


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["file=missing.onnx"], "There is no file"),
        (["file=."], "holds 2 ONNX models"),
        (["file=pointer.onnx"], "Git LFS pointer"),
        (["file=a.onnx", "data=."], "holds no inputs"),
        (["file=a.onnx", "data=x.npz"], "There is no "),
        (["file=a.onnx", "data=a.onnx", "dims.n=2"], "would have no effect"),
        (["file=a.onnx", "dims.n=-1"], "dims is negative"),
        (["file=a.onnx", "ranges.x=3,1"], "ranges.x is not a range"),
        (["file=a.onnx", "reference=b.onnx"], "There is no file"),
        (["file=a.onnx", "script=a.onnx"], "run_model.file would have no effect"),
    ],
)
def test_a_mistake_is_named_before_anything_is_installed(tmp_path, settings, message):
    (tmp_path / "a.onnx").touch()
    (tmp_path / "pointer.onnx").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(NoxyardError, match=message):
        planned(tmp_path, *settings)


@pytest.mark.parametrize("name", ["input.1", '"input.1"'])
def test_a_name_may_hold_dots(tmp_path, name):
    (tmp_path / "a.onnx").touch()
    given = (f"shapes.{name}=2,3", f"ranges.{name}=-1,4", "session_options.session.a.b=1")
    argv = planned(tmp_path, "file=a.onnx", *given)["run"].action.argv
    wanted = {"--shape=input.1=2,3", "--range=input.1=-1.0,4.0", "--session-option=session.a.b=1"}
    assert wanted <= {each for each in argv if isinstance(each, str)}


@pytest.mark.parametrize("setting", ["disabled_optimizers=A", "session_options.session.a=1"])
def test_the_model_runs_only_after_the_names_of_its_options_are_checked(tmp_path, setting):
    (tmp_path / "a.onnx").touch()
    assert "option-names" in planned(tmp_path, "file=a.onnx", setting)["run"].follows
    assert "option-names" not in planned(tmp_path, "file=a.onnx").steps
    accepted = planned(tmp_path, "file=a.onnx", setting, "unchecked_names=A,session.a")
    assert "option-names" not in accepted.steps


@pytest.mark.parametrize("name", ["script", "reference", "packages", "session_options"])
def test_a_strangers_record_cannot_set_these_unasked(name):
    key, kind = f"run_model.{name}", field_types(RunModel)[name]
    assert not is_plain(key, kind, "word")
    assert not _takes_input_files(key, kind)


def test_with_no_model_preflight_fails(tmp_path):
    assert "run_model.file is not set" in str(planned(tmp_path).problems[0])


def test_it_uses_only_the_public_names_of_the_runtimes_side():
    package = ROOT / "ci/noxyard"
    for file in (package / "pipelines/run_model.py", package / "ort/diagnose/model.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            module = getattr(node, "module", None) or ""
            assert not re.match(r"noxyard\.ort\.(?!diagnose)", module), file


@pytest.mark.slow
@pytest.mark.needs("network")
@pytest.mark.parametrize(
    "runner", ["host", pytest.param("docker", marks=pytest.mark.needs("docker"))]
)
def test_external_data_reaches_the_runtime_and_a_change_to_it_is_noticed(warm_yard, real, runner):
    folder = shutil.copytree(real.models / "external", warm_yard.folder / "model")
    options = ("--runner", runner, "--set", "run_model.file=model")
    warm_yard.passes("run_model", *options)
    shutil.copy(warm_yard.artifact("run_model") / "data.npz", warm_yard.folder)
    options += ("--set", "run_model.data=data.npz")
    assert "matched the expected values" in warm_yard.passes("run_model", *options).output
    weights = folder / "weights é.bin"
    weights.write_bytes(bytes(weights.stat().st_size))
    assert "3 of 3 outputs differed" in warm_yard.fails("run_model", *options).output


@pytest.mark.slow
@pytest.mark.needs("network", "docker")
def test_a_script_in_a_container_reads_its_neighbours_and_saves_a_file(warm_yard):
    (warm_yard.folder / "report").mkdir()
    (warm_yard.folder / "report/status").write_text("7")
    text = (
        "import onnx, onnxruntime\nopen('new', 'w')\nraise SystemExit(int(open('status').read()))"
    )
    (warm_yard.folder / "report/r.py").write_text(text)
    options = ("--runner", "docker", "--set", "run_model.script=report/r.py")
    assert "r.py ended with exit status 7" in warm_yard.fails("run_model", *options).output
